"""What the model will score on the new data, and the held-out errors that its sets and intervals are made from."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdg.adapting.rehearsal import AS_IT_IS, Case
from fastdg.adapting.source import Source
from fastdg.adapting.steps import Rows, corrected_by
from fastdg.learners.calibration import errors_of
from fastdg.objectives import CLASSIFICATION, LIMITS, OBJECTIVES
from fastdg.tuning.rules import EXPECTATION_LEVEL, next_value

FOLDS, FEWEST_LABELS, ENOUGH_LABELS = 5, 10, 100  # to say anything of the score; to calibrate sets and intervals
Z = 1.28  # of an 80% interval
TRUST = 0.6  # of the change in accuracy that sureness foretells, the share that is believed
CAVEAT = "No estimate without labels can see a change in what the inputs mean."


class Answers(NamedTuple):
    """For rows whose labels had no say in them."""

    source: Source
    outputs: Tensor
    labels: Tensor

    def score(self, metric: str) -> float | None:
        source, (outputs, labels) = self.source, self.in_own_units()
        if source.objective == "classification":
            outputs = CLASSIFICATION.predictions(outputs, labels, True, source.model.decide(outputs))
        return OBJECTIVES[source.objective].score(metric, outputs, labels)

    def in_own_units(self) -> tuple[Tensor, Tensor]:
        if self.source.objective != "regression":
            return self.outputs, self.labels
        return self.source.in_own_units(self.outputs), self.source.in_own_units(self.labels)


def on_own_labels(source: Source, rows: Rows, steps: Sequence[str]) -> Answers | None:
    """The new data's labels, each answered by an adaptation that was not shown it."""
    if len(rows.labelled) < FEWEST_LABELS:
        return None
    folds, outputs = torch.arange(len(rows.labelled)) % FOLDS, torch.empty(len(rows.labelled), rows.outputs.shape[1])
    for fold in range(FOLDS):
        others = rows._replace(labelled=rows.labelled[folds != fold], labels=rows.labels[folds != fold])
        outputs[folds == fold] = corrected_by(steps, source, others).outputs(
            source, rows.at(rows.labelled[folds == fold])
        )
    return Answers(source, outputs, rows.labels)


def held_out_errors(cases: Sequence[Case], steps: Sequence[str], own: Answers | None) -> tuple[Tensor, str]:
    """And what they are of. Each held-out domain counts alike."""
    if own is not None and len(own.labels) >= ENOUGH_LABELS:
        return errors_of(*own.in_own_units(), own.source.objective), "the new data's labels"
    each = [
        Answers(case.source, case.outputs(steps), case.scored.labels).in_own_units()
        for case in cases
        if case.kind == AS_IT_IS
    ]
    most = min(500, max(len(labels) for _, labels in each))
    evened = ([part[torch.arange(most) % len(part)] for part in pair] for pair in each)
    outputs, labels = (torch.cat(parts) for parts in zip(*evened, strict=True))
    return errors_of(outputs, labels, cases[0].source.objective), "held-out training domains"


def estimate_of(
    cases: Sequence[Case], steps: Sequence[str], metric: str, source: Source, new: Rows, own: Answers | None
) -> dict[str, Any]:
    """From the held-out domains, moved by how sure the model is of the new data, and then by any labels there."""
    scored = (
        (case, Answers(case.source, case.outputs(steps), case.scored.labels).score(metric))
        for case in cases
        if case.kind == AS_IT_IS
    )
    by_domain: dict[int, tuple[Case, list[float]]] = {}
    for case, score in scored:
        if score is not None:
            by_domain.setdefault(case.domain, (case, []))[1].append(score)
    if not by_domain:
        return {
            "metric": metric,
            "value": None,
            "low": None,
            "high": None,
            "level": EXPECTATION_LEVEL,
            "caveat": CAVEAT,
        }
    firsts, scores = (
        [case for case, _ in by_domain.values()],
        [statistics.fmean(some) for _, some in by_domain.values()],
    )
    value = statistics.fmean(scores)
    low, high = next_value(scores, metric) if len(scores) > 1 else (value, value)
    if metric == "accuracy":
        value += (move := _move_by_sureness(firsts, source, new))
        low, high = low + min(move, 0), high + max(move, 0)
    # Domains may agree by luck, or be only one, so it is never narrower than the choice of samples makes it.
    first, fewer = firsts[0], max(1, len(firsts[0].scored.points) / len(new.points)) ** 0.5
    error = _error_of(Answers(first.source, first.outputs(steps), first.scored.labels), metric)
    noise = Z * error * fewer if math.isfinite(error) else 0.0
    low, high = min(low, value - noise), max(high, value + noise)
    if own is not None and (measured := own.score(metric)) is not None:
        value, low, high = _with_labels(value, (high - low) / (2 * Z), measured, _error_of(own, metric))
    least, most = LIMITS.get(metric, (0, 1))
    value, low, high = (min(max(one, least), most) for one in (value, low, high))
    return {"metric": metric, "value": value, "low": low, "high": high, "level": EXPECTATION_LEVEL, "caveat": CAVEAT}


def _move_by_sureness(cases: Sequence[Case], source: Source, new: Rows) -> float:
    """ATC (Garg and others, arXiv 2201.04234): the share above the sureness that as many exceeded as were right."""
    right = statistics.fmean(
        float((case.source.model.decide(case.scored.outputs) == case.scored.labels).float().mean()) for case in cases
    )
    evened = torch.cat([_sureness(case.source, case.scored).quantile(torch.linspace(0, 1, 200)) for case in cases])
    return TRUST * (float((_sureness(source, new) > evened.quantile(1 - right)).float().mean()) - right)


def _sureness(source: Source, rows: Rows) -> Tensor:
    """The first class's lead, against what is usual in training, so that models of any temperature compare."""
    lead, usual = (-one.topk(2).values.diff()[:, 0] for one in (rows.outputs, source.outputs_of(source.vectors)))
    return lead / usual.median().clamp(min=1e-6)


def _error_of(own: Answers, metric: str) -> float:
    generator, count = torch.Generator().manual_seed(0), len(own.labels)
    picks = (torch.randint(count, (count,), generator=generator) for _ in range(50))
    values = [
        v
        for some in picks
        if (v := own._replace(outputs=own.outputs[some], labels=own.labels[some]).score(metric)) is not None
    ]
    spread = statistics.stdev(values) if len(values) > 1 else math.inf
    return spread if metric in LIMITS else max(spread, 1 / count)  # All of a few may be right by luck.


def _with_labels(value: float, spread: float, measured: float, error: float) -> tuple[float, float, float]:
    """Each counts by its precision. Labels that contradict the held-out domains show those to be no guide."""
    spread = max(spread, abs(measured - value) - error, 1e-12)
    share = spread**2 / (spread**2 + error**2)
    value, half = value + share * (measured - value), Z * spread * math.sqrt(1 - share)
    return value, value - half, value + half
