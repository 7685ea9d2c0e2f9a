"""The contrastive losses in PyTorch, a strip of the similarity matrix at a time. ../_contrast.py has the arguments."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg._shared._numeric import strip_rows, unit_rows, widened, widest
from fastdg.losses._entries import repeated
from fastdg.losses._torch.supcon import supcon_in_strips


class _Pairs:
    """Similarities, negatives and positives of a strip of entries. `width` is that of a row, if rows are matched."""

    def __init__(self, z: Tensor, labels: Tensor, domains: Tensor | None, mask: Tensor | None, width: int | None):
        self.z, self.width = z, width
        self.index = torch.arange(len(z), device=z.device)
        self.labels = labels
        self.keys = labels if width is None else self.index // max(width, 1)
        self.parts = self.index if domains is None else domains
        self.present = mask

    def strip(self, rows: slice, tau: float | Tensor) -> tuple[Tensor, Tensor, slice, Tensor]:
        """`s` and `negative` against all entries; `positive` against those in `near`, the only ones that can be."""
        near = slice(None) if self.width is None else rows
        negative = self.labels[rows, None] != self.labels
        positive = (self.keys[rows, None] == self.keys[near]) & (self.parts[rows, None] != self.parts[near])
        if self.present is not None:
            negative &= self.present[rows, None] & self.present
            positive &= self.present[rows, None] & self.present[near]
        return (self.z[rows] / tau) @ self.z.T, negative, near, positive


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
    tau_slope: Tensor | None,
) -> tuple[Tensor, Tensor]:
    x = widened(features if mask is None else features.masked_fill(~mask[..., None], 0))
    (z, inverse), width = unit_rows(x.flatten(0, -2)), x.shape[1:-1].numel()
    labels, present = repeated(labels, x), None if mask is None else mask.flatten()
    if op == "supcon":
        loss, grad = supcon_in_strips(z, inverse, labels, present, tau, mean, need_grad, tau_slope)
        return loss, grad.view(x.shape) if need_grad else grad
    domains = None if domains is None else repeated(domains, x)
    pairs = _Pairs(z, labels, domains, present, width if op == "match_infonce" else None)
    entries, step = own * width, max(width, 1) * max(1, strip_rows(len(z), z.device) // max(width, 1))
    strips = [slice(start, min(start + step, entries)) for start in range(0, entries, step)]

    lse, slope = stats = z.new_zeros(2, len(z))
    totals = z.new_zeros(2, dtype=widest(z.device))
    totals[0] += 0 * inverse.sum()  # NaN reaches the loss even from an entry that is in no pair.
    with torch.autocast(z.device.type, enabled=False):
        for rows in strips:
            s, negative, near, positive = strip = pairs.strip(rows, tau)
            lse[rows] = torch.where(negative, s, -torch.inf).logsumexp(1)
            margin = torch.where(positive, lse[rows, None] - s[:, near], -torch.inf)
            slope[rows] = margin.sigmoid().sum(1)
            totals[0] -= F.logsigmoid(-margin).sum()
            totals[1] += positive.sum()
        if exchange:
            exchange(stats, totals)
        divisor = totals[1].clamp(min=1) if mean else 1
        loss = (totals[0] / divisor).to(z.dtype)
        if not need_grad:
            return loss, z.new_empty(0)

        grad = z.new_empty(entries, z.shape[1])
        for rows in strips:
            s, negative, near, positive = strip if len(strips) == 1 else pairs.strip(rows, tau)
            weights = (s - lse[rows, None]).exp_().mul_(slope[rows, None]).addcmul_((s - lse).exp_(), slope)
            weights.masked_fill_(~negative, 0)
            pull = (lse[rows, None] - s[:, near]).sigmoid_() + (lse[near] - s[:, near]).sigmoid_()
            weights[:, near] -= pull.masked_fill_(~positive, 0)
            torch.mm(weights, z, out=grad[rows])
    z, inverse = z[:entries], inverse[:entries]
    along = (grad * z).sum(1, keepdim=True)
    if tau_slope is not None:
        tau_slope.copy_(-along.sum() / (2 * tau * tau * divisor))
    grad.addcmul_(z, along, value=-1).mul_(inverse / (tau * divisor))
    grad = grad.view(own, *x.shape[1:])
    return loss, grad if mask is None else grad.masked_fill_(~mask[:own, :, None], 0)
