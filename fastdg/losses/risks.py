"""IRM's and V-REx's penalties. Each is a function of the domains' means of one value a sample."""

from typing import Literal

import torch
from torch import Tensor

from fastdg._shared import _checks, _ranks
from fastdg.losses import _domains
from fastdg.losses._fused import Gradients, fused_loss, own_share
from fastdg.losses._slopes import SLOPES
from fastdg.losses._torch.coral import domain_sums


def irm_penalty(
    outputs: Tensor,
    labels: Tensor,
    domains: Tensor,
    *,
    unbiased: bool | Literal["pairs"] = False,
    objective: str = "classification",
    num_domains: int | None = None,
    group: "_ranks.Group | None" = None,
) -> Tensor:
    """IRMv1: the mean over domains of the squared slope of the domain's mean loss in a scale on the outputs.

    It is in closed form, with no second backward pass. `unbiased=True` multiplies the slopes of a domain's even-placed
    and odd-placed samples, as DomainBed and WILDS do, and `"pairs"` takes the mean product over all its pairs of
    different samples. Both leave out a domain of one sample. `objective` is one of:

    - `"classification"`: logits `[N, C]`, and labels in `range(C)`;
    - `"regression"`: outputs and labels `[N]` or `[N, K]`;
    - `"multilabel"`: logits and labels `[N]` or `[N, K]`, with NaN for an unknown label;
    - `"tokens"`: logits `[N, T, C]`, and labels `[N, T]` with -100 for none.

    >>> irm_penalty(torch.tensor([[2.0, 0.0]]), torch.tensor([0]), torch.tensor([0]))  # (2 sigmoid(-2))^2
    tensor(0.0568)
    """
    _checks.one_of("objective", objective, tuple(SLOPES))
    if unbiased not in (False, True, "pairs"):
        raise ValueError(f"unbiased must be False, True or 'pairs', got {unbiased!r}")
    _checks.optional_count("num_domains", num_domains)
    slopes = SLOPES[objective](outputs, labels)
    domains = _checks.ids("domains", domains, slopes)
    product = "pairs" if unbiased == "pairs" else "halves" if unbiased else None
    return _penalty(slopes, domains, num_domains, False, _ranks.name_of(group), _ranks.sizes_of(group, slopes), product)


def vrex_penalty(
    losses: Tensor, domains: Tensor, *, num_domains: int | None = None, group: "_ranks.Group | None" = None
) -> Tensor:
    """The population variance of the domains' means of `losses` `[N]`, over the domains that are in the batch.

    >>> vrex_penalty(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 0, 1]))
    tensor(4.)
    """
    losses = _checks.floats("losses", losses, "N")
    domains = _checks.ids("domains", domains, losses)
    _checks.optional_count("num_domains", num_domains)
    return _penalty(losses, domains, num_domains, True, _ranks.name_of(group), _ranks.sizes_of(group, losses))


def _sizes(ids: Tensor, count: int) -> Tensor:
    return ids.new_zeros(count).index_add_(0, ids, torch.ones_like(ids))  # `bincount` would wait for a GPU.


def _sums(values: Tensor, ids: Tensor, sizes: Tensor) -> Tensor:
    """Of each domain's `values`, in float64."""
    with torch.autocast(values.device.type, enabled=False):
        if len(sizes) <= _domains.FEW:
            return domain_sums(values[:, None], _domains.members(ids, len(sizes)))[:, 0]
        ordered = values[ids.argsort(stable=True)].double()
        return torch.segment_reduce(ordered, "sum", lengths=sizes, unsafe=True, initial=0)


# Each of these gives a penalty, and its derivative in each value.


def _squared_means(values: Tensor, ids: Tensor, sizes: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
    sums = _sums(values, ids, sizes)
    present, sizes = sizes > 0, sizes.clamp(min=1)
    means = sums / sizes
    total = present.sum().clamp(min=1)
    gaps = (means - means.sum() / total) * present if centred else means
    return gaps.square().sum() / total, (2 * gaps / (total * sizes))[ids]


def _product_of_halves(values: Tensor, ids: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    places = torch.empty_like(ids).scatter_(0, ids.argsort(stable=True), torch.arange(len(ids), device=ids.device))
    halves = 2 * ids + (places - (sizes.cumsum(0) - sizes)[ids]) % 2
    counts = _sizes(halves, 2 * len(sizes))
    sums = _sums(values, halves, counts).view(-1, 2)
    pairs = counts.view(-1, 2).prod(1, keepdim=True) * (sizes > 1).sum()
    others = sums.flip(1) * (pairs > 0) / pairs.clamp(min=1)
    return (sums * others).sum() / 2, others.flatten()[halves]


def _product_of_pairs(values: Tensor, ids: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    pairs = sizes * (sizes - 1) * (sizes > 1).sum()
    others = (_sums(values, ids, sizes)[ids] - values) / pairs.clamp(min=1)[ids]
    return (values * others).sum(), 2 * others


def _compute(
    values: Tensor,
    need_grad: bool,
    domains: Tensor,
    num_domains: int | None,
    centred: bool,
    group: str | None,
    rank_sizes: list[int] | None = None,
    product: str | None = None,
) -> tuple[Tensor, Gradients]:
    """The mean over domains of their squared means, taken from the mean of those if `centred`. A `product` of "halves"
    or of "pairs" takes the square's place."""
    dtype, shares = torch.promote_types(values.dtype, torch.float32), None
    if group is not None:
        shares = _ranks.Shares(values, _ranks.named(group), rank_sizes)
        values, domains = shares.in_order(values), shares.in_order(domains)
    ids, count = _domains.positions(domains, num_domains)
    sizes = _sizes(ids, count)
    if product is None:
        loss, grad = _squared_means(values, ids, sizes, centred)
    else:
        loss, grad = (_product_of_pairs if product == "pairs" else _product_of_halves)(values, ids, sizes)
    loss, grad = loss.to(dtype), grad.to(dtype)
    return loss, grad if shares is None else own_share(grad, shares, of_whole=True)


_penalty = fused_loss(
    "risk_penalty",
    _compute,
    "Tensor domains, SymInt? num_domains, bool centred, str? group, SymInt[]? rank_sizes=None, str? product=None",
)
