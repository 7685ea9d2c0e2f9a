"""Losses of views or tokens under a mask, forward plus backward, beside the same loss of rows picked out by hand."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import fastdg
from bench.timing.rows import Problem, Row, same_loss, with_backward

LOSSES: dict[str, Callable[..., Tensor]] = {
    "coral": partial(fastdg.coral, num_domains=4),
    "infonce": fastdg.infonce,
    "supcon": fastdg.supcon,
}


def by_hand(features: Tensor, ids: Tensor, mask: Tensor, op: str) -> Tensor:
    return LOSSES[op](features[mask], ids[:, None].expand_as(mask)[mask])


def problem(op: str, shape: tuple[int, int, int], device: str, tiny: bool) -> Problem:
    if tiny:
        shape = 16, 3, 8
    features, ids = torch.randn(shape, device=device), torch.arange(shape[0], device=device) % 4
    mask = torch.rand(shape[:2], device=device) > 0.25
    return Problem(
        shape=f"{' x '.join(f'{size:,}' for size in shape)}, a quarter masked, float32",
        ours=with_backward(partial(LOSSES[op], mask=mask), features, ids),
        baselines={"by hand": with_backward(by_hand, features, ids, mask, op)},
        verify=same_loss,
    )


SHAPES = {
    "coral": [(16, 8, 128), (64, 256, 256)],
    "infonce": [(64, 2, 128), (2048, 2, 128)],
    "supcon": [(64, 2, 128), (2048, 2, 128)],
}
ROWS = [
    Row(op, "cpu", f"masked {'x'.join(map(str, shape))}", partial(problem, op, shape), {"by hand": 1})
    for op, shapes in SHAPES.items()
    for shape in shapes
]
