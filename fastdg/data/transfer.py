"""Copies to the device that never wait for the work queued there."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastdg._shared._private import tree_map

ALIGNMENT = 16  # bytes; Triton compiles a kernel again for an address that is not a multiple of it


def send(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and tensor.device.type == "cpu" and tensor.layout == torch.strided:
        _refuse_in_a_capture()
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def send_together(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Small CPU tensors in one copy, since on a GPU each copy costs more than its bytes."""
    if device.type != "cuda" or not tensors:
        return {name: tensor.to(device) for name, tensor in tensors.items()}
    _refuse_in_a_capture()
    starts, end = {}, 0
    for name, tensor in tensors.items():
        starts[name] = end
        end += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT

    def part(buffer: Tensor, name: str) -> Tensor:
        tensor = tensors[name]
        return buffer[starts[name] : starts[name] + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    packed = torch.empty(end, dtype=torch.uint8, pin_memory=True)
    for name, tensor in tensors.items():
        part(packed, name).copy_(tensor)
    packed = packed.to(device, non_blocking=True)
    return {name: part(packed, name) for name in tensors}


def _refuse_in_a_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph cannot hold a copy from the host")


def streamed(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """On a GPU, each batch is copied on a side stream while the steps before it are still being computed."""
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    for batch in batches:
        if side is None or not _all_on_the_host(batch):
            yield _sent(batch, device)
            continue
        main = torch.cuda.current_stream(device)
        with torch.cuda.stream(side):
            batch = _sent(batch, device)
        main.wait_stream(side)
        for x in tensors_in(batch):
            x.record_stream(main)
        yield batch


def leaves_of(batch: Any) -> list[Any]:
    """The tensors in nested containers, and what else is in them."""
    found: list[Any] = []
    map_tensors(found.append, batch, found.append)
    return found


def tensors_in(batch: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(batch) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], batch: Any, other: Callable[[Any], Any] = lambda x: x) -> Any:
    """`function` of each tensor in nested containers, and `other` of what else is in them."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if isinstance(leaf, dict | UserDict):  # A tokeniser's own kind of dictionary keeps its attributes.
            mapped = copy.copy(leaf)
            mapped.update(map_tensors(function, dict(leaf), other))
            return mapped
        if isinstance(leaf, Mapping):
            return map_tensors(function, dict(leaf), other)
        return other(leaf)

    if isinstance(batch, Tensor):
        return function(batch)
    return tree_map(one, batch, is_leaf=lambda x: isinstance(x, PackedSequence))  # Its sizes must stay on the CPU.


def _all_on_the_host(batch: Any) -> bool:
    """Whether it holds CPU tensors and nothing that may hide others."""
    return all(isinstance(x, Tensor) and not x.is_cuda and x.layout == torch.strided for x in leaves_of(batch))


def _sent(batch: Any, device: torch.device) -> Any:
    """An object that holds tensors, such as a batch of graphs, moves itself."""
    return map_tensors(lambda x: send(x, device), batch, lambda x: x.to(device) if hasattr(x, "to") else x)
