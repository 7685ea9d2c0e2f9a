"""Turns a function that computes a loss and its gradient together into a differentiable PyTorch op."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from fastdg._shared import _ops, _private, _ranks
from fastdg._shared._numeric import accumulating
from fastdg._shared._private import is_transformed
from fastdg._shared._tensors import is_addressable, is_traced

if TYPE_CHECKING:
    from fastdg.kernels._plan import Deferred

# The features' gradient, alone or with a temperature's. Triton leaves the last kernel of those to the backward pass.
Gradients: TypeAlias = "Tensor | tuple[Tensor, Tensor] | Deferred"

_CACHED_ELEMENTS = 1 << 18


def _listed(gradients: Any) -> Sequence[Tensor]:
    return (gradients,) if isinstance(gradients, Tensor) else gradients


def own_share(gradients: Any, shares: _ranks.Shares, *, of_whole: bool) -> Gradients:
    """This rank's gradients, as DDP's averaging needs them, from those of its own rows or of all ranks' joined."""
    rows = slice(shares.start, shares.start + shares.sizes[shares.rank]) if of_whole else slice(None)
    tau_factor = 1 / shares.world if of_whole else 1  # Every rank then has the whole derivative.

    def kept(grad: Tensor, *slopes: Tensor) -> list[Tensor]:
        return [grad[rows], *[slope * tau_factor for slope in slopes]]

    if not hasattr(gradients, "finish"):
        return tuple(grad * shares.world for grad in kept(*_listed(gradients)))  # type: ignore[return-value]

    def finish(features: Tensor, saved: Tensor, upstream: Tensor, dtype: torch.dtype) -> list[Tensor]:
        return kept(*gradients.finish(features, saved, upstream * shares.world, dtype))

    return gradients._replace(finish=finish)


def _traced_gradient_dtype(features: Tensor) -> torch.dtype:
    """A traced op must know it before a back end is chosen. Bfloat16 has float32's range, so its gradient can be
    rounded before the upstream gradient scales it. Float16's would vanish before a gradient scaler reached it."""
    return torch.bfloat16 if features.is_cuda and features.dtype == torch.bfloat16 else accumulating(features.dtype)


def _unscaled(finish: Callable[..., Sequence[Tensor]], features: Tensor, saved: Tensor) -> Sequence[Tensor]:
    return finish(features, saved, saved.new_ones((), dtype=torch.float32), _traced_gradient_dtype(features))


