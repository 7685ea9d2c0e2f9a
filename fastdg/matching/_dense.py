"""Shortlists of each query's highest few scores, by PyTorch or FAISS, a segment at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastdg._shared._numeric import strip_rows
from fastdg.matching._duplicates import without_copies
from fastdg.matching._searches import Points, Searches, Shortlister, Shortlists

SPARE = 4  # A first shortlist is this much longer than k.
TILE_KEYS = 8192  # Of PyTorch's products.

Ranker = Callable[[Tensor], Callable[[Tensor, int], tuple[Tensor, Tensor]]]  # From keys: queries' highest products.


def shortlister(searches: Searches, length: int, dtype: torch.dtype, backend: str) -> Shortlister:
    rank: Ranker = lambda keys: lambda queries, count: (queries @ keys.T).topk(count)  # noqa: E731
    device, error = searches.places.device, (searches.width + 8) * torch.finfo(dtype).eps
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if backend == "faiss":
        from fastdg.matching._faiss import flat_index, highest_products

        rank = partial(highest_products, flat_index(searches.width + 1, device, inner_product=True))
    elif dtype == torch.float32:
        error += {"tf32": 2.0**-9, "bf16": 2.0**-7}.get(library.matmul.fp32_precision, 0.0)
    block = 8 * strip_rows(searches.width, device) if backend == "faiss" else max(TILE_KEYS, length)
    return length, partial(_shortlists, searches, length, dtype, rank, block, error)


def _shortlists(
    searches: Searches, length: int, dtype: torch.dtype, rank: Ranker, block: int, error: float, rows: Tensor,
    segment: Tensor,
) -> Shortlists:  # fmt: skip
    scores = rows.new_full((len(rows), length), -torch.inf, dtype=dtype)
    found, (squares, radii) = torch.zeros_like(scores, dtype=torch.int64), scores.new_zeros(2, len(rows))
    which, heights = segment.unique_consecutive(return_counts=True)
    top, centres = 0, searches.centres(searches.segments[which])
    on_host = torch.cat([heights[:, None], searches.segments[which]], 1).tolist()
    for (height, _, _, start, count, *_), centre in zip(on_host, centres, strict=True):
        keys = searches.key_order[start : start + count]
        for some in (without_copies(searches.keys, keys, searches.k) if dtype == torch.float64 else keys).split(block):
            c = _extended(searches.keys, some, centre, searches.gain, dtype)
            sizes = c[:, :-1].square().sum(1)
            if searches.keys.extra is not None:
                sizes += searches.keys.extra[some] * searches.gain * searches.gain
            c[:, -1] = -sizes / 2
            radii[top : top + height].clamp_(min=sizes.max().sqrt())
            highest, step = rank(c), 4 * strip_rows(max(min(len(c), TILE_KEYS), searches.width, length), c.device)
            for own in (slice(first, min(first + step, top + height)) for first in range(top, top + height, step)):
                q = _extended(searches.queries, rows[own], centre, searches.gain, dtype)
                squares[own], (theirs, at) = q[:, :-1].square().sum(1), highest(q, min(length, len(c)))
                scores[own], kept = torch.cat([scores[own], theirs], 1).topk(length)
                found[own] = torch.cat([found[own], some[at]], 1).gather(1, kept)
        top += height
    starts, limits = torch.arange(found.numel(), device=found.device).view_as(found), torch.finfo(dtype)
    return Shortlists(
        scores, starts, (scores > -torch.inf).short(), scores[:, -1], found.flatten(), squares, radii, searches.gain,
        rounding=limits.eps, floor=limits.tiny**0.4, product_error=error,
    )  # fmt: skip


def _extended(points: Points, rows: Tensor, centre: Tensor, gain: float, dtype: torch.dtype) -> Tensor:
    """Centred, with one more coordinate, which is 1. A key's becomes its bias, so that a score is one product."""
    out = centre.new_ones(len(rows), len(centre) + 1, dtype=dtype)
    out[:, :-1] = points.exact(rows).mul_(gain).sub_(centre)
    return out
