"""Copies to the device that never wait for the work queued there."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

ALIGNMENT = 16  # bytes; Triton compiles a kernel again for an address that is not a multiple of it


def send(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def send_together(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Small CPU tensors in one copy, since on a GPU each copy costs more than its bytes."""
    if device.type != "cuda" or not tensors:
        return {name: tensor.to(device) for name, tensor in tensors.items()}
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


def streamed(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """On a GPU, each batch is copied on a side stream while the steps before it are still being computed."""
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    for batch in batches:
        if side is None or any(not isinstance(x, Tensor) or x.is_cuda for x in tree_leaves(batch)):
            yield _sent(batch, device)
            continue
        main = torch.cuda.current_stream(device)
        with torch.cuda.stream(side):
            batch = _sent(batch, device)
        main.wait_stream(side)
        for x in tensors_in(batch):
            x.record_stream(main)
        yield batch


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, batch)
    return found


def map_tensors(function: Callable[[Tensor], Any], batch: Any, other: Callable[[Any], Any] = lambda x: x) -> Any:
    """`function` of each tensor in nested containers, and `other` of what else is in them."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if isinstance(leaf, Mapping):  # a tokeniser's own kind of dictionary
            return map_tensors(function, dict(leaf), other)
        return other(leaf)

    return function(batch) if isinstance(batch, Tensor) else tree_map(one, batch)


def _sent(batch: Any, device: torch.device) -> Any:
    """An object that holds tensors, such as a batch of graphs, moves itself."""
    return map_tensors(lambda x: send(x, device), batch, lambda x: x.to(device) if hasattr(x, "to") else x)
