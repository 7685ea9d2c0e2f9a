"""Selection, as pure functions of trials' records: which one wins, by how much, and which are not worth finishing.

A record has a `status`, a `complexity` and `folds`. A fold has the `score` of the selecting metric, the same on some
`resamples` that all trials share, the best validation score by `halfway`, and its `domains`' own scores. Under the
metric `BY_LOSS`, which has much less noise than an accuracy, its `loss` and `loss_resamples` stand for the first two.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from fastdg.learners.folds import FORWARD, HELD_OUT
from fastdg.objectives import LIMITS, merit, metric_behind

COMPLETE, BY_LOSS = "complete", "negative loss"
LEVEL = 0.95  # of a difference's interval
EXPECTATION_LEVEL = 0.8  # With the usual three domains, a wider one would span nearly all that a score can be.
FEW_FOLDS, LEAST_LEAD = 4, 0.03  # as a share of the loss
AS_STEADY = 0.1  # of the loss on the most unusual rows

Trial = dict[str, Any]


def score(trial: Trial, metric: str) -> float | None:
    """Over the folds that can support the metric: their mean or, for a worst case, their worst."""
    return _joined(_by_fold(trial, metric), metric)


def merit_of(trial: Trial, metric: str) -> float:
    """Its score, on a scale where more is better."""
    return merit(metric, score(trial, metric))


def loss(trial: Trial) -> float:
    """Its folds' mean log loss or squared error, after calibration."""
    return statistics.fmean(fold["loss"] for fold in trial["folds"])


def leader(trials: Sequence[Trial], metric: str) -> Trial | None:
    """The complete trial with the best score. A tie goes to the earlier one."""
    complete = (trial for trial in trials if trial["status"] == COMPLETE)
    return max(complete, key=lambda trial: merit_of(trial, metric), default=None)


def simplest_as_good(trials: Sequence[Trial], metric: str) -> Trial:
    """Of complete trials that the evidence cannot tell from the leader, the steadiest, and of those the least complex.

    A few folds say little of their own spread, so there a small lead in the loss does not count.
    """
    best = max(trials, key=lambda trial: merit_of(trial, metric))

    def as_good(trial: Trial) -> bool:
        gain, between_folds, sampling = _gain(best, trial, metric)
        if metric == BY_LOSS and 1 < len(between_folds) < FEW_FOLDS and gain < LEAST_LEAD * loss(best):
            return True
        return gain <= max(_standard_error(between_folds), 2 * sampling) * (0.5 if metric == BY_LOSS else 1)

    close = [trial for trial in trials if as_good(trial)]
    steadiest = min(trial.get("unusual_loss", 0.0) for trial in close)
    close = [trial for trial in close if trial.get("unusual_loss", 0.0) <= steadiest * (1 + AS_STEADY)]
    return max(close, key=lambda trial: (-trial["complexity"], merit_of(trial, metric)))


def displaces(trial: Trial, usual: Trial, metric: str) -> bool:
    """On a few folds, only by being better in every one, in both the loss and the metric."""
    gains = _gain(trial, usual, BY_LOSS)[1]
    return not 1 < len(gains) < FEW_FOLDS or min([*gains, *_gain(trial, usual, metric)[1]]) > 0


def margin(trial: Trial, other: Trial, metric: str) -> dict[str, float]:
    """How much better `trial` is, paired. The interval is the wider of those from the folds and from the samples."""
    gain, between_folds, sampling = _gain(trial, other, metric)
    half = max(_half_width(between_folds, LEVEL), _quantile(math.inf, LEVEL) * sampling)
    return {"gain": gain, "low": gain - half, "high": gain + half, "level": LEVEL}


def mean_interval(values: Sequence[float]) -> dict[str, Any]:
    """Student's interval for the mean of independent values, which takes two."""
    mean, half = statistics.mean(values), _half_width(values, LEVEL)
    low, high = (mean - half, mean + half) if len(values) > 1 else (None, None)
    return {"mean": mean, "low": low, "high": high, "level": LEVEL, "pairs": len(values)}


def expectation(trial: Trial, metric: str, rule: str) -> dict[str, Any]:
    """Where one more domain's score should fall, if it is like the held-out ones. Without any, it says less."""
    plain = metric_behind(metric)
    values = [own[plain] for fold in trial["folds"] for own in fold["domains"].values() if own[plain] is not None]
    sampling = _quantile(math.inf, EXPECTATION_LEVEL) * _spread(_resampled(trial, metric))
    if rule in (HELD_OUT, FORWARD) and len(values) > 1:
        about, name, mean = "a new domain", plain, statistics.mean(values)
        low, high = next_value(values, plain)
        sampling *= math.sqrt(len(values) + 1)
    else:
        about, name = "more data like the validation data", metric
        low = high = mean = score(trial, metric) or 0.0
    least, most = LIMITS.get(plain, (0, 1))
    # A few domains may agree by luck, so it is never narrower than the choice of samples makes it.
    low, high = max(least, min(low, mean - sampling)), min(most, max(high, mean + sampling))
    interval = {"low": low, "high": high, "level": EXPECTATION_LEVEL}
    return {"on": about, "metric": name, "value": mean, **interval, "domains": len(values)}


