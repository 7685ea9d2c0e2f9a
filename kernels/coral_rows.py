"""CORAL's passes over rows: grouping them by domain, and centring them. kernels/coral.py describes the buffers."""

import triton
import triton.language as tl

from ._tiles import operand


@triton.jit
def usable_domains(counts, domains):
    """How many domains have two samples or more, as a float."""
    usable = tl.zeros((128,), tl.int32)
    for first in range(0, domains, 128):
        at = first + tl.arange(0, 128)
        usable += (tl.load(counts + at, at < domains, 0) >= 2).to(tl.int32)
    return tl.sum(usable).to(tl.float32)


@triton.jit
def pair_share(usable):
    """Turns a sum of squared distances to the domains' mean into the mean squared distance over their pairs."""
    return tl.where(usable >= 2, 2 / tl.maximum(usable - 1, 1), 0)


@triton.jit
def row_scale(count):
    return tl.where(count >= 2, 1 / tl.sqrt_rn(tl.maximum(count - 1, 1).to(tl.float32)), 0)


@triton.jit
def slice_of(starts, sizes, piece, splits):
    """The sorted rows of a piece: part `piece % splits` of domain `piece // splits`."""
    start, size = tl.load(starts + piece // splits), tl.load(sizes + piece // splits)
    length = tl.cdiv(size, splits)
    return start + piece % splits * length, start + tl.minimum(piece % splits * length + length, size)


@triton.jit(do_not_specialize=["n"])
def tally_kernel(ids, tallies, n, span, BLOCK: tl.constexpr):
    """A program owns one domain within `span` ids, and writes how many of them are its own. Bound by latency."""
    k, split = tl.program_id(0), tl.program_id(1)
    mine = tl.zeros((BLOCK,), tl.int32)
    for first in range(split * span, tl.minimum(split * span + span, n), BLOCK):
        at = first + tl.arange(0, BLOCK)
        mine += (tl.load(ids + at, at < n, -1) == k).to(tl.int32)
    tl.store(tallies + k * tl.num_programs(1) + split, tl.sum(mine))


@triton.jit(do_not_specialize=["n", "domains"])
def group_kernel(ids, tallies, order, owner, starts, sizes, n, domains, span, BLOCK: tl.constexpr):
    """A program owns one domain within `span` ids, and writes its share of a stable sort. It finds where that starts
    from `tallies` or, if it has all the ids, by reading them twice. Bound by latency.
    """
    k, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    below = tl.zeros((BLOCK,), tl.int32)
    if tallies is None:
        for first in range(0, n, BLOCK):
            at = first + tl.arange(0, BLOCK)
            below += (tl.load(ids + at, at < n, k) < k).to(tl.int32)
        start = tl.sum(below)
        end = start
    else:
        earlier = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, k * splits + split, BLOCK):
            at = first + tl.arange(0, BLOCK)
            tally = tl.load(tallies + at, at < k * splits + split, 0)
            earlier += tally
            below += tl.where(at < k * splits, tally, 0)
        start, end = tl.sum(below), tl.sum(earlier)
    stray = tl.zeros((BLOCK,), tl.int32)
    for first in range(split * span, tl.minimum(split * span + span, n), BLOCK):
        at = first + tl.arange(0, BLOCK)
        theirs = tl.load(ids + at, at < n, k)
        stray |= ((theirs < 0) | (theirs >= domains)).to(tl.int32)
        mine = (theirs == k) & (at < n)
        place = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(order + place, at, mine)
        tl.store(owner + place, tl.zeros((BLOCK,), tl.int32) + k, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.device_assert(tl.max(stray) == 0, "domains must be in range(num_domains)")
    if split == splits - 1:
        tl.store(starts + k, start)
        tl.store(sizes + k, end - start)


@triton.jit
def pivot_of(columns, inside, order, starts, sizes, k, row_stride):
    """The domain's first row. Sums are taken relative to it, so that a large offset costs them no precision."""
    filled = tl.load(sizes + k) > 0
    row = tl.load(order + tl.load(starts + k), filled, 0).to(tl.int64)
    return tl.load(columns + row * row_stride, inside & filled, 0).to(tl.float32)


@triton.jit
def from_pivot(columns, inside, pivot, order, first, end, row_stride, ROWS: tl.constexpr):
    at = first + tl.arange(0, ROWS)
    rows = tl.load(order + at, at < end, 0).to(tl.int64)
    wanted = (at < end)[:, None] & inside[None, :]
    values = tl.load(columns[None, :] + rows[:, None] * row_stride, wanted, 0).to(tl.float32)
    return tl.where(wanted, values - pivot[None, :], 0)


@triton.jit
def sum_from_pivot(columns, inside, pivot, order, start, end, row_stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, end, ROWS):
        total += from_pivot(columns, inside, pivot, order, first, end, row_stride, ROWS)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["splits"])
