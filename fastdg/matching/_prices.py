"""A balanced assignment between large groups, on a few edges for each sample.

A search gives each query its `LENGTH` best candidates. Sinkhorn's iteration on those edges, and on the same from the
candidates' side, prices the candidates so that demand is about even. A third search under those prices finds the edges
that were missing. Queries then take their best edges while there is room, and those left search again among themselves.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastdg.matching import _assign
from fastdg.matching._searches import Points
from fastdg.matching.k_nearest import search_blocks

LENGTH = 8
TEMPERATURES = (0.2, 0.1, 0.05, 0.03, 0.02, 0.02), (0.02, 0.02, *[0.01] * 6)  # after each of the queries' searches


class LazyPoints(NamedTuple):
    """The float32 rows at `places`, none longer than 1, of which `take` makes at most `block` at a time."""

    places: Tensor
    take: Callable[[Tensor], Tensor]
    block: int

    def only(self, some: Tensor) -> "LazyPoints":
        return self._replace(places=self.places[some])


def assign_large(queries: LazyPoints, candidates: LazyPoints, backend: str) -> Tensor:
    """Each query's candidate. There are at least as many queries. The edges are kept where the `places` are."""
    places = torch.full_like(queries.places, -1)
    count, prices = len(candidates.places), torch.zeros_like(candidates.places, dtype=torch.float32)
    candidate, query, cosine = _edges(candidates, queries, prices.new_zeros(len(places)), backend)
    for temperatures in TEMPERATURES:
        more = _edges(queries, candidates, prices, backend)
        query, candidate, cosine = map(torch.cat, zip((query, candidate, cosine), more, strict=True))
        keys, order = (query * count + candidate).sort(stable=True)
        distinct = order[keys.diff(prepend=keys[:1] - 1) > 0]
        query, candidate, cosine = _at(distinct, query, candidate, cosine)
        for temperature in temperatures:
            shares = _log_shares((cosine - prices.index_select(0, candidate)) / temperature, query, len(places))
            prices = prices + temperature * _logsumexp(shares, candidate, count)
        prices = prices - prices.min()

    for each in (len(places) // count, 1):
        room, before = places.new_full((count,), each), math.inf
        _take(query, candidate, cosine, prices, room, places)
        while size := min(len(left := (places < 0).nonzero()[:, 0]), slots := int(room.sum())):
            if size > 0.9 * before or len(left) * slots <= _assign.SMALL // 16:  # It stalls if many samples are equal.
                _finish(queries, left, candidates, torch.repeat_interleave(room, output_size=slots), places)
                break
            vacant, before = room.nonzero()[:, 0], size
            who, whom, cosines = _edges(queries.only(left), candidates.only(vacant), prices[vacant], backend)
            _take(left[who], vacant[whom], cosines, prices, room, places)
    return places


def _edges(queries: LazyPoints, candidates: LazyPoints, prices: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, candidates and their cosines: for each query, the few with the best `q . c - price`."""

    def keys(at: int) -> tuple[int, Points]:  # Their measure from `q` is `|q|^2 + 1 - 2 (q . c - price)`.
        c = candidates.take(candidates.places[at : at + candidates.block])
        extra = 2 * prices[at : at + len(c)].to(c.device) + (1 - c.norm(dim=1).square()).clamp(min=0)
        return at, Points(c, 1, extra=extra.double())

    length, found = min(LENGTH, len(prices)), []
    for q in map(queries.take, queries.places.split(queries.block)):
        measures, best = search_blocks(
            Points(q, 1), map(keys, range(0, len(prices), candidates.block)), length, backend
        )
        gains = (q.norm(dim=1, keepdim=True).square() + 1 - measures) / 2
        found.append((best.to(prices.device), gains.to(prices)))
    best, gains = (torch.cat(parts).flatten() for parts in zip(*found, strict=True))
    return torch.arange(len(best), device=best.device) // length, best, gains + prices[best]


def _at(places: Tensor, *columns: Tensor) -> list[Tensor]:
    return [column.index_select(0, places) for column in columns]


def _logsumexp(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """The sums are of integers, so a GPU gives the same bits in whatever order it adds them."""
    peaks = values.new_full((count,), -torch.inf).scatter_reduce_(0, groups, values, "amax")
    terms = (values - peaks.index_select(0, groups)).clamp_(min=-60).exp_().mul_(2**30).long()  # Denormals are slow.
    return peaks + (terms.new_zeros(count).scatter_add_(0, groups, terms).float() / 2**30).log_()


def _log_shares(values: Tensor, groups: Tensor, count: int) -> Tensor:
    return values - _logsumexp(values, groups, count).index_select(0, groups)


def _take(query: Tensor, candidate: Tensor, cosine: Tensor, prices: Tensor, room: Tensor, places: Tensor) -> None:
    """In rounds, each query asks for its best candidate that has room, and the surest are accepted."""
    doubts = _log_shares((cosine - prices[candidate]) / TEMPERATURES[-1][-1], query, len(places)).abs()
    query, candidate = _at(doubts.view(torch.int32).argsort(stable=True), query, candidate)  # Integers sort faster.
    while len(live := ((places[query] < 0) & (room[candidate] > 0)).nonzero()[:, 0]):
        query, candidate, ranks = *_at(live, query, candidate), torch.arange(len(live), device=live.device)
        asked = ranks[torch.full_like(places, len(ranks)).scatter_reduce_(0, query, ranks, "amin")[query] == ranks]
        wanted, order = candidate[asked].sort(stable=True)
        accepted = ranks[: len(wanted)] - torch.searchsorted(wanted, wanted) < room[wanted]
        places[query[asked[order]]] = wanted.where(accepted, -1)
        room.scatter_add_(0, wanted, -accepted.long())


def _finish(queries: LazyPoints, left: Tensor, candidates: LazyPoints, slots: Tensor, places: Tensor) -> None:
    """Exactly, within parts that are small enough."""
    from scipy.optimize import linear_sum_assignment

    parts = max(math.sqrt(len(left) * len(slots) * 16 / _assign.SMALL), max(len(left), len(slots)) / queries.block)
    parts = min(math.ceil(parts), len(left), len(slots))
    for who, where in ((left[part::parts], slots[part::parts]) for part in range(parts)):
        rows = map(queries.take, queries.places[who].split(queries.block))
        cosines = torch.cat([q @ candidates.take(candidates.places[where]).T for q in rows])
        winners, won = map(left.new_tensor, linear_sum_assignment(-cosines.cpu().numpy()))
        places[who[winners]] = where[won]
