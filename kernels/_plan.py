"""Plans: a loss's launcher runs once for each shape, and every call replays the launches that it listed.

A small batch's kernels take a tenth of the time that Triton's ordinary launches and PyTorch's allocations do. So a
launcher sees only `Buffer`s, and a call allocates one workspace and passes addresses to the compiled kernels.
A plan holds no memory and no stream, so threads may share it and a CUDA graph may capture it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import _launch, probe

KNOWN_TRITONS = ("3.6", "3.7", "3.8")  # These call `CompiledKernel.run` alike.
SMALL_SCRATCH = 16 << 20  # A buffer of up to this many bytes is kept too, which saves the host an allocation.
UPSTREAM, LOSS, KEPT, SCRATCH = -3, -3, -2, -1  # Places at the end of a pass's list of tensors.


class Buffer(NamedTuple):
    """Memory that a plan knows by its `home` in a pass's list of tensors. An argument has strides, and no offset."""

    home: int
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    strides: tuple[int, ...] = ()
    offset: int | None = None

    def of(self, tensors: Sequence[Any]) -> Any:
        if self.offset is None:
            return tensors[self.home]
        end = self.offset + math.prod(self.shape) * self.dtype.itemsize
        return tensors[self.home][self.offset : end].view(self.dtype).view(self.shape)


class Deferred(NamedTuple):
    """Gradients that lack their last kernel. `finish(features, saved, upstream, dtype)` launches it, and gives them."""

    saved: Tensor
    finish: Callable[[Tensor, Tensor, Tensor, torch.dtype], Sequence[Tensor]]


def current_stream(device: int) -> int:
    return triton.runtime.driver.active.get_current_stream(device)


@cache
def _parameters(kernel: Any) -> tuple[list[str], list[bool]]:
    """Their names, and which are constants. A kernel annotates no other."""
    return kernel.arg_names, [name in kernel.fn.__annotations__ for name in kernel.arg_names]


compiled_kernels: dict[tuple[Any, ...], Any] = {}  # Plans share them, so a new batch size needs no ordinary launch.


class Pass:
    """The steps of a forward or a backward pass. Each is a kernel or a function, a grid or None, and arguments."""

    def __init__(self) -> None:
        self.steps: list[tuple[Any, tuple[int, ...] | None, tuple[Any, ...], dict[str, Any]]] = []
        self.replays: dict[Any, list[tuple[Any, ...]]] = {}  # By the gradient's dtype and the addresses' alignment.

    def run(self, tensors: list[Any], device: torch.device, dtype: torch.dtype | None = None) -> None:
        addresses = [x.data_ptr() if isinstance(x, Tensor) else 0 for x in tensors]
        variant = dtype, *[address % 16 == 0 for address in addresses]
        replay = self.replays.get(variant)
        if replay is None:
            if why_not_replayed(device):
                self._run_ordinarily(tensors)
                return
            described = [self._described(step, device, variant) for step in self.steps]
            keys = [key for key, _, _ in described]
            found = [key and compiled_kernels.get(key) for key in keys]
            if ran := None in found:
                found = self._run_ordinarily(tensors)
                compiled_kernels.update((key, kernel) for key, kernel in zip(keys, found, strict=True) if key)
            self.replays[variant] = replay = list(map(self._recorded, found, described))
            if ran:
                return
        if device.index == torch.cuda.current_device():
            self._replay(replay, tensors, addresses, device.index)
        else:
            with torch.cuda.device(device):
                self._replay(replay, tensors, addresses, device.index)

    def _run_ordinarily(self, tensors: list[Any]) -> list[Any]:
        compiled = []
        for target, grid, args, options in self.steps:
            target, *given = [arg.of(tensors) if type(arg) is Buffer else arg for arg in (target, *args)]
            compiled.append(target(*given) if grid is None else _launch.launch(target, grid, *given, **options))
        return compiled

    @staticmethod
    def _described(step: tuple[Any, ...], device: torch.device, variant: tuple[Any, ...]) -> tuple[Any, ...]:
        """A key with all that Triton specialises on, the values of the launch, and where its addresses go."""
        target, grid, args, options = step
        if grid is None:
            return (), [target, *args], ()
        names, constant = _parameters(target)
        key, pointers = [target, device, variant, *options.items()], []
        for place, value in enumerate(args):
            if (kind := type(value)) is Buffer:
                pointers.append((place + 9, value.home, value.offset or 0))
                key.append((value.home, value.dtype))
            elif kind is int and not constant[place]:
                key.append(1 if value == 1 else (value & 15 == 0, value >> 31))
            else:  # A tuple that is no constant holds floats.
                key.append(value if constant[place] else len(value) if kind is tuple else kind)
        grid = (*grid, 1, 1)[:3]
        return tuple(key), [*grid, *[None] * 6, *args, *[options[name] for name in names[len(args) :]]], pointers

    @staticmethod
    def _recorded(compiled: Any, described: tuple[Any, ...]) -> tuple[Any, ...]:
        """After the grid come the stream, the function, its metadata and three hooks."""
        key, values, pointers = described
        if key:
            values[4:6] = compiled.function, compiled.packed_metadata
        return compiled.run if key else None, values, pointers

    @staticmethod
    def _replay(replay: list[tuple[Any, ...]], tensors: list[Any], addresses: list[int], device: int) -> None:
        stream = current_stream(device)
        for run, values, pointers in replay:
            if run is None:
                function, *given = [value.of(tensors) if type(value) is Buffer else value for value in values]
                function(*given)
                continue
            values = values.copy()
            values[3] = stream
            for place, home, offset in pointers:
                values[place] = addresses[home] + offset
            run(*values)


