"""How much a forward pass computes, from its tensors' sizes. Unlike a clock, that gives one answer each time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdg._shared import _private


class Tally(TorchFunctionMode):
    """Counts the tensors that this thread makes while it is entered. A view is none."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors = self.values = self.bytes = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for made in result if isinstance(result, tuple | list) else (result,):
            if isinstance(made, Tensor) and not _private.is_view(made):
                self.tensors += 1
                self.values += made.numel()
                self.bytes += made.numel() * made.element_size()
        return result


def has_compiled_parts(module: nn.Module) -> bool:
    """A tally cannot see into them."""
    return any(isinstance(part, torch.jit.ScriptModule) or _private.is_compiled(part) for part in module.modules())
