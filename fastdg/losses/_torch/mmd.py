"""MMD in PyTorch's operations, a strip of rows at a time. ../mmd.py has the formulas."""

import torch
from torch import Tensor

from fastdg._shared._numeric import strip_rows, widened, widest


def _centred(x: Tensor, mask: Tensor | None, entries: Tensor) -> Tensor:
    """Masked rows become 0."""
    if mask is None:
        return x - x.sum(0) / entries
    return torch.where(mask[:, None], x - torch.where(mask[:, None], x, 0).sum(0) / entries, 0)


def _in_strips(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    one_domain: Tensor,
    gammas: Tensor | tuple[float, ...],
    unbiased: bool,
    need_grad: bool,
) -> tuple[Tensor, Tensor]:
    """The sum of w k(d), and each row's sum of W (x' - x). Float64 products keep a near pair's distance."""
    pulls, x = torch.empty_like(x[: len(x) * need_grad]), x.to(shares.dtype)
    norms, step, total = x.square().sum(1), strip_rows(2 * len(x), x.device), x.new_zeros(())
    within, across = (1 - one_domain) * (shares / (1 - shares) if unbiased else shares), -one_domain * shares
    for start in range(0, len(x), step):
        some = slice(start, start + step)
        distances = torch.addmm(norms[some, None] + norms, x[some], x.T, alpha=-2).clamp_(min=0)
        distances.diagonal(start).fill_(0)
        kernel, slope = torch.zeros_like(distances), torch.zeros_like(distances)
        for gamma in gammas:
            kernel += (term := (distances * -gamma).clamp_(min=-700).exp_())
            if isinstance(gamma, Tensor):
                slope.addcmul_(term, gamma)
            else:
                slope.add_(term, alpha=gamma)
        weights = torch.where(ids[some, None] == ids, within[some, None], across[some, None]).mul_(shares)
        if unbiased:
            weights.diagonal(start).fill_(0)
        total += (weights * kernel).sum()
        if need_grad:
            slope.mul_(weights).diagonal(start).fill_(0)
            pulls[some] = slope @ x - slope.sum(1, keepdim=True) * x[some]
    return total, pulls


def mmd(
    features: Tensor,
    ids: Tensor,
    mask: Tensor | None,
    count: int,
    gammas: Tensor | tuple[float, ...],
    relative: bool,
    unbiased: bool,
    need_grad: bool,
) -> tuple[Tensor, Tensor]:
    x, wide = widened(features), widest(features.device)
    dtype = x.dtype
    kept = torch.ones_like(ids) if mask is None else mask.long()
    counts = ids.new_zeros(count).index_add_(0, ids, kept).to(wide)  # `bincount` would wait for a GPU.
    entries = counts.sum().clamp(min=1)
    x = _centred(x, mask, entries)
    inverse: Tensor | float = 1.0
    if relative:  # Centring again takes off what rounding left, so that equal rows have no spread.
        x = _centred(x.to(wide), mask, entries)
        spread = 2 * x.square().sum() / entries
        inverse = torch.where(spread > 0, spread, 1).rsqrt()
        x = x * inverse
    takes_part = counts >= (2 if unbiased else 1)
    shares, present = torch.where(takes_part, 1 / counts, 0)[ids] * kept, takes_part.sum().to(wide)
    with torch.autocast(x.device.type, enabled=False):
        total, pulls = _in_strips(x, ids, shares, 1 / present.clamp(min=1), gammas, unbiased, need_grad)
    factor = (present > 1) * 2 / (present - 1).clamp(min=1)
    loss = (factor * total + 0 * x.sum()).to(dtype)  # NaN always reaches it.
    grad = (pulls * (4 * factor * inverse)).to(dtype).contiguous() if need_grad else loss.new_empty(0)
    return loss if unbiased else loss.clamp(min=0), grad
