"""The last few results that depend only on some tensors. The trials of a search ask for the same ones again."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
MOST_KNOWN = 32
_KNOWN: dict[bytes, Any] = {}


def remembered(question: str, tensors: Iterable[Tensor], compute: Callable[[], T]) -> T:
    """`question` must name all else that the result depends on. The tensors are on the CPU."""
    digest = hashlib.sha256(f"{question} {torch.get_num_threads()}".encode())
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.contiguous().numpy().data)
    if (key := digest.digest()) not in _KNOWN:
        while len(_KNOWN) >= MOST_KNOWN:
            del _KNOWN[next(iter(_KNOWN))]
        _KNOWN[key] = compute()
    result: T = _KNOWN[key]
    return result
