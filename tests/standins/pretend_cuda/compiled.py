"""Launches of Triton's kernels and calls into the extension, which see only addresses."""

import math
from importlib.util import find_spec

import torch

from fastdg._shared import _verdicts

from .. import tensor_cores
from . import card, graphs, ledger
from .places import HOST, place_of, tensors_in

HOST_AS_GPU = -2  # the device on which `_C.mix` runs the CUDA kernel's threads on the host, one after another
MIX_DEVICE = 10  # which of its arguments that is
GRID_LIMITS = (2**31 - 1, 65535, 65535)
_addresses = {}


def data_ptr(tensor):
    address = tensor.data_ptr()
    if address:
        _addresses[address] = place_of(tensor)
    return address


def _check_addresses(name, values, place):
    for value in values:
        if isinstance(value, tuple):
            _check_addresses(name, value, place)
        elif isinstance(value, int) and _addresses.get(value, place) is not place:
            raise RuntimeError(f"_C.{name} runs on {place}, and would crash on an address on {_addresses[value]}")


def _checked(name, function):
    def call(*args, **kwargs):
        args, place = list(args), HOST
        if name == "mix" and args[MIX_DEVICE] >= 0:
            place, args[MIX_DEVICE] = card.resolve(args[MIX_DEVICE]), HOST_AS_GPU
            ledger.launch("mix_kernel")
        elif kwargs.get("device", -1) >= 0:
            place, kwargs["device"] = card.resolve(kwargs["device"]), HOST_AS_GPU
            ledger.launch(f"{name}_kernel")
        _check_addresses(name, (*args, *kwargs.values()), place)
        return function(*args, **kwargs) if place is HOST else graphs.launched(function, *args, **kwargs)

    return call


def _install_extension():
    from fastdg import _C

    for name, function in list(vars(_C).items()):
        if callable(function) and not name.startswith("_"):
            setattr(_C, name, _checked(name, function))
    _C.why_not_gpu = lambda device: None


def _launcher(kernel, grid):
    def launch(*args, **options):
        places = {place_of(tensor) for tensor in tensors_in(args, *options.values())}
        if places != {HOST}:  # Tests may also give the interpreter CPU tensors alone.
            if places != {card.resolve("cuda")}:
                found = ", ".join(sorted(map(str, places)))
                raise ValueError(f"{kernel.fn.__name__} is launched on {card.resolve('cuda')}, with tensors on {found}")
            if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
                raise RuntimeError(f"Triton Error [CUDA]: invalid argument (a grid of {grid})")
            ledger.launch(kernel.fn.__name__, math.prod(grid))
        with torch._C.DisableTorchFunction():
            return graphs.launched(kernel.run, *args, grid=grid, warmup=False, **options)

    return launch


def _install_triton():
    from triton.runtime.interpreter import InterpretedFunction

    InterpretedFunction.__getitem__ = _launcher
    tensor_cores.install()


def install():
    # The interpreter would take minutes over a real card's trials.
    _verdicts.FEW, _verdicts.MANY, _verdicts.WIDE = 48, 96, 48
    if find_spec("triton"):
        _install_triton()
    if find_spec("fastdg._C"):
        _install_extension()
