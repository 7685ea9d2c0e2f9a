"""DANN's gradient reversal."""

from typing import Any

import torch
from torch import Tensor

from fastdg._shared import _checks
from fastdg._shared._private import is_transformed
from fastdg._shared._tensors import usable


def grad_reverse(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """`x` going forward, and `-scale` times the gradient going back (Ganin and Lempitsky, 2015).

    `scale` is a number or a 0-d tensor. A tensor can change between replays of a CUDA graph, and gets no gradient.

    >>> x = torch.ones(2, requires_grad=True)
    >>> grad_reverse(x, 0.5).sum().backward()
    >>> x.grad
    tensor([-0.5000, -0.5000])
    """
    x = _checks.floats("x", x)
    if not isinstance(scale, Tensor):
        scale = _checks.number("scale", scale)
        if not torch.compiler.is_compiling():
            return _reverse(x, -scale)
        # Torch 2.11 compiles anew for each number that a Function is given, but not for one that multiplies a tensor.
        scale = x.new_ones((), dtype=torch.promote_types(x.dtype, torch.float32)) * scale
    scale = usable("scale", scale)
    if scale.dim():
        raise ValueError(f"scale must be a number or a 0-d tensor, got shape {list(scale.shape)}")
    if scale.device.type != "cpu":
        _checks.same_device("scale", scale, x)
    return _reverse(x, -scale.detach())


def _reverse(x: Tensor, factor: float | Tensor) -> Tensor:
    if not (is_transformed() or torch.compiler.is_exporting()):
        return _Reverse.apply(x, factor)
    # An export keeps only a Function's forward pass, and not every transform takes one. This adds 0 with a slope.
    zero = torch.where(x.isfinite(), x - x.detach(), 0)
    return x.detach() + (zero * factor).to(x.dtype)


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float | Tensor) -> Tensor:
        ctx.factor = factor
        return x.clone()  # A view would forbid an in-place layer after it.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
