"""Each trial's outputs for the rows that it held out, and `held_out.parquet`, which has the winner's."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg.data.images import ImageFiles
from fastdg.encoding.kinds import Encoded
from fastdg.learners.calibration import centre_of
from fastdg.outputs import replacing, require_version
from fastdg.train.evaluation import MOST_SCORES, Observed
from fastdg.train.held_out import HeldOut

FORMAT_VERSION = 1


def has_answers(task: Encoded) -> bool:
    train = task.train
    is_small = len(train) * len(train.classes) <= MOST_SCORES
    return is_small and not train.goal.has_positions and task.context.request.tailor_defaults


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
    outputs, data = (
        torch.stack([one["outputs"] for one in each]).double(),
        task.train.at_positions(each[0]["positions"]),
    )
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
        answers, labels = (
            data.goal.answers(outputs),
            data.labels.reshape(outputs.shape),
        )
        for name, true, answer in zip(data.classes, labels.T, answers.T, strict=True):
            columns |= {f"true_{name}": true.numpy(), f"predicted_{name}": answer.numpy()}
    table = pa.table(columns, metadata={"format_version": str(FORMAT_VERSION)})
    parquet.write_table(table.take(data.positions.argsort().numpy()), file := io.BytesIO())
    return file.getvalue()
