"""The segmented nearest-neighbour search: every class and domain in one launch."""

from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _launch
from ._launch import Example, Tile
from ._tiles import inner_products

# By whether the GPU is a Hopper. Points are padded to a multiple of PADDING wide, with SPARE_ROWS after the last.
TILES = {True: Tile(128, 64, 32, 8, 3), False: Tile(64, 64, 32, 8, 2)}
PADDING, SPARE_ROWS = 32, 128


@triton.jit
def insert(low, at, score, place):
    """One step of an insertion sort: the better of the two stays, and the other moves on."""
    better = score < low
    return (
        tl.where(better, score, low),
        tl.where(better, place, at),
        tl.maximum(score, low),
        tl.where(better, at, place),
    )


@triton.jit
def search_kernel(
    points, bias, tasks, scores, places,
    width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one task: up to ROWS queries of one search. It reads all of that search's candidates, and writes
    each query's four lowest scores, ascending, with their rows in `points`. Bound by the products.
    """
    task = tasks + tl.program_id(0).to(tl.int64) * 5
    query, queries, out = tl.load(task), tl.load(task + 1), tl.load(task + 4)
    start, end = tl.load(task + 2).to(tl.int32), tl.load(task + 3).to(tl.int32)
    low0 = tl.full((ROWS,), float("inf"), tl.float32)
    at0 = tl.zeros((ROWS,), tl.int32) + start
    low1, low2, low3, at1, at2, at3 = low0, low0, low0, at0, at0, at0
    lanes = tl.arange(0, COLUMNS)
    for first in range(start, end, COLUMNS):
        tile = inner_products(points, query, first, width, ROWS, COLUMNS, DEPTH, "tf32x3")
        inside = first + lanes < end
        tile = tl.where(inside[None, :], tl.load(bias + first + lanes, inside, 0)[None, :] - tile, float("inf"))
        for _ in range(4):
            score = tl.min(tile, 1)
            lane = tl.min(tl.where(tile == score[:, None], lanes[None, :], COLUMNS), 1)
            tile = tl.where(lanes[None, :] == lane[:, None], float("inf"), tile)
            place = tl.minimum(first + lane, end - 1)
            low0, at0, score, place = insert(low0, at0, score, place)
            low1, at1, score, place = insert(low1, at1, score, place)
            low2, at2, score, place = insert(low2, at2, score, place)
            low3, at3, score, place = insert(low3, at3, score, place)

    rows = tl.arange(0, ROWS)
    slot, wanted = (out + rows) * 4, rows < queries
    tl.store(scores + slot, low0, wanted)
    tl.store(scores + slot + 1, low1, wanted)
    tl.store(scores + slot + 2, low2, wanted)
    tl.store(scores + slot + 3, low3, wanted)
    tl.store(places + slot, at0, wanted)
    tl.store(places + slot + 1, at1, wanted)
    tl.store(places + slot + 2, at2, wanted)
    tl.store(places + slot + 3, at3, wanted)


def search(points: Tensor, bias: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """For each query of each segment in turn, the four lowest of `bias[c] - points[q] . points[c]`, and their c.

    A row of `segments` starts with the first query, the number of queries, and the same of the candidates. With fewer
    than four candidates, the other scores are infinite and their places are still candidates.
    """
    tile = TILES[_launch.is_hopper(points.device)]
    query, queries, start, candidates = segments[:, :4].unbind(1)
    blocks = (queries + tile.rows - 1) // tile.rows
    owner = torch.repeat_interleave(blocks)
    skip = (torch.arange(len(owner), device=owner.device) - (blocks.cumsum(0) - blocks)[owner]) * tile.rows
    out = (queries.cumsum(0) - queries)[owner] + skip
    tasks = torch.stack([query[owner] + skip, queries[owner] - skip, start[owner], (start + candidates)[owner], out], 1)
    scores = points.new_empty(int(queries.sum()), 4)
    places = torch.empty_like(scores, dtype=torch.int32)
    _launch.launch(
        search_kernel, (len(tasks),), points, bias, tasks, scores, places, width=points.shape[1], **tile.options()
    )
    return scores, places


def examples(hopper: bool) -> Iterator[Example]:
    segments = torch.tensor([[0, 64, 64, 64]])  # The launcher reads these, so they need memory.
    yield Example("`match_nearest`", partial(search, torch.empty(256, 512), torch.empty(128), segments))
