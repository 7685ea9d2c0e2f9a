"""The kinds of tensor that a caller may pass, and the gate between them and code that reads raw memory.

Many tensors do not hold their values at `data_ptr()`: wrapper subclasses, the wrappers of `torch.func`, lazily negated
views, sparse tensors. Every argument goes through `usable`, by way of _checks.py. If `is_traced` is then False, a
kernel may have the arguments. Otherwise the call goes through PyTorch's dispatcher (_ops.py), which unwraps them.
"""

import sys
from collections.abc import Callable
from functools import reduce, wraps
from operator import or_
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastdg._shared import _private
from fastdg._shared._private import dispatch_keys, is_functional, is_in_dispatch_mode, is_jit_tracing, is_transformed

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Each special kind of tensor has a dispatch key of its own, so a list of the harmless keys shuts out future kinds too.
_HARMLESS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
_HARMLESS_BITS = reduce(or_, map(_private.dispatch_bits, _HARMLESS))
_BASE_TYPES = (Tensor, nn.Parameter)
_PLAIN_TYPES = frozenset({type(None), bool, int, float, str})


def is_addressable(x: Tensor) -> bool:
    """Whether `x` is on the CPU or CUDA, and its values are what lies at its address with its strides."""
    return not dispatch_keys(x).raw_repr() & ~_HARMLESS_BITS


def is_ordinary(x: Tensor) -> bool:
    """Whether `x` is addressable and its storage holds all of it. A caller's may have been freed, as FSDP's are."""
    if not is_addressable(x):
        return False
    if x.is_contiguous():
        end = x.storage_offset() * x.itemsize + x.nbytes
    else:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        end = (x.storage_offset() + last + 1) * x.itemsize
    return bool(end <= x.untyped_storage().nbytes()) or x.numel() == 0


def is_traced(*arguments: object) -> bool:
    """Whether something is recording or transforming ops, or one of these `usable` arguments may want to see them."""
    if is_compiling() or is_in_dispatch_mode() or is_transformed() or is_jit_tracing():
        return True
    for x in arguments:
        if type(x) in _PLAIN_TYPES:  # It is slow for `isinstance` to find that something is no tensor.
            continue
        if isinstance(x, Tensor) and (type(x) not in _BASE_TYPES or x.is_meta or is_functional(x)):
            return True
    return False


def is_distributed(x: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded by whoever has a DTensor.
    return module is not None and isinstance(x, module.DTensor)


def usable(name: str, x: Tensor) -> Tensor:
    """`x`, or its values and gradient in a tensor that is ordinary or that the dispatcher can unwrap."""
    if not is_compiling() and is_ordinary(x):
        return x
    if x.is_nested:
        raise TypeError(f"{name} is a nested tensor, which fastdg does not support; pad it")
    if x.layout != torch.strided:
        raise TypeError(f"{name} has the layout {x.layout}, which fastdg does not support; call .to_dense()")
    if type(x) not in _BASE_TYPES and is_distributed(x):
        x = x.full_tensor()  # type: ignore[attr-defined]
    if is_compiling() or x.device.type not in ("cpu", "cuda"):
        return x
    if not (is_transformed() or (x.requires_grad and is_functional(x))):
        x = unwrapped(name, x)  # It may have outlived its transform.
    if x.is_neg() or _private.is_zero_tensor(x):
        return x.clone()
    if is_addressable(x) and not is_ordinary(x):
        raise TypeError(f"{name} has no values: its storage has been freed or shrunk")
    return x


def unwrapped(name: str, x: Tensor, *, whole_batch: bool = False) -> Tensor:
    """`x` without the wrappers of `torch.func`. With `whole_batch`, one of `vmap`'s samples stands for all of them."""
    while _private.is_wrapped(x) or (type(x) is Tensor and is_functional(x)):
        if _private.is_batched(x) and not whole_batch:
            raise TypeError(f"this op does not support vmap over {name}; call it in a loop")
        if is_functional(x):
            _private.apply_pending_writes(x)
        x = _private.without_wrapper(x)
    return x


def readable(name: str, x: Tensor) -> Tensor:
    """The values of a `usable` tensor in an ordinary one, for an op that has no gradient and must read them at once."""
    if is_jit_tracing():
        raise NotImplementedError("this op does not support torch.jit.trace, which would keep its result as a constant")
    x = x.detach()
    if not (is_transformed() or is_compiling()):
        x = unwrapped(name, x)
    if x.is_meta or isinstance(x, _private.FakeTensor):
        raise TypeError(f"{name} has no values, and the shape of this op's result depends on them")
    if type(x) is not Tensor:
        plain = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        plain.copy_(x)  # What it returns may be wrapped again.
        x = plain
    if x.device.type in ("cpu", "cuda") and not is_compiling() and not is_addressable(x):
        raise TypeError(f"this op does not support {name} under a transform or a tracer; call it outside")
    return x


def outside_transforms(op: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run an op that has no gradient as if no `torch.func` transform were under way, on its arguments' values."""

    def bare(value: Any) -> Any:
        return unwrapped("its arguments", value) if isinstance(value, Tensor) else value

    @wraps(op)
    def call(*args: Parameters.args, **options: Parameters.kwargs) -> Result:
        if not _private.is_under_torch_func():
            return op(*args, **options)
        bare_args, bare_options = [bare(value) for value in args], {key: bare(options[key]) for key in options}
        with _private.without_torch_func():
            return op(*bare_args, **bare_options)

    return call
