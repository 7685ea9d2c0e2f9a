"""The steps that may adapt a model. Each makes a `Correction`, which is linear and so keeps none of the new rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg import neighbours
from fastdg._shared._optimizers import LBFGS
from fastdg._shared._random import generator_for
from fastdg.adapting.source import Source

LABELS = "labels"
NEIGHBOURS, HOPS, KEPT = 10, 3, 0.2  # of smoothing; the last is the share of a row's own answer
# How many new rows it takes to count as much as training does: for a class's mean, and for a covariance.
ROWS_FOR_A_MEAN, ROWS_FOR_A_COVARIANCE = 5, 500
ROWS_FOR_A_DOMAIN = 20  # the same, for the whole domain's moments and shares
SHRINKAGE, MIX = 0.3, 0.7  # of a covariance; the new discriminant's share of the outputs
SCALES = [2 ** (power / 2) for power in range(-10, 3)]
# The prior variance of what labels may change: in a standardised target, in a flag's logit and in a class's.
FREE_IN_UNITS, FREE_IN_FLAGS, FREE_IN_CLASSES = 0.3, 3.0, 4.0
FEWEST_CLASSES = 0.6  # of training's effective number, that the answers must spread over
FEWEST_ROWS = 100  # to find clusters in
TO_LABEL = 200


class Rows(NamedTuple):
    vectors: Tensor  # as the model's second half takes them
    points: Tensor
    outputs: Tensor  # of the model as it was
    labelled: Tensor  # places among the rows
    labels: Tensor  # of those

    @staticmethod
    def of(source: Source, vectors: Tensor, labelled: Tensor, labels: Tensor) -> "Rows":
        return Rows(vectors, source.points_of(vectors), source.outputs_of(vectors), labelled, labels)

    def at(self, rows: Tensor) -> "Rows":
        """They keep their labels only if all have one."""
        known = rows if len(self.labelled) == len(self.points) else rows[:0]
        return Rows(
            self.vectors[rows], self.points[rows], self.outputs[rows], torch.arange(len(known)), self.labels[known]
        )


class Correction(NamedTuple):
    """`factor * model(vectors * alignment[0] + alignment[1]) + points @ weight.T + bias`."""

    weight: Tensor
    bias: Tensor
    factor: float = 1.0
    alignment: Tensor | None = None

    def outputs(self, source: Source, rows: Rows) -> Tensor:
        own = rows.outputs
        if self.alignment is not None:
            own = source.outputs_of(rows.vectors * self.alignment[0] + self.alignment[1])
        return self.factor * own + F.linear(rows.points, self.weight, self.bias)


def _aligned(source: Source, rows: Rows, before: Correction, spreads: bool) -> Correction:
    """Few rows say little of their domain's moments, so they move the vectors only part of the way."""
    trust = len(rows.vectors) / (len(rows.vectors) + ROWS_FOR_A_DOMAIN)
    (ours, our_mean), (theirs, their_mean) = (
        torch.std_mean(x, 0, correction=0) for x in (source.vectors, rows.vectors)
    )
    varies = (ours > 0) & (theirs > 0) & spreads
    scale = torch.where(varies, (ours / theirs).clamp(0.25, 4) ** trust, 1.0)
    return before._replace(alignment=torch.stack([scale, their_mean.lerp(our_mean, trust) - scale * their_mean]))


