"""MMD on the extension's CPU pass (csrc/cpu/mmd.h). ../mmd.py has the formulas."""

import torch
from torch import Tensor

from fastdg import _C
from fastdg._shared._native import address, rows, to_fill


def mmd(
    features: Tensor,
    ids: Tensor,
    mask: Tensor | None,
    count: int,
    gammas: tuple[float, ...],
    relative: bool,
    unbiased: bool,
    need_grad: bool,
) -> tuple[Tensor, Tensor]:
    ids, loss = ids.contiguous(), features.new_empty((), dtype=torch.float32)
    grad = to_fill(features.new_empty(features.shape if need_grad else 0, dtype=torch.float32))
    outputs = address(loss), address(grad) if need_grad else 0
    _C.mmd(
        rows(features),
        address(ids),
        address(mask),
        count,
        sorted(gammas),
        relative,
        unbiased,
        *outputs,
        torch.get_num_threads(),
    )
    return loss, grad
