"""What is kept of each fold of a trial."""

from typing import Any

import torch
from torch import Tensor

from fastdg._shared._random import generator_for
from fastdg.encoding.kinds import Encoded
from fastdg.experiment import Experiment
from fastdg.learners.calibration import class_offsets
from fastdg.objectives import metric_behind
from fastdg.train.evaluation import Observed
from fastdg.train.held_out import HeldOut

MOST_DOMAINS = 50  # of a fold, whose own scores are recorded: the largest
RESAMPLES = 32


def is_calibrated(experiment: Experiment, width: int) -> bool:
    """Whether a search gives it a calibration. `width` is 0 for tokens and graphs."""
    return "calibration" not in experiment.model and experiment.model.kind == "erm" and width > 0


def scored_folds(
    task: Encoded, experiment: Experiment, held: HeldOut, metric: str
) -> tuple[list[dict[str, Any]], Tensor]:
    """Each fold's record and each row's loss, as every trial and every blend is scored."""
    is_fitted = len(held.outputs) > 1 or is_calibrated(experiment, len(task.encoder.shape))
    outputs, records = held.calibrated() if is_fitted else held.outputs[0], []
    offsets = class_offsets(task.train, metric, experiment.model.threshold)
    for number in held.folds.unique().tolist():
        some, own = held.at(held.folds == number), outputs[held.folds == number]
        records.append(fold_record(some.observed(own, offsets), metric, number, some.losses(own)))
    return records, held.losses(outputs)


def fold_record(
    seen: Observed, metric: str, fold: int, losses: Tensor | None = None, resampled: bool = True
) -> dict[str, Any]:
    """The resamples depend only on the fold's number and size, so two trials' are paired."""
    data, plain = seen.data, metric_behind(metric)
    scores = seen.scores([plain])
    generator = generator_for("resamples", fold)
    resamples = [torch.randint(len(data), (len(data),), generator=generator) for _ in range(RESAMPLES)]

    def score(picks: Tensor) -> float | None:
        columns, objective = (seen.predictions[picks], data.labels[picks]), data.goal
        if metric == plain:
            return objective.score(metric, *columns)
        value: float | None = objective.scores(*columns, data.domains[picks], data.domain_names, [plain])[metric]
        return value

    largest = sorted(scores["domains"].items(), key=lambda item: -item[1]["samples"])[:MOST_DOMAINS]
    record = {
        "score": scores[metric],
        "samples": len(data),
        "domains": {str(name): own for name, own in largest},
        "resamples": list(map(score, resamples)) if resampled else [],
    }
    if losses is None:
        return record
    return record | {
        "loss": float(losses.mean()),
        "loss_resamples": [float(losses[picks].mean()) for picks in resamples],
    }