def next_value(values: Sequence[float], metric: str) -> tuple[float, float]:
    """An interval for one more value like these: their own quantiles, or Student's where they are too few."""
    if len(values) >= 9:
        deciles = statistics.quantiles(values, n=round(2 / (1 - EXPECTATION_LEVEL)))
        return deciles[0], deciles[-1]
    is_an_error = LIMITS.get(metric) == (0, math.inf) and min(values) > 0  # Errors differ by factors.
    scaled = list(map(math.log, values)) if is_an_error else values
    mean, half = statistics.mean(scaled), _half_width(scaled, EXPECTATION_LEVEL) * math.sqrt(len(values) + 1)
    return (math.exp(mean - half), math.exp(mean + half)) if is_an_error else (mean - half, mean + half)


def cutoffs(trials: Sequence[Trial], metric: str) -> list[float]:
    """For each fold but the last, the merit below which a trial that has come so far is stopped.

    That is the median of the complete trials at that point, less twice the sampling error of a score.
    """
    complete = [trial for trial in trials if trial["status"] == COMPLETE]
    folds = len(complete[0]["folds"]) if complete else 0
    starts = ([{"folds": trial["folds"][:done]} for trial in complete] for done in range(1, folds))
    return [_cutoff([score(trial, metric) for trial in some], some, metric) for some in starts]


def pace(trial: Trial, metric: str) -> list[float]:
    """Its merit after each fold but the last."""
    folds = trial["folds"]
    return [merit_of({"folds": folds[:done]}, metric) for done in range(1, len(folds))]


def halfway_cutoff(trials: Sequence[Trial], metric: str) -> float:
    """The same for a trial of one fold, halfway through its epochs."""
    complete = [trial for trial in trials if trial["status"] == COMPLETE]
    return _cutoff([trial["folds"][0]["halfway"] for trial in complete], complete, metric)


def _cutoff(scores: Sequence[float | None], trials: Sequence[Trial], metric: str) -> float:
    if not scores or None in scores:
        return -math.inf
    noise = statistics.median(_spread(_resampled(trial, metric)) for trial in trials)
    return statistics.median(merit(metric, value) for value in scores) - 2 * noise


def _gain(trial: Trial, other: Trial, metric: str) -> tuple[float, list[float], float]:
    """The gain in merit, each fold's own, and the standard error that the choice of samples gives it."""

    def gains(ours: Sequence[float | None], theirs: Sequence[float | None]) -> list[float]:
        pairs = (pair for pair in zip(ours, theirs, strict=True) if None not in pair)
        return [merit(metric, first) - merit(metric, second) for first, second in pairs]

    by_fold = gains(_by_fold(trial, metric), _by_fold(other, metric))
    whole = merit_of(trial, metric) - merit_of(other, metric)
    sampling = _spread(gains(_resampled(trial, metric), _resampled(other, metric)))
    return whole, [] if _is_worst_case(metric) else by_fold, sampling


def _by_fold(trial: Trial, metric: str) -> list[float | None]:
    return [-fold["loss"] if metric == BY_LOSS else fold["score"] for fold in trial["folds"]]


def _resampled(trial: Trial, metric: str) -> list[float | None]:
    each = ([-one for one in f["loss_resamples"]] if metric == BY_LOSS else f["resamples"] for f in trial["folds"])
    return [_joined(values, metric) for values in zip(*each, strict=True)]


def _joined(values: Sequence[float | None], metric: str) -> float | None:
    if not (known := [value for value in values if value is not None]):
        return None
    return min(known, key=lambda value: merit(metric, value)) if _is_worst_case(metric) else statistics.fmean(known)


def _is_worst_case(metric: str) -> bool:
    return metric != metric_behind(metric)


def _spread(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(known) > 1 else 0.0


def _standard_error(values: Sequence[float]) -> float:
    return _spread(values) / math.sqrt(max(len(values), 1))


def _half_width(values: Sequence[float], level: float) -> float:
    return _quantile(len(values) - 1, level) * _standard_error(values) if len(values) > 1 else 0.0


def _quantile(freedom: float, level: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(min(freedom, 1e6), (1 + level) / 2))
