"""Checking a user's labels, domains and objects, and turning them into tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdg._shared._errors import InputError
from fastdg.objectives import CLASSIFICATION, MULTILABEL, NO_LABEL, REGRESSION, Objective

Name = int | str
MOST_CLASSES = 50  # that a column of whole numbers is taken for, where no objective is given


def encode_names(argument: str, values: Any, length: int) -> tuple[list[Name], Tensor]:
    """The distinct values, ascending, and each sample's position among them."""
    if type(values) is list and len(values) == length and set(map(type, values)) == {str}:
        distinct = [*set(values)]  # An array of them all would give each the width of the longest.
        found, places = encode_names(argument, np.array(distinct), len(distinct))
        place_of = dict(zip(distinct, places.tolist(), strict=True))
        return found, torch.from_numpy(np.fromiter(map(place_of.__getitem__, values), np.int64, length))
    column = _array(argument, values)
    if column.shape != (length,):
        raise InputError(f"{argument} must have one value for each of {length} samples, got shape {column.shape}")
    if column.dtype.kind == "O" and any(all(isinstance(v, kind) for v in column) for kind in (str, int)):
        column = np.array(column.tolist())  # pandas keeps strings as objects
    if column.dtype.kind == "S":
        column = np.char.decode(column, "utf-8")
    if column.dtype.kind == "b":
        column = column.astype(np.int64)
    if column.dtype.kind == "f":
        column = np.where(np.isnan(column), -1, column) if argument == "objects" else column
        column = column.astype(np.int64) if _are_whole(column) else column
    if length and column.dtype.kind not in "iuU":
        hint = '; to predict numbers, give objective="regression"' if argument == "labels" else ""
        raise TypeError(f"{argument} must be all integers or all names, got {column.dtype}{hint}")
    names = np.unique(column)
    return names.tolist(), torch.from_numpy(names.searchsorted(column).astype(np.int64, copy=False))


def _are_whole(values: np.ndarray) -> bool:
    return bool(((values == values.round()) & (np.abs(values.astype(np.float64)) < 2.0**63)).all())


def likely_objective(labels: np.ndarray, counts_too: bool) -> Objective:
    """Of numbers `[N, outputs]`, with NaN for gaps. With `counts_too`, many whole numbers are no classes."""
    known = np.unique(labels[~np.isnan(labels)].astype(np.float64))
    if labels.shape[1] > 1:
        return MULTILABEL if set(known[:3]) <= {0, 1} else REGRESSION
    return CLASSIFICATION if _are_whole(known) and not (counts_too and len(known) > MOST_CLASSES) else REGRESSION


def encode_labels(objective: Objective, labels: Any, length: int) -> tuple[list[Name], Tensor]:
    """What each of a model's outputs stands for, and the labels as the objective takes them."""
    if objective.has_classes:
        return encode_names("labels", labels, length)
    if objective.has_positions:
        padded = _padded(labels, length)
        return list(range(int(padded.max()) + 1 if padded.numel() else 0)), padded
    values = _array("labels", labels)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"labels must be numbers for {objective.name}, got {values.dtype}")
    if values.shape[:1] != (length,) or values.ndim > 2 or 0 in values.shape[1:]:
        raise InputError(f"labels must have shape [{length}] or [{length}, outputs], got {list(values.shape)}")
    if objective.has_units:
        encoded = torch.from_numpy(values.astype(np.float64, order="C"))
        _refuse(~encoded.isfinite(), encoded, "must be finite")
    else:
        encoded = torch.from_numpy(values.astype(np.float32, order="C"))
        encoded = encoded[:, None] if values.ndim == 1 else encoded
        _refuse(~((encoded == 0) | (encoded == 1) | encoded.isnan()), encoded, "must be 0, 1, or NaN for unknown")
    return list(range(values.shape[1] if values.ndim == 2 else 1)), encoded


def _padded(labels: Any, length: int) -> Tensor:
    if len(labels) != length:
        raise InputError(f"labels must have a sequence for each of {length} samples, got {len(labels)}")
    rows = [_array("labels", row) for row in labels]
    for i, row in enumerate(rows):
        if row.ndim != 1 or (len(row) and row.dtype.kind not in "iu"):
            raise TypeError(f"labels must be a sequence of integers for each sample, but sample {i} has {row!r:.60}")
    if not rows:
        return torch.empty(0, 0, dtype=torch.int64)
    padded = pad_sequence([torch.from_numpy(row.astype(np.int64)) for row in rows], True, NO_LABEL)
    _refuse((padded < 0) & (padded != NO_LABEL), padded, f"must be at least 0, or {NO_LABEL} for none")
    return padded


def _refuse(wrong: Tensor, labels: Tensor, rule: str) -> None:
    if wrong.any():
        raise InputError(f"labels {rule}, but sample {int(wrong.nonzero()[0, 0])} has {labels[wrong][0].item():g}")


def _array(argument: str, values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"{argument} differ in length, which only the labels of the objective tokens may") from error
