"""`match_distance` in ordinary operations, which have every derivative and which a compiler fuses."""

import torch
from torch import Tensor

from fastdg._shared._numeric import unit_rows, widened


def total_and_pairs(features: Tensor, metric: str, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    present = torch.ones_like(features[..., :1], dtype=torch.bool) if mask is None else mask[..., None]
    x = torch.where(present, widened(features), 0)
    count = present.sum(1, keepdim=True).to(x.dtype)

    if metric == "sqeuclidean":
        total = _sum_of_squared_distances(x, present, count)
    elif metric == "cosine":
        # 1 - cos is half the squared distance between unit vectors, and a half more for each that is zero.
        z, inverse = unit_rows(x)
        total = (_sum_of_squared_distances(z, present, count) + ((present & (inverse == 0)) * (count - 1)).sum()) / 2
    else:
        total = (0 * x).sum()  # NaN reaches the loss even from an entry that is in no pair.
        for gap in range(1, x.shape[1]):
            both = present[:, gap:] & present[:, :-gap]
            total = total + torch.where(both, x[:, gap:] - x[:, :-gap], 0).abs().sum()
    return total, (count * (count - 1)).sum() / 2


def _sum_of_squared_distances(x: Tensor, present: Tensor, count: Tensor) -> Tensor:
    """Over a row's pairs this is its count times the squared distances to its mean, which is linear in K."""
    for _ in range(2):  # The second round removes the first mean's rounding error, which matters far from the origin.
        x = torch.where(present, x - x.detach().sum(1, keepdim=True) / count.clamp(min=1), 0)
    # The row sums are zero in value; they carry the means' share of the derivatives.
    return (count * x.square()).sum() - x.sum(1).square().sum()
