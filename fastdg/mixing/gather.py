"""`mix_gather`: its checks, the choice of back end, and its registration as a differentiable op."""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg._shared import _backends, _checks, _ops, _private
from fastdg._shared._native import to_fill
from fastdg._shared._private import is_transformed
from fastdg._shared._tensors import is_distributed, is_traced, usable
from fastdg.mixing import _gather_torch
from fastdg.mixing._layout import memory_order, new_rows, overlaps, restored

DTYPES = (*_checks.FLOATS, torch.uint8)
KINDS = "a float16, bfloat16, float32, float64 or uint8"

PerChannel = float | Sequence[float] | Tensor | None


def mix_gather(
    source: Tensor,
    first: Tensor,
    second: Tensor,
    lam: float | Tensor,
    *,
    scale: PerChannel = None,
    shift: PerChannel = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`out[i] = (lam[i] * source[first[i]] + (1 - lam[i]) * source[second[i]]) * scale + shift`, in one pass.

    `source` is `[N, ...]`, a batch or a whole data set, in a float type or uint8 (which gives float32 unless `dtype`
    says otherwise). `lam` is a number or `[n]`; `scale` and `shift` are numbers or one value for each channel
    (dimension 1). `second[i] == -1` leaves row i unmixed. It keeps channels-last, and is differentiable in `source`.

    >>> pixels = torch.tensor([[0, 100], [200, 200]], dtype=torch.uint8)
    >>> mix_gather(pixels, torch.tensor([0, 1]), torch.tensor([1, -1]), 0.75, scale=0.01)
    tensor([[0.5000, 1.2500],
            [2.0000, 2.0000]])
    """
    plain = scale is None and shift is None and out is None and backend == "auto"
    if plain and (mixed := _everyday(source, first, second, lam, dtype)) is not None:
        return mixed
    source = _checks.tensor("source", source, DTYPES, KINDS)
    if source.dim() == 0:
        raise ValueError("source must have shape [N, ...], got []")
    first = _checks.ids("first", first)
    _checks.same_device("first", first, source)
    second = _checks.ids("second", second, first)
    _backends.check_name("mix_gather", backend)
    dtype = _result_dtype(source, first.shape[0], dtype, out)
    exact = torch.float64 if torch.float64 in (source.dtype, dtype) else torch.float32
    lam = _values("lam", lam, first.shape[0], "row", source, exact)
    factors = offsets = None
    if scale is not None or shift is not None:
        channels = source.shape[1] if source.dim() > 1 else 1
        factors = _values("scale", 1.0 if scale is None else scale, channels, "channel", source, exact)
        offsets = _values("shift", 0.0 if shift is None else shift, channels, "channel", source, exact)
        factors, offsets = torch.broadcast_tensors(factors, offsets)

    inputs = (source, first, second, lam, factors, offsets)
    differentiable = source.requires_grad and torch.is_grad_enabled() and dtype != torch.uint8
    if out is None:
        if is_traced(*inputs):
            return _op(*inputs, dtype, backend)
        return _Direct.apply(*inputs, dtype, backend) if differentiable else _compute(*inputs, dtype, backend)
    if differentiable or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError("out cannot be given where a gradient is wanted, as in PyTorch's own ops")
    if is_traced(*inputs, out) or usable("out", out) is not out:
        mixed = _op(*inputs, dtype, backend)
        if is_transformed() and _private.is_batched(mixed):
            raise NotImplementedError("mix_gather does not support out under vmap, as PyTorch's own ops do not")
        out.copy_(mixed)
        return out
    if any(overlaps(out, given) for given in inputs if given is not None):
        raise ValueError("out must not share memory with the other arguments, which are read while it is written")
    _fill(*inputs, out, backend)
    torch.autograd.graph.increment_version(out)
    return out


def _everyday(
    source: Tensor, first: Tensor, second: Tensor, lam: float | Tensor, dtype: torch.dtype | None
) -> Tensor | None:
    """A small batch takes less time to mix than to check in full, so the usual call is recognised and made at once."""
    if type(source) is not Tensor or is_traced() or source.requires_grad or not source.is_cpu:
        return None
    if _backends.barred or _backends.torch_only():
        return None
    native = _native()
    return native and native.everyday(source, first, second, lam, dtype)


@cache
def _native() -> Any:
    return None if _backends.why_not("native", torch.device("cpu")) else import_module("fastdg.mixing._gather_native")


def _result_dtype(source: Tensor, rows: int, dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    if dtype is not None and dtype not in DTYPES:
        raise TypeError(f"dtype must be {KINDS} type, got {dtype}")
    if out is None:
        return dtype or (torch.float32 if source.dtype == torch.uint8 else source.dtype)
    if is_distributed(out):
        raise TypeError("mix_gather does not support a DTensor as out")
    _checks.tensor("out", out, (dtype,) if dtype else DTYPES, f"a {dtype}" if dtype else KINDS)
    _checks.same_device("out", out, source)
    if out.shape != (rows, *source.shape[1:]):
        raise ValueError(f"out must have shape {[rows, *source.shape[1:]]}, got {list(out.shape)}")
    return out.dtype


def per_row(name: str, value: Any, count: int, source: Tensor) -> Tensor:
    return _values(name, value, count, "row", source, torch.float32)


def _values(name: str, value: Any, count: int, each: str, source: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` as `[1]` or `[count]`, made without a copy from the host, which a CUDA graph could not hold."""
    if isinstance(value, (list, tuple)) and value:
        value = torch.cat([_values(name, number, 1, each, source, dtype) for number in value])
    elif not isinstance(value, Tensor):
        return torch.full((1,), _checks.number(name, value), dtype=dtype, device=source.device)
    value = usable(name, value)
    if value.dim() == 0 and value.device.type == "cpu" and not value.requires_grad:
        value = torch.ones((), dtype=dtype, device=source.device) * value
    _checks.same_device(name, value, source)
    if value.numel() != 1 and (value.numel() != count or count not in value.shape):
        raise ValueError(f"{name} must be a number or [{count}], one for each {each}, got shape {list(value.shape)}")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but mix_gather is differentiable only in source; detach it")
    values: Tensor = value.reshape(-1).to(dtype)
    return values


@cache
def _say_once(reason: str) -> None:
    warnings.warn(f"mix_gather is taking its slower PyTorch path on CUDA: {reason}", stacklevel=5)


def _fill(
    source: Tensor,
    first: Tensor,
    second: Tensor,
    lam: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    out: Tensor,
    backend: str,
) -> None:
    declined = _backends.NO_FLOAT64 if lam.dtype == torch.float64 else {}
    if _backends.choose("mix_gather", backend, source.device, declined) == "native":
        return _native().fill(source, first, second, lam, scale, shift, out)
    if backend == "auto" and source.is_cuda and not _backends.torch_only():
        reason = _backends.why_not("native", source.device, "mix_gather") or declined.get("native")
        if reason:  # Otherwise the kernel is barred, and whoever barred it has said why.
            _say_once(reason)
    _gather_torch.fill(source, first, second, lam, scale, shift, out)


def _compute(
    source: Tensor,
    first: Tensor,
    second: Tensor,
    lam: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    out = new_rows(source, len(first), dtype)
    if source.is_cpu and backend != "torch" and _native():
        to_fill(out)
    _fill(source, first, second, lam, scale, shift, out, backend)
    return out


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    source, first, second, lam, scale = inputs[:5]
    ctx.rows, ctx.dtype, ctx.order = source.shape[0], source.dtype, memory_order(source)
    ctx.save_for_backward(first, second, lam, scale)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Each source row sums its uses in a fixed order. Scattering with atomics would not repeat bit for bit."""
    if any(ctx.needs_input_grad[1:]):  # Under `vmap`, or in a stored graph, `_values` could not tell.
        raise NotImplementedError("mix_gather does not support a gradient in lam, scale or shift; detach them")
    first, second, lam, scale = ctx.saved_tensors
    if grad.numel() == 0:
        return grad.new_zeros(ctx.rows, *grad.shape[1:], dtype=ctx.dtype), *[None] * 7
    grad = grad.to(lam.dtype)
    if scale is not None:
        grad = grad * _gather_torch.along_channels(scale, grad)
    grad = grad.permute(ctx.order)
    lam = torch.where(second < 0, 0.5, lam)  # An unmixed row is half and half of itself.
    used, order = torch.cat([first, torch.where(second < 0, first, second)]).sort(stable=True)
    starts = torch.searchsorted(used, torch.arange(ctx.rows, device=grad.device))
    weights, flat = torch.cat([lam, 1 - lam])[order], grad.reshape(grad.shape[0], -1)
    sums = F.embedding_bag(order % first.shape[0], flat, starts, mode="sum", per_sample_weights=weights)
    return restored(sums.to(ctx.dtype).view(ctx.rows, *grad.shape[1:]), ctx.order), *[None] * 7


def _fake(source: Tensor, first: Tensor, *rest: Any) -> Tensor:
    return new_rows(source, first.shape[0], dtype=rest[-2])


_op = _ops.register("mix_gather", _compute, fake=_fake, setup_context=_setup_context, backward=_backward)


class _Direct(torch.autograd.Function):
    """The same op without the dispatcher's cost."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _setup_context(ctx, inputs, output := _compute(*inputs))
        return output

    backward = staticmethod(_backward)
