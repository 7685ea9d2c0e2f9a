"""CORAL's passes over rows: grouping them by domain, and centring them. kernels/coral.py describes the buffers."""

import triton
import triton.language as tl

from ._tiles import operand


@triton.jit
def row_scale(count):
    return tl.where(count >= 2, 1 / tl.sqrt_rn(tl.maximum(count - 1, 1).to(tl.float32)), 0)


@triton.jit
def slice_of(starts, sizes, piece, splits):
    """The sorted rows of a piece: part `piece % splits` of domain `piece // splits`."""
    start, size = tl.load(starts + piece // splits), tl.load(sizes + piece // splits)
    length = tl.cdiv(size, splits)
    return start + piece % splits * length, start + tl.minimum(piece % splits * length + length, size)


@triton.jit
def count_within(ids, stride, start, end, low, high, BLOCK: tl.constexpr):
    """How many of the ids from `start` to `end` are in `range(low, high)`."""
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(start, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        theirs = tl.load(ids + at.to(tl.int64) * stride, at < end, -1)
        found += ((theirs >= low) & (theirs < high)).to(tl.int32)
    return tl.sum(found)


@triton.jit(do_not_specialize=["n", "domains"])
def rename_kernel(ids, names, stride, n, domains, BLOCK: tl.constexpr):
    """A program owns one id, and writes how many are lower: a name for it in `range(n)`. Bound by latency."""
    own = tl.load(ids + tl.program_id(0).to(tl.int64) * stride)
    tl.device_assert((own >= 0) & (own < domains), "domains must be in range(num_domains)")
    tl.store(names + tl.program_id(0), count_within(ids, stride, 0, n, 0, own, BLOCK))


@triton.jit(do_not_specialize=["n"])
def tally_kernel(ids, tallies, stride, n, span, BLOCK: tl.constexpr):
    """A program owns one domain within `span` ids, and writes how many of them are its own. Bound by latency."""
    k, first = tl.program_id(0), tl.program_id(1) * span
    mine = count_within(ids, stride, first, tl.minimum(first + span, n), k, k + 1, BLOCK)
    tl.store(tallies + k * tl.num_programs(1) + tl.program_id(1), mine)


@triton.jit(do_not_specialize=["n"])
def group_kernel(ids, tallies, order, owner, starts, sizes, counts, counter, stride, n, span, BLOCK: tl.constexpr):
    """A program owns one domain within `span` ids, and writes its share of a stable sort. It finds where that starts
    from `tallies` or, if it has all the ids, by reading them twice. One clears `counter`. Bound by latency.
    """
    k, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if tallies is None:
        start = count_within(ids, stride, 0, n, 0, k, BLOCK)
        end = start
    else:
        at = tl.arange(0, BLOCK)  # Domains are cut up only until they fill the card, so one block holds all tallies.
        earlier = tl.load(tallies + at, at < k * splits + split, 0)
        start, end = tl.sum(tl.where(at < k * splits, earlier, 0)), tl.sum(earlier)
    stray = tl.zeros((BLOCK,), tl.int32)
    for first in range(split * span, tl.minimum(split * span + span, n), BLOCK):
        at = first + tl.arange(0, BLOCK)
        theirs = tl.load(ids + at.to(tl.int64) * stride, at < n, k)
        stray |= ((theirs < 0) | (theirs >= tl.num_programs(0))).to(tl.int32)
        mine = (theirs == k) & (at < n)
        place = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(order + place, at, mine)
        tl.store(owner + place, tl.zeros((BLOCK,), tl.int32) + k, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.device_assert(tl.max(stray) == 0, "domains must be in range(num_domains)")
    if split == splits - 1:
        tl.store(starts + k, start)
        tl.store(sizes + k, end - start)
        if counts is not None:
            tl.store(counts + k, tl.where(k < tl.num_programs(0) - 1, end - start, 0))
        tl.store(counter, 0, k == 0)


@triton.jit
def from_pivot(columns, inside, pivot, order, first, end, row_stride, ROWS: tl.constexpr):
    at = first + tl.arange(0, ROWS)
    rows = tl.load(order + at, at < end, 0).to(tl.int64)
    wanted = (at < end)[:, None] & inside[None, :]
    values = tl.load(columns[None, :] + rows[:, None] * row_stride, wanted, 0).to(tl.float32)
    return tl.where(wanted, values - pivot[None, :], 0)


@triton.jit(do_not_specialize=["splits"])
def centre_kernel(
    x, order, starts, sizes, counts, sums, means, y, splits, row_stride, column_stride, d, width,
    PRECISION: tl.constexpr, POOLED: tl.constexpr, MASKED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns COLUMNS columns of one piece of a domain, and writes them to `y`. Memory-bound.

    If POOLED it reads `means`, and otherwise writes them. For a domain in several pieces that takes their `sums`,
    which an earlier launch, with no `y`, writes.
    """
    piece, j = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    k, columns, inside = piece // splits, x + j.to(tl.int64) * column_stride, j < d
    start, end = slice_of(starts, sizes, tl.program_id(0), splits)
    count, filled = tl.load(counts + k), tl.load(sizes + k) > 0
    if MASKED:
        inside &= count > 0
    # Sums are taken from the domain's first row, so that a large offset costs them no precision.
    pivot_row = tl.load(order + tl.load(starts + k), filled, 0).to(tl.int64)
    pivot = tl.load(columns + pivot_row * row_stride, inside & filled, 0).to(tl.float32)
    if POOLED:
        shift = (tl.load(means + k * d + j, inside, 0) - pivot.to(tl.float64)).to(tl.float32)
    elif sums is None or y is None:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(start, end, ROWS):
            total += from_pivot(columns, inside, pivot, order, first, end, row_stride, ROWS)
        shift = tl.sum(total, 0)
    else:
        shift = tl.zeros((COLUMNS,), tl.float32)
        for split in range(splits):
            shift += tl.load(sums + (k * splits + split) * width + j)
    if y is None:
        tl.store(sums + piece * width + j, shift)
    else:
        if not POOLED:
            shift /= tl.maximum(count, 1).to(tl.float32)
            tl.store(means + k * d + j, pivot.to(tl.float64) + shift.to(tl.float64), inside & (piece % splits == 0))
        scale = row_scale(count)
        for first in range(start, end, ROWS):
            values = (from_pivot(columns, inside, pivot, order, first, end, row_stride, ROWS) - shift[None, :]) * scale
            at = (first + tl.arange(0, ROWS))[:, None]
            tl.store(y + at.to(tl.int64) * width + j[None, :], operand(values, y.dtype.element_ty, PRECISION), at < end)
