"""The contrastive losses on the extension's CPU passes (csrc/cpu/contrast.h). ../_contrast.py has the arguments."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastdg import _C
from fastdg._shared._native import address, rows, to_fill


def contrast(
    features: Tensor,
    labels: Tensor,
    domains: Tensor | None,
    mask: Tensor | None,
    tau: float | Tensor,
    op: str,
    mean: bool,
    need_grad: bool,
    own: int,
    exchange: Callable[[Tensor, Tensor], None] | None,
    slope: Tensor | None,
) -> tuple[Tensor, Tensor]:
    shape = features.shape
    x, width = (features.flatten(0, 1), shape[1]) if len(shape) == 3 else (features, 1)
    labels = labels.contiguous()
    domains = None if domains is None else domains.contiguous()
    mask = None if mask is None else mask.contiguous()
    loss = x.new_empty((), dtype=torch.float32)
    grad = to_fill(x.new_empty((own, *shape[1:]) if need_grad else 0, dtype=torch.float32))
    stats = totals = callback = None
    if exchange:
        stats, totals = x.new_zeros(2, len(x), dtype=torch.float32), x.new_zeros(2, dtype=torch.float64)
        callback = partial(exchange, stats, totals)
    _C.infonce(
        rows(x), address(labels), address(domains), address(mask), op == "match_infonce", width, own * width,
        float(tau), mean, address(loss), address(grad) if need_grad else 0, address(stats), address(totals), callback,
        torch.get_num_threads(), op == "supcon", address(slope),
    )  # fmt: skip
    return loss, grad
