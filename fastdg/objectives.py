"""What a model is trained to do and how it is scored. No other module knows a loss function or a metric.

An objective turns a batch of outputs into a loss for each sample, and into the few numbers that its metrics need.
The metrics have scikit-learn's definitions, but not its checks, which over thousands of small domains take minutes.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg._shared._numeric import widened

NO_LABEL = -100
CALIBRATION_BINS = 15
ROWS_AT_ONCE = 4096  # that are transposed together, within the cache
RARE = 0.3  # of an even share
LOWER_IS_BETTER = ("rmse", "mae", "calibration_error")
LIMITS = {"rmse": (0, math.inf), "mae": (0, math.inf), "r2": (-math.inf, 1), "pearson": (-1, 1)}  # Others are shares.


class Objective:
    """Other modules ask it what it needs, and never compare its name, which is for users and for stored files."""

    name: ClassVar[str]
    term: ClassVar[str]  # what its loss is called in the records
    metrics: ClassVar[tuple[str, ...]]  # The first selects the epoch, unless another is asked for.
    has_classes: ClassVar[bool] = False  # A label is one class, as its position among the outputs.
    has_units: ClassVar[bool] = False  # Labels are quantities, which a model learns standardised.
    has_flags: ClassVar[bool] = False  # Each output has a label of its own: 0, 1, or NaN for unknown.
    has_positions: ClassVar[bool] = False  # A sample's outputs are a sequence, so samples do not stack into a table.

    def __str__(self) -> str:
        return self.name

    def in_words(self, outputs: int) -> str:
        return f"{outputs} classes" if self.has_classes else self.name

    def answers(self, outputs: Tensor) -> Tensor:
        """A model's outputs as a user reads them: probabilities, or the quantities themselves."""
        return outputs

    def outputs_for(self, answers: Tensor, least: float) -> Tensor:
        """The inverse of `answers`. No probability counts as less than `least`."""
        return answers

    def ideal_answers(self, labels: Tensor, outputs: int) -> Tensor:
        """`[n, outputs]` in float64, with NaN where a label is unknown. Classes beyond `outputs` get no column."""
        return labels.reshape(len(labels), -1).double()

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """`[n, k]` in float64: how far the outputs are from each label, as a set or an interval measures it."""
        raise NotImplementedError

    def targets(self, labels: Tensor) -> Tensor:
        """Some samples' labels, on the CPU, as `losses` takes them."""
        return labels

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """`[n]`, in float32 or better."""
        raise NotImplementedError

    def total(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.losses(outputs, targets).sum()

    def predictions(self, outputs: Tensor, targets: Tensor, scores: bool) -> Tensor:
        """`[n, k]`: what `score` needs. Unless `scores` is set, it may leave out what grows with the classes."""
        raise NotImplementedError

    def constant(self, labels: Tensor, outputs: int) -> Tensor:
        """The best outputs of a model that ignores its input."""
        return labels.reshape(len(labels), -1).double().nanmean(0).nan_to_num()

    def scores(
        self, predictions: Tensor, labels: Tensor, domains: Tensor, names: Sequence[Any], metrics: Sequence[str]
    ) -> dict[str, Any]:
        """Each metric pooled, in its worst domain and in each domain. `domains` are positions in `names`."""
        predicted, true = self._prepared(predictions, metrics), labels.numpy()
        present, sizes = domains.unique(return_counts=True)
        members = zip(present.tolist(), domains.argsort(stable=True).split(sizes.tolist()), strict=True)
        scores, by_domain = self._measured(metrics, predicted, true), {}
        for domain, samples in members:
            own = self._measured(metrics, _rows_of(predicted, samples.numpy()), true[samples.numpy()])
            by_domain[names[domain]] = {"samples": len(samples), **own}
        for name in metrics:
            known = [(merit(name, own[name]), own[name]) for own in by_domain.values() if own[name] is not None]
            # If one domain's outputs are NaN, the worst of the others must not stand for it.
            scores[f"worst_domain_{name}"] = min(known)[1] if known and scores[name] is not None else None
        return scores | {"domains": by_domain}

    def score(self, metric: str, predictions: Tensor, labels: Tensor) -> float | None:
        """One metric, pooled."""
        value: float | None = self._measured([metric], self._prepared(predictions, [metric]), labels.numpy())[metric]
        return value

    def _prepared(self, predictions: Tensor, metrics: Sequence[str]) -> np.ndarray:
        """As the metrics take them. What is done here is done once, and not again for each domain."""
        return predictions.double().numpy()

    def _measured(self, metrics: Sequence[str], predictions: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """None where these samples cannot support a metric."""
        if np.isnan(predictions).any():
            return dict.fromkeys(metrics)
        values = {name: getattr(self, f"_{name}")(predictions, labels) for name in metrics}
        return {name: None if v is None or not math.isfinite(v) else float(v) for name, v in values.items()}


class Classification(Objective):
    """A prediction is the class (-1 if the logits held NaN), its probability, and perhaps each class's logarithm."""

    name, term = "classification", "cross_entropy"
    metrics = ("accuracy", "balanced_accuracy", "macro_f1", "auroc", "calibration_error")
    has_classes = True

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def outputs_for(self, answers: Tensor, least: float) -> Tensor:
        """A single column is the second of two classes' probability."""
        return (torch.cat([1 - answers, answers], 1) if answers.shape[1] == 1 else answers).clamp(min=least).log()

    def ideal_answers(self, labels: Tensor, outputs: int) -> Tensor:
        return (labels[:, None] == torch.arange(outputs)).double()

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -outputs.double().log_softmax(1).gather(1, labels[:, None])

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(widened(outputs), targets, reduction="none")

    def total(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="sum")

    def predictions(self, outputs: Tensor, targets: Tensor, scores: bool, chosen: Tensor | None = None) -> Tensor:
        """`chosen` is each row's class, if that is not its likeliest."""
        chosen = (outputs.argmax(1) if chosen is None else chosen)[:, None]
        logs = outputs.float().log_softmax(1).nan_to_num(nan=-1e30, neginf=-1e30)
        # A row with a NaN has an argmax too, which must not pass for a prediction.
        predicted = chosen.masked_fill(outputs.isnan().any(1, keepdim=True), -1)
        return torch.cat([predicted.float(), logs.gather(1, chosen).exp(), logs if scores else logs[:, :0]], 1)

    def constant(self, labels: Tensor, outputs: int) -> Tensor:
        return (labels.bincount(minlength=outputs) + 1e-6).log().float()

    def scores(
        self, predictions: Tensor, labels: Tensor, domains: Tensor, names: Sequence[Any], metrics: Sequence[str]
    ) -> dict[str, Any]:
        _, groups, sizes = (labels * len(names) + domains).unique(return_inverse=True, return_counts=True)
        worst = float((groups.bincount((predictions[:, 0] == labels).double()) / sizes).min())
        return {"worst_group_accuracy": worst} | super().scores(predictions, labels, domains, names, metrics)

    def _prepared(self, predictions: Tensor, metrics: Sequence[str]) -> np.ndarray:
        """Each class's scores lie together, since AUROC sorts them."""
        given = (predictions if "auroc" in metrics else predictions[:, :2]).numpy()
        prepared = np.empty(given.shape, order="F")
        for start in range(0, len(given), ROWS_AT_ONCE):
            rows = prepared[start : start + ROWS_AT_ONCE]
            rows[:] = given[start : start + ROWS_AT_ONCE]
            # Normalising again, in float64 logarithms, keeps the order of probabilities that would all round to 1.
            if (logs := rows[:, 2:]).shape[1] > 2:
                logs -= np.logaddexp.reduce(logs, 1, keepdims=True)
        return prepared

    def _accuracy(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        return float((predictions[:, 0] == labels).mean())

    def _balanced_accuracy(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        right, true, _ = _counts_by_class(predictions[:, 0], labels)
        return float((right[true > 0] / true[true > 0]).mean())

    def _macro_f1(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        right, true, guessed = _counts_by_class(predictions[:, 0], labels)
        return float((2 * right / (true + guessed)).mean())

    def _auroc(self, predictions: np.ndarray, labels: np.ndarray) -> float | None:
        """The mean over the classes that are present, each against the rest."""
        logs, present = predictions[:, 2:], np.unique(labels)
        if not logs.shape[1] or len(present) < 2 or (predictions[:, 0] < 0).any():
            return None
        if logs.shape[1] == 2:
            return _mean_over_labels(_share_of_negatives_below, [(logs[:, 1] - logs[:, 0], labels)])
        return _mean_over_labels(_share_of_negatives_below, ((logs[:, one], labels == one) for one in present))

    def _calibration_error(self, predictions: np.ndarray, labels: np.ndarray) -> float | None:
        """The expected gap between confidence and accuracy, over bins of equal width. scikit-learn has none."""
        if (predictions[:, 0] < 0).any():
            return None
        confidence, right = predictions[:, 1], predictions[:, 0] == labels
        bins = np.ceil(confidence * CALIBRATION_BINS).astype(np.int64)
        return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(labels))


class Regression(Objective):
    """With several targets, a metric is the mean of theirs."""

    name, term = "regression", "squared_error"
    metrics = ("rmse", "mae", "r2", "pearson")
    has_units = True

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs.double() - labels.reshape(outputs.shape)).abs()

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs = widened(_as_columns(outputs))
        return (outputs - _as_columns(targets).to(outputs.dtype)).square().mean(1)

    def targets(self, labels: Tensor) -> Tensor:
        return labels.float()

    def predictions(self, outputs: Tensor, targets: Tensor, scores: bool) -> Tensor:
        outputs = widened(_as_columns(outputs))
        return outputs.masked_fill(outputs.isinf(), torch.nan)

    def _rmse(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        return float(np.sqrt(np.square(predictions - labels.reshape(predictions.shape)).mean(0)).mean())

    def _mae(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        return float(np.abs(predictions - labels.reshape(predictions.shape)).mean())

    def _r2(self, predictions: np.ndarray, labels: np.ndarray) -> float | None:
        if not _varies(labels):
            return None
        true = labels.reshape(predictions.shape)
        return float((1 - np.square(predictions - true).mean(0) / true.var(0)).mean())

    def _pearson(self, predictions: np.ndarray, labels: np.ndarray) -> float | None:
        if not (_varies(predictions) and _varies(labels)):
            return None
        pairs = zip(predictions.T, labels.reshape(predictions.shape).T, strict=True)
        return float(np.mean([np.corrcoef(predicted, true)[0, 1] for predicted, true in pairs]))


class Multilabel(Objective):
    """A sample's loss is the mean over its known labels."""

    name, term = "multilabel", "binary_cross_entropy"
    metrics = ("auroc", "average_precision")
    has_flags = True

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def outputs_for(self, answers: Tensor, least: float) -> Tensor:
        return answers.logit(least)

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.softplus(outputs.double() * (1 - 2 * labels.reshape(outputs.shape)))

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs, known = widened(_as_columns(outputs)), ~targets.isnan()
        each = F.binary_cross_entropy_with_logits(outputs, targets.nan_to_num().to(outputs.dtype), reduction="none")
        return (each * known).sum(1) / known.sum(1).clamp(min=1)

    def predictions(self, outputs: Tensor, targets: Tensor, scores: bool) -> Tensor:
        return _as_columns(outputs).float().clamp(-1e30, 1e30)

    def _auroc(self, predictions: np.ndarray, labels: np.ndarray) -> float | None:
        return _mean_over_labels(_share_of_negatives_below, zip(predictions.T, labels.T, strict=True))

    def _average_precision(self, predictions: np.ndarray, labels: np.ndarray) -> float | None:
        return _mean_over_labels(_precision, zip(predictions.T, labels.T, strict=True))


class Tokens(Objective):
    """Outputs are `[n, positions, classes]`, padded on the right. A sample's loss is the mean over its labels."""

    name, term = "tokens", "cross_entropy"
    metrics = ("accuracy",)
    has_positions = True

    def targets(self, labels: Tensor) -> Tensor:
        """Without the padding that only longer samples need."""
        labelled = (labels != NO_LABEL).any(0).nonzero()
        return labels[:, : int(labelled[-1]) + 1 if len(labelled) else 1]

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = widened(self._labelled_part(outputs, targets))
        each = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none", ignore_index=NO_LABEL)
        return each.view(targets.shape).sum(1) / (targets != NO_LABEL).sum(1).clamp(min=1)

    def predictions(self, outputs: Tensor, targets: Tensor, scores: bool) -> Tensor:
        """How many positions are right, and how many have a label."""
        logits = self._labelled_part(outputs, targets)
        right = (logits.argmax(2) == targets) & ~logits.isnan().any(2)
        return torch.stack([right.sum(1), (targets != NO_LABEL).sum(1)], 1).float()

    def _accuracy(self, predictions: np.ndarray, labels: np.ndarray) -> float | None:
        right, labelled = predictions.sum(0)
        return right / labelled if labelled else None

    def _labelled_part(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if outputs.shape[1] < targets.shape[1]:
            raise ValueError(
                f"a sample has a label at position {targets.shape[1]}, but the model gave {outputs.shape[1]} positions"
            )
        return outputs[:, : targets.shape[1]]


CLASSIFICATION, REGRESSION, MULTILABEL, TOKENS = Classification(), Regression(), Multilabel(), Tokens()
OBJECTIVES: dict[str, Objective] = {one.name: one for one in (CLASSIFICATION, REGRESSION, MULTILABEL, TOKENS)}


def has_rare_classes(labels: Tensor) -> bool:
    """Whether accuracy would reward a model that never names some class. Of many classes, a few may always be rare."""
    shares = labels.unique(return_counts=True)[1] / len(labels)
    return len(shares) > 1 and bool(shares.max() >= 0.85 or (len(shares) <= 4 and shares.min() * len(shares) < RARE))


def selections(objective: Objective) -> list[str]:
    """The names of the scores that may select an epoch."""
    names = [*objective.metrics, *(f"worst_domain_{metric}" for metric in objective.metrics)]
    return [*names, "worst_group_accuracy"] if objective.has_classes else names


def metric_behind(selection: str) -> str:
    return selection.removeprefix("worst_domain_").removeprefix("worst_group_")


def merit(selection: str, value: float | None) -> float:
    """`value` on a scale where more is better."""
    if value is None:
        return -math.inf
    return -value if metric_behind(selection) in LOWER_IS_BETTER else value


def _counts_by_class(predicted: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each class that is true or guessed: how often it is both, true, and guessed."""
    guesses = predicted[predicted >= 0].astype(np.int64)
    classes = np.union1d(labels, guesses)
    return tuple(
        np.bincount(classes.searchsorted(some), minlength=len(classes))
        for some in (labels[predicted == labels], labels, guesses)
    )


def _as_columns(values: Tensor) -> Tensor:
    return values[:, None] if values.dim() == 1 else values


def _varies(values: np.ndarray) -> bool:
    """Whether every column does. Rounding gives a constant one a tiny variance, and so a huge ratio."""
    return bool(np.all(np.ptp(values, axis=0) > 0))


def _rows_of(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """In the layout that `values` has."""
    return values.T.take(rows, 1).T if np.isfortran(values) else values[rows]


def _mean_over_labels(
    metric: Callable[[np.ndarray, np.ndarray], float], columns: Iterable[tuple[np.ndarray, np.ndarray]]
) -> float | None:
    """Over the pairs of scores and labels that have both a 0 and a 1.

    `metric` takes the positive samples' scores and the negative ones', each ascending. Sorting values alone is many
    times as fast as finding their order.
    """
    values = []
    for scores, labels in columns:
        positive, negative = scores[labels == 1], scores[labels == 0]
        if len(positive) and len(negative):
            positive.sort()
            negative.sort()
            values.append(metric(positive, negative))
    return sum(values) / len(values) if values else None


def _share_of_negatives_below(positive: np.ndarray, negative: np.ndarray) -> float:
    """A tie counts half."""
    halves = negative.searchsorted(positive, "left") + negative.searchsorted(positive, "right")
    return int(halves.sum()) / (2 * len(positive) * len(negative))


def _precision(positive: np.ndarray, negative: np.ndarray) -> float:
    """The mean, with each positive sample's score as the threshold."""
    right, wrong = (len(scores) - scores.searchsorted(positive) for scores in (positive, negative))
    return float((right / (right + wrong)).mean())
