"""SupCon in PyTorch.

An anchor costs its log-sum-exp over all other samples, less the mean of its similarities to its positives. That mean
is a product with the class's sum, so only the first part takes pairs.
"""

import torch
from torch import Tensor

from fastdg._shared._numeric import strip_rows, widest


def _pairs(
    z: Tensor, inverse_tau: Tensor, anchors: Tensor, present: Tensor | None, need_grad: bool
) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp over the others, and W Z, where W sums a pair's softmax shares in each other's rows."""
    step = strip_rows(len(z), z.device)

    def similarities(start: int) -> Tensor:
        s = (z[start : start + step] * inverse_tau) @ z.T
        s.diagonal(start).fill_(-torch.inf)
        if present is not None:
            s.masked_fill_(~(present[start : start + step, None] & present), -torch.inf)
        return s

    lse, pushes = z.new_empty(len(z)), torch.empty_like(z[: len(z) * need_grad])
    for start in range(0, len(z), step):
        lse[start : start + step] = similarities(start).logsumexp(1)
    of_anchors = lse.masked_fill(~anchors, torch.inf)
    for start in range(0, len(pushes), step):
        s = similarities(start)
        pushes[start : start + step] = (
            (s - of_anchors[start : start + step, None]).exp_() + (s - of_anchors).exp_()
        ) @ z
    return lse, pushes


def _class_sums(z: Tensor, labels: Tensor, present: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each row, the sum and the size of its class. Nothing here waits for a GPU, or adds in a varying order."""
    ordered, order = labels.sort(stable=True)
    first = torch.searchsorted(ordered, labels.contiguous())  # where its class starts, which serves as the class's id
    sizes = torch.zeros_like(first).index_add_(0, first, torch.ones_like(first))
    sums = torch.segment_reduce(z[order], "sum", lengths=sizes, unsafe=True, initial=0)[first]
    if present is None:
        return sums, sizes[first]
    return sums, torch.zeros_like(first).index_add_(0, first, present.long())[first] * present


def supcon_in_strips(
    z: Tensor,
    inverse: Tensor,
    labels: Tensor,
    present: Tensor | None,
    tau: float | Tensor,
    mean: bool,
    need_grad: bool,
    slope: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`z` and `inverse` are from `unit_rows`, and are zeros in a row that is not `present`."""
    if not len(z):
        return z.new_zeros(()), z.new_empty(z.shape if need_grad else 0)
    inverse_tau = 1 / tau.to(z.dtype) if isinstance(tau, Tensor) else z.new_full((), 1 / tau)
    with torch.autocast(z.device.type, enabled=False):
        sums, sizes = _class_sums(z, labels, present)
        anchors, positives = sizes > 1, (sums - z) / (sizes - 1).clamp(min=1)[:, None]
        lse, pushes = _pairs(z, inverse_tau, anchors, present, need_grad)
    costs = torch.where(anchors, lse - (z * positives).sum(1) * inverse_tau, 0)
    divisor = anchors.sum().clamp(min=1) if mean else 1
    loss = (costs.sum(dtype=widest(z.device)) / divisor + 0 * inverse.sum()).to(z.dtype)  # NaN always reaches it.
    if not need_grad:
        return loss, z.new_empty(0)
    grad = (pushes - 2 * positives).mul_(inverse_tau / divisor)
    along = (grad * z).sum(1, keepdim=True)
    if slope is not None:
        slope.copy_(-along.sum() * inverse_tau / 2)
    return loss, grad.addcmul_(z, along, value=-1).mul_(inverse).contiguous()
