"""A table's encoder as a module, so that an exported graph takes the raw columns, and the rows to check it on."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.encoding.encoder import Context
from fastdg.encoding.number import NumberEncoder
from fastdg.encoding.table import TableEncoder
from fastdg.models.trees import Trees
from fastdg.reading.cells import Column, number_in
from fastdg.reading.table import Table
from fastdg.reading.task import Request

REAL_ROWS, MADE_UP_ROWS = 200, 32


class FromColumns(nn.Module):
    def __init__(self, encoder: TableEncoder, model: nn.Module) -> None:
        super().__init__()
        own_marks = [mark for gap in encoder.gaps if not math.isnan(mark := number_in(gap, "."))]
        self.columns = [
            replace(one, marks=[*one.marks, *own_marks]) if isinstance(one, NumberEncoder) else one
            for one in encoder.columns
        ]
        self.networks, self.model = nn.ModuleList(encoder.networks()), model
        table = made_up_rows(encoder)
        self.names = [list(column.graph_inputs(table, _context())) for column in self.columns]
        if len(names := [name for some in self.names for name in some]) > len(set(names)):
            raise InputError(f"two inputs would be named {max(names, key=names.count)!r}; rename that column")

    def forward(self, *inputs: Tensor) -> Tensor:
        rest = iter(inputs)
        parts = [
            one.in_graph(*(next(rest) for _ in names)) for one, names in zip(self.columns, self.names, strict=True)
        ]
        outputs: Tensor = self.model(torch.cat(parts, 1))
        return outputs


def inputs_of(encoder: TableEncoder, table: Table) -> dict[str, Tensor]:
    return {name: x for column in encoder.columns for name, x in column.graph_inputs(table, _context()).items()}


def made_up_rows(encoder: TableEncoder, model: nn.Module | None = None) -> Table:
    """They have gaps, wild numbers and unknown categories, and numbers on both sides of the splits of `model`."""
    examples, start = {}, 0
    forests = [part for part in model.modules() if isinstance(part, Trees)] if model else []
    for one in encoder.columns:
        if isinstance(one, NumberEncoder):
            examples[one.name] = one.examples([_beside_splits(forests, place) for place in (start, start + 1)])
        elif one.kind != "sentences":
            examples[one.name] = one.examples()
        start += one.shape[0]
    rows, columns = max(MADE_UP_ROWS, *map(len, examples.values())), []
    for name, cells in examples.items():
        order = torch.randperm(rows, generator=generator_for(name))
        columns.append(Column(name, np.resize(np.array(cells, object), rows)[order]))
    return Table("the made-up rows", columns, np.arange(1, rows + 1), ",")


def _beside_splits(forests: list[Trees], place: int) -> NDArray[np.float64]:
    """A step or two of float32 below and above each threshold of this feature."""
    splits = np.unique([split for trees in forests for split in trees.splits_of(place)])
    step = 2e-7 * np.maximum(1, np.abs(splits))
    return np.concatenate([splits - step, splits + step])


def real_rows(encoder: TableEncoder, source: Any) -> Table | None:
    """Some from all over a file or a DataFrame, if that can be read as the training data was."""
    try:
        table = encoder.read("" if source is None else source, _context()).x
        table = table.at(np.unique(np.linspace(0, len(table) - 1, REAL_ROWS).astype(int)))
        inputs_of(encoder, table)
    except (InputError, OSError):
        return None
    return table


def _context() -> Context:
    return Context(Request(cache=False, augment=False), later=True)
