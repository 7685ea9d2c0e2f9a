"""Giving each query a similar candidate, so that no candidate is used more than once more than another: exactly."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

SMALL = 1 << 22  # Entries of a cost matrix that is solved exactly.
PROHIBITIVE = 10.0  # More than any difference of cosines could make up for.


def is_small(queries: int, candidates: int) -> bool:
    return queries * -(-queries // candidates) * candidates <= SMALL


def assign_each(cosines: list[Tensor]) -> list[Tensor]:
    """For each `[candidates, queries]`, each query's candidate, on the host. They share one wait for the device."""
    if not cosines:
        return []
    flat = torch.cat([matrix.flatten() for matrix in cosines])
    flat = torch.empty_like(flat, device="cpu", pin_memory=True).copy_(flat) if flat.is_cuda else flat.cpu()
    parts = flat.split([matrix.numel() for matrix in cosines])
    matrices = [part.numpy().reshape(matrix.shape) for part, matrix in zip(parts, cosines, strict=True)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # SciPy's solver releases the GIL.
        return [torch.from_numpy(places) for places in pool.map(_best, matrices)]


def _best(cosines: np.ndarray) -> np.ndarray:
    """Each candidate has slots that must be filled, and a spare one for the queries that are left over."""
    from scipy.optimize import linear_sum_assignment

    count, queries = cosines.shape
    needed, contested = np.arange(queries // count * count) % count, np.zeros(count, bool)
    # Where few are left over, it is several times as fast to let the slots choose, and the rest take their best spare.
    # Only spares that were asked for before are held to one query. If no other is taken twice, that is the optimum.
    for _ in range(4 if queries % count < count // 4 else 0):
        slots, offers = np.append(needed, contested.nonzero()), np.where(contested[:, None], -PROHIBITIVE, cosines)
        costs = np.full((len(slots), queries + contested.sum()), np.inf)
        np.subtract(offers.max(0), cosines[slots], out=costs[:, :queries])
        costs[len(needed) :, queries:] = 0  # A spare may stay empty.
        places = np.full(costs.shape[1], -1)
        places[linear_sum_assignment(costs)[1]] = slots
        left = np.flatnonzero(places[:queries] < 0)
        places[left] = offers[:, left].argmax(0)
        if len(set(places[left])) == len(left):
            return places[:queries]
        contested[places[left]] = True
    slots = np.append(needed, np.arange(count if queries % count else 0))
    return np.take(
        slots, linear_sum_assignment(PROHIBITIVE * (np.arange(len(slots)) >= len(needed)) - cosines[slots].T)[1]
    )
