"""NumPy arrays and memory maps, as tensors."""

import tempfile
import warnings
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = "Tensor | np.ndarray[Any, Any]"


def as_tensor(name: str, x: Array) -> Tensor:
    """For reading only. It shares an array's memory, unless PyTorch cannot take its strides or byte order."""
    if not isinstance(x, np.ndarray):
        return x
    if x.dtype.kind not in "biuf" or x.itemsize > 8:
        raise TypeError(f"{name} must hold numbers of at most 64 bits, got an array of {x.dtype}")
    dtype = np.dtype("i8") if x.dtype.kind == "u" and x.itemsize > 1 else x.dtype.newbyteorder("=")
    if dtype != x.dtype or not x.flags.aligned or any(step < 0 or step % x.itemsize for step in x.strides):
        if isinstance(x, np.memmap) and x.size:  # It may not fit in memory.
            with tempfile.TemporaryFile() as file:
                for start in range(0, len(x), step := max(1, len(x) * 2**20 // x.size)):
                    file.write(x[start : start + step].astype(dtype).tobytes())
                file.flush()
                x = np.memmap(file, dtype, "r", shape=x.shape)
        else:
            x = x.astype(dtype, order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(x)
