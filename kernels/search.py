"""The search's shortlists from float16 products, and its float64 measures. fastdg/matching/_search.py uses them."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _launch
from ._launch import Example, Tile, ceil_div, round_up, shaped
from ._tiles import block

# By Hopper, and by the number of keys. A tile with two close keys is measured whole, so few keys take narrow ones.
TILES = {
    (True, "many"): Tile(128, 256, 64, 8, 3),
    (True, "some"): Tile(128, 64, 64, 4, 3),
    (True, "few"): Tile(128, 16, 64, 4, 3),
    (False, "many"): Tile(128, 128, 32, 8, 3),
    (False, "some"): Tile(128, 64, 32, 8, 3),
    (False, "few"): Tile(128, 16, 64, 8, 3),
}
SPARE_ROWS = 256  # Of zeros, after the last point, so that no tile needs a mask.
LOW = tl.constexpr(-1e30)  # The score of no key.


@triton.jit
def exact(x, scales, rows, k, inside, row_stride, stride):
    values = tl.load(x + rows * row_stride + k.to(tl.int64) * stride, inside, 0)
    values = values if values.dtype == tl.float64 else values.to(tl.float32).to(tl.float64)
    return values if scales is None else values * tl.load(scales + rows)


@triton.jit(do_not_specialize=["n"])
def pack_kernel(
    x, scales, extra, rows, segment, centres, gain, points, squares, losses, n, d, width, row_stride, stride, floor,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program gathers ROWS points, scales, centres and rounds them. It writes them, their squared lengths with
    `extra`, and how far each moved for its length plus `floor`. Memory-bound.
    """
    at, factor = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.load(gain)
    source, own = tl.load(rows + at, at < n, 0), tl.load(segment + at, at < n, 0)[:, None]
    square, lost = tl.zeros((ROWS, DEPTH), tl.float32), tl.zeros((ROWS, DEPTH), tl.float32)
    for first in range(0, width, DEPTH):
        k = first + tl.arange(0, DEPTH)[None, :]
        inside = (at < n)[:, None] & (k < d)
        values = exact(x, scales, source[:, None], k, inside, row_stride, stride) * factor
        values = (values - tl.load(centres + own * d + k, inside, 0)).to(tl.float32)
        tl.store(points + at[:, None] * width + k, values.to(tl.float16))
        rounded = values.to(tl.float16).to(tl.float32)
        square, lost = square + rounded * rounded, lost + (values - rounded) * (values - rounded)
    total = tl.sum(square, 1)
    tl.store(losses + at, tl.sqrt(tl.sum(lost, 1)) / (tl.sqrt(total) + floor), at < n)
    if extra is not None:
        total += (tl.load(extra + source) * factor * factor).to(tl.float32)
    tl.store(squares + at, total, at < n)


