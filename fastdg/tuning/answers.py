"""A trial's answers for the rows that it held out: their scores, their file, and the winner's `held_out.parquet`."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data.images import ImageFiles
from fastdg.encoding.kinds import Encoded
from fastdg.experiment import Experiment
from fastdg.learners.calibration import centre_of, class_offsets
from fastdg.objectives import metric_behind
from fastdg.outputs import replacing, require_version
from fastdg.train.evaluation import MOST_SCORES, Observed
from fastdg.train.held_out import HeldOut

FORMAT_VERSION = 1
MOST_DOMAINS = 50  # of a fold, whose own scores are recorded: the largest
RESAMPLES = 32


def has_answers(task: Encoded) -> bool:
    train = task.train
    is_small = len(train) * len(train.classes) <= MOST_SCORES
    return is_small and not train.goal.has_positions and task.context.request.tailor_defaults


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


def write_answers(path: Path, held: HeldOut) -> None:
    outputs = held.outputs[0].contiguous()
    tensors = {
        "format_version": torch.tensor(FORMAT_VERSION),
        "positions": held.data.positions,
        "folds": held.folds,
        "outputs": outputs.float() if (outputs.float() == outputs).all() else outputs,
    }
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        file.write(save(tensors))


def read_answers(task: Encoded, paths: Sequence[Path]) -> HeldOut:
    """Of trials on the same folds."""
    each = []
    for path in paths:
        try:
            each.append(load(path.read_bytes()))
        except Exception as error:  # safetensors raises its own kinds.
            raise InputError(f"cannot read {path} ({error}); choose another --out") from error
        require_version(path, int(each[-1]["format_version"]), FORMAT_VERSION)
    outputs = torch.stack([one["outputs"] for one in each]).double()
    data = task.train.at_positions(each[0]["positions"])
    return HeldOut(outputs, data, centre_of(task.train), each[0]["folds"])


def as_parquet(task: Encoded, seen: Observed, outputs: Tensor, folds: Tensor) -> bytes:
    """In the order of the data, with the columns of `predict --probabilities` beside the truth."""
    import pyarrow as pa
    from pyarrow import parquet

    data, raw = seen.data, task.raw.train.x
    positions = data.positions.tolist()
    columns: dict[str, Any] = {
        "name": list(map(str, raw.files(positions))) if type(raw) is ImageFiles else positions,
        "domain": np.array(data.domain_names)[data.domains.numpy()],
        "fold": folds.numpy(),
    }
    if data.goal.has_classes:
        classes, shares = np.array(data.classes), outputs.softmax(1)
        columns |= {"label": classes[data.labels.numpy()], "class": classes[seen.predictions[:, 0].long().numpy()]}
        columns["probability"] = shares.gather(1, seen.predictions[:, :1].long())[:, 0].numpy()
        columns |= {f"probability_{name}": share.numpy() for name, share in zip(data.classes, shares.T, strict=True)}
    else:
        labels = data.labels.reshape(outputs.shape)
        for name, true, answer in zip(data.classes, labels.T, data.goal.answers(outputs).T, strict=True):
            columns |= {f"true_{name}": true.numpy(), f"predicted_{name}": answer.numpy()}
    table = pa.table(columns, metadata={"format_version": str(FORMAT_VERSION)})
    parquet.write_table(table.take(data.positions.argsort().numpy()), file := io.BytesIO())
    return file.getvalue()