class Plan:
    """What a launcher is given. Kernels take buffers by position, and write the float32 value to `loss`."""

    loss, upstream = Buffer(LOSS), Buffer(UPSTREAM)

    def __init__(self, launcher: Callable[..., None], device: torch.device, tf32: bool, *described: Any) -> None:
        self.key: tuple[Any, ...] = launcher, device, tf32, *described
        self.device, self.hopper, self.tf32 = device, _launch.is_hopper(device), tf32
        self.sizes = {KEPT: 0, SCRATCH: 0}
        self.shapes: list[tuple[int, ...]] = []
        self.forward, self.backward = Pass(), Pass()
        launcher(self, *[self._stand_in(home, description) for home, description in enumerate(described)])

    @staticmethod
    def _stand_in(home: int, description: Any) -> Any:
        if description is Callable:
            return Buffer(home)
        is_tensor = type(description) is tuple and type(description[0]) is torch.Size
        return Buffer(home, *description) if is_tensor else description

    def _reserve(self, home: int, shape: tuple[int, ...], dtype: torch.dtype) -> Buffer:
        size = math.prod(shape) * dtype.itemsize
        home = KEPT if size <= SMALL_SCRATCH else home
        offset = self.sizes[home]
        self.sizes[home] += size + -size % 256
        return Buffer(home, shape, dtype, (), offset)

    def kept(self, *shape: int, dtype: torch.dtype = torch.float32) -> Buffer:
        """Unwritten memory that lasts until the backward pass."""
        return self._reserve(KEPT, shape, dtype)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Buffer:
        """Unwritten memory for the forward pass alone."""
        return self._reserve(SCRATCH, shape, dtype)

    def gradient(self, *shape: int) -> Buffer:
        """The next contiguous result of the backward pass, which holds every launch from here on. That pass may run
        twice, and sees the first argument, what is `kept`, and `upstream`. It chooses the first gradient's dtype."""
        self.shapes.append(shape)
        return Buffer(len(self.shapes), shape)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        if 0 not in grid:
            (self.backward if self.shapes else self.forward).steps.append((kernel, grid, args, options))

    def call(self, function: Callable[..., object] | Buffer, *args: Any) -> None:
        """A step for PyTorch, such as a long sort or a collective. `function` may be an argument of the launcher."""
        (self.backward if self.shapes else self.forward).steps.append((function, None, args, {}))

    def run(self, args: tuple[Any, ...]) -> tuple[Tensor, Deferred]:
        new, kept, scratch = args[0].new_empty, self.sizes[KEPT], self.sizes[SCRATCH]
        loss, saved = new((), dtype=torch.float32), new(kept, dtype=torch.uint8)
        self.forward.run([*args, loss, saved, new(scratch, dtype=torch.uint8) if scratch else None], self.device)
        return loss, Deferred(saved, self.finish)

    def finish(self, features: Tensor, saved: Tensor, upstream: Tensor, dtype: torch.dtype) -> list[Tensor]:
        shape, given, strides = self.key[3]
        if features.stride() != strides and features.shape == shape:  # A hook on saved tensors has laid them out anew.
            return plan_for(*self.key[:3], (shape, given, features.stride()), *self.key[4:]).finish(
                features, saved, upstream, dtype
            )
        gradients = [saved.new_empty(self.shapes[0], dtype=dtype)]
        gradients += [saved.new_empty(shape, dtype=torch.float32) for shape in self.shapes[1:]]
        self.backward.run([features, *gradients, upstream, saved, None], self.device, dtype)
        return gradients


plan_for = lru_cache(maxsize=512)(Plan)


def planned(launcher: Callable[..., None]) -> Callable[..., tuple[Tensor, Deferred]]:
    """From `launcher(plan, *args)`, the function of `*args` that gives the loss and its deferred gradients.

    The launcher sees tensors and functions as buffers. Its other arguments are hashable, and part of the plan's key.
    """

    def run(*args: Any) -> tuple[Tensor, Deferred]:
        described = [
            (x.shape, x.dtype, x.stride()) if isinstance(x, Tensor) else Callable if callable(x) else x for x in args
        ]
        return plan_for(launcher, args[0].device, _launch.takes_tf32(), *described).run(args)

    return run


def example(title: str, launcher: Callable[..., Any], *args: Any, tf32: bool = False) -> _launch.Example:
    """Both passes of a planned launcher."""

    def both_ways() -> None:
        loss, gradients = launcher(*args)
        gradients.finish(args[0], gradients.saved, loss, args[0].dtype)

    return _launch.Example(title, both_ways, tf32)


@cache
def why_not_replayed(device: torch.device) -> str | None:
    """Why ordinary launches serve on `device`, or None if plans call the compiled kernels themselves."""
    if device.type != "cuda" or triton.knobs.runtime.interpret:
        return "Triton's interpreter compiles no kernel"
    if ".".join(triton.__version__.split(".")[:2]) not in KNOWN_TRITONS:
        return f"fastdg knows how Triton {', '.join(KNOWN_TRITONS)} launch a kernel, and this is {triton.__version__}"
    try:
        described = Pass._described((probe.probe_kernel, (1,), (Buffer(0),), {}), device, ())
        replay = Pass._recorded(probe.launch_one(device), described)
        out = torch.empty(1, dtype=torch.float32, device=device)
        with torch.cuda.device(device):
            Pass._replay([replay], [out], [out.data_ptr()], out.device.index)
    except (AttributeError, TypeError) as error:
        return f"this Triton launches a kernel in a way that fastdg does not know ({error})"
    return None
