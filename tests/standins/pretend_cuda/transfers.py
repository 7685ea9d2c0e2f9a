"""Copies between the host and the cards, and pinned memory."""

import torch
from torch import Tensor

from . import card, ledger
from .places import HOST, is_pinned, pin, place_of, put, share_memory


def record(source, target, non_blocking=False):
    """Note that the tensor `source` is copied to the place `target`."""
    origin = place_of(source)
    if origin is target or not source.numel():
        return
    card.use()
    if origin is HOST:
        ledger.copy_to_device(source.nbytes, is_pinned(source))
    if not non_blocking and HOST in (origin, target):
        ledger.wait(f"a blocking copy to {target}")


def _moved(tensor, target, non_blocking=False, **conversion):
    if target is not HOST and target not in card.DEVICES:
        return tensor.to(target, **conversion)
    record(tensor, target, non_blocking)
    if target is place_of(tensor):
        return put(tensor.to(**conversion), target)
    result = put(tensor.to(**conversion | {"copy": True}), target)
    return pin(result) if target is HOST and non_blocking else result


def to(tensor, *args, **options):
    args, target = list(args), options.pop("device", None)
    if args and isinstance(args[0], Tensor):
        target, args[0] = place_of(args[0]), args[0].dtype
    elif args and not isinstance(args[0], torch.dtype):
        target = args.pop(0)
    options |= dict(zip(("dtype", "non_blocking", "copy"), args, strict=False))
    return _moved(tensor, place_of(tensor) if target is None else card.resolve(target), **options)


def cuda(tensor, device=None, non_blocking=False, **options):
    return _moved(tensor, card.resolve("cuda" if device is None else device), non_blocking, **options)


def copy_(target, source, non_blocking=False):
    if isinstance(source, Tensor):
        record(source, place_of(target), non_blocking)
    return target.copy_(source)


def pin_memory(tensor):
    if place_of(tensor) is not HOST:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    card.use()
    return tensor if is_pinned(tensor) else pin(tensor.clone())


def from_data(make, data, device, options):
    """`torch.tensor` and its kin, which build on the host and then make a blocking copy."""
    result = make(data, **options)
    if isinstance(data, Tensor) and not share_memory(result, data):
        put(result, place_of(data))
    return result if device is None else to(result, device)


METHODS = {
    "to": to,
    "cuda": cuda,
    "cpu": lambda tensor, **options: _moved(tensor, HOST, **options),
    "type_as": lambda tensor, other: to(tensor, other),
    "copy_": copy_,
    "pin_memory": pin_memory,
    "is_pinned": is_pinned,
    "get_device": lambda tensor: -1 if place_of(tensor) is HOST else place_of(tensor).index,
}
