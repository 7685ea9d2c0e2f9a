"""The end of a search: the best of each family against their blend, and then the winner on all the training rows."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastdg.experiment import Experiment
from fastdg.experiment.evidence import evidence_of
from fastdg.learners.calibration import class_offsets
from fastdg.learners.learner import inputs_of
from fastdg.objectives import has_rare_classes
from fastdg.train.held_out import HeldOut
from fastdg.tuning.answers import as_parquet, read_answers
from fastdg.tuning.records import scored_folds
from fastdg.tuning.rules import Trial
from fastdg.tuning.runs import train
from fastdg.tuning.tasks import Tasks

UNUSUAL_SHARE, FEWEST_UNUSUAL = 0.02, 10  # of the held-out rows
MOST_VALUES = 1 << 24  # of the inputs among which those are sought


def judged(
    tasks: Tasks, experiment: Experiment, files: Sequence[Path], groups: Sequence[list[int]], metric: str
) -> list[dict[str, Any]]:
    """For each group of the trials whose answers are in `files`: its `weights`, and its `folds` as a trial has them.

    A regression's `unusual_loss` is on the rows that are least like those that their models trained on.
    """
    task = tasks(experiment, False)
    whole, results = read_answers(task, files), list[dict[str, Any]]()
    has_outliers = task.train.goal.has_units and len(task.encoder.shape) == 1 and not experiment.data.clip_numbers
    unusual = _most_unusual(whole, task.encoder.shape[0]) if has_outliers else None
    for group in groups:
        held = whole._replace(outputs=whole.outputs[group])
        folds, losses = scored_folds(task, experiment, held, metric)
        results.append({"weights": held.weights().tolist(), "folds": folds})
        if unusual is not None:
            results[-1]["unusual_loss"] = float(losses[unusual].mean())
    return results


def _most_unusual(held: HeldOut, width: int) -> Tensor:
    """By how far they lie beyond the range of the other folds' rows, and then from their mean."""
    rows = torch.arange(0, len(held.data), 1 + len(held.data) * width // MOST_VALUES)
    x, folds = inputs_of(held.data.subset(rows)).float(), held.folds[rows]
    x, oddness = (x - x.mean(0)) / x.std(0, correction=0).clamp(min=1e-6), torch.zeros(len(rows))
    for number in folds.unique():
        own, others = x[folds == number], x[folds != number] if (folds != number).any() else x
        beyond = own - own.clamp(*others.aminmax(dim=0))
        oddness[folds == number] = beyond.norm(dim=1) + 0.01 * (own - others.mean(0)).norm(dim=1)
    return rows[oddness.argsort(descending=True, stable=True)[: max(FEWEST_UNUSUAL, round(UNUSUAL_SHARE * len(rows)))]]


def on_all_rows(experiment: Experiment, resolved: Experiment, trial: Trial) -> Experiment:
    """With what its folds learnt in place of validation data, unless its settings need some."""
    folds, training, learnt = trial["folds"], resolved.training, trial["folds"][0]["learnt"]
    if "overshoot" in learnt:
        experiment = experiment.updated(model={"overshoot": learnt["overshoot"]})
    if training.patience or training.average_weights == "swad" or experiment.training.get("val_share"):
        return experiment
    changes: dict[str, Any] = {"val_share": 0.0}
    picks_an_epoch = folds[0]["best_epoch"] and not training.average_weights and training.keep == "best"
    if picks_an_epoch and "epochs" not in experiment.training:
        changes["epochs"] = statistics.median_high(fold["best_epoch"] for fold in folds)
    model = {"trees": round(1.1 * learnt["trees"])} if "trees" in learnt else {}  # It has more rows to learn from.
    return experiment.updated(model=model, training=changes)


def deliver(
    tasks: Tasks, winner: Experiment, files: Sequence[Path], weights: list[float], metric: str, **places: Any
) -> dict[str, Any]:
    """As `train`, with the `parquet` and the `evidence` of its held-out answers."""
    task = tasks(winner, False)
    held = read_answers(task, files)
    shares = torch.tensor(weights, dtype=torch.float64)
    if _needs_a_threshold(winner, held, metric):
        winner = winner.updated(model={"threshold": held.threshold(shares, task.train)})
    outputs: Tensor = held.joined(shares)
    seen = held.observed(outputs, class_offsets(task.train, metric, winner.model.threshold))
    evidence = evidence_of(seen, "held_out", seen.scores(), task)
    held_out = {"parquet": as_parquet(task, seen, outputs, held.folds), "evidence": evidence}
    return train(tasks, winner, tuned=True, held_out=seen, **places) | held_out


def _needs_a_threshold(winner: Experiment, held: HeldOut, metric: str) -> bool:
    data = held.data
    if not data.goal.has_classes or len(data.classes) != 2 or winner.model.threshold:
        return False
    return metric == "balanced_accuracy" and has_rare_classes(data.labels)
