"""MMD in PyTorch's operations, a strip of rows at a time. ../mmd.py has the formulas."""

import torch
from torch import Tensor

from fastdg._shared._numeric import strip_rows, widened, widest


def _in_strips(
    x: Tensor, ids: Tensor, shares: Tensor, one_domain: Tensor, gammas: tuple[float, ...], need_grad: bool
) -> tuple[Tensor, Tensor]:
    """The sum of w k(d), and each row's sum of W (x' - x). Float64 products keep a near pair's distance."""
    pulls, x = torch.empty_like(x[: len(x) * need_grad]), x.to(shares.dtype)
    norms, step, total = x.square().sum(1), strip_rows(2 * len(x), x.device), x.new_zeros(())
    for start in range(0, len(x), step):
        some = slice(start, start + step)
        distances = torch.addmm(norms[some, None] + norms, x[some], x.T, alpha=-2).clamp_(min=0)
        distances.diagonal(start).fill_(0)
        kernel, slope = torch.zeros_like(distances), torch.zeros_like(distances)
        for gamma in gammas:
            kernel += (term := (distances * -gamma).clamp_(min=-700).exp_())
            slope.add_(term, alpha=gamma)
        weights = ((ids[some, None] == ids).to(x.dtype) - one_domain) * shares[some, None] * shares
        total += (weights * kernel).sum()
        if need_grad:
            slope.mul_(weights).diagonal(start).fill_(0)
            pulls[some] = slope @ x - slope.sum(1, keepdim=True) * x[some]
    return total, pulls


def mmd(features: Tensor, ids: Tensor, count: int, gammas: tuple[float, ...], need_grad: bool) -> tuple[Tensor, Tensor]:
    x, wide = widened(features), widest(features.device)
    x = x - x.sum(0) / max(len(x), 1)
    counts = ids.new_zeros(count).index_add_(0, ids, torch.ones_like(ids)).to(wide)  # `bincount` would wait for a GPU.
    present = (counts > 0).sum().to(wide)
    with torch.autocast(x.device.type, enabled=False):
        total, pulls = _in_strips(x, ids, 1 / counts[ids], 1 / present.clamp(min=1), gammas, need_grad)
    factor = (present > 1) * 2 / (present - 1).clamp(min=1)
    loss = (factor * total + 0 * x.sum()).clamp(min=0).to(x.dtype)  # NaN always reaches it.
    return loss, (pulls * (4 * factor).to(x.dtype)).contiguous() if need_grad else x.new_empty(0)
