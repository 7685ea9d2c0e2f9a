"""CORAL on the extension's CPU passes (csrc/cpu/coral.h). ../coral.py describes the arguments."""

from functools import partial

import torch
from torch import Tensor

from fastdg import _C
from fastdg._shared._native import address, rows, to_fill
from fastdg.losses._torch.coral import Pool


def coral(
    features: Tensor,
    ids: Tensor,
    domains: int,
    gram: bool,
    weight: float,
    mean_weight: float,
    need_grad: bool,
    pool: Pool | None,
    mask: None,
) -> tuple[Tensor, Tensor]:
    ids, width = ids.contiguous(), features.shape[1]
    loss = features.new_empty((), dtype=torch.float32)
    grad = to_fill(features.new_empty(features.shape if need_grad else 0, dtype=torch.float32))
    counts = means = shared = callback = None
    if pool:
        counts, means, shared = pool.counts, pool.means, features.new_empty(domains, width, width, dtype=torch.float32)
        callback = partial(pool.add_up, shared)
    _C.coral(
        rows(features), address(ids), domains, gram, weight, mean_weight, address(loss),
        address(grad) if need_grad else 0, address(counts), address(means), address(shared), callback,
        torch.get_num_threads(),
    )  # fmt: skip
    return loss, grad
