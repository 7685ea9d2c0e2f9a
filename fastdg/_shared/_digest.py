"""The one digest by which runs, trials, models and the caches' entries are told apart."""

import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")
MOST_CACHED = 32
_CACHED: dict[str, Any] = {}


def plain(value: Any) -> Any:
    """`value` as strict JSON would give it back. A NumPy number, a path or a NaN must not cost a run its files."""
    text = json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return json.loads(text, parse_constant=lambda _: None)


def digest(*values: Any) -> str:
    """Of every byte of tensors, arrays and bytes, and of whatever else JSON can hold."""
    return digest_in_turn(values)


def digest_in_turn(values: Iterable[Any]) -> str:
    """The same, of values that would not all fit in memory."""
    total = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            value = value.detach().to_dense().cpu()
            value = (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy()
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            total.update(f"{value.dtype} {value.shape}".encode())
            total.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif hasattr(value, "blocks"):  # It is on disk, and has the digest of the array that it stands for.
            total.update(f"{value.dtype} {value.shape}".encode())
            for block in value.blocks():
                total.update(block.data)
        elif isinstance(value, bytes):
            total.update(f"{len(value)} bytes".encode() + value)
        else:
            total.update(json.dumps(value, sort_keys=True, default=plain).encode())
    return total.hexdigest()[:32]


def cached(compute: Callable[[], T], *depends_on: Any) -> T:
    """The last few results are kept, since the trials of a search ask for the same ones again."""
    if (key := digest(torch.get_num_threads(), *depends_on)) not in _CACHED:
        while len(_CACHED) >= MOST_CACHED:
            del _CACHED[next(iter(_CACHED))]
        _CACHED[key] = compute()
    result: T = _CACHED[key]
    return result