@triton.jit
def shortlist_kernel(
    queries, keys, bias, tasks, scores, starts, counts, dropped, WIDTH: tl.constexpr, SLOTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS queries of one segment, and takes every `pieces`-th tile of its keys. For each query it keeps
    the SLOTS tiles whose best score is highest: that score, with its lane in the low bits, and the tile's second best,
    which stands for the whole tile. Bound by the products.
    """
    task, piece, pieces = tasks + tl.program_id(0).to(tl.int64) * 4, tl.program_id(1), tl.num_programs(1)
    query, stop, start, end = tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)
    lanes, slots = tl.arange(0, COLUMNS), tl.arange(0, SLOTS)[None, :]
    best = tl.zeros((ROWS, SLOTS), tl.float32) + LOW * (1 + slots.to(tl.float32))  # All differ, so one is the worst.
    second, tile_of, lost = best, tl.zeros((ROWS, SLOTS), tl.int32), tl.full((ROWS,), LOW, tl.float32)
    for first in tl.range(start + piece * COLUMNS, end, pieces * COLUMNS, flatten=True):
        s = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, WIDTH, DEPTH):
            own = tl.load(block(queries, query, k, WIDTH, ROWS, DEPTH))
            s = tl.dot(own, tl.trans(tl.load(block(keys, first, k, WIDTH, COLUMNS, DEPTH))), s)
        s += tl.load(bias + first + lanes, first + lanes < end, LOW)[None, :]
        s = (s.to(tl.int32, bitcast=True) & -COLUMNS | lanes[None, :]).to(tl.float32, bitcast=True)
        top = tl.max(s, 1)
        runner_up, worst = tl.max(tl.where(s == top[:, None], LOW, s), 1), tl.min(best, 1)
        slot = tl.min(tl.where(best == worst[:, None], slots, SLOTS), 1)
        taken = (slots == slot[:, None]) & (top > worst)[:, None]
        best, second = tl.where(taken, top[:, None], best), tl.where(taken, runner_up[:, None], second)
        tile_of, lost = tl.where(taken, first, tile_of), tl.maximum(lost, tl.minimum(top, worst))

    rows = query + tl.arange(0, ROWS)
    lists, wanted = rows.to(tl.int64) * pieces + piece, (rows < stop)[:, None]
    at = lists[:, None] * 2 * SLOTS + slots
    tl.store(scores + at, best, wanted)
    tl.store(starts + at, tile_of + (best.to(tl.int32, bitcast=True) & (COLUMNS - 1)), wanted)
    tl.store(counts + at, best > LOW / 2, wanted)
    tl.store(scores + at + SLOTS, second, wanted)
    tl.store(starts + at + SLOTS, tile_of, wanted)
    tl.store(counts + at + SLOTS, tl.where(second > LOW / 2, tl.minimum(end - tile_of, COLUMNS), 0), wanted)
    tl.store(dropped + lists, tl.where(lost > LOW / 2, lost, float("-inf")), rows < stop)


@triton.jit(do_not_specialize=["n"])
def measure_kernel(
    x, x_scales, x_rows, x_row_stride, x_stride, y, y_scales, y_rows, y_row_stride, y_stride, out, n, d,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS pairs, and writes their squared distances. Equal rows round alike. Memory-bound."""
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own, other = tl.load(x_rows + at, at < n, 0)[:, None], tl.load(y_rows + at, at < n, 0)[:, None]
    total = tl.zeros((ROWS, DEPTH), tl.float64)
    for first in range(0, d, DEPTH):
        k = first + tl.arange(0, DEPTH)[None, :]
        gap = exact(x, x_scales, own, k, k < d, x_row_stride, x_stride)
        gap -= exact(y, y_scales, other, k, k < d, y_row_stride, y_stride)
        total += gap * gap
    tl.store(out + at, tl.sum(total, 1), at < n)


def pack(
    x: Tensor, scales: Tensor | None, extra: Tensor | None, rows: Tensor, segment: Tensor, centres: Tensor,
    gain: Tensor, floor: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The float16 points, their squared lengths, and the most that rounding moved any for its length plus `floor`."""
    n, d = len(rows), x.shape[1]
    points = x.new_empty((round_up(n, 16) + SPARE_ROWS, round_up(d, 64)), dtype=torch.float16)
    squares, losses = x.new_empty(n, dtype=torch.float32), x.new_empty(n, dtype=torch.float32)
    _launch.launch(
        pack_kernel, (len(points) // 16,), x, scales, extra, rows, segment, centres, gain, points, squares, losses, n,
        d, points.shape[1], *x.stride(), floor, ROWS=16, DEPTH=64, enable_fp_fusion=False,
    )  # fmt: skip
    return points, squares, losses.max()


def shortlists(
    queries: Tensor, segment: Tensor, keys: Tensor, bias: Tensor, key_bounds: Tensor, tile: Tile, slots: int,
    pieces: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Scores, starts and counts `[n, pieces * 2 * slots]`, and the highest dropped score. `segment` ascends, and
    segment s has the keys from `key_bounds[s]` to the next."""
    n, count = len(segment), len(key_bounds) - 1
    bounds = torch.searchsorted(segment, torch.arange(count + 1, device=segment.device))
    blocks = (bounds.diff() + tile.rows - 1) // tile.rows
    # Counting the programs would wait for the device, so there may be some too many, which take no keys.
    ends, program = blocks.cumsum(0), torch.arange(n // tile.rows + min(count, n), device=segment.device)
    own = torch.searchsorted(ends, program, right=True).clamp_(max=count - 1)
    first, stop = bounds[own] + (program - (ends - blocks)[own]) * tile.rows, bounds[own + 1]
    tasks = torch.stack([first, stop, key_bounds[own], key_bounds[own + 1] * (first < stop)], 1).int()

    scores, dropped = bias.new_empty(n, pieces * 2 * slots), bias.new_empty(n, pieces)
    starts, counts = bias.new_empty(scores.shape, dtype=torch.int32), bias.new_empty(scores.shape, dtype=torch.int16)
    _launch.launch(
        shortlist_kernel, (len(tasks), pieces), queries, keys, bias, tasks, scores, starts, counts, dropped,
        keys.shape[1], slots, **tile.options(),
    )  # fmt: skip
    return scores, starts, counts, dropped.amax(1)


def squared_distances(
    x: Tensor, x_scales: Tensor | None, x_rows: Tensor, y: Tensor, y_scales: Tensor | None, y_rows: Tensor
) -> Tensor:
    out = x.new_empty(len(x_rows), dtype=torch.float64)
    _launch.launch(
        measure_kernel, (ceil_div(len(out), 16),), x, x_scales, x_rows, *x.stride(), y, y_scales, y_rows, *y.stride(),
        out, len(out), x.shape[1], ROWS=16, DEPTH=64, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def examples(hopper: bool) -> Iterator[Example]:
    x, rows, reals = shaped(4096, 384), shaped(4096, dtype=torch.int64), shaped(4096, dtype=torch.float64)

    def run() -> None:
        points, squares, _ = pack(x, reals, reals, rows, rows, reals, reals, 1.0)
        for keys, slots in (("many", 16), ("many", 4), ("some", 16), ("few", 16)):
            shortlists(points, rows, points, squares, rows, TILES[hopper, keys], slots, 1)
        squared_distances(x, reals, rows, x, reals, rows)

    yield Example("The search", run)
