"""Domain ids as positions in `range(count)`, for the losses that compare domains."""

import torch
from torch import Tensor

from fastdg._shared import _private

FEW = 64  # Of more domains than this, those that a batch lacks are left out.


def check_on_host(domains: Tensor, num_domains: int) -> None:
    """Ids on a GPU are left to a device-side assertion."""
    if not domains.is_cuda:
        low, high = map(int, domains.aminmax()) if len(domains) else (0, 0)
        if low < 0 or high >= num_domains:
            raise ValueError(f"domains must be in range(num_domains={num_domains}), got {low if low < 0 else high}")


def positions(domains: Tensor, num_domains: int | None, *, checked_later: bool = False) -> tuple[Tensor, int]:
    """Each sample's position, and how many there are. With `num_domains` it does not wait for a GPU."""
    if num_domains is None:
        names, ids = domains.unique(return_inverse=True)
        return ids, max(len(names), 1)
    check_on_host(domains, num_domains)
    if domains.is_cuda and (not checked_later or num_domains > FEW):
        _private.assert_async(((domains >= 0) & (domains < num_domains)).all(), "domains must be in range(num_domains)")
    if num_domains <= FEW:
        return domains, num_domains
    if not domains.is_cuda:
        return positions(domains, None)
    ordered, order = domains.sort()  # There can be no more domains than samples, and that needs no wait.
    ranks = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0)
    return torch.empty_like(ranks).scatter_(0, order, ranks), max(min(num_domains, len(domains)), 1)


def members(ids: Tensor, count: int) -> Tensor:
    """Bool `[count, N]`. Sums by domain are products with it, because `index_add` on a GPU does not repeat exactly."""
    return torch.arange(count, device=ids.device)[:, None] == ids
