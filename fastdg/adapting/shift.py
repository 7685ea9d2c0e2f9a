"""How the new data differs from the training domains."""

from typing import Any

import torch
from torch import Tensor

from fastdg.adapting.new_data import NewData
from fastdg.adapting.source import Source
from fastdg.adapting.steps import Rows
from fastdg.encoding.kinds import Encoded
from fastdg.experiment.columns import shift_between
from fastdg.predicting.familiarity import Known

MOST_NAMED, LEAST_SHIFT, MOST_ROWS = 20, 0.1, 5000


def shift_of(
    task: Encoded, source: Source, new: NewData, vectors: Tensor, rows: Rows, outputs: Tensor
) -> dict[str, Any]:
    """`vectors` are of all the new data. `rows` are some of it, and `outputs` the adapted model's for those."""
    return {
        "columns": _columns(task, source, new),
        "classes": _classes(source, rows, outputs),
        "unfamiliar": _unfamiliar(source, new, vectors),
    }


def _columns(task: Encoded, source: Source, new: NewData) -> list[dict[str, Any]]:
    if not task.encoder.column_encoders():
        return []
    ours, theirs = source.sample.positions.numpy(), new.samples.positions[:: 1 + len(new.samples) // MOST_ROWS].numpy()
    shifts = shift_between(task, task.raw.train.x.at(ours), new.later.x.at(theirs))
    ranked = sorted(shifts.items(), key=lambda item: -item[1])[:MOST_NAMED]
    return [{"name": name, "shift": shift} for name, shift in ranked if shift >= LEAST_SHIFT]


def _classes(source: Source, rows: Rows, outputs: Tensor) -> list[dict[str, Any]]:
    """The new shares are the model's own estimate."""
    if not source.goal.has_classes:
        return []
    shares = outputs.softmax(1)
    shares[rows.labelled] = torch.nn.functional.one_hot(rows.labels, shares.shape[1]).float()
    pairs = zip(source.train.classes, source.shares.tolist(), shares.mean(0).tolist(), strict=True)
    return [{"name": name, "training": before, "new": now} for name, before, now in pairs]


def _unfamiliar(source: Source, new: NewData, vectors: Tensor) -> dict[str, Any]:
    known = Known.of(source.vectors)
    distances = torch.cat([known.distances(some) for some in vectors.split(MOST_ROWS)])
    count = int(known.are_unlike(distances).sum())
    farthest = distances.argsort(descending=True, stable=True)[: min(count, MOST_NAMED)].tolist()
    return {"count": count, "share": count / len(distances), "names": list(map(new.name_of, farthest))}