def _refitted(source: Source, rows: Rows, before: Correction, slopes: bool = True) -> Correction:
    """What the labels add to the outputs, under a Gaussian prior. The more there are, the less that holds them back."""
    if not len(rows.labelled):
        return before
    centre = rows.points.mean(0)
    unit = (rows.points - centre).square().sum(1).mean().sqrt().clamp(min=1e-6) if len(rows.points) > 1 else 1.0
    known = rows.at(rows.labelled)
    x, outputs = F.pad((known.points - centre) * (slopes / unit), (0, 1), value=0.5), before.outputs(source, known)
    change = torch.zeros(outputs.shape[1], x.shape[1], requires_grad=True)
    doubt = torch.zeros((), requires_grad=True)  # of the outputs as they were
    solver, goal = LBFGS([change, doubt], max_iter=30, line_search_fn="strong_wolfe"), source.goal
    noise = 2 * float((outputs - rows.labels).var(correction=0).clamp(0.02, 4)) if goal.has_units else 1.0

    freedom = FREE_IN_UNITS if goal.has_units else FREE_IN_FLAGS if goal.has_flags else FREE_IN_CLASSES

    @torch.enable_grad()
    def loss() -> Tensor:
        solver.zero_grad()
        fit = goal.losses((1 - doubt) * outputs + x @ change.T, rows.labels).sum() / noise
        total = (fit + change.square().sum() / (2 * freedom) + 10 * doubt.square()) / len(x)
        total.backward()
        return total

    solver.step(loss)
    kept, weight = 1 - float(doubt.detach()), change.detach()[:, :-1] / unit
    bias = kept * before.bias + 0.5 * change.detach()[:, -1] - weight @ centre
    return before._replace(factor=kept * before.factor, weight=kept * before.weight + weight, bias=bias)


