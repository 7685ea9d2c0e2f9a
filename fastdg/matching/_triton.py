"""Shortlists for every segment at once, from the float16 products of kernels/search.py."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg.kernels import _launch
from fastdg.kernels import search as kernel
from fastdg.matching._groups import expand
from fastdg.matching._searches import Points, Searches, Shortlister, Shortlists

MANY_KEYS, SOME_KEYS = 2048, 128  # For each of the k, from which the wider tiles serve.
LONGEST = 2.0**14  # Of a row before it is centred, which fits float16.


def shortlisters(searches: Searches) -> Iterator[Shortlister]:
    """For all queries, and then with more room for those that were left."""
    k, (_, _, start, counts, _, _) = searches.k, searches.segments.unbind(1)
    most, device = int(counts.max()), counts.device
    amount = "many" if most > MANY_KEYS * k else "some" if most > SOME_KEYS * k else "few"
    tile = kernel.TILES[_launch.is_hopper(device), amount]
    # The keys are dealt out to the tiles like cards, so that neighbours in a sorted file do not share one.
    owner, place = expand(counts)
    tiles = (counts // tile.columns)[owner]
    dealt = torch.where(place < tiles * tile.columns, place % tile.columns * tiles + place // tile.columns, place)
    key_rows, bounds = searches.key_order[start[owner] + dealt], F.pad(counts.cumsum(0), (1, 0))
    gain, floor = searches.gain * LONGEST, searches.width**0.5 * torch.finfo(torch.float16).tiny
    placing = searches.centres(searches.segments) * LONGEST, counts.new_full((), gain, dtype=torch.float64), floor

    def packed(points: Points, extra: Tensor | None, rows: Tensor, segment: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return kernel.pack(points.values, points.scales, extra, rows, segment, *placing)

    keys, sizes, rounding = packed(searches.keys, searches.keys.extra, key_rows, owner)
    bias, radii = sizes / -2, torch.segment_reduce(sizes, "max", offsets=bounds, unsafe=True).sqrt()
    most_pairs = 4 * tile.columns + k * (8 + tile.columns // 4)  # Only collapsed rows need more.
    del owner, place, tiles, dealt

    def shortlists(slots: int, pieces: int, rows: Tensor, segment: Tensor) -> Shortlists:
        filling = min(_launch.FULL_CARD // _launch.ceil_div(len(rows), tile.rows), most // (4 * tile.columns))
        queries, squares, own_rounding = packed(searches.queries, None, rows, segment)
        lists = kernel.shortlists(queries, segment, keys, bias, bounds, tile, slots, max(pieces, filling))
        moved = torch.maximum(rounding, own_rounding) * 1.01 + 2.0**-22
        error = (searches.width + tile.columns + 8) * 2.0**-23  # Tensor cores truncate, and low bits hold the lane.
        return Shortlists(*lists, key_rows, squares, radii[segment], gain, moved, floor, error, most_pairs)

    # With few tiles the host is the limit, and spare slots save it a second search.
    slots, pieces = 16 if k > 1 else 4 if amount == "many" else 8, 1 if k <= 10 else _launch.ceil_div(k, 7)
    yield 2 * slots * pieces, partial(shortlists, slots, pieces)
    yield 16 * slots * pieces, partial(shortlists, slots, 8 * pieces)
