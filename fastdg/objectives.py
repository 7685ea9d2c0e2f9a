"""What a model is trained to do and how it is scored. No other module knows a loss function or a metric.

An objective turns a batch of outputs into a loss for each sample, and into the few numbers that its metrics need.
"""

import math
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg._numeric import widened

NO_LABEL = -100
CALIBRATION_BINS = 15
LOWER_IS_BETTER = ("rmse", "mae", "calibration_error")


class Objective:
    name: ClassVar[str]
    term: ClassVar[str]  # what its loss is called in the records
    metrics: ClassVar[tuple[str, ...]]  # The first selects the epoch, unless another is asked for.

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

    def score(self, metric: str, predictions: Tensor, labels: Tensor) -> float | None:
        """None where these samples cannot support the metric."""
        if predictions.isnan().any():
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # scikit-learn warns of each class that a small domain lacks.
            value = getattr(self, f"_{metric}")(predictions.double().numpy(), labels.numpy())
        return None if value is None or not math.isfinite(value) else float(value)


class Classification(Objective):
    """A prediction is the class (-1 if the logits held NaN), its probability, and perhaps all the probabilities."""

    name, term = "classification", "cross_entropy"
    metrics = ("accuracy", "balanced_accuracy", "macro_f1", "auroc", "calibration_error")

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(widened(outputs), targets, reduction="none")

    def total(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="sum")

    def predictions(self, outputs: Tensor, targets: Tensor, scores: bool) -> Tensor:
        # A row with a NaN has an argmax too, which must not pass for a prediction.
        predicted = outputs.argmax(1, keepdim=True).masked_fill(outputs.isnan().any(1, keepdim=True), -1)
        # Logarithms keep the order of probabilities that would all round to 1.
        logs = outputs.float().log_softmax(1).nan_to_num(nan=-1e30, neginf=-1e30)
        return torch.cat([predicted.float(), logs.amax(1, keepdim=True).exp(), logs if scores else logs[:, :0]], 1)

    def right(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return predictions[:, 0] == labels

    def _accuracy(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        return float((predictions[:, 0] == labels).mean())

    def _balanced_accuracy(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        return _sklearn("recall_score")(labels, predictions[:, 0], labels=np.unique(labels), average="macro")

    def _macro_f1(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        return _sklearn("f1_score")(labels, predictions[:, 0], average="macro")

    def _auroc(self, predictions: np.ndarray, labels: np.ndarray) -> float | None:
        """The mean over the classes that are present, each against the rest."""
        logs, present = predictions[:, 2:], np.unique(labels)
        if not logs.shape[1] or len(present) < 2 or (predictions[:, 0] < 0).any():
            return None
        if logs.shape[1] == 2:
            return _sklearn("roc_auc_score")(labels, logs[:, 1] - logs[:, 0])
        return _sklearn("roc_auc_score")(labels[:, None] == present, logs[:, present])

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
        return _sklearn("mean_absolute_error")(labels, predictions)

    def _r2(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        return _sklearn("r2_score")(labels, predictions, force_finite=False)

    def _pearson(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        pairs = zip(predictions.T, labels.reshape(predictions.shape).T, strict=True)
        return float(np.mean([np.corrcoef(predicted, true)[0, 1] for predicted, true in pairs]))


class Multilabel(Objective):
    """A sample's loss is the mean over its known labels."""

    name, term = "multilabel", "binary_cross_entropy"
    metrics = ("auroc", "average_precision")

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs, known = widened(_as_columns(outputs)), ~targets.isnan()
        each = F.binary_cross_entropy_with_logits(outputs, targets.nan_to_num().to(outputs.dtype), reduction="none")
        return (each * known).sum(1) / known.sum(1).clamp(min=1)

    def predictions(self, outputs: Tensor, targets: Tensor, scores: bool) -> Tensor:
        return _as_columns(outputs).float().clamp(-1e30, 1e30)

    def _auroc(self, predictions: np.ndarray, labels: np.ndarray) -> float | None:
        return _mean_over_labels(_sklearn("roc_auc_score"), predictions, labels)

    def _average_precision(self, predictions: np.ndarray, labels: np.ndarray) -> float | None:
        return _mean_over_labels(_sklearn("average_precision_score"), predictions, labels)


class Tokens(Objective):
    """Outputs are `[n, positions, classes]`, padded on the right. A sample's loss is the mean over its labels."""

    name, term = "tokens", "cross_entropy"
    metrics = ("accuracy",)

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


CLASSIFICATION = Classification()
OBJECTIVES: dict[str, Objective] = {one.name: one for one in (CLASSIFICATION, Regression(), Multilabel(), Tokens())}


def selections(objective: Objective) -> list[str]:
    """The names of the scores that may select an epoch."""
    names = [*objective.metrics, *(f"worst_domain_{metric}" for metric in objective.metrics)]
    return [*names, "worst_group_accuracy"] if objective is CLASSIFICATION else names


def metric_behind(selection: str) -> str:
    return selection.removeprefix("worst_domain_").removeprefix("worst_group_")


def merit(selection: str, value: float | None) -> float:
    """`value` on a scale where more is better."""
    if value is None:
        return -math.inf
    return -value if metric_behind(selection) in LOWER_IS_BETTER else value


def _as_columns(values: Tensor) -> Tensor:
    return values[:, None] if values.dim() == 1 else values


def _sklearn(name: str) -> Callable[..., Any]:
    """It takes a second to import, so a run that validates by its usual metric does without."""
    function: Callable[..., Any] = getattr(import_module("sklearn.metrics"), name)
    return function


def _mean_over_labels(metric: Callable[..., float], predictions: np.ndarray, labels: np.ndarray) -> float | None:
    scores = []
    for predicted, true in zip(predictions.T, labels.T, strict=True):
        known = ~np.isnan(true)
        if len(np.unique(true[known])) == 2:
            scores.append(metric(true[known], predicted[known]))
    return float(np.mean(scores)) if scores else None