def sums_kernel(
    x, order, starts, sizes, sums, splits, row_stride, column_stride,
    d, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns COLUMNS columns of one piece of a domain, and writes their sums from the pivot. Memory-bound."""
    piece, j = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    columns, inside = x + j.to(tl.int64) * column_stride, j < d
    pivot = pivot_of(columns, inside, order, starts, sizes, piece // splits, row_stride)
    start, end = slice_of(starts, sizes, piece, splits)
    total = sum_from_pivot(columns, inside, pivot, order, start, end, row_stride, ROWS, COLUMNS)
    tl.store(sums + piece.to(tl.int64) * width + j, total)


@triton.jit(do_not_specialize=["splits"])
def centre_kernel(
    x, order, starts, sizes, counts, sums, means, y, splits, row_stride, column_stride,
    d, width, POOLED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns COLUMNS columns of one piece of a domain, and writes them to `y`. Memory-bound.

    If POOLED it reads `means`. Otherwise it writes them, from `sums` or, if a domain is one piece, from its own pass.
    """
    piece, j = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    k = (piece // splits).to(tl.int64)
    columns, inside = x + j.to(tl.int64) * column_stride, j < d
    pivot = pivot_of(columns, inside, order, starts, sizes, k, row_stride)
    start, end = slice_of(starts, sizes, piece, splits)
    count = tl.load(counts + k)
    if POOLED:
        shift = (tl.load(means + k * d + j, inside, 0) - pivot.to(tl.float64)).to(tl.float32)
    else:
        if sums is None:
            shift = sum_from_pivot(columns, inside, pivot, order, start, end, row_stride, ROWS, COLUMNS)
        else:
            shift = tl.zeros((COLUMNS,), tl.float32)
            for split in range(splits):
                shift += tl.load(sums + (k * splits + split) * width + j)
        shift /= tl.maximum(count, 1).to(tl.float32)
        tl.store(means + k * d + j, pivot.to(tl.float64) + shift.to(tl.float64), inside & (piece % splits == 0))
    scale = row_scale(count)
    for first in range(start, end, ROWS):
        values = (from_pivot(columns, inside, pivot, order, first, end, row_stride, ROWS) - shift[None, :]) * scale
        at = (first + tl.arange(0, ROWS))[:, None]
        tl.store(y + at.to(tl.int64) * width + j[None, :], operand(values, y.dtype.element_ty, PRECISION), at < end)


@triton.jit(do_not_specialize=["domains"])
def means_kernel(means, counts, pulls, partial, domains, weight, d, BLOCK: tl.constexpr):
    """A program owns BLOCK columns of the means, and writes their `pulls` and one `partial`. Bound by latency."""
    j = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    usable = usable_domains(counts, domains)
    centre, squares = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for k in range(domains):
        centre += tl.load(means + tl.cast(k, tl.int64) * d + j, (j < d) & (tl.load(counts + k) >= 2), 0)
    centre /= tl.maximum(usable, 1).to(tl.float64)
    for k in range(domains):
        count, at = tl.load(counts + k), tl.cast(k, tl.int64) * d + j
        gap = tl.where(count >= 2, tl.load(means + at, j < d, 0) - centre, 0)
        squares += gap * gap
        pull = gap.to(tl.float32) * (2 * weight * pair_share(usable) / tl.maximum(count, 1).to(tl.float32))
        tl.store(pulls + at, pull, j < d)
    tl.store(partial + tl.program_id(0), tl.sum(squares))
