"""Which calls on CUDA tensors make the host wait for the device."""

import torch
from torch import Tensor

from .places import HOST, place_of, tensors_in

READ_VALUES = {
    "item", "tolist", "__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__", "__format__",
    "__repr__", "is_nonzero", "equal", "allclose",
}  # fmt: skip
SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
CHECK_THEIR_RESULT = {"linalg_cholesky", "linalg_eigh", "linalg_inv", "linalg_solve", "linalg_svd", "inverse"}
# These take numbers, and read a tensor that is given for one: in any argument, or in any but the first.
FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm", "zeros"}
TAKE_NUMBERS = {
    "expand", "full_like", "narrow", "new_empty", "new_full", "new_ones", "new_zeros", "one_hot", "repeat", "reshape",
    "roll", "select", "split", "topk", "view",
}  # fmt: skip
FILLS = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}


def _on_device(*values):
    return any(place_of(tensor) is not HOST for tensor in tensors_in(*values))


def call_waits(name, args, kwargs):
    if name in READ_VALUES or name in SHAPED_BY_VALUES or name in CHECK_THEIR_RESULT:
        return True
    options = [value for key, value in kwargs.items() if key != "out"]
    if name in FACTORIES:
        return _on_device(args, options)
    if name == "one_hot" and kwargs.get("num_classes", args[1] if len(args) > 1 else -1) == -1:
        return True
    if name in TAKE_NUMBERS:
        return _on_device(args[1:], options)
    if name in FILLS:
        return _on_device(kwargs.get("value", args[-1]))
    if name == "where":
        return len(args) + len(kwargs) == 1
    if name == "repeat_interleave":
        return isinstance(kwargs.get("repeats", args[:2][-1]), Tensor) and kwargs.get("output_size") is None
    return False


def _parts(index):
    return index if isinstance(index, tuple) else (index,)


def is_advanced(index):
    """Whether an index selects by arrays, rather than giving a view."""
    return any(not isinstance(part, int) and getattr(part, "ndim", isinstance(part, list)) for part in _parts(index))


def index_waits(index, value=None):
    """Whether indexing a CUDA tensor waits. `value` is what is assigned, if anything."""
    arrays = [tensor for tensor in tensors_in(index) if tensor.ndim]
    if any(not isinstance(part, Tensor) and is_advanced(part) for part in _parts(index)):
        return True  # A list or a NumPy array is copied to the device.
    if any((place_of(tensor) is HOST) == bool(tensor.ndim) for tensor in tensors_in(index)):
        return True  # So is an array on the host, and a single number on the device is read.
    has_mask = any(array.dtype == torch.bool for array in arrays)
    if value is None or _on_device(value) or not arrays:
        return has_mask
    # A number goes through one mask by `masked_fill_`. For any other arrays, it is first copied to the device.
    return not (has_mask and len(arrays) == 1)
