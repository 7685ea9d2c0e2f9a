"""A column of vectors that stays on disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg._shared._digest import digest

BLOCK = 1 << 20  # numbers that are read together
MOST_IN_MEMORY = 1 << 23


def is_large(rows: int, width: int) -> bool:
    return rows * width > MOST_IN_MEMORY


def blocks_of(rows: int, width: int) -> list[slice]:
    step = max(1, BLOCK // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


@dataclass(frozen=True)
class Vectors:
    """It stands for an array `[N, D]`. Indexing gives an array if that is small, and else another of these."""

    shards: list[NDArray[Any]]  # memory maps
    origin: str  # says what they hold
    rows: NDArray[np.int64]  # among all the shards' rows
    dtype: np.dtype[Any]
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.shards[0].shape[1]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, tuple):
            return of_each_row(lambda block: block[:, rows[1]].copy(), self[rows[0]])
        if isinstance(rows, int | np.integer):
            return self[[rows]][0]
        some = replace(self, rows=self.rows[rows])
        return some if is_large(*some.shape) else np.asarray(some)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        starts = np.cumsum([0, *map(len, self.shards)])
        owners = starts.searchsorted(self.rows, "right") - 1
        result = np.empty(self.shape, dtype or self.dtype)
        for owner in np.unique(owners):
            result[owners == owner] = self.shards[owner][self.rows[owners == owner] - starts[owner]]
        return result

    def astype(self, dtype: Any) -> "Vectors":
        return replace(self, dtype=np.dtype(dtype))

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def blocks(self) -> Iterator[NDArray[Any]]:
        return (np.asarray(self[rows]) for rows in blocks_of(*self.shape))

    def name(self) -> str:
        """Equal for the same rows of the same files, which it does not read."""
        return digest(self.origin, self.rows)


def of_each_row(function: Callable[[NDArray[Any]], NDArray[Any]], cells: Any) -> NDArray[Any]:
    """Of an array at once, and of `Vectors` a block at a time."""
    return np.concatenate([*map(function, cells.blocks())]) if isinstance(cells, Vectors) else function(cells)
