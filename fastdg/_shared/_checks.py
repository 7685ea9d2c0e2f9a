"""Argument checks shared by the ops. None waits for a GPU or breaks a graph.

A check that returns a tensor returns the one to go on with: see `_tensors.usable`.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from fastdg._shared import _private
from fastdg._shared._tensors import unwrapped, usable

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


def tensor(name: str, value: object, dtypes: Sequence[torch.dtype], kind: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    value = usable(name, value)
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {kind} tensor, got {value.dtype} of shape {list(value.shape)}")
    return value


def same_device(name: str, value: Tensor, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} must be on the other arguments' device, {other.device}, got {value.device}")


def floats(name: str, value: Tensor, axes: str | None = None) -> Tensor:
    """`value` is a float tensor, with one dimension for each letter of `axes` if that is given."""
    value = tensor(name, value, FLOATS, "a float16, bfloat16, float32 or float64")
    if axes is None:
        return value
    if value.dim() != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(value.shape)}")
    if axes[-1] == "D" and value.shape[-1] == 0:
        raise ValueError(f"{name} must be at least 1 wide, got shape {list(value.shape)}")
    return value


def ids(name: str, value: Tensor, like: Tensor | None = None, *, convert: bool = True) -> Tensor:
    """`value` as int64, once it is known to hold one integer for each row of `like`."""
    value = tensor(name, value, INTEGERS, "an integer")
    if value.dim() != 1 or (like is not None and value.shape[0] != like.shape[0]):
        length = "N" if like is None else like.shape[0]
        raise ValueError(f"{name} must have shape [{length}], one integer a row (not one-hot), got {list(value.shape)}")
    if like is not None:
        same_device(name, value, like)
    return value if value.dtype == torch.int64 or not convert else value.long()


def mask(value: Tensor | None, features: Tensor) -> Tensor | None:
    if value is None:
        return None
    value = tensor("mask", value, (torch.bool,), "a bool")
    if value.shape != features.shape[:-1]:
        raise ValueError(f"mask must have shape {list(features.shape[:-1])}, got {list(value.shape)}")
    same_device("mask", value, features)
    return value


def first_stray(values: Tensor, is_stray: Callable[[Tensor], Tensor], message: str) -> int | None:
    """The first stray one of these integers, for the caller to name, or None.

    Where reading them would wait for a GPU or break a graph, it gives None, and an assertion fails with `message`.
    """
    if not torch.compiler.is_compiling():
        values = unwrapped("values", values, whole_batch=True)
    stray = is_stray(values)
    if values.is_cuda or values.is_meta or torch.compiler.is_compiling() or _private.is_in_dispatch_mode():
        _private.assert_async(~stray.any(), message)
    elif stray.any():
        return int(values[stray][0])
    return None


def number(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def positive(name: str, value: float) -> float:
    if not 0 < number(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def one_of(name: str, value: str, options: tuple[str, ...]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {options}, got {value!r}")


def optional_count(name: str, value: int | None) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an int or None, got {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
