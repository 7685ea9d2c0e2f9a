"""Sees every call of a PyTorch function: checks where its arguments are, runs it on the host, and places its result."""

import threading
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import arithmetic, card, compiled, gradients, graphs, ledger, randomness, transfers, waits
from .places import HOST, caller_knows_the_truth, pin, place_of, put, share_memory, tensors_in

METHODS = transfers.METHODS | {"data_ptr": compiled.data_ptr, "register_hook": gradients.register_hook}
# These say nothing of places and make no tensor.
UNTOUCHED = {
    "__len__", "__hash__", "__set__", "_has_compatible_shallow_copy_type", "_parse_to", "device", "dim",
    "element_size", "is_contiguous", "is_floating_point", "numel", "size", "stride", "untyped_storage", "result_type",
}  # fmt: skip
# These take only the shape of their second argument.
SHAPED_LIKE = {"expand_as", "reshape_as", "view_as"}
# Elsewhere a CPU tensor of no dimensions counts as a number, and may meet a CUDA tensor.
TAKE_NO_NUMBERS = {"cat", "stack", "equal", "index_add", "index_add_", "index_select", "gather", "dot", "matmul"}
FROM_DATA = {"tensor", "as_tensor", "asarray"}


def _attribute(getter, tensor):
    name, place = getattr(getter.__self__, "__name__", None), place_of(tensor)
    if name in ("device", "is_cuda", "is_cpu") and place is not HOST and not caller_knows_the_truth():
        return {"device": place, "is_cuda": True, "is_cpu": False}[name]
    value = getter(tensor)
    return put(value, place) if name in ("grad", "_grad") and value is not None else value


def _mixed(name, *places):
    found = " and ".join(map(str, places))
    return RuntimeError(f"Expected all tensors to be on the same device, but found {found} in {name}")


def _common_place(name, tensors):
    places = [place_of(tensor) for tensor in tensors]
    place = next((place for place in places if place is not HOST), HOST)
    written = tensors[0] if tensors and name.endswith("_") and not name.endswith("__") else None
    for tensor, other in zip(tensors, places, strict=True):
        if other is not place:
            is_number = other is HOST and not tensor.ndim and name not in TAKE_NO_NUMBERS and tensor is not written
            if not is_number and not caller_knows_the_truth():
                raise _mixed(name, place, other)
    return place


def _index(function, tensor, index, value=None):
    place, arrays = place_of(tensor), tensors_in(index)
    for array in arrays:
        if array.ndim and place_of(array) not in (HOST, place):
            raise RuntimeError(f"indices should be either on cpu or on the same device as the indexed tensor ({place})")
    if place is HOST:
        if any(place_of(array) is not HOST for array in arrays):
            ledger.wait("an index")
    elif waits.index_waits(index, value):
        ledger.wait("an index")
    if value is None:
        return put(function(tensor, index), place)
    if isinstance(value, Tensor) and place_of(value) is not place and (value.ndim or place is HOST):
        if waits.is_advanced(index):
            raise _mixed("index_put_", place, place_of(value))
        transfers.record(value, place)
    return function(tensor, index, value)


def _from_data(function, name, args, kwargs):
    device = kwargs.pop("device", None)
    if name == "new_tensor":
        device = place_of(args[0]) if device is None else device
        function, args = partial(function, args[0]), args[1:]
    data = args[0] if args else kwargs.pop("data")
    if not isinstance(data, Tensor) and any(place_of(tensor) is not HOST for tensor in tensors_in(data)):
        ledger.wait(name)
    return transfers.from_data(lambda data, **options: function(data, *args[1:], **options), data, device, kwargs)


def _call(function, name, args, kwargs):
    tensors = tensors_in(args[:1] if name in SHAPED_LIKE else args, *kwargs.values())
    if kwargs.get("device") is None:
        place = _common_place(name, tensors)
    elif (place := card.resolve(kwargs["device"])) in card.DEVICES:
        kwargs["device"] = HOST
    else:
        place = HOST
    randomness.check_generators((*args, *kwargs.values()), place)
    if place is HOST:
        with graphs.on_host():
            return function(*args, **kwargs)

    card.use()
    if name in ("numpy", "__array__"):
        if not kwargs.get("force"):
            raise TypeError(f"can't convert {place} device type tensor to numpy. Use Tensor.cpu() first.")
        return transfers.to(args[0].detach(), HOST).numpy()
    if waits.call_waits(name, args, kwargs):
        ledger.wait(name)
    with randomness.drawing_on(place) if name in randomness.DRAWS else nullcontext():
        result = arithmetic.compute(function, name, args, kwargs)
    on_host = [tensor for tensor in tensors if place_of(tensor) is HOST]
    for tensor in tensors_in(result):
        if not any(share_memory(tensor, given) for given in on_host):
            put(tensor, place)
    return result


class PretendCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # An object that poses as a tensor goes first, and its own calls come back here.
        if name == "__get__":
            return _attribute(function, *args)
        if name in UNTOUCHED or getattr(function, "__module__", "") == "torch.distributed.distributed_c10d":
            return function(*args, **kwargs)
        if name in METHODS:
            return METHODS[name](*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return _index(function, *args)
        if name in ("backward", "grad") or getattr(function, "namespace", "") == "fastdg":
            # A mode is off while it handles a call, but these call back into code that must see the pretend places.
            with self:
                result = torch.overrides.redispatch_function(function, types, args, kwargs)
            return gradients.place_like(result, map(place_of, tensors_in(args[1]))) if name == "grad" else result

        pinned = kwargs.pop("pin_memory", False)
        run = _from_data if name in FROM_DATA or name == "new_tensor" else _call
        result = run(function, name, args, kwargs)
        return transfers.pin_memory(pin(result)) if pinned else result


def install():
    if not hasattr(torch.overrides, "redispatch_function"):
        raise RuntimeError(f"the pretend GPU needs a newer torch than {torch.__version__}")
    start_thread = threading.Thread._bootstrap_inner

    def start_thread_in_mode(thread):
        with PretendCuda():
            start_thread(thread)

    threading.Thread._bootstrap_inner = start_thread_in_mode  # A mode belongs to one thread.
    PretendCuda().__enter__()
