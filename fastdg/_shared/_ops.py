"""Registering a function that reads raw memory as a PyTorch op, so that compilers and `torch.func` can see it."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastdg._shared import _private
from fastdg._shared._backends import this_thread
from fastdg._shared._private import is_transformed, tree_map


def refuse_forward_mode(ctx: Any, *tangents: Tensor) -> NoReturn:
    raise NotImplementedError("fastdg's fused ops do not support forward-mode derivatives; fastdg.reference does")


def register(
    name: str,
    compute: Callable[..., Any],
    *,
    fake: Callable[..., Any],
    setup_context: Callable[..., None],
    backward: Callable[..., Any],
    schema: str | None = None,
) -> Callable[..., Any]:
    """Register `compute` as `fastdg::<name>`. Returns the way to call it on arguments for which `is_traced` holds."""

    @wraps(compute)
    def dispatched(*inputs: Any, **options: Any) -> Any:
        """Nothing else tells a running op that a compiled graph has called it."""
        before, this_thread.dispatched = this_thread.dispatched, True
        try:
            return compute(*inputs, **options)
        finally:
            this_thread.dispatched = before

    op = torch.library.custom_op(f"fastdg::{name}", dispatched, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=setup_context)

    @op.register_vmap
    def one_at_a_time(info: Any, dimensions: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
        def sample(i: int) -> list[Any]:
            return [x.select(d, i) if isinstance(d, int) else x for x, d in zip(inputs, dimensions, strict=True)]

        return tree_map(lambda *parts: torch.stack(parts), *(op(*sample(i)) for i in range(info.batch_size))), 0

    class Transformable(torch.autograd.Function):
        """`torch.func.grad` cannot use a registered op's derivative, and forward mode would take it for zero."""

        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> Any:
            return op(*inputs)

    Transformable.setup_context = staticmethod(setup_context)  # type: ignore[method-assign]
    Transformable.backward = staticmethod(backward)  # type: ignore[method-assign]
    Transformable.jvp = staticmethod(refuse_forward_mode)  # type: ignore[method-assign]

    def transformed(*inputs: Any) -> Any:
        transforms = _private.transforms()
        if "Functionalize" not in transforms:
            return Transformable.apply(*inputs)
        if transforms & {"Grad", "Jvp"}:  # PyTorch cannot functionalize a Function.
            raise NotImplementedError(f"{name} does not support functionalize together with torch.func's derivatives")
        return op(*inputs)

    def call(*inputs: Any) -> Any:
        return transformed(*inputs) if is_transformed() else op(*inputs)

    return call
