"""Finding samples whose features are equal, a strip at a time."""

import torch
from torch import Tensor

from fastdg._shared._numeric import strip_rows, widened
from fastdg.matching._searches import Points


def without_copies(points: Points, rows: Tensor, k: int) -> Tensor:
    """Those of `rows` that may be among the k nearest: of any with equal values, only the best k."""
    if points.extra is not None:
        rows = rows[points.extra[rows].argsort(stable=True)]
    firsts, by_value = first_of_equals(points.values, rows).sort(stable=True)
    earlier_copies = torch.arange(len(firsts), device=firsts.device) - torch.searchsorted(firsts, firsts)
    return rows[by_value[earlier_copies < k]]


def first_of_equals(features: Tensor, samples: Tensor) -> Tensor:
    """For each of `samples`, the first of them that has the same features.

    A sample whose fingerprint collides with that of an earlier, different one stands for itself.
    """
    step = strip_rows(features.shape[1], features.device)
    weights = torch.randint(1 << 62, features.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    weights = weights.to(features.device, non_blocking=True)
    prints = torch.cat([_fingerprints(features[some], weights) for some in samples.split(step)])
    ordered, order = prints.sort(stable=True)
    firsts = samples[order[torch.searchsorted(ordered, prints)]]
    pairs = zip(samples.split(step), firsts.split(step), strict=True)
    equal = torch.cat([(features[some] == features[theirs]).all(1) for some, theirs in pairs])
    return torch.where(equal, firsts, samples)


def _fingerprints(rows: Tensor, weights: Tensor) -> Tensor:
    """Sums of integers, which are the same in any order, as sums of floats are not."""
    bits = widened(rows).view(torch.int64 if rows.dtype == torch.float64 else torch.int32).long()
    return (bits ^ (bits >> 32)).mul_(weights).sum(1)  # A round float64 has only zeros in its low half.
