"""Each op as its plain formula. Slow and quadratic in memory; given float64, it is the oracle for the fast paths."""

from collections.abc import Callable, Sequence
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "augment",
    "coral",
    "infonce",
    "irm_penalty",
    "match_balanced",
    "match_distance",
    "match_infonce",
    "match_nearest",
    "mix_gather",
    "mmd",
    "neighbours",
    "supcon",
    "vrex_penalty",
]


def _unit(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.where(norm == 0, 0, x / torch.where(norm == 0, 1, norm))


def _entries(features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The unmasked vectors of `features` `[N, ..., D]`, and each one's place in N."""
    if mask is None:
        mask = features.new_ones(features.shape[:-1], dtype=torch.bool)
    return features[mask], mask.nonzero()[:, 0]


def _infonce(x: Tensor, labels: Tensor, positive: Tensor, tau: float | Tensor, reduction: str) -> Tensor:
    z = _unit(x)
    s = z @ z.T / tau
    negative = labels[:, None] != labels
    if not negative.any():
        return 0 * x.sum()
    lse = s.masked_fill(~negative, -torch.inf).logsumexp(1, keepdim=True)
    positive = positive & ~torch.eye(len(x), dtype=torch.bool, device=x.device)
    total = -F.logsigmoid(s - lse)[positive].sum()
    return total / positive.sum().clamp(min=1) if reduction == "mean" else total


def match_infonce(
    features: Tensor, labels: Tensor, *, tau: float | Tensor = 0.05, mask: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """InfoNCE whose positives are the entries of one row of `features` `[B, K, D]`."""
    x, row = _entries(features, mask)
    return _infonce(x, labels[row], row[:, None] == row, tau, reduction)


def infonce(
    features: Tensor,
    labels: Tensor,
    *,
    domains: Tensor | None = None,
    tau: float | Tensor = 0.05,
    mask: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """InfoNCE whose positives are the entries with one label, and different `domains` if given."""
    x, row = _entries(features, mask)
    positive = labels[row, None] == labels[row]
    if domains is not None:
        positive &= domains[row, None] != domains[row]
    return _infonce(x, labels[row], positive, tau, reduction)


def supcon(
    features: Tensor, labels: Tensor, *, tau: float | Tensor = 0.1, mask: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """Each anchor's mean, over its positives, of their negative log share among all other samples."""
    features, row = _entries(features, mask)
    labels = labels[row]
    z, others = _unit(features), ~torch.eye(len(features), dtype=torch.bool, device=features.device)
    positive = (labels[:, None] == labels) & others
    anchors = positive.any(1)
    logs = (z[anchors] @ z.T / tau).masked_fill(~others[anchors], -torch.inf).log_softmax(1)
    costs = -logs.masked_fill(~positive[anchors], 0).sum(1) / positive[anchors].sum(1)
    return 0 * features.sum() + costs.sum() / (max(len(costs), 1) if reduction == "mean" else 1)


def mmd(
    features: Tensor,
    domains: Tensor,
    *,
    gammas: Sequence[float] | Tensor | None = None,
    relative: bool = False,
    unbiased: bool = False,
    mask: Tensor | None = None,
    num_domains: int | None = None,
) -> Tensor:
    """The mean, over pairs of domains, of the squared maximum mean discrepancy under a sum of Gaussians."""
    features, row = _entries(features, mask)
    domains = domains[row]
    rates = [10.0**k for k in range(-3, 4)] if gammas is None else gammas
    spread = (features[:, None] - features).square().sum(2).mean().detach() if relative else 1.0
    scale = spread if spread > 0 else 1.0

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        squares = (a[:, None] - b).square().sum(2) / scale
        if unbiased and a is b:
            squares = squares[~torch.eye(len(a), dtype=torch.bool, device=a.device)]
        return torch.stack([(-gamma * squares).exp().mean() for gamma in rates]).sum()

    least = 2 if unbiased else 1
    groups = [rows for domain in domains.unique() if len(rows := features[domains == domain]) >= least]
    pairs = [kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a, b in combinations(groups, 2)]
    return sum(pairs, 0 * features.sum()) / max(len(pairs), 1)


def coral(
    features: Tensor,
    domains: Tensor,
    *,
    mask: Tensor | None = None,
    num_domains: int | None = None,
    convention: str = "paper",
) -> Tensor:
    """The mean, over pairs of domains with two samples or more, of the distance between their covariances."""
    features, row = _entries(features, mask)
    domains = domains[row]
    groups = [rows for domain in domains.unique() if len(rows := features[domains == domain]) >= 2]
    total = 0 * features.sum()
    for a, b in combinations(groups, 2):
        gap = (a.T.cov() - b.T.cov()).square().mean()
        total = total + {"paper": gap / 4, "domainbed": gap + (a.mean(0) - b.mean(0)).square().mean()}[convention]
    return total / max(len(groups) * (len(groups) - 1) // 2, 1)


def _sample_losses(outputs: Tensor, labels: Tensor, scale: Tensor, objective: str) -> Tensor:
    """Each sample's mean loss over its known labels, with its outputs times its `scale`."""
    if objective == "classification":
        return F.cross_entropy(outputs * scale[:, None], labels.long(), reduction="none")
    if objective == "tokens":
        known = labels != -100
        logits = outputs[:, : labels.shape[1]].where(known[..., None], 0) * scale[:, None, None]
        each = F.cross_entropy(logits.flatten(0, 1), labels.long().flatten(), reduction="none").view(labels.shape)
        return each.sum(1) / known.sum(1).clamp(min=1)
    z, y = [x[:, None] if x.dim() == 1 else x for x in (outputs, labels.to(outputs.dtype))]
    if objective == "regression":
        return (z * scale[:, None] - y).square().mean(1)
    known = ~y.isnan()
    each = F.binary_cross_entropy_with_logits(z.where(known, 0) * scale[:, None], y.nan_to_num(), reduction="none")
    return (each * known).sum(1) / known.sum(1).clamp(min=1)


def irm_penalty(
    outputs: Tensor,
    labels: Tensor,
    domains: Tensor,
    *,
    unbiased: bool | str = False,
    objective: str = "classification",
    num_domains: int | None = None,
) -> Tensor:
    """The mean over domains of the squared derivative of the mean loss in a scale on the outputs, by autograd."""
    with torch.enable_grad():
        scale = outputs.new_ones(len(outputs), requires_grad=True)
        risk = _sample_losses(outputs, labels, scale, objective).sum()
        (slopes,) = torch.autograd.grad(risk, scale, create_graph=outputs.requires_grad)

    def product(own: Tensor) -> Tensor:
        if unbiased == "pairs":
            return torch.outer(own, own)[~torch.eye(len(own), dtype=torch.bool, device=own.device)].mean()
        return own[::2].mean() * own[1::2].mean() if unbiased else own.mean().square()

    groups = [own for domain in domains.unique() if len(own := slopes[domains == domain]) >= (2 if unbiased else 1)]
    return sum(map(product, groups), 0 * slopes.sum()) / max(len(groups), 1)


def vrex_penalty(losses: Tensor, domains: Tensor, *, num_domains: int | None = None) -> Tensor:
    """The population variance of the domains' mean losses."""
    means = [losses[domains == domain].mean() for domain in domains.unique()]
    return torch.stack(means).var(correction=0) if means else losses.sum()


def match_distance(features: Tensor, *, metric: str = "sqeuclidean", mask: Tensor | None = None) -> Tensor:
    """The mean distance over the pairs within each row of `features` `[B, K, D]`."""
    if mask is None:
        mask = features.new_ones(features.shape[:2], dtype=torch.bool)
    distance = {
        "sqeuclidean": lambda a, b: (a - b).square(),
        "l1": lambda a, b: (a - b).abs(),
        "cosine": lambda a, b: 1 / a.shape[1] - _unit(a) * _unit(b),
    }[metric]
    total, pairs = 0 * features[mask].sum(), 0
    for j, k in combinations(range(features.shape[1]), 2):
        both = mask[:, j] & mask[:, k]
        total = total + distance(features[both, j], features[both, k]).sum()
        pairs += int(both.sum())
    return total / max(pairs, 1)


def _table(labels: Tensor, domains: Tensor, choose: Callable[[Tensor, Tensor], Tensor], depth: int = 1) -> Tensor:
    """`[rows, K, depth]`. `choose(base, group)` gives each base sample's matches, as places in `group`."""
    columns = domains.unique()
    blocks = [torch.empty(0, len(columns), depth, dtype=torch.int64, device=labels.device)]
    for label in labels.unique():
        groups = [((labels == label) & (domains == domain)).nonzero()[:, 0] for domain in columns]
        base = max(groups, key=len)
        block = base.new_full((len(base), len(columns), depth), -1)
        for column, group in enumerate(groups):
            if group is base and depth == 1:
                block[:, column, 0] = base
            elif len(group):
                block[:, column, : len(group)] = group[choose(base, group)]
        blocks.append(block)
    return torch.cat(blocks)


def match_nearest(features: Tensor, labels: Tensor, domains: Tensor, *, candidates: int | None = None) -> Tensor:
    """The match table, from direct differences: for each sample of a class's base domain, its nearest in the others.

    With `candidates`, that many of the nearest in each domain, along a third dimension that -1 fills up.
    """

    def nearest(base: Tensor, group: Tensor) -> Tensor:
        most, mode = 1 << 23, "donot_use_mm_for_euclid_dist"  # ROCm's cdist fails from 2^24 outputs.
        parts, places = features[group].split(most), []
        for some in base.split(max(1, most // len(group))):
            distances = torch.cat([torch.cdist(features[some], part, compute_mode=mode) for part in parts], 1)
            if candidates is None:
                places.append(distances.argmin(1, keepdim=True))
            else:  # A base sample comes before any copy of it.
                order = distances.masked_fill(some[:, None] == group, -1).argsort(dim=1, stable=True)
                places.append(order[:, :candidates].clone())
        return torch.cat(places)

    table = _table(labels, domains, nearest, candidates or 1)
    return table[..., 0] if candidates is None else table


def neighbours(
    queries: Tensor, keys: Tensor, k: int, *, metric: str = "cosine", exclude_self: bool = False
) -> tuple[Tensor, Tensor]:
    """Each query's `k` least distances and their keys, from float64 differences. The lowest index is first among
    equals, and squares are rounded to 37 bits so that the order of a sum does not decide what is equal."""
    q, c = (_unit(x.double()) if metric == "cosine" else x.double() for x in (queries, keys))
    squares = torch.cat([(some[:, None] - c).square().sum(2) for some in q.split(max(1, (1 << 20) // c.numel()))])
    if metric == "cosine":  # Between unit rows the square is 2 - 2 cos.
        squares = torch.where(q.any(1)[:, None] & c.any(1), squares * (squares >= 1e-28), 2)
    mantissa, exponent = squares.frexp()
    squares = torch.ldexp((mantissa * 2**37 + 0.5).floor() / 2**37, exponent.double())
    if exclude_self:
        squares.fill_diagonal_(torch.inf)
    squares, indices = (part[:, :k] for part in squares.sort(dim=1, stable=True))
    return {"cosine": squares / 2, "euclidean": squares.sqrt(), "sqeuclidean": squares}[metric], indices


def match_balanced(features: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
    """The table with the greatest summed cosine to the base samples, once each group is centred, of those that use
    a group's samples as evenly as can be. `fastdg.match_balanced` equals it on two small domains, and wherever
    the matches are clear."""
    from scipy.optimize import linear_sum_assignment

    def assigned(base: Tensor, group: Tensor) -> Tensor:
        a, b = (_unit(features[some] - features[some].mean(0)) for some in (base, group))
        costs = [10 * use - a @ b.T for use in range(-(-len(a) // len(b)))]  # A further use costs more than any gain.
        return base.new_tensor(linear_sum_assignment(torch.cat(costs, 1).cpu().numpy())[1] % len(b))[:, None]

    return _table(labels, domains, assigned)[..., 0]


def mix_gather(
    source: Tensor,
    first: Tensor,
    second: Tensor,
    lam: float | Tensor,
    *,
    scale: float | Sequence[float] | Tensor | None = None,
    shift: float | Sequence[float] | Tensor | None = None,
) -> Tensor:
    """Rows of `source` mixed in pairs, or left alone where `second` is -1, then scaled and shifted by channel."""
    x = source if source.is_floating_point() else source.double()

    def column(values: object, dimension: int) -> Tensor:
        return torch.as_tensor(values, dtype=x.dtype, device=x.device).view(-1, *[1] * (x.dim() - 1 - dimension))

    mixed = column(lam, 0) * x[first] + (1 - column(lam, 0)) * x[second]
    mixed = torch.where(column(second, 0) < 0, x[first], mixed)
    return mixed * column(1 if scale is None else scale, 1) + column(0 if shift is None else shift, 1)


def augment(
    source: Tensor,
    index: Tensor,
    views: Tensor,
    size: int,
    *,
    second: Tensor | None = None,
    second_views: Tensor | None = None,
    lam: float | Tensor | None = None,
    mean: float | Sequence[float] = 0,
    std: float | Sequence[float] = 1,
) -> Tensor:
    """What `Augment` gives for these views, each a row of `top, left, height, width, flip, brightness, contrast,
    saturation, hue, order, grey`."""
    x = source if source.is_floating_point() else source.double()
    images = []
    for i in range(len(index)):
        image = _viewed(x[index[i]] / 255, views[i].tolist(), size)
        if second is not None and second_views is not None and second[i] >= 0:
            share = torch.as_tensor(lam, dtype=x.dtype).expand(len(index))[i]
            image = share * image + (1 - share) * _viewed(x[second[i]] / 255, second_views[i].tolist(), size)
        images.append(image)
    centre, spread = (torch.tensor(values, dtype=x.dtype, device=x.device).view(-1, 1, 1) for values in (mean, std))
    return (torch.stack(images) - centre) / spread


def _viewed(image: Tensor, view: list[float], size: int) -> Tensor:
    top, left, height, width, flip, brightness, contrast, saturation, hue, order, grey = view
    crop = image[:, int(top) : int(top + height), int(left) : int(left + width)]
    x = F.interpolate(crop[None], (size, size), mode="bilinear")[0]
    x = x.flip(2) if flip else x
    grid = (2 * torch.arange(16) + 1) * size // 32  # Contrast is about the mean of 16 x 16 evenly spread pixels.
    for change in (int(order) // 4**turn % 4 for turn in range(4)):
        if change == 0:
            x = (brightness * x).clamp(0, 1)
        elif change == 1:
            x = (contrast * x + (1 - contrast) * _grey(x)[0, grid][:, grid].mean()).clamp(0, 1)
        elif change == 2:
            x = (saturation * x + (1 - saturation) * _grey(x)).clamp(0, 1)
        elif len(x) == 3:
            x = _with_hue_turned(x, hue)
    return _grey(x).expand_as(x) if grey else x


def _grey(x: Tensor) -> Tensor:
    return x if len(x) == 1 else (0.299 * x[0] + 0.587 * x[1] + 0.114 * x[2])[None]


def _with_hue_turned(x: Tensor, turn: float) -> Tensor:
    """By way of HSV, with the hue in sixths of the wheel."""
    value, largest = x.max(0)
    chroma = value - x.amin(0)
    hues = torch.stack([2 * c + (x[(c + 1) % 3] - x[(c + 2) % 3]) / chroma.clamp(min=1e-30) for c in range(3)])
    hue = hues.gather(0, largest[None])[0] + 6 * turn
    places = torch.stack([(offset + hue) % 6 for offset in (5, 3, 1)])
    return value - chroma * torch.minimum(places, 4 - places).clamp(0, 1)
