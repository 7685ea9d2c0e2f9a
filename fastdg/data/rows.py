"""Arrays that become dense floats only a batch at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class LazyRows:
    """A SciPy sparse array, or a memory map of any numbers. `offset` is subtracted before they become float32."""

    def __init__(self, array: Any, offset: NDArray[np.float64] | None = None) -> None:
        self.array, self.offset = array.tocsr() if is_sparse(array) else array, offset
        self.shape: tuple[int, ...] = array.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> NDArray[np.float32]:
        if isinstance(rows, int | np.integer):
            first: NDArray[np.float32] = self[np.array([rows])][0]
            return first
        some = self.array[rows].toarray() if is_sparse(self.array) else self.array[rows]
        return np.asarray(some if self.offset is None else some - self.offset, np.float32)


def is_sparse(x: Any) -> bool:
    """Without importing SciPy."""
    return hasattr(x, "tocsr")
