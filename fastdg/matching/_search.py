"""Exact search: a back end's shortlists, one bound on their error, and float64 for whatever that cannot rule out.

Queries whose shortlist may lack one of their nearest are searched again, with longer lists and at last with float64
products. The extension takes the same steps in its own pass, while the rows are in cache.
"""

from collections.abc import Iterator
from importlib import import_module
from itertools import count

import torch
from torch import Tensor

from fastdg._shared._numeric import strip_rows
from fastdg.matching import _dense
from fastdg.matching._groups import expand
from fastdg.matching._searches import COSINE_FLOOR, Searches, Shortlister, Shortlists

MOST_K = {"triton": 50_000, "faiss": 2048 - _dense.SPARE}  # On a GPU: the limits of a grid, and of FAISS's indexes.


def declined(k: int, device: torch.device, more: int = 0) -> dict[str, str]:
    """The back ends that cannot find `k` keys and so many `more`, with the reason."""
    limits = {name: most - more for name, most in MOST_K.items() if device.type == "cuda" and k + more > most}
    return {name: f"it finds at most {most} neighbours, and k is {k}" for name, most in limits.items()}


def search(searches: Searches, backend: str) -> None:
    """Fill in `searches.places`, and its `measures` if it has them."""
    if not len(searches.segments):
        return
    if backend == "native":
        import_module("fastdg.matching._native").search(searches)
        return
    start, heights, _, _, first_row, column = searches.segments.unbind(1)
    segment, place = expand(heights)
    slots = (first_row[segment] + place) * searches.places.shape[1] + column[segment]
    pending = torch.stack([searches.query_order[start[segment] + place], segment, slots])
    with torch.autocast(pending.device.type, enabled=False):
        for length, shortlist in _shortlisters(searches, backend):
            step = 8 * strip_rows(max(searches.width, 8 * length), pending.device)
            left = [_settle(searches, some, shortlist(*some[:2]), backend) for some in pending.split(step, 1)]
            if not (pending := torch.cat(left, 1)).numel():
                return


def _shortlisters(searches: Searches, backend: str) -> Iterator[Shortlister]:
    if backend == "triton":
        yield from import_module("fastdg.matching._triton").shortlisters(searches)
    else:
        yield _dense.shortlister(searches, searches.k + _dense.SPARE, torch.float32, backend)
    for attempt in count(1):
        yield _dense.shortlister(searches, (searches.k + _dense.SPARE) * 4**attempt, torch.float64, "torch")


def least_score(searches: Searches, lists: Shortlists, kth: Tensor) -> Tensor:
    """No key with a lower score is among the k nearest. docs/reference/matching.md has the proof."""
    square, rounding, product = lists.squares.double(), lists.rounding, lists.product_error
    reach, gap = square.sqrt() + lists.floor, (square - 2 * kth.double()).clamp_(min=0)
    length = torch.minimum(lists.radius + lists.floor, 2 * (reach + gap.sqrt()))  # of any key that matters
    both = reach + length
    far = (gap + product * both.square()).sqrt_() + 2 * rounding * both  # and its distance
    error = rounding * (reach * torch.minimum(length, far) + length * far) + product * length * (reach + length / 2)
    # Float64 measures tie too: in their last bits, under the cosine's floor, and where they vanish or overflow.
    lowest = COSINE_FLOOR if searches.keys.scales is not None else 1e-300
    ties = (
        2.0**searches.dropped_bits + searches.width + 8
    ) * 2.0**-52 * far.square() + lowest * lists.gain * lists.gain
    holds = far < (1e154 * lists.gain if product < 1 / 16 else 0)
    return torch.where(holds, kth - 2 * error - ties, -torch.inf).to(kth.dtype)


def _settle(searches: Searches, queries: Tensor, lists: Shortlists, backend: str) -> Tensor:
    """`queries` has their rows, segments and slots in the results. Returns those that need another search."""
    kth, at = lists.scores.max(1, keepdim=True) if searches.k == 1 else lists.scores.topk(searches.k)
    least = least_score(searches, lists, kth[:, -1])
    counts = lists.counts * (lists.scores >= least[:, None])
    totals = counts.sum(1)
    unsure = (lists.dropped > least) | (totals > lists.most_pairs)
    measured = ~unsure
    if searches.k == 1 and searches.measures is None:  # A clear winner needs no measure.
        searches.places.view(-1)[queries[2]] = lists.keys[lists.starts.gather(1, at)[:, 0]]
        measured &= totals > 1
    which = measured.nonzero()[:, 0]
    _measure(searches, queries[:, which], lists.keys, lists.starts[which], counts[which], backend)
    return queries[:, unsure.nonzero()[:, 0]]


def _measure(searches: Searches, queries: Tensor, keys: Tensor, starts: Tensor, counts: Tensor, backend: str) -> None:
    """Give each query the nearest of its stretches of `keys`, which may overlap."""
    if not len(counts):
        return
    ends, device = counts.flatten().cumsum(0), keys.device
    if (total := int(ends[-1])) > strip_rows(2, device) and len(counts) > 1:
        for some, theirs, lengths in zip(queries.chunk(2, 1), starts.chunk(2), counts.chunk(2), strict=True):
            _measure(searches, some, keys, theirs, lengths, backend)
        return
    pairs = torch.arange(total, device=device)
    entry = torch.searchsorted(ends, pairs, right=True)
    owner, keys = entry // counts.shape[1], keys[((starts + counts).flatten() - ends)[entry] + pairs]
    measures = searches.measured(queries[0][owner], keys, on_triton=backend == "triton")

    order = keys.argsort(stable=True)
    for column in (measures.view(torch.int64), owner.int()):  # As integers they have the same order, and sort faster.
        order = order[column[order].argsort(stable=True)]
    keys, ends = keys[order], ends.view_as(counts)[:, -1:]
    ranks = (keys.diff(prepend=keys[:1]) != 0).cumsum(0) + owner  # A key that stands twice has one rank.
    firsts = torch.cat([torch.zeros_like(ends[:1]), ends[:-1]])
    at = torch.searchsorted(ranks, ranks[firsts] + torch.arange(searches.k, device=device))
    fewer, at = at >= ends, at.clamp(max=total - 1)
    searches.places.view(-1, searches.k)[queries[2]] = keys[at].masked_fill_(fewer, -1)
    if searches.measures is not None:
        searches.measures.view(-1, searches.k)[queries[2]] = measures[order[at]].masked_fill_(fewer, torch.inf)