def _self_trained(source: Source, rows: Rows, before: Correction, rounds: int) -> Correction:
    """Each row takes its neighbours' answers, and a discriminant is fitted to those. Later rounds start from that."""
    centred = rows.points - rows.points.mean(0)
    near = neighbours(centred, centred, min(NEIGHBOURS, len(centred) // 20), exclude_self=True)[1]
    first = outputs = before.outputs(source, rows)
    for _ in range(rounds):
        shares = own = _with_labels(outputs.softmax(1), rows)
        for _ in range(HOPS):
            shares = _with_labels(KEPT * own + (1 - KEPT) * shares[near].mean(1), rows)
        weight, bias = _discriminant(source, rows.points, shares)
        outputs = (1 - MIX) * first + MIX * F.linear(rows.points, weight, bias)
    factor, weight, bias = (1 - MIX) * before.factor, before.weight.lerp(weight, MIX), before.bias.lerp(bias, MIX)
    return before._replace(factor=factor, weight=weight, bias=bias)


def _lacks_clusters(source: Source, rows: Rows) -> str | None:
    """Among the rows of one class, a cluster of mistakes would pass for another class, and grow."""
    if len(rows.points) < FEWEST_ROWS:
        return "the new rows are too few"
    answered = rows.outputs.argmax(1).bincount() / len(rows.points)
    now, before = (torch.special.entr(shares).sum().exp() for shares in (answered, source.shares))
    return "the new data seems to lack many of the classes" if now < FEWEST_CLASSES * before else None


def _with_labels(shares: Tensor, rows: Rows) -> Tensor:
    return shares.index_put((rows.labelled,), F.one_hot(rows.labels.long(), shares.shape[1]).float())


def _discriminant(source: Source, points: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Where the new rows are few, it leans on training's classes, moved as the new data has moved."""
    (old_means, old_covariance), count = source.classes, len(points)
    moved = old_means + (points - shares @ old_means).sum(0) / (count + ROWS_FOR_A_DOMAIN)
    means = (shares.T @ points + ROWS_FOR_A_MEAN * moved) / (shares.sum(0) + ROWS_FOR_A_MEAN)[:, None]
    within = points - shares @ means
    covariance = old_covariance.lerp(within.T @ within / count, count / (count + ROWS_FOR_A_COVARIANCE))
    floor = SHRINKAGE * covariance.diagonal().mean().clamp(min=1e-6) * torch.eye(len(covariance))
    weight = torch.cholesky_solve(means.T, torch.linalg.cholesky((1 - SHRINKAGE) * covariance + floor)).T
    bias, prior = -(weight * means).sum(1) / 2, F.normalize(shares.sum(0) + ROWS_FOR_A_MEAN, 1, 0).log()
    scores, classes = F.linear(points, weight, bias), shares.argmax(1)
    scale = min(SCALES, key=lambda scale: float(F.cross_entropy(scale * scores + prior, classes)))
    return scale * weight, scale * bias + prior


def _reweighted(source: Source, rows: Rows, before: Correction) -> Correction:
    """The classes' shares by expectation maximisation (Saerens, Latinne and Decaestecker, 2002)."""
    outputs, change = before.outputs(source, rows), torch.zeros_like(before.bias)
    for _ in range(10):
        counts = _with_labels((outputs + change).softmax(1), rows).sum(0) + ROWS_FOR_A_DOMAIN * source.shares
        change = (counts / counts.sum() / source.shares).log()
    return before._replace(bias=before.bias + change)


class Remedy(NamedTuple):
    make: Callable[[Source, Rows, Correction], Correction]
    about: str
    needs_classes: bool = False
    needs_labels: bool = False
    in_place_of: str | None = None  # It is not tried once that one is applied.
    unsuited: Callable[[Source, Rows], str | None] = lambda source, rows: None  # why it is not for these rows


STEPS = {
    "centring": Remedy(partial(_aligned, spreads=False), "moves each feature's mean to training's"),
    "standardising": Remedy(partial(_aligned, spreads=True), "moves each feature's mean and spread to training's"),
    LABELS: Remedy(_refitted, "refits the outputs to the new labels", needs_labels=True),
    "level": Remedy(
        partial(_refitted, slopes=False),
        "refits only the outputs' level and scale to the new labels",
        needs_labels=True,
        in_place_of=LABELS,
    ),
    "self-training": Remedy(
        partial(_self_trained, rounds=2),
        "smooths, and learns from its own answers, twice",
        needs_classes=True,
        unsuited=_lacks_clusters,
    ),
    "smoothing": Remedy(
        partial(_self_trained, rounds=1),
        "gives each row its neighbours' answers",
        needs_classes=True,
        in_place_of="self-training",
        unsuited=_lacks_clusters,
    ),
    "shares": Remedy(_reweighted, "corrects for the classes' new shares", needs_classes=True),
}


def corrected_by(
    steps: Sequence[str], source: Source, rows: Rows, known: dict[tuple[str, ...], Correction] | None = None
) -> Correction:
    """`known` keeps what each sequence of steps made of these rows."""
    known, outputs = {} if known is None else known, rows.outputs.shape[1]
    correction = Correction(torch.zeros(outputs, rows.points.shape[1]), torch.zeros(outputs))
    for count, name in enumerate(steps, 1):
        if (key := tuple(steps[:count])) not in known:
            step = STEPS[name]
            known[key] = correction if step.unsuited(source, rows) else step.make(source, rows, correction)
        correction = known[key]
    return correction


def worth_labelling(rows: Rows) -> Tensor:
    """Places of unlabelled rows, the best first. Each stands for the most rows that none before it does."""
    open_rows = torch.ones(len(rows.points), dtype=torch.bool).index_fill(0, rows.labelled, False).nonzero()[:, 0]
    some = open_rows[torch.randperm(len(open_rows), generator=generator_for("to label"))[:2000]]
    directions = F.normalize(rows.points - rows.points.mean(0), dim=1)
    likeness, chosen = directions[some] @ directions[some].T, list[int]()
    covered = F.pad(directions[some] @ directions[rows.labelled[:2000]].T, (0, 1)).amax(1)
    gains = (likeness - covered).clamp(min=0).sum(1).double()
    for _ in range(min(TO_LABEL, len(some))):
        chosen.append(best := int(gains.argmax()))
        nearer = likeness[best] > covered  # Only these rows' shares of the gains change.
        before, now = covered[nearer, None], likeness[best, nearer, None]
        gains -= (likeness[nearer].clamp(before, now) - before).sum(0)
        gains[best], covered[nearer] = -torch.inf, now[:, 0]
    return some[chosen]
