"""Sets and intervals that hold the truth as often as was asked: split conformal prediction, on held-out domains.

A row like those in training gets the limit that the held-out errors give. Domains differ, so the less familiar a row
is, the nearer its limit comes to a cautious one. Farther out than the held-out domains lay, it grows with the distance.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg._shared._settings import check_number
from fastdg.data.dataset import DomainDataset
from fastdg.data.runtime import Runtime
from fastdg.models.classifier import Classifier
from fastdg.objectives import Objective
from fastdg.predicting.familiarity import UNLIKE, Known
from fastdg.train.held_out import domain_groups
from fastdg.train.inference import infer

MOST_ERRORS, MOST_ROWS, MOST_VALUES = 2000, 4000, 1 << 23  # that are kept; that say what is known, and their numbers
BINS, ROWS_IN_A_BIN = 8, 60  # in which a quantity's error is measured along its prediction
ROUNDING = 1e-4  # Errors are kept this much larger, so that float32 drops no row that ties with one.
MOST_WIDENING = 2  # for a row that is no farther out than some known rows are


class Coverage(NamedTuple):
    """Each is a buffer of the model, as `coverage_<name>`; those of `Known` are `known_<name>`."""

    errors: Tensor  # [2, ranks, columns], ascending and then NaN: as they were, and the cautious ones
    scales: Tensor  # [2, knots, columns]: predictions, less `origin`, and the errors' unit at each
    origin: Tensor  # [columns]
    bounds: Tensor  # [2, columns], which no interval passes
    reach: Tensor  # two distances: where limits begin to grow, and beyond which the errors hardly speak for a row
    heed: Tensor  # from 0 to 1: how much a distance within that reach counts

    def limits(self, coverage: float, names: list[str]) -> Tensor:
        """`[2, columns]`: errors that so many of the held-out ones stay within."""
        check_number("coverage", coverage, above=0, at_most=0.999)
        limits = []
        for name, errors in zip(names, self.errors.unbind(2), strict=False):
            count = int((~errors[0].isnan()).sum())
            if (rank := math.ceil((count + 1) * coverage)) > count:
                which = f" for {name!r}" if self.errors.shape[2] > 1 else ""
                raise InputError(
                    f"the model has {count} held-out answers{which}, which is too few for a coverage of {coverage}"
                )
            limits.append(errors[:, rank - 1])
        return torch.stack(limits, 1)

    def units(self, outputs: Tensor) -> Tensor:
        """Between knots it is a line, which goes on beyond an end where it rises."""
        columns = []
        for values, (knots, units) in zip((outputs - self.origin).T, self.scales.permute(2, 0, 1), strict=False):
            slopes = F.pad(units.diff() / knots.diff(), (1, 1)).nan_to_num(0, 0, 0)
            below, above = (values - knots[0]).clamp(max=0), (values - knots[-1]).clamp(min=0)
            beyond = (below * slopes[1]).clamp(min=0) + (above * slopes[-2]).clamp(min=0)
            columns.append(torch.from_numpy(np.interp(values, knots, units)) + beyond)
        return torch.stack(columns, 1)


class Answered(NamedTuple):
    """Rows, as models that had not seen them answered."""

    outputs: Tensor
    labels: Tensor
    domains: Tensor  # as the training data numbers them, or negative


def calibrate(
    model: Classifier, held: Answered, train: DomainDataset, runtime: Runtime, known_rows: DomainDataset | None = None
) -> None:
    """Give the model its sets and intervals. It knows `known_rows`, and by default the training data."""
    known, away, domains = _known_of(model, known_rows or train, Runtime(runtime.loader))
    between = F.pad(away, (0, 1)).quantile(torch.tensor([0.5, 0.9]))
    reach = torch.maximum(known.usual[[90, UNLIKE]], between).clamp(min=1)
    for prefix, part in (("coverage", _coverage_of(held, train, reach, away, domains)), ("known", known)):
        for name, tensor in zip(part._fields, part, strict=True):
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            model.register_buffer(f"{prefix}_{name}", tensor.to(runtime.device))


def _known_of(model: Classifier, data: DomainDataset, runtime: Runtime) -> tuple[Known, Tensor, Tensor]:
    """Also, for some rows, each one's distance from the other domains' rows, and its own domain."""

    def vectors_of(some: DomainDataset) -> Tensor:
        return torch.cat([batch.float().cpu() for batch in infer(Vectors(model), some, runtime)])

    rows = min(MOST_ROWS, max(200, MOST_VALUES // vectors_of(data.subset(slice(1))).shape[1]))
    data = data.subset(torch.randperm(len(data), generator=generator_for("known"))[:rows])
    vectors, away, groups = vectors_of(data), torch.zeros(len(data)), domain_groups(data)
    for group in map(data.in_domains, groups if len(groups) > 1 else ()):
        away[group] = Known.of(vectors[~group]).distances(vectors[group])
    return Known.of(vectors), away, data.domains


def _heed(errors: Tensor, held: Tensor, away: Tensor, domains: Tensor) -> Tensor:
    """Less than 1 only if, of three held-out domains or more, the farther ones were not the harder ones."""
    missed = (errors > errors.nanquantile(0.9, 0)).float().mean(1)
    shared = [one for one in domains.bincount().argsort(descending=True)[:50] if one in held and one in domains]
    if len(shared) < 3:
        return torch.ones(())
    pairs = torch.tensor([[away[domains == one].median(), missed[held == one].mean()] for one in shared])
    return ((1 + pairs.T.corrcoef()[0, 1]) / 2).nan_to_num(1)


def _coverage_of(held: Answered, train: DomainDataset, reach: Tensor, away: Tensor, domains: Tensor) -> Coverage:
    outputs = held.outputs.cpu().double().reshape(len(held.labels), -1)
    errors = train.goal.errors(outputs, held.labels)
    outputs = outputs[:, : errors.shape[1]]
    errors = errors + ROUNDING * (errors + outputs.std(0, correction=0))
    origin, bounds = outputs[0].float().double(), torch.tensor([[-math.inf], [math.inf]])
    scales = torch.ones(2, 1, len(origin))
    if train.goal.has_units:
        ordered, order = (outputs - origin).sort(0)
        bins = min(BINS, 1 + len(outputs) // ROWS_IN_A_BIN)
        pairs = torch.stack([ordered, errors.gather(0, order)]).tensor_split(bins, 1)
        scales = torch.stack([one.mean(1) for one in pairs], 1)
        scales[1] = scales[1].clamp(min=errors.mean(0) / 20 + 1e-30)
        least, most = torch.cat([one.labels.reshape(-1, len(origin)) for one in (train, held)]).aminmax(dim=0)
        bounds = bounds.where(torch.stack([least < 0, most > 0]), 0)
    coverage = Coverage(
        errors, scales.float().double(), origin, bounds, reach, _heed(errors, held.domains, away, domains)
    )
    columns = [_ranked(column, held.domains) for column in (errors / coverage.units(outputs)).T]
    return coverage._replace(errors=nn.utils.rnn.pad_sequence(columns, padding_value=math.nan).permute(2, 0, 1))


def _ranked(errors: Tensor, domains: Tensor) -> Tensor:
    """`[ranks, 2]`. A cautious error covers as much, less one standard error of that share between the domains."""
    is_known = ~errors.isnan()
    errors, order = errors[is_known].sort()
    count, kept = len(errors), min(len(errors), MOST_ERRORS)
    ranks = -(-(count + 1) * torch.arange(1, kept + 1) // (kept + 1))  # rounded up, so that fewer cover no less
    _, domains, sizes = domains[is_known][order].unique(return_inverse=True, return_counts=True)
    shares = lower = ranks.double() / count
    if len(sizes) > 1:
        cells = torch.bucketize(torch.arange(1, count + 1), ranks).clamp(max=kept - 1) * len(sizes) + domains
        covered = cells.bincount(minlength=kept * len(sizes)).view(kept, -1).cumsum(0) / sizes
        weights = sizes.double() / count
        variance = (covered - shares[:, None]).square() @ weights / (1 / weights.square().sum() - 1)
        lower = (shares - variance.sqrt()).cummax(0).values
    cautious = torch.searchsorted(lower, shares).clamp(max=kept - 1)
    return torch.stack([errors[ranks - 1], errors[ranks[cautious] - 1]], 1)


class Vectors(nn.Module):
    """What distances are measured in: the inputs where they are vectors, and otherwise the model's features."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Tensor:
        return x if _is_vectors(x) else self.model.featurizer(x).flatten(1)


