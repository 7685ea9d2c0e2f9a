"""Autograd makes gradients in C++, so each is given its place where it comes back into Python."""

from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function, _SingleLevelFunction

from .places import place_of, put, tensors_in


def place_like(gradients, places):
    for gradient, place in zip(gradients, places, strict=False):
        if gradient is not None and place is not None:
            put(gradient, place)
    return gradients


def register_hook(tensor, hook):
    place = place_of(tensor)
    return tensor.register_hook(lambda gradient: hook(*place_like([gradient], [place])))


def install():
    backward = BackwardCFunction.apply
    group = torch._C._group_tensors_by_device_and_dtype

    def apply(forward, cls, *args, **kwargs):
        result = forward.__get__(None, cls)(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        for output in tensors_in(outputs):
            if isinstance(output.grad_fn, BackwardCFunction):
                output.grad_fn.pretend_places = [place_of(x) if isinstance(x, Tensor) else None for x in outputs]
        return result

    def apply_backward(ctx, *gradients):
        return backward(ctx, *place_like(gradients, getattr(ctx, "pretend_places", ())))

    def group_by_place(*args, **kwargs):
        """The optimisers and gradient clipping move tensors to the device that this names."""
        groups = group(*args, **kwargs)
        return {(place_of(tensors_in(found[0])[0]), dtype): found for (_, dtype), found in groups.items()}

    Function.apply = classmethod(partial(apply, vars(Function)["apply"]))
    # The fused losses go past that one.
    _SingleLevelFunction.apply = classmethod(partial(apply, vars(torch._C._FunctionBase)["apply"]))
    BackwardCFunction.apply = apply_backward
    torch._C._group_tensors_by_device_and_dtype = group_by_place
