"""A table's encoder as a module, so that an exported graph takes the raw columns, and the rows to check it on."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.encoding.column import ColumnEncoder
from fastdg.encoding.encoder import Context
from fastdg.encoding.number import NumberEncoder
from fastdg.encoding.table import TableEncoder
from fastdg.models.trees import Trees
from fastdg.reading.cells import Column, number_in
from fastdg.reading.table import Table
from fastdg.reading.task import Request

REAL_ROWS, MADE_UP_ROWS = 200, 32


@dataclass
class _RawNumbers:
    """A column of numbers as a graph takes it, with its marks for gaps still in it."""

    encoder: NumberEncoder
    gaps: list[str]  # the user's own marks

    def graph_inputs(self, table: Table, context: Context) -> dict[str, Tensor]:
        return {self.encoder.name: replace(self.encoder, marks=[]).values(table, context)}

    def in_graph(self, values: Tensor) -> Tensor:
        marks = [math.inf, -math.inf, *self.encoder.marks, *(number_in(gap, ".") for gap in self.gaps)]
        is_gap = (values[:, None] == torch.tensor(marks, dtype=torch.float64)).any(1)
        return self.encoder.forward(torch.where(is_gap, torch.nan, values))


def _in_graph(encoder: TableEncoder) -> list[ColumnEncoder | _RawNumbers]:
    return [_RawNumbers(one, encoder.gaps) if isinstance(one, NumberEncoder) else one for one in encoder.columns]


class FromColumns(nn.Module):
    def __init__(self, encoder: TableEncoder, model: nn.Module) -> None:
        super().__init__()
        self.columns = _in_graph(encoder)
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
    return {name: x for column in _in_graph(encoder) for name, x in column.graph_inputs(table, _context()).items()}


def made_up_rows(encoder: TableEncoder, model: nn.Module | None = None) -> Table:
    """They have gaps, wild numbers and unknown categories, and numbers on both sides of the splits of `model`."""
    examples, start = {}, 0
    forests = [part for part in model.modules() if isinstance(part, Trees)] if model else []
    for one in encoder.columns:
        if isinstance(one, NumberEncoder):
            examples[one.name] = _awkward_numbers(
                one, _beside_splits(forests, start), _beside_splits(forests, start + 1)
            )
        elif one.kind != "sentences":
            examples[one.name] = one.examples()
        start += one.shape[0]
    rows, columns = max(MADE_UP_ROWS, *map(len, examples.values())), []
    for name, cells in examples.items():
        order = torch.randperm(rows, generator=generator_for(name))
        columns.append(Column(name, np.resize(np.array(cells, object), rows)[order]))
    return Table("the made-up rows", columns, np.arange(1, rows + 1), ",")


def _awkward_numbers(one: NumberEncoder, scaled: NDArray[np.float64], logs: NDArray[np.float64]) -> list[str]:
    """Those that give these values of its first two features, and those at and beside each of its marks and bounds."""
    numbers = [*one.mean + one.scale * np.array([-400, -1.1, -0.3, 0.2, 0.9, 400, *scaled])]
    if one.logarithm:
        unit, _, _, mean, scale = one.logarithm
        numbers += [*one.origin + unit * np.sign(mean + scale * logs) * np.expm1(np.abs(mean + scale * logs))]
    edges = np.array([*one.marks, *(one.bounds or ()), *(one.limits or ()), *map(float, one.categories)])
    numbers += [*edges, *np.nextafter(edges, -np.inf), *np.nextafter(edges, np.inf)]
    return [f"{100 * number:.15f}%" if one.percent else f"{number:.17e}" for number in numbers] + [""]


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