class WithDistance(Vectors):
    """The model's outputs, and each row's distance in one more column."""

    def forward(self, x: Any) -> Tensor:
        known, features = known_to(self.model), self.model.featurizer(x)
        assert known is not None
        outputs = self.model.from_features(features).reshape(len(features), -1)
        return torch.column_stack([outputs, known.distances(x if _is_vectors(x) else features).to(outputs)])


def _is_vectors(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2


def known_to(model: Classifier) -> Known | None:
    if not hasattr(model, "known_usual"):
        return None
    return Known(*(model.get_buffer(f"known_{name}") for name in Known._fields))


def coverage_of(model: Classifier) -> Coverage:
    if not hasattr(model, "coverage_errors"):
        raise InputError(
            "this model has no answers from held-out domains to calibrate --coverage on; fastdg search and fastdg "
            "adapt give such a model, and so does fastdg train with --val-domains"
        )
    return Coverage(*(model.get_buffer(f"coverage_{name}").cpu().double() for name in Coverage._fields))


def _widened(limits: Tensor, stored: Coverage, usual: Tensor, distances: Tensor) -> Tensor:
    """`[rows, columns]`. The nearer half of the known rows would get no caution, and the farthest all of it."""
    caution = stored.heed * torch.searchsorted(usual[50:UNLIKE], distances.contiguous())[:, None] / (UNLIKE - 50)
    within, beyond = distances / stored.reach[:, None]
    factor = torch.maximum(within.clamp(1, MOST_WIDENING) ** stored.heed, beyond)
    return limits[0] ** (1 - caution) * limits[1] ** caution * factor[:, None]


def covering(
    model: Classifier, outputs: Tensor, distances: Tensor, coverage: float, goal: Objective, names: list[str]
) -> dict[str, list[Any]]:
    """The further columns. A set is never empty: it has the class that was chosen, and then others by probability."""
    stored, known = coverage_of(model), known_to(model)
    limits = stored.limits(coverage, names)
    limits = _widened(limits, stored, known.usual.cpu().double(), distances) if known else limits[0]
    # Far out, a model may be sure and wrong. Its answer counts as a guess with this chance, whatever its errors were.
    guess = (1 - stored.reach[1] / distances).clamp(min=0)
    least_share = (1 - (1 - coverage) / guess).clamp(min=0)[:, None]  # of the classes
    if goal.has_classes:
        logs = outputs.log_softmax(1).scatter(1, model.decide(outputs)[:, None], torch.inf)
        ordered, order = logs.sort(dim=1, descending=True, stable=True)
        sizes = ((-ordered <= limits) | (torch.arange(len(names)) < least_share * len(names))).sum(1)
        rows = zip(order.tolist(), sizes.tolist(), strict=True)
        return {"set": ["|".join(names[i] for i in row[:size]) for row, size in rows]}
    if goal.has_units:
        half = limits * stored.units(outputs)
        ends = {"low": outputs - half, "high": outputs + half}
        columns = {title: end.clamp(*stored.bounds).numpy() for title, end in ends.items()}
    else:
        is_open = (F.softplus(outputs.abs()) <= limits) | (least_share > 0.5)
        columns = {"set": np.where(is_open, "0|1", np.where(outputs > 0, "1", "0"))}
    return {
        f"{title}_{name}" if len(names) > 1 else title: values[:, place].tolist()
        for place, name in enumerate(names)
        for title, values in columns.items()
    }
