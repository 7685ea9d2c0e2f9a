"""What the model will score on the new data, and the held-out answers that its sets and intervals are made from."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg.adapting.rehearsal import AS_IT_IS, Answers, Case
from fastdg.adapting.source import Source
from fastdg.adapting.steps import TO_LABEL, Rows, corrected_by
from fastdg.objectives import LIMITS
from fastdg.predicting.coverage import Answered
from fastdg.tuning.rules import EXPECTATION_LEVEL, next_value

FOLDS, FEWEST_LABELS, ENOUGH_LABELS = 5, 10, 100  # to say anything of the score; to calibrate sets and intervals
Z = 1.28  # of an 80% interval
TRUST = 0.6  # of the change in accuracy that sureness foretells, the share that is believed
CAVEAT = "No estimate without labels can see a change in what the inputs mean."


class OwnLabels(NamedTuple):
    """Labels that were chosen to stand for different rows lie far apart, so holding one out is too hard a test. The
    other rows lie nearer to a label than that, and so fare partly as the labelled rows themselves do.
    """

    held_out: Answers  # each by an adaptation that was not shown it
    fitted: Answers  # by the one that was shown them all
    nearest: Tensor  # for each new row, the label that stands for it
    nearness: float  # 0 where rows are as far from the labels as those are from each other, and 1 where they coincide

    def score(self, metric: str) -> tuple[float, float] | None:
        """And its standard error."""
        count, parts = len(self.fitted.labels), (self.held_out, self.fitted.at(self.nearest))
        far, near = ((one.score(metric), _error_of(one, metric, count)) for one in parts)
        if far[0] is None or near[0] is None or not math.isfinite(far[1] + near[1]):
            return None
        return far[0] + self.nearness * (near[0] - far[0]), far[1] + self.nearness * (near[1] - far[1])

    def losses(self) -> Tensor:
        return self.held_out.losses().lerp(self.fitted.losses(), self.nearness)


def on_own_labels(source: Source, rows: Rows, steps: Sequence[str]) -> OwnLabels | None:
    """The labelled rows come first."""
    if (count := len(rows.labelled)) < FEWEST_LABELS:
        return None
    folds, known = torch.arange(count) % FOLDS, rows.at(rows.labelled)
    fitted = corrected_by(steps, source, rows).outputs(source, known)
    outputs = torch.empty_like(fitted)
    for fold in range(FOLDS):
        others = rows._replace(labelled=rows.labelled[folds != fold], labels=rows.labels[folds != fold])
        outputs[folds == fold] = corrected_by(steps, source, others).outputs(source, known)[folds == fold]
    nearest, nearness = rows.labelled, 0.0
    if count < min(len(rows.points), TO_LABEL + 1):
        directions = F.normalize(rows.points - rows.points.mean(0), dim=1)
        distances = (1 - directions @ directions[:count].T).clamp(min=0)
        nearest, apart = distances.argmin(1), distances[:count].fill_diagonal_(2).amin(1).mean()
        nearness = float((1 - distances[count:].amin(1).mean() / apart).nan_to_num().clamp(0, 1))
    return OwnLabels(Answers(source, outputs, rows.labels), Answers(source, fitted, rows.labels), nearest, nearness)


def for_coverage(cases: Sequence[Case], steps: Sequence[str], own: OwnLabels | None) -> tuple[Answered, str]:
    """And what they are of. Each held-out domain counts alike, unless it is small."""
    if own is not None and len(own.held_out.labels) >= ENOUGH_LABELS:
        each, what = {0: own.held_out}, "the new data's labels"
    else:
        each = {case.domain: case.answers(steps).at(slice(500)) for case in cases if case.kind == AS_IT_IS}
        what = "held-out training domains"
    parts = ((*one.in_own_units(), torch.full((len(one.labels),), -1 - domain)) for domain, one in each.items())
    return Answered(*map(torch.cat, zip(*parts, strict=True))), what


def estimate_of(
    cases: Sequence[Case],
    steps: Sequence[str],
    metric: str,
    source: Source,
    new: Rows,
    own: OwnLabels | None,
    unlike: float,
) -> dict[str, Any]:
    """From the held-out domains, moved by how sure the model is of the new data, and then by any labels there.

    `unlike` is the share of the new rows that are unlike any in training, for which those domains count for less.
    """
    by_domain: dict[int, tuple[Case, list[float]]] = {}
    for case in cases:
        if case.kind == AS_IT_IS and (score := case.answers(steps).score(metric)) is not None:
            by_domain.setdefault(case.domain, (case, []))[1].append(score)
    about = {"metric": metric, "value": None, "low": None, "high": None, "level": EXPECTATION_LEVEL, "caveat": CAVEAT}
    if not by_domain:
        return about
    firsts = [case for case, _ in by_domain.values()]
    scores = [statistics.fmean(some) for _, some in by_domain.values()]
    value = statistics.fmean(scores)
    low, high = next_value(scores, metric) if len(scores) > 1 else (value, value)
    if metric == "accuracy":
        value += (move := _move_by_sureness(firsts, source, new))
        low, high = low + min(move, 0), high + max(move, 0)
    # Domains may agree by luck, or be only one, so it is never narrower than the choice of samples makes it.
    error = _error_of(firsts[0].answers(steps), metric, min(len(firsts[0].scored.points), len(new.points)))
    noise = Z * error if math.isfinite(error) else 0.0
    low, high = min(low, value - noise), max(high, value + noise)
    if own is not None and (measured := own.score(metric)) is not None:
        value, low, high = _with_labels(value, (high - low) / (2 * Z) / max(1 - unlike, 0.01), *measured)
    least, most = LIMITS.get(metric, (0, 1))
    return about | {key: min(max(one, least), most) for key, one in (("value", value), ("low", low), ("high", high))}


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


def _error_of(answers: Answers, metric: str, count: int) -> float:
    """Of a score on so many rows."""
    picks = torch.randint(len(answers.labels), (50, count), generator=torch.Generator().manual_seed(0))
    values = [value for some in picks if (value := answers.at(some).score(metric)) is not None]
    spread = statistics.stdev(values) if len(values) > 1 else math.inf
    return spread if metric in LIMITS else max(spread, 1 / count)  # All of a few may be right by luck.


def _with_labels(value: float, spread: float, measured: float, error: float) -> tuple[float, float, float]:
    """Each counts by its precision. Labels that contradict the held-out domains show those to be no guide."""
    spread = max(spread, abs(measured - value) - error, 1e-12)
    share = spread**2 / (spread**2 + error**2)
    value, half = value + share * (measured - value), Z * spread * math.sqrt(1 - share)
    return value, value - half, value + half
