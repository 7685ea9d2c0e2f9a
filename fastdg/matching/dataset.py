"""The samples in a match table's rows: from tensors, or from a Dataset."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from fastdg._shared import _checks
from fastdg._shared._private import tree_map
from fastdg._shared._tensors import outside_transforms, readable, usable


def take_rows(table: Tensor, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The samples in some rows `[B, K]` of a match table, as the losses take them: `x [B, K, ...], labels [B], mask`.

    Where the table has -1, `x` is zeros and `mask` is False. Plain indexing would read the last sample there.

    >>> take_rows(torch.tensor([[0, 1], [-1, 2]]), torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([7, 7, 8, 9]))
    (tensor([[1., 2.],
            [0., 3.]]), tensor([7, 8]), tensor([[ True,  True],
            [False,  True]]))
    """
    table, x, labels = _checked(table), usable("x", x), usable("labels", labels)
    if len(labels) != len(x):
        raise ValueError(f"labels must have one entry for each of the {len(x)} samples, got {len(labels)}")
    rows = table.to(x.device, torch.int64)
    mask = rows >= 0
    taken = x[rows].masked_fill(~mask.view(*mask.shape, *[1] * (x.dim() - 1)), 0)
    return taken, labels[rows.amax(1).to(labels.device)].to(x.device), mask


def _checked(table: Tensor) -> Tensor:
    if not isinstance(table, Tensor) or table.dtype not in _checks.INTEGERS:
        raise TypeError(f"table must be an integer tensor, got {getattr(table, 'dtype', type(table).__name__)}")
    if (table := usable("table", table)).dim() != 2:
        raise ValueError(f"table must have shape [rows, K], got {list(table.shape)}")
    return table


class MatchedRows(Dataset[tuple[Any, Any, Tensor]]):
    """Item i is row i of `table`, loaded from a `dataset` of `(x, label, ...)`: `x [K, ...], label, mask [K]`.

    Where the table has -1, `x` is zeros, `mask` is False and nothing is loaded. `x` may be a dict or tuple of tensors.
    """

    @outside_transforms
    def __init__(self, dataset: Any, table: Tensor) -> None:
        table = readable("table", _checked(table))
        self.dataset, self.table = dataset, table.to("cpu", torch.int64)
        if len(stray := self.table[(self.table < -1) | (self.table >= len(dataset))]):
            raise IndexError(f"table holds the index {int(stray[0])}, but the dataset has {len(dataset)} samples")
        if len(empty := (self.table < 0).all(1).nonzero()):
            raise ValueError(f"table's row {int(empty[0])} holds no sample")

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row: int) -> tuple[Any, Any, Tensor]:
        mask = self.table[row] >= 0
        samples = [self.dataset[index] for index in self.table[row][mask].tolist()]

        def spread(present: Tensor) -> Tensor:
            x = present.new_zeros(len(mask), *present.shape[1:])
            x[mask] = present
            return x

        x = default_collate([sample[0] for sample in samples])
        return tree_map(spread, dict(x) if isinstance(x, Mapping) else x), samples[0][1], mask
