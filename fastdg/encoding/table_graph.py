"""A table's encoders as a module, so that an exported graph takes the raw columns, and the rows to check it on."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.encoding.column import ColumnEncoder
from fastdg.encoding.encoder import Context
from fastdg.encoding.graph import Inputs
from fastdg.models.trees import Trees
from fastdg.reading.cells import Column
from fastdg.reading.table import Table

MADE_UP_ROWS = 32


class FromColumns(nn.Module):
    def __init__(self, columns: Sequence[ColumnEncoder], model: nn.Module) -> None:
        super().__init__()
        self.networks = nn.ModuleList(network for column in columns for network in column.networks())
        self.columns, self.model, table = columns, model, made_up_rows(columns)
        self.names = [list(column.graph_inputs(table, Context(later=True))) for column in columns]
        if len(names := [name for some in self.names for name in some]) > len(set(names)):
            raise InputError(f"two inputs would be named {max(names, key=names.count)!r}; rename that column")

    def inputs_for(self, table: Table) -> Inputs:
        return {k: x for column in self.columns for k, x in column.graph_inputs(table, Context(later=True)).items()}

    def forward(self, *inputs: Tensor) -> Tensor:
        rest = iter(inputs)
        parts = [
            one.in_graph(*(next(rest) for _ in names)) for one, names in zip(self.columns, self.names, strict=True)
        ]
        outputs: Tensor = self.model(torch.cat(parts, 1))
        return outputs


def made_up_rows(encoders: Sequence[ColumnEncoder], model: nn.Module | None = None) -> Table:
    """They have gaps, wild numbers and unknown categories, and numbers on both sides of the splits of `model`."""
    examples, start = {}, 0
    forests = [part for part in model.modules() if isinstance(part, Trees)] if model else []
    for one in encoders:
        if not one.joins_others:
            examples[one.name] = one.examples_near(partial(_beside_splits, forests, start))
        start += one.shape[0]
    rows, columns = max(MADE_UP_ROWS, *map(len, examples.values())), []
    for name, cells in examples.items():
        order = torch.randperm(rows, generator=generator_for(name))
        columns.append(Column(name, np.resize(np.array(cells, object), rows)[order]))
    return Table("the made-up rows", columns, np.arange(1, rows + 1), ",")


def _beside_splits(forests: list[Trees], start: int, feature: int) -> NDArray[np.float64]:
    """A step or two of float32 below and above each threshold of this feature."""
    splits = np.unique([split for trees in forests for split in trees.splits_of(start + feature)])
    step = 2e-7 * np.maximum(1, np.abs(splits))
    return np.concatenate([splits - step, splits + step])