class _NoDerivative(torch.autograd.Function):
    """Ties a gradient to its features, so that differentiating it raises instead of giving zero."""

    generate_vmap_rule = True
    jvp = staticmethod(_ops.refuse_forward_mode)

    @staticmethod
    def forward(grad: Tensor, features: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing is saved, but `torch.func` takes only a Function that has this method."""

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError("fastdg's fused losses have no second derivative; fastdg.reference has differentiable forms")


def _scaled(features: Tensor, gradients: Sequence[Tensor], upstream: Tensor | None) -> list[Tensor | None]:
    """In operations that a compiler can fuse with what follows, and that any transform can see."""
    if upstream is None:
        return [None] * len(gradients)
    # Scaling before the cast is what lets a gradient scaler keep float16 gradients from vanishing.
    scaled = [(gradients[0] * upstream).to(features.dtype), *[slope * upstream for slope in gradients[1:]]]
    return [_NoDerivative.apply(grad, features) if torch.is_grad_enabled() else grad for grad in scaled]


def _backward_eagerly(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    """At most one pass over the features' gradient. If the graph is about to be freed, it may be handed on itself."""
    features, *saved = ctx.saved_tensors
    if upstream is None or torch.is_grad_enabled() or is_traced(upstream) or not is_addressable(upstream):
        if ctx.finish:
            unscaled = torch.compiler.disable(_unscaled) if torch.compiler.is_compiling() else _unscaled
            saved = list(unscaled(ctx.finish, features, saved[0]))
        return *_scaled(features, saved, upstream), None
    if ctx.finish:
        return *ctx.finish(features, saved[0], upstream, features.dtype), None
    grad, is_one = saved[0], upstream.is_cpu and upstream.tolist() == 1
    if grad.dtype != features.dtype:
        grad = grad.to(features.dtype) if is_one else _scaled_and_cast(grad, upstream, features.dtype)
    elif _private.backward_keeps_graph():
        grad = grad * upstream
    elif not is_one:
        grad.mul_(upstream)
    return grad, *[slope * upstream for slope in saved[1:]], None


def _scaled_and_cast(grad: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
    """The product is taken in `grad`'s dtype, and rounded as it is stored."""
    out = grad.new_empty(grad.shape, dtype=dtype)
    if not grad.is_cpu or grad.numel() <= _CACHED_ELEMENTS:
        return torch.mul(grad, upstream, out=out)
    # On the CPU, PyTorch casts by way of a temporary, which stays in the cache if the pieces are small.
    for piece, place in zip(grad.flatten().split(_CACHED_ELEMENTS), out.view(-1).split(_CACHED_ELEMENTS), strict=True):
        torch.mul(piece, upstream, out=place)
    return out


def _registered(name: str, compute: Callable[..., Any], arguments: str, inputs: int) -> Callable[..., Any]:
    """The op for tracers and transforms, which returns the loss and each input's gradient."""

    def fake(features: Tensor, need_grad: bool, *_: Any) -> tuple[Tensor, ...]:
        loss, *slopes = [features.new_empty((), dtype=accumulating(features.dtype)) for _ in range(inputs)]
        grad = features.new_empty(features.shape if need_grad else 0, dtype=_traced_gradient_dtype(features))
        return loss, grad, *slopes

    def real(features: Tensor, need_grad: bool, *args: Any) -> tuple[Tensor, ...]:
        loss, gradients = compute(features, need_grad, *args)
        if not need_grad:
            return loss, *[nothing.zero_() for nothing in fake(features, need_grad)[1:]]
        if hasattr(gradients, "finish"):
            gradients = _unscaled(gradients.finish, features, gradients.saved)
        grad, *slopes = _listed(gradients)
        # Some rows of a larger gradient would not lie as the compiler expects.
        return loss, grad.to(_traced_gradient_dtype(features), copy=bool(grad.storage_offset())), *slopes

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.has_grad = inputs[1]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(inputs[0], *output[1:])

    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if not ctx.has_grad:
            raise RuntimeError(
                "this graph does not support a backward pass: trace it on features that require a gradient"
            )
        features, *gradients = ctx.saved_tensors
        grad, *slopes = _scaled(features, gradients, upstream)
        return grad, None, *slopes, *[None] * (len(ctx.needs_input_grad) - 1 - inputs)

    schema = f"(Tensor features, bool need_grad, {arguments}) -> (Tensor{', Tensor' * inputs})"
    return _ops.register(name, real, fake=fake, setup_context=setup_context, backward=backward, schema=schema)


def fused_loss(
    name: str, compute: Callable[..., tuple[Tensor, Gradients]], arguments: str, inputs: int = 1
) -> Callable[..., Tensor]:
    """Register `compute(features, need_grad, *args) -> (loss, gradients)` as `fastdg::<name>`.

    `arguments` is the schema of `args`. With 2 `inputs`, the first of them is a 0-d tensor that has a gradient too.
    Gradients are contiguous, of the loss's dtype, and need hold nothing unless `need_grad`.
    Returns `f(features, *args) -> loss`.
    """
    op = _registered(name, compute, arguments, inputs)

    class Direct(torch.autograd.Function):
        """The same op without the dispatcher, which costs seconds on its first call and tens of microseconds later."""

        @staticmethod
        def forward(ctx: Any, features: Tensor, *others: Any) -> Tensor:
            # Autograd spends time on each input and output, so what has no gradient comes last, in one tuple.
            loss, gradients = compute(features, True, *others[-1])
            ctx.set_materialize_grads(False)
            ctx.finish = getattr(gradients, "finish", None)
            ctx.save_for_backward(features, *(gradients[:1] if ctx.finish else _listed(gradients)))
            return loss

        backward = staticmethod(_backward_eagerly)

    # `Function.apply` adds only the handling of `torch.func`, which an untraced call has no need of.
    directly: Callable[..., Tensor] = super(torch.autograd.Function, Direct).apply

    def call(features: Tensor, *args: Any) -> Tensor:
        need_grad = (features.requires_grad or (inputs > 1 and args[0].requires_grad)) and torch.is_grad_enabled()
        if is_traced(features, *args):
            # `vmap` hides whether a gradient is wanted, and a stored graph may later be run on features that want one.
            unknown = is_transformed() or torch.compiler.is_exporting() or torch.jit.is_tracing()
            return op(features, need_grad or unknown, *args)[0]
        if need_grad:
            return directly(features, *args[: inputs - 1], args)
        return compute(features, False, *args)[0]

    return call
