"""Linear models in closed form or by L-BFGS: shrunk discriminants, and regularised fits of an objective's own loss."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg._shared._optimizers import LBFGS
from fastdg._shared._random import generator_for
from fastdg.models.table import Pieces, knots_of
from fastdg.objectives import Objective

SHRINKAGES = (0.2, 0.05, 0.6)  # of a covariance towards a multiple of the identity; the first is the usual one
PENALTIES = (0.1, 0.02, 0.004)  # on the squared weights, for features of unit size; each fit starts from the last
ITERATIONS = 12
WIDEST_EXACT, DIRECTIONS = 2048, 512  # Of a wider covariance, only this many principal axes are found.
RANDOM_FEATURES, RIDGES = 256, (1.0, 0.1, 0.01, 0.001)

Head = tuple[Tensor, Tensor]  # weight [outputs, width] and bias [outputs]


def candidates(x: Tensor, targets: Tensor, outputs: int, objective: Objective) -> list[Head]:
    """For centred features of unit size."""
    discriminants = _discriminants(x, targets, outputs) if objective.has_classes else ()
    return [*discriminants, *regularised(x, targets, outputs, objective.total)]


def _discriminants(x: Tensor, labels: Tensor, classes: int) -> Iterator[Head]:
    counts = labels.bincount(minlength=classes)
    means = x.new_zeros(classes, x.shape[1]).index_add_(0, labels, x) / counts.clamp(min=1)[:, None]
    within = x - means[labels]
    variances, directions = _principal_axes(within)
    average = within.square().mean().clamp(min=1e-6)
    along = means @ directions
    for shrinkage in SHRINKAGES:
        floor = shrinkage * average  # It is all the variance that there is outside `directions`.
        weight = (along / ((1 - shrinkage) * variances + floor)) @ directions.T + (means - along @ directions.T) / floor
        yield weight, (counts.clamp(min=1e-3) / len(x)).log() - (weight * means).sum(1) / 2


def _principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """In float64, since float32 may fail to converge on the many equal eigenvalues of sparse inputs."""
    if x.shape[1] <= min(len(x), WIDEST_EXACT):
        variances, directions = torch.linalg.eigh((x.T @ x).double() / len(x))
        return variances.clamp(min=0).float(), directions.float()
    if len(x) <= WIDEST_EXACT:
        squares, weights = torch.linalg.eigh((x @ x.T).double())
        kept = squares > 1e-5 * squares[-1].clamp(min=1e-20)
        return (squares[kept] / len(x)).float(), x.T @ (weights[:, kept] / squares[kept].sqrt()).float()
    _, sizes, directions = torch.svd_lowrank(x, min(DIRECTIONS, len(x)), niter=1)
    return sizes.square() / len(x), directions


def regularised(
    x: Tensor,
    targets: Tensor,
    outputs: int,
    total: Callable[[Tensor, Tensor], Tensor],
    penalties: Sequence[float] = PENALTIES,
    iterations: int = ITERATIONS,
) -> Iterator[Head]:
    weight, bias = x.new_zeros(outputs, x.shape[1], requires_grad=True), x.new_zeros(outputs, requires_grad=True)
    for penalty in penalties:
        solver = LBFGS([weight, bias], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe")

        def loss(solver: LBFGS = solver, penalty: float = penalty) -> Tensor:
            solver.zero_grad()
            value = total(F.linear(x, weight, bias), targets) / len(x) + penalty / 2 * weight.square().sum()
            value.backward()
            return value

        solver.step(loss)
        yield weight.detach().clone(), bias.detach().clone()


def gain_of_curves(x: Tensor, targets: Tensor, folds: Sequence[tuple[Tensor, Tensor]], by_pieces: bool) -> float:
    """The share of a linear fit's error in new domains that curved features save. `targets` is `[n, outputs]`.

    They are random ReLUs of `x`, or else each number's pieces.
    """
    x = ((x - x.mean(0)) / x.std(0, correction=0).clamp(min=1e-12)).clamp(-5, 5).double()
    weights = torch.randn(x.shape[1] + 1, RANDOM_FEATURES, generator=generator_for("curved"), dtype=x.dtype)
    if by_pieces:
        hidden = Pieces(knots_of(x))(x.float())[:, x.shape[1] :].double()
    else:
        hidden = (x @ weights[1:] / x.shape[1] ** 0.5 + weights[0] / 2).relu()

    def error(inputs: Tensor) -> float:
        totals = torch.zeros(len(RIDGES), dtype=x.dtype)
        for train, held in folds:
            known, answers = inputs[train], targets[train].double()
            centred = known - known.mean(0)
            new, wanted = inputs[held] - known.mean(0), (answers - answers.mean(0)) / len(known)
            if centred.shape[1] > len(known):  # The same ridge regression, by the smaller matrix.
                products, new = centred @ centred.T / len(known), new @ centred.T
            else:
                products, wanted = centred.T @ centred / len(known), centred.T @ wanted
            for place, ridge in enumerate(RIDGES):
                factor = torch.linalg.cholesky(products + ridge * torch.eye(len(products)))
                guesses = new @ torch.cholesky_solve(wanted, factor) + answers.mean(0)
                totals[place] += (guesses - targets[held]).square().sum()
        return float(totals.min())

    return 1 - error(torch.cat([x, hidden], 1)) / (error(x) or 1.0)
