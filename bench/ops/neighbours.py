"""`neighbours` by cosine, beside FAISS's flat index, FlashLib and a tiled `topk`."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fastdg
from bench.timing.rows import NotRun, Problem, Row, peer
from fastdg._shared import _backends

K = 10
JUDGED = 5000  # queries whose neighbours are also found in float64
Answer = tuple[Tensor, Tensor]


def tiled_topk(queries: Tensor, keys: Tensor) -> Answer:
    keys = F.normalize(keys)
    strips = F.normalize(queries).split(max(1, (2**28 if keys.is_cuda else 2**23) // len(keys)))
    cosines, indices = zip(*((strip @ keys.T).topk(K) for strip in strips), strict=True)
    return 1 - torch.cat(cosines), torch.cat(indices)


def faiss_flat(queries: Tensor, keys: Tensor) -> Answer:
    peer("faiss")
    if reason := _backends.why_not("faiss", keys.device):
        raise NotRun(reason)
    from fastdg.matching._faiss import flat_index, pointer

    queries, keys = F.normalize(queries), F.normalize(keys)
    cosines, indices = queries.new_empty(len(queries), K), queries.new_empty(len(queries), K, dtype=torch.int64)
    index = flat_index(keys.shape[1], keys.device, inner_product=True)
    index.add_c(len(keys), pointer(keys))
    index.search_c(len(queries), pointer(queries), K, pointer(cosines), pointer(indices))
    return 1 - cosines, indices


def flashlib(queries: Tensor, keys: Tensor) -> Answer:
    """It has only L2, and between unit rows the square is twice the cosine distance."""
    search, unit_keys = peer("flashlib").flash_knn, F.normalize(keys)
    squares, indices = search(unit_keys if queries is keys else F.normalize(queries), unit_keys, K)
    return squares / 2, indices


SEARCHES = {"FAISS flat": faiss_flat, "FlashLib": flashlib, "tiled topk": tiled_topk}


def judge_of(queries: Tensor, keys: Tensor) -> Callable[[Answer], float]:
    """The share of evenly spaced queries that lack one of their neighbours. The order within a row is not judged."""
    some = slice(None, None, -(-len(queries) // JUDGED))

    @cache
    def truth() -> Tensor:
        return tiled_topk(queries[some].double(), keys.double())[1].sort().values

    return lambda answer: float((answer[1][some].sort().values != truth()).any(1).double().mean())


def same_neighbours(ours: Answer, theirs: Answer) -> None:
    """Equal, but for near ties that a float32 baseline puts in the wrong order."""
    assert (ours[0] - theirs[0]).abs().max() <= 1e-5, "the distances differ"
    assert (ours[1] != theirs[1]).double().mean() <= 1e-3, "the indices differ, beyond near ties"


def problem(others: int | None, count: int, width: int, device: str, tiny: bool) -> Problem:
    """`others` queries, or else the keys against themselves, where each pair's product is needed only once."""
    if tiny:
        others, count, width = others and 50, 200, 16
    keys = torch.randn(count, width, device=device)
    queries = keys if others is None else torch.randn(others, width, device=device)
    against = "itself" if others is None else f"{others:,} other rows"
    return Problem(
        shape=f"{count:,} x {width:,} against {against}, k = {K}, float32",
        ours=partial(fastdg.neighbours, queries, keys, K),
        baselines={name: partial(search, queries, keys) for name, search in SEARCHES.items()},
        verify=same_neighbours,
        work=(keys.nbytes, width * count * (count if others is None else 2 * others)),
        wrong_rows=judge_of(queries, keys),
        inexact=("FlashLib",),
    )


OWN, PEERS = partial(problem, None, 50_000, 384), ("FAISS flat", "tiled topk")

ROWS = [
    Row("neighbours", "cpu", "50000x384", OWN, dict.fromkeys(PEERS, 2.5), min_rounds=1),
    Row("neighbours", "cpu", "others", partial(problem, 4000, 50_000, 384), dict.fromkeys(PEERS), min_rounds=3),
    Row("neighbours", "cpu", "memory", OWN, memory_goal="under 256 MiB"),
    Row("neighbours", "cuda", "200000x384", partial(problem, None, 200_000, 384), {"FlashLib": 6}, min_rounds=3),
    Row(
        "neighbours",
        "cuda",
        "1000000x384",
        partial(problem, None, 1_000_000, 384),
        {"FAISS flat": 13},
        min_rounds=1,
        slow=("FAISS flat",),
    ),
    Row("neighbours", "cuda", "few-queries", partial(problem, 100, 4_000_000, 128), dict.fromkeys(SEARCHES)),
]
