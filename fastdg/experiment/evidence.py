"""`evidence.json`: how far to trust a run's model, and where it fails.

It is of the test data or, without any, of the validation data. Every interval is a 95% one, for the choice of samples.
"""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from fastdg._shared._random import generator_for
from fastdg.data import DomainDataset
from fastdg.data.previews import holds_pictures, name_of, picture_of
from fastdg.encoding.kinds import Encoded
from fastdg.objectives import LIMITS, merit
from fastdg.train.evaluation import Observed

GROUPS, MISTAKES, BINS, RESAMPLES = 10, 12, 10, 100
LARGEST_RESAMPLE = 500
Z = 1.96

Entry = dict[str, Any]


def evidence_of(seen: Observed, split: str, scores: Entry, task: Encoded) -> Entry:
    inputs = seen.data.with_inputs_of(task.prepared)  # as they were before any frozen backbone
    metric = seen.data.goal.metrics[0]
    return {
        "split": split,
        "objective": seen.data.objective,
        "metric": metric,
        "overall": _with_interval(seen, torch.arange(len(seen.data)), scores[metric]),
        "worst_groups": _worst_pairs(seen) if seen.data.goal.has_classes else _worst_domains(seen, scores),
        "calibration_error": scores.get("calibration_error"),
        "calibration": _calibration(seen),
        "mistakes": _mistakes(seen, inputs, task.encoder.of_inputs().pixel_max),
    }


def wilson(share: float, samples: int) -> tuple[float, float]:
    """The score interval for a share, which stays honest at none and at all of a few samples."""
    right = round(share * samples)
    centre = (right + Z**2 / 2) / (samples + Z**2)
    half = Z * math.sqrt(right * (samples - right) / samples + Z**2 / 4) / (samples + Z**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def _with_interval(seen: Observed, samples: Tensor, value: float | None) -> Entry:
    low: float | None = None
    high: float | None = None
    if value is not None and seen.data.goal.has_classes:
        low, high = wilson(value, len(samples))
    elif value is not None and (error := standard_error(seen, samples, seen.data.goal.metrics[0])):
        least, most = LIMITS.get(seen.data.goal.metrics[0], (0, 1))
        low, high = max(value - Z * error, least), min(value + Z * error, most)
    return {"samples": len(samples), "value": value, "low": low, "high": high}


def standard_error(seen: Observed, samples: Tensor, metric: str) -> float | None:
    """By the bootstrap. Resamples of a large set are small ones, whose spread is then scaled to its size."""
    objective, size = seen.data.goal, min(len(samples), LARGEST_RESAMPLE)
    picks = samples[torch.randint(len(samples), (RESAMPLES, size), generator=generator_for("evidence"))]
    values = (objective.score(metric, seen.predictions[some], seen.data.labels[some]) for some in picks)
    known = [value for value in values if value is not None]
    return statistics.stdev(known) * math.sqrt(size / len(samples)) if len(known) > 1 else None


def _worst_pairs(seen: Observed) -> list[Entry]:
    """Of class and domain. Among equals, the larger group is the better evidence and comes first."""
    data, width = seen.data, len(seen.data.domain_names)
    groups, members, sizes = data.groups().unique(return_inverse=True, return_counts=True)
    right = members.bincount((seen.predictions[:, 0] == data.labels).double())
    by_size = sizes.argsort(descending=True, stable=True)
    worst = by_size[(right / sizes)[by_size].argsort(stable=True)][:GROUPS].tolist()
    return [
        {"class": data.classes[groups[i] // width], "domain": data.domain_names[groups[i] % width]}
        | _with_interval(seen, (members == i).nonzero()[:, 0], float(right[i] / sizes[i]))
        for i in worst
    ]


def _worst_domains(seen: Observed, scores: Entry) -> list[Entry]:
    metric = seen.data.goal.metrics[0]
    known = [(name, own[metric]) for name, own in scores["domains"].items() if own[metric] is not None]
    return [
        {"class": None, "domain": name} | _with_interval(seen, seen.data.in_domains([name]).nonzero()[:, 0], value)
        for name, value in sorted(known, key=lambda pair: merit(metric, pair[1]))[:GROUPS]
    ]


def _claims(seen: Observed) -> tuple[Tensor, Tensor]:
    """`[n, k]` each: what the model said, and what was so (NaN if unknown). Of a classifier, that it is right."""
    predictions, labels = seen.predictions.double(), seen.data.labels
    if seen.data.goal.has_classes:
        return predictions[:, 1:2], (predictions[:, 0] == labels).double()[:, None]
    return seen.data.goal.answers(predictions), labels.double().reshape(predictions.shape)


def _calibration(seen: Observed) -> list[Entry]:
    """Bins of equal size, by what was predicted. A regression's are of its first target."""
    if seen.data.goal.has_positions:
        return []
    said, true = (column[:, :1] if seen.data.goal.has_units else column for column in _claims(seen))
    known = said.isfinite() & ~true.isnan()
    said, order = said[known].sort(stable=True)
    bins = zip(said.tensor_split(BINS), true[known][order].tensor_split(BINS), strict=True)
    return [{"predicted": float(a.mean()), "observed": float(b.mean()), "samples": len(a)} for a, b in bins if len(a)]


def _mistakes(seen: Observed, inputs: DomainDataset, pixel_max: float | None) -> list[Entry]:
    """The wrong answers that the model was surest of, or a regression's largest errors."""
    data = seen.data
    if data.goal.has_positions:
        return []
    said, true = _claims(seen)
    errors = (said - true).abs().nan_to_num(nan=0.0)
    if seen.data.goal.has_classes:
        errors *= (true == 0) & (seen.predictions[:, :1] >= 0)
    elif data.goal.has_flags:
        errors *= errors > 0.5
    sizes, outputs = errors.max(1)
    pictures = holds_pictures(inputs)

    def describe(sample: int, output: int) -> Entry:
        answer = float(said[sample, output])
        if data.goal.has_classes:
            guess = data.classes[int(seen.predictions[sample, 0])]
            return {"label": data.classes[data.labels[sample]], "predicted": guess, "confidence": answer}
        return {"output": data.classes[output], "label": float(true[sample, output]), "predicted": answer}

    return [
        {
            "input": name_of(inputs, sample),
            "picture": picture_of(inputs, sample, pixel_max) if pictures else None,
            "domain": data.domain_names[data.domains[sample]],
            **describe(sample, int(outputs[sample])),
        }
        for sample in sizes.argsort(descending=True, stable=True)[:MISTAKES].tolist()
        if sizes[sample] > 0
    ]
