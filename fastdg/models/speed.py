"""Ways to make a user's model faster or smaller for a while, without changing what it computes or how it is saved."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fastdg._shared import _private
from fastdg._shared._pieces import in_pieces


def plain_convolutions(modules: Iterable[nn.Module | nn.Parameter]) -> list[nn.Parameter]:
    """The weights of the 2-d convolutions that are not channels-last."""
    layers = (layer for module in modules if isinstance(module, nn.Module) for layer in module.modules())
    weights = (
        dict(layer.named_parameters(recurse=False)).get("weight") for layer in layers if type(layer) is nn.Conv2d
    )
    return [w for w in weights if w is not None and not w.is_contiguous(memory_format=torch.channels_last)]


def set_layout(weights: Iterable[nn.Parameter], layout: torch.memory_format) -> None:
    """A convolution's output follows its weight's layout, so the rest of the network does too."""
    for weight in weights:
        weight.data, weight.grad = weight.data.contiguous(memory_format=layout), None


def takes_channels_last(model: nn.Module, probe: Callable[[], object]) -> bool:
    """Whether `probe`, a forward and backward pass, still runs. One that calls `view` on a feature map does not."""
    weights = plain_convolutions([model])
    if not any(type(layer) is nn.Conv2d for layer in model.modules()):
        return False
    set_layout(weights, torch.channels_last)
    try:
        probe()
    except RuntimeError:
        return False
    finally:
        set_layout(weights, torch.contiguous_format)
    return True


@contextmanager
def called_through(module: nn.Module, call: Callable[..., Any] | None) -> Iterator[None]:
    """Meanwhile `call` runs in its place, for whoever holds the module. Its copies are not affected."""
    before = getattr(module, _private.OWN_CALL)
    setattr(module, _private.OWN_CALL, call or before)
    try:
        yield
    finally:
        setattr(module, _private.OWN_CALL, before)


def bounded(module: nn.Module, size: int) -> AbstractContextManager[None]:
    """Whoever calls the module meanwhile, at most `size` samples are in it at once."""
    call = getattr(module, _private.OWN_CALL) or partial(_private.plain_call, module)
    return called_through(module, lambda *inputs, **options: in_pieces(partial(call, **options), module, inputs, size))
