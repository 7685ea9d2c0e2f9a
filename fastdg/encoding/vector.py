"""A column in which each cell is a list of numbers, such as an embedding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg.encoding.column import ColumnEncoder, block_scale
from fastdg.encoding.encoder import Context
from fastdg.reading.cells import Column, word_in
from fastdg.reading.table import Table
from fastdg.reading.vectors import MOST_IN_MEMORY, Vectors, of_each_row

FURTHEST = 6.0  # deviations
SAMPLE = 20_000  # rows that it is fitted on


@dataclass(kw_only=True)
class VectorEncoder(ColumnEncoder):
    """Centred, with one scale for all its numbers, which keeps its geometry. A gap is the mean."""

    kind = "vector"

    name: str
    mean: list[float]
    reach: list[float]  # how far from the mean each number may be
    scale: float
    precision: str = "float64"  # in which it is centred

    def __post_init__(self) -> None:
        self.shape = [len(self.mean)]

    @classmethod
    def of(cls, column: Column, rows: NDArray[np.int64]) -> "VectorEncoder | None":
        if not (column.cells.ndim > 1 or column.has("[")) or (vectors := _vectors(column.at(rows))) is None:
            return None
        most = min(SAMPLE, max(500, MOST_IN_MEMORY // vectors.shape[1])) if isinstance(vectors, Vectors) else SAMPLE
        x = torch.from_numpy(np.asarray(vectors[:: 1 + len(rows) // most])).double()
        x = x.masked_fill(x.isinf(), torch.nan)
        low, high = x.nanquantile(torch.tensor([0.002, 0.998], dtype=x.dtype), 0, interpolation="nearest")
        mean = (x := x.clamp(low, high)).nanmean(0)
        variances = (x - mean).square().nanmean(0).nan_to_num()
        reach = torch.maximum(FURTHEST * variances.sqrt(), (high - low).nan_to_num())
        scale = block_scale(float(variances.mean()), x.shape[1])
        return cls(name=column.header, mean=mean.nan_to_num().tolist(), reach=reach.tolist(), scale=scale)

    def values(self, table: Table, context: Context) -> Tensor:
        return torch.from_numpy(np.asarray(self.vectors(table, context))).double()

    def vectors(self, table: Table, context: Context) -> Any:
        """An array, or `Vectors`."""
        vectors = _vectors(column := table[self.name])
        if vectors is None and column.is_empty(np.arange(len(table))).all():
            return np.full((len(table), len(self.mean)), np.nan)
        if vectors is None or vectors.shape[1] != len(self.mean):
            raise InputError(f"the column {self.name!r} of {table.name} must hold lists of {len(self.mean)} numbers")
        if context.later and (far := of_each_row(self._count_far, vectors).sum()):
            context.notes.append(f"the column {self.name!r} has {far} number(s) far out, which are clipped")
        return vectors

    def _count_far(self, vectors: NDArray[Any]) -> NDArray[np.int64]:
        return np.asarray(np.count_nonzero(np.abs(vectors - self.mean) > self.reach, axis=1))

    def forward(self, values: Tensor) -> Tensor:
        values = values.to(getattr(torch, self.precision))
        mean, reach, scale = (torch.tensor(one, dtype=values.dtype) for one in (self.mean, self.reach, self.scale))
        return (torch.where(values.isnan(), 0.0, (values - mean).clamp(-reach, reach)) / scale).float()

    def examples(self) -> list[str]:
        return [str([mean + step * self.scale for mean in self.mean]) for step in (-0.4, 0.3, 30)] + [""]

    def in_words(self) -> dict[str, str]:
        return {self.name: f"a vector of {len(self.mean)} numbers"}


def _vectors(column: Column) -> NDArray[np.float64] | None:
    """A file of text has them as [0.1, 0.2], or as NumPy prints them."""
    if column.cells.ndim > 1:
        return column.cells
    texts = column.texts()
    rows = [row for row, text in enumerate(texts) if word_in(text)]
    try:
        lists = [texts[row].strip("[]").replace(",", " ").split() for row in rows]
        known = np.array(lists, np.float64).reshape(len(rows), -1)
    except (ValueError, TypeError):
        return None
    vectors = np.full((len(texts), known.shape[1]), np.nan)
    vectors[rows] = known
    return vectors
