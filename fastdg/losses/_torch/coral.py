"""CORAL in PyTorch, with no shape that depends on the domains' sizes. ../coral.py describes the arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdg._shared._numeric import strip_rows, widest
from fastdg.losses._domains import members


class Pool(NamedTuple):
    """What all ranks' rows have in common."""

    counts: Tensor  # int32 [domains]
    means: Tensor  # float64 [domains, D]
    add_up: Callable[[Tensor], Any]  # Sums a tensor over the ranks, in place.


def domain_sums(features: Tensor, member: Tensor) -> Tensor:
    dtype, step = widest(features.device), strip_rows(max(features.shape[1], len(member)), features.device)
    sums = features.new_zeros(len(member), features.shape[1], dtype=dtype)
    for which, rows in zip(member.split(step, 1), features.split(step), strict=True):
        sums.addmm_(which.to(dtype), rows.to(dtype))
    return sums


def _gram_form(y: Tensor, ids: Tensor, usable: Tensor, need_grad: bool) -> tuple[Tensor, Tensor | None]:
    gram, count = y @ y.T, usable.sum().clamp(min=1)
    weights = torch.where(ids[:, None] == ids, count - 1, -1) * gram
    spread = (weights * gram).sum(dtype=widest(y.device)) / count
    return torch.where(spread < 0, 0, spread), weights.div_(count) @ y if need_grad else None


def _covariance_form(
    y: Tensor, ids: Tensor, member: Tensor, usable: Tensor, need_grad: bool, pool: Pool | None
) -> tuple[Tensor, Tensor | None]:
    # Rows go into equal blocks, each of one domain and padded with zeros, so that one batched product serves all.
    (domains, n), width = member.shape, y.shape[1]
    height = n // (3 * domains) + 1
    blocks = n // height + domains
    needed = (member.sum(1) + height - 1) // height
    ends = needed.cumsum(0)
    place = (ends - needed)[ids] * height + member.cumsum(1).gather(0, ids[None])[0] - 1
    padded = y.new_zeros(blocks * height, width).index_copy_(0, place, y).view(blocks, height, width)
    owner = torch.searchsorted(ends, torch.arange(blocks, device=y.device), right=True).clamp(max=domains - 1)

    covariances = domain_sums((padded.mT @ padded).flatten(1), members(owner, domains))
    if pool:
        pool.add_up(covariances := covariances.to(y.dtype))
    gaps = (covariances - covariances.sum(0) / usable.sum().clamp(min=1)) * usable[:, None]
    spread = gaps.square().sum()
    if not need_grad:
        return spread, None
    return spread, (padded @ gaps.to(y.dtype).view(domains, width, width)[owner]).flatten(0, 1)[place]


def coral(
    features: Tensor,
    ids: Tensor,
    domains: int,
    gram: bool,
    weight: float,
    mean_weight: float,
    need_grad: bool,
    pool: Pool | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dtype, member = torch.promote_types(features.dtype, torch.float32), members(ids, domains)
    counted = member
    if mask is not None:  # A masked row keeps its place, as zeros.
        features, counted = features.where(mask[:, None], 0), member & mask
    with torch.autocast(features.device.type, enabled=False):
        counts = (pool.counts if pool else counted.sum(1)).to(widest(features.device))[:, None]
        means = pool.means if pool else domain_sums(features, member) / counts.clamp(min=1)
        usable = counts[:, 0] >= 2
        scales = (usable[:, None] * (counts - 1).clamp(min=1).rsqrt()).to(dtype)[ids]
        if mask is not None:
            scales *= mask[:, None]
        # The mean is taken off in two parts, so that its rounding does not grow with an offset.
        high = means.to(dtype)
        y = torch.sub(features, high[ids]).sub_((means - high).to(dtype)[ids]).mul_(scales)
        spread, grad = (
            _gram_form(y, ids, usable, need_grad) if gram else _covariance_form(y, ids, member, usable, need_grad, pool)
        )

    count = usable.sum().to(means.dtype)
    share = (count >= 2) * 2 / (count - 1).clamp(min=1)
    gaps = (means - (means * usable[:, None]).sum(0) / count.clamp(min=1)) * usable[:, None]
    loss = (share * (weight * spread + mean_weight * gaps.square().sum())).to(dtype)
    if grad is None:
        return loss, y.new_empty(0)
    grad *= scales * (4 * weight * share)
    if mean_weight:
        grad += (gaps * (2 * mean_weight * share / counts.clamp(min=1))).to(dtype)[ids]
    return loss, grad if mask is None else grad.masked_fill_(~mask[:, None], 0)
