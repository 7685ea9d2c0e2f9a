"""`micro_batched`: a batch of any size in the memory of a small one, by gradient caching (arXiv 2101.06983)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fastdg._shared import _private, _random
from fastdg._shared._private import tree_flatten, tree_unflatten
from fastdg._shared._settings import check_number


def micro_batched(module: nn.Module, *inputs: Any, size: int) -> Any:
    """`module(*inputs)`, with at most `size` samples in the network at once and the whole batch's gradient.

    The outputs are made a piece at a time, with no graph. The backward pass makes each piece again, with the same
    dropout, which costs a second forward pass. Batch norm sees one piece, and updates its statistics once for it.
    Inputs and outputs are tensors, or tuples and dictionaries of them, with the samples along dimension 0. Under DDP,
    call it inside the wrapped module's `forward`.

    >>> encoder = nn.Linear(3, 2)
    >>> features = micro_batched(encoder, torch.ones(1000, 3), size=64)
    >>> features.sum().backward()  # or any loss that compares the samples
    >>> encoder.bias.grad
    tensor([1000., 1000.])
    """
    check_number("size", size, whole=True, at_least=1)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise TypeError(
            "call micro_batched inside the module that DistributedDataParallel wraps, and not on the wrapper"
        )
    return in_pieces(module, module, inputs, size)


def in_pieces(function: Callable[..., Any], module: nn.Module, inputs: Sequence[Any], size: int) -> Any:
    """`function` may use only `module`'s parameters. An output that is one number counts as a mean over the samples."""
    leaves, layout = tree_flatten(_plain(tuple(inputs)))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if len({x.shape[:1] for x in tensors}) != 1 or not tensors[0].dim():
        raise ValueError("to be cut into micro-batches, the inputs must be tensors with the samples along dimension 0")
    if (count := len(tensors[0])) <= size:
        return function(*inputs)
    found: list[Any] = []

    def one_piece(some: Sequence[Tensor]) -> list[Tensor]:
        given = iter(some)
        outputs, found[:] = _flat(
            function(*tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], layout))
        )
        return [x if x.dim() else x[None] * (len(some[0]) / count) for x in outputs]

    weights = [weight for weight in module.parameters() if weight.requires_grad]
    outputs = _Pieces.apply(one_piece, module, -(-count // size), len(tensors), *tensors, *weights)
    structure, single = found
    return tree_unflatten([x.sum() if one else x for x, one in zip(outputs, single, strict=True)], structure)


def _plain(value: Any) -> Any:
    """A tokeniser's own kind of dictionary becomes a plain one."""
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(map(_plain, value))
    return dict(value) if hasattr(value, "keys") and isinstance(getattr(value, "data", None), dict) else value


def _flat(outputs: Any) -> tuple[list[Tensor], list[Any]]:
    leaves, structure = tree_flatten(outputs)
    if not all(map(torch.is_tensor, leaves)):
        raise TypeError("to be joined from micro-batches, the outputs must be tensors")
    return leaves, [structure, [not x.dim() for x in leaves]]


class _Pieces(torch.autograd.Function):
    """The weights are among its inputs, so each gets its gradient once, as DDP and `autograd.grad` need."""

    @staticmethod
    def forward(ctx: Any, function: Any, module: nn.Module, pieces: int, inputs: int, *tensors: Tensor) -> Any:
        device = tensors[-1].device
        ctx.function, ctx.module, ctx.pieces, ctx.inputs, ctx.device = function, module, pieces, inputs, device
        ctx.weights, ctx.modes = tensors[inputs:], [(part, part.training) for part in module.modules()]
        ctx.casts = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        ctx.save_for_backward(*tensors[:inputs])
        ctx.set_materialize_grads(False)
        ctx.random, parts = [], []
        for some in zip(*(x.tensor_split(pieces) for x in tensors[:inputs]), strict=True):
            ctx.random.append(_random.capture(device))
            with _autocast(ctx):
                parts.append(function(some))
        ctx.lengths = [[len(x) for x in column] for column in zip(*parts, strict=True)]
        return tuple(torch.cat(column) for column in zip(*parts, strict=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        needed = ctx.needs_input_grad[4 : 4 + ctx.inputs]
        slopes = [None if g is None else g.split(lengths) for g, lengths in zip(upstream, ctx.lengths, strict=True)]
        of_inputs: list[list[Tensor]] = [[] for _ in needed]
        totals: list[Tensor | None] = [None] * len(ctx.weights)
        with _as_in_the_forward_pass(ctx):
            for piece, some in enumerate(zip(*(x.tensor_split(ctx.pieces) for x in ctx.saved_tensors), strict=True)):
                leaves = [x.detach().requires_grad_(need) for x, need in zip(some, needed, strict=True)]
                _random.restore(ctx.random[piece], ctx.device)
                with torch.enable_grad(), _autocast(ctx):
                    pairs = [
                        (x, g[piece])
                        for x, g in zip(ctx.function(leaves), slopes, strict=True)
                        if g and x.requires_grad
                    ]
                wanted = [x for x in leaves if x.requires_grad]
                found = list(
                    torch.autograd.grad(
                        [x for x, _ in pairs], [*wanted, *ctx.weights], [g for _, g in pairs], allow_unused=True
                    )
                )
                for place in (i for i, need in enumerate(needed) if need):
                    of_inputs[place].append(torch.zeros_like(leaves[place]) if (g := found.pop(0)) is None else g)
                _accumulate(totals, found)
        if dist.is_available() and dist.is_initialized():  # DDP has seen every weight in the graph, and waits for it.
            totals = [torch.zeros_like(w) if g is None else g for w, g in zip(ctx.weights, totals, strict=True)]
        return None, None, None, None, *(torch.cat(parts) if parts else None for parts in of_inputs), *totals


def _accumulate(totals: list[Tensor | None], found: list[Any]) -> None:
    """Empties `found`, so that one piece's gradients are gone before the next piece runs."""
    for place in reversed(range(len(found))):
        if (gradient := found.pop()) is not None:
            total = totals[place]
            totals[place] = gradient.clone() if total is None else total.add_(gradient)


def _autocast(ctx: Any) -> torch.autocast:
    """A cast that was cached with no graph would cut the gradient of the weight's later uses."""
    enabled, dtype = ctx.casts
    return torch.autocast(ctx.device.type, dtype if enabled else None, enabled=enabled, cache_enabled=False)


@contextmanager
def _as_in_the_forward_pass(ctx: Any) -> Iterator[None]:
    """With the modes of then. Afterwards the random state and the norms' statistics are as they were."""
    norms = (part for part in ctx.module.modules() if isinstance(part, _private.NormWithStatistics))
    statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers(recurse=False)]
    random, modes = _random.capture(ctx.device), [(part, part.training) for part, _ in ctx.modes]
    try:
        for part, training in ctx.modes:
            part.training = training
        yield
    finally:
        for part, training in modes:
            part.training = training
        for buffer, before in statistics:
            buffer.data.copy_(before)
        _random.restore(random, ctx.device)
