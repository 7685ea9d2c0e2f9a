"""Samples that a model would be scored on after it had learnt them: copies, and other rows of the same id."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdg.data.copies import content_keys
from fastdg.data.images import ImageFiles
from fastdg.data.sampling import joined_units
from fastdg.encoding.encoder import Context, Encoder
from fastdg.reading.table import Table
from fastdg.reading.task import Task

EXACT = "also training samples"
FEWEST = 20  # distinct samples; of fewer, as of a few flags, repeats are no news
BY_CHANCE = 0.05  # Where this share of the samples recur within their domains, they recur between domains too.


def without_copies(task: Task, encoder: Encoder, context: Context) -> Task:
    """Copies get one unit, so that no later split parts them. Those that the data's own splits part are not scored.

    A published benchmark keeps its splits.
    """
    train, request = task.train, context.request
    if train.benchmark is not None or not request.group_repeats or not request.check_inputs:
        return task
    keys, parts, skipped = _keys(train.x, list(encoder.in_words()), task), task.parts(), dict[str, list[str]]()
    distinct = 0 if keys is None else len(keys[train.positions].unique())
    if distinct < max(FEWEST, len(train) / 20) or encoder.possible_inputs() < FEWEST * len(train):
        keys = None
    if keys is not None and distinct < len(train):
        parts["train"] = train = train.subset(torch.arange(len(train)))
        train.units = joined_units([*([] if train.units is None else [train.units]), keys[train.positions]])
        context.notes.append(f"{len(train) - distinct:,} training sample(s) repeat another, and stay beside it")
        pairs = keys[train.positions] * len(train.domain_names) + train.domains
        if len(pairs.unique()) < (1 - BY_CHANCE) * len(train):
            keys = None
    for name, word in (("val", "validation"), ("test", "test")):
        if (part := parts.get(name)) is None:
            continue
        left_out = {}
        if keys is not None:
            left_out[EXACT] = torch.isin(keys[part.positions], keys[train.positions])
        if part.units is not None and task.train.units is not None:
            if (seen := torch.isin(part.units, task.train.units)).all():
                context.notes.append(f"every {word} row has an id or near-copy in training, so its score is of those")
            else:
                left_out["of an id that training has, or near-copies"] = seen & ~left_out.get(EXACT, seen & False)
        for why, some in left_out.items():
            skipped[f"{word} samples that are {why}"] = [_name(train.x, row) for row in part.positions[some].tolist()]
        if left_out:
            parts[name] = part.subset(~torch.stack([*left_out.values()]).any(0))
    changed: dict[str, Any] = parts | {"val": parts.get("val") or None}
    return replace(task, **changed, skipped=task.skipped | {why: some for why, some in skipped.items() if some})


def _keys(x: Any, headers: list[str], task: Task) -> Tensor | None:
    """For each item of `x`, an id that only its copies share."""
    if isinstance(x, Table):
        columns = [x[header] for header in headers] or x.columns
        same = np.zeros(len(x), np.int64)
        for column in columns:  # Most tables' rows are all told apart after a column or two.
            if (same := np.unique(same * (len(x) + 1) + column.codes + 1, return_inverse=True)[1]).max() == len(x) - 1:
                break
        return torch.from_numpy(same)
    return content_keys(x, torch.cat([part.positions for part in task.parts().values()]).unique().tolist())


def _name(x: Any, row: int) -> str:
    return x.where(row) if isinstance(x, Table) else str(x.paths[row]) if isinstance(x, ImageFiles) else f"row {row}"
