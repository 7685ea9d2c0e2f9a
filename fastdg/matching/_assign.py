"""Giving each query a similar candidate, so that no candidate is used more than once more than another.

A small problem is solved exactly. In a large one, Sinkhorn's iteration prices each candidate so that demand is about
even. Queries then bid in rounds for their best candidate that has room, and the last few are assigned exactly.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg._native import address, rows
from fastdg._numeric import strip_rows
from fastdg.matching._groups import Groups
from fastdg.matching.nearest import exact_search

SMALL = 1 << 22  # Entries of a cost matrix that is solved exactly.
TEMPERATURES = (0.2, 0.1, 0.05, 0.03, 0.02, 0.02, 0.01, 0.01, 0.01, 0.01)  # One for each of Sinkhorn's steps.

LogSumExp = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # (scale * a @ b.T + bias).logsumexp(1)


def assign_each(problems: list[tuple[Tensor, Tensor]], backend: str) -> list[Tensor]:
    """For each pair of queries and candidates, each query's place among the candidates.

    All are contiguous float32, and no row is longer than 1. The small problems share one wait for the device.
    """
    small = {i: _slot_costs(q, c) for i, (q, c) in enumerate(problems) if len(q) * _slots(q, c) <= SMALL}
    slots = dict(zip(small, _solve(list(small.values())), strict=True))
    return [
        slots[i][1] % len(candidates) if i in small else _assign_large(queries, candidates, backend)
        for i, (queries, candidates) in enumerate(problems)
    ]


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """A copy from the host that does not wait for a GPU's queued work."""
    return x.to(device, non_blocking=device.type == "cuda")


def _slots(queries: Tensor, candidates: Tensor) -> int:
    """How many queries there is room for, if every candidate takes as many as any has to."""
    return math.ceil(len(queries) / len(candidates)) * len(candidates)


def _slot_costs(queries: Tensor, candidates: Tensor) -> Tensor:
    """`[queries, slots]`, where the slots run through the candidates again and again."""
    slots, count = torch.arange(_slots(queries, candidates), device=queries.device), len(candidates)
    # Each candidate's last slot is spare, and costs more than any similarity could make up for.
    return 10.0 * (slots >= len(queries) // count * count) - queries @ candidates[slots % count].T


def _solve(costs: list[Tensor]) -> list[Tensor]:
    """The cheapest assignment for each matrix, as `[2, n]`: its rows, ascending, and their columns."""
    if not costs:
        return []
    from scipy.optimize import linear_sum_assignment

    on_host = torch.cat([cost.flatten() for cost in costs]).cpu().split([cost.numel() for cost in costs])
    solved = [
        np.stack(linear_sum_assignment(values.numpy().reshape(cost.shape)))
        for values, cost in zip(on_host, costs, strict=True)
    ]
    joined = to_device(torch.from_numpy(np.concatenate(solved, 1)), costs[0].device)
    return list(joined.split([pairs.shape[1] for pairs in solved], 1))


def _assign_large(queries: Tensor, candidates: Tensor, backend: str) -> Tensor:
    places = torch.full((len(queries),), -1, device=queries.device)
    prices = _prices(queries, candidates, logsumexp_on(backend))
    for room in (len(queries) // len(candidates), 1):
        _bid(queries, candidates, prices, places.new_full((len(candidates),), room), places, backend)
    return places


def _prices(queries: Tensor, candidates: Tensor, logsumexp: LogSumExp) -> Tensor:
    prices = candidates.new_zeros(len(candidates))
    for t in TEMPERATURES:
        prices = t * logsumexp(candidates, queries, -logsumexp(queries, candidates, -prices / t, 1 / t), 1 / t)
    return prices


def _bid(queries: Tensor, candidates: Tensor, prices: Tensor, room: Tensor, places: Tensor, backend: str) -> None:
    """Place queries until none is left or there is no room."""
    stalled = False  # as when many samples are equal, and all bid for the same one
    while (size := min(len(left := (places < 0).nonzero()[:, 0]), len(slots := torch.repeat_interleave(room)))) > 0:
        if stalled or len(left) * len(slots) <= SMALL:
            parts = min(size, math.ceil(math.sqrt(len(left) * len(slots) / SMALL)))
            for part in range(parts):
                who, where = left[part::parts], slots[part::parts]
                ((winners, won),) = _solve([-(queries[who] @ candidates[where].T)])
                places[who[winners]] = where[won]
            return
        free = room.nonzero()[:, 0]
        wanted = free[best(queries[left], candidates[free], prices[free], backend)]
        order = (queries[left] * candidates[wanted]).sum(1).argsort(descending=True, stable=True)
        wanted, by_candidate = wanted[order].sort(stable=True)
        accepted = torch.arange(len(left), device=left.device) - torch.searchsorted(wanted, wanted) < room[wanted]
        bidders = left[order[by_candidate]]
        places[bidders] = torch.where(accepted, wanted, -1)
        room.index_add_(0, wanted, -accepted.long())
        stalled = int(accepted.sum()) < size / 50


def best(queries: Tensor, candidates: Tensor, prices: Tensor, backend: str) -> Tensor:
    """The largest `q . c - price`. With the price as one more coordinate, it is the nearest neighbour."""
    heights = 2 * prices - candidates.square().sum(1)
    points = torch.cat([F.pad(queries, (0, 1)), torch.cat([candidates, (heights - heights.min()).sqrt()[:, None]], 1)])
    groups = Groups.single(len(queries), len(candidates), points.device)
    exact_search(backend)(points, groups)
    return groups.table[:, 0] - len(queries)


def logsumexp_on(backend: str) -> LogSumExp:
    if backend == "triton":
        from fastdg.kernels.logsumexp import logsumexp

        return logsumexp
    return _logsumexp_native if backend == "native" else _logsumexp_torch


def _logsumexp_native(a: Tensor, b: Tensor, bias: Tensor, scale: float) -> Tensor:
    from fastdg import _C

    a, b, bias, out = a.contiguous(), b.contiguous(), bias.contiguous(), a.new_empty(len(a))
    _C.logsumexp(rows(a), rows(b), address(bias), scale, address(out), torch.get_num_threads())
    return out


def _logsumexp_torch(a: Tensor, b: Tensor, bias: Tensor, scale: float) -> Tensor:
    out, step = a.new_empty(len(a)), strip_rows(len(b), a.device)
    for strip, result in zip(a.split(step), out.split(step), strict=True):
        torch.logsumexp(torch.addmm(bias, strip, b.T, alpha=scale), 1, out=result)
    return out
