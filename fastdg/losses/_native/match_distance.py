"""`match_distance` on the extension's CPU pass (csrc/cpu/match_distance.h)."""

import torch
from torch import Tensor

from fastdg import _C
from fastdg._shared._native import address, rows, to_fill


def match_distance(features: Tensor, mask: Tensor | None, metric: int, need_grad: bool) -> tuple[Tensor, Tensor]:
    x, mask = features.flatten(0, 1), None if mask is None else mask.contiguous()
    loss = x.new_empty((), dtype=torch.float32)
    grad = to_fill(x.new_empty(features.shape if need_grad else 0, dtype=torch.float32))
    _C.distance(
        rows(x), address(mask), features.shape[1], metric, address(loss),
        address(grad) if need_grad else 0, torch.get_num_threads(),
    )  # fmt: skip
    return loss, grad
