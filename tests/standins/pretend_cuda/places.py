"""Where a tensor pretends to be. The mark is on its storage, so that views share it. No mark means the host."""

import sys

import torch
from torch import Tensor

HOST = torch.device("cpu")

# These parts of PyTorch hand a tensor's device to C++, which knows the truth. So they are told it too.
TOLD_THE_TRUTH = (
    "torch._dynamo", "torch._functorch", "torch._inductor", "torch._library", "torch._subclasses", "torch._utils",
    "torch.autograd", "torch.distributed", "torch.fx", "torch.nn.parallel", "torch.serialization", "torch.storage",
    "torch.utils.checkpoint",
)  # fmt: skip
GO_BETWEENS = (__package__, "torch.overrides", "torch._tensor", "torch._jit_internal")


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def place_of(tensor):
    return getattr(_storage(tensor), "pretend_place", HOST)


def put(tensor, place):
    if (storage := _storage(tensor)) is not None:
        storage.pretend_place = place
    return tensor


def is_pinned(tensor):
    return getattr(_storage(tensor), "pretend_pinned", False)


def pin(tensor):
    _storage(tensor).pretend_pinned = True
    return tensor


def share_memory(a, b):
    return _storage(a) is _storage(b)


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, slice):
            found += tensors_in(value.start, value.stop, value.step)
    return found


def first_frame_outside(packages):
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(packages):
        frame = frame.f_back
    return frame


def caller():
    """The name of the module that made the call which is being handled."""
    return first_frame_outside(GO_BETWEENS).f_globals.get("__name__", "")


def caller_knows_the_truth():
    return caller().startswith(TOLD_THE_TRUTH)
