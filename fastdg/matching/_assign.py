"""Giving each query a similar candidate, so that no candidate is used more than once more than another: exactly."""

import math

import numpy as np
import torch
from torch import Tensor

SMALL = 1 << 22  # Entries of a cost matrix that is solved exactly.


def is_small(queries: int, candidates: int) -> bool:
    return queries * _slots(queries, candidates) <= SMALL


def assign_each(problems: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """For each small pair of queries and candidates, each query's place among the candidates.

    All are float32, and no row is longer than 1. They share one wait for the device.
    """
    solved = solve([_slot_costs(queries, candidates) for queries, candidates in problems])
    return [slots[1] % len(candidates) for slots, (_, candidates) in zip(solved, problems, strict=True)]


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """A copy from the host that does not wait for a GPU's queued work."""
    return x.to(device, non_blocking=device.type == "cuda")


def _slots(queries: int, candidates: int) -> int:
    """How many queries there is room for, if every candidate takes as many as any has to."""
    return math.ceil(queries / candidates) * candidates


def _slot_costs(queries: Tensor, candidates: Tensor) -> Tensor:
    """`[queries, slots]`, where the slots run through the candidates again and again."""
    slots, count = torch.arange(_slots(len(queries), len(candidates)), device=queries.device), len(candidates)
    # Each candidate's last slot is spare, and costs more than any similarity could make up for.
    return 10.0 * (slots >= len(queries) // count * count) - queries @ candidates[slots % count].T


def solve(costs: list[Tensor]) -> list[Tensor]:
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
