"""Runs a call on pretend CUDA tensors in the dtypes that a card would use."""

from contextlib import contextmanager

import torch
from torch import Tensor

# CUDA's autocast runs these in float32, and the CPU's leaves them alone.
WIDENED = {
    "cosine_similarity", "cumprod", "cumsum", "exp", "expm1", "group_norm", "layer_norm", "log", "log1p", "log2",
    "log_softmax", "logsumexp", "norm", "pow", "__pow__", "reciprocal", "rsqrt", "softmax", "softplus", "sum",
}  # fmt: skip
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}


@contextmanager
def _host_autocast(enabled, dtype):
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", before[0])
        torch.set_autocast_dtype("cpu", before[1])


def _widened(value):
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def compute(function, name, args, kwargs):
    """CUDA's autocast applies, and the CPU's does not."""
    autocast = torch.is_autocast_enabled("cuda")
    if name in PRODUCTS and kwargs.get("out_dtype") == torch.float32:  # Only cuBLAS has this argument.
        kwargs = {key: value for key, value in kwargs.items() if key != "out_dtype"}
        args, autocast = [_widened(value) for value in args], False
    if autocast and name in WIDENED and "out" not in kwargs:
        args = [_widened(value) for value in args]
    if not autocast and not torch.is_autocast_enabled("cpu"):
        return function(*args, **kwargs)
    with _host_autocast(autocast, torch.get_autocast_dtype("cuda")):
        return function(*args, **kwargs)
