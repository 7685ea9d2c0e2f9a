"""InfoNCE's value. kernels/infonce.py launches these and describes their buffers."""

import triton
import triton.language as tl

from ._tiles import block, inner_products, operand

NEVER = tl.constexpr(-1e30)  # Stands for log 0, and unlike -inf can be subtracted from itself.
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit(do_not_specialize=["entries", "own", "per_row"])
def prepare_kernel(
    x, labels, domains, mask, order, starts, ends, z, ids, reals, entries, own, per_row, padded,
    row_stride, entry_stride, column_stride,
    d, width, MATCHED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS entries: it reads their features, and writes `z`, `ids` and 1 / norm. Memory-bound."""
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = at < entries
    source = at if order is None else tl.load(order + at, present, 0)
    row = source // per_row
    if mask is not None:
        present &= tl.load(mask + source, present, 0) != 0
    anchor = present & (at < own)
    if MATCHED:
        start, end = row * per_row, row * per_row + per_row
    elif order is None:
        start, end = at * 0, at * 0 + entries
    else:
        start, end = tl.load(starts + at, anchor, 0), tl.load(ends + at, anchor, 0)
    tl.store(ids + at, tl.load(labels + row, present, 0))
    tl.store(ids + padded + at, at if domains is None else tl.load(domains + row, present, 0))
    tl.store(ids + 2 * padded + at, tl.where(anchor, start, entries))
    tl.store(ids + 3 * padded + at, tl.where(anchor, end, 0))
    tl.store(ids + 4 * padded + at, source)

    x += (row * row_stride + source % per_row * entry_stride)[:, None]
    k = tl.arange(0, DEPTH).to(tl.int64)[None, :]
    # The squares are taken relative to the largest entry so far, so that they neither overflow nor vanish.
    peak = tl.full((ROWS,), 1e-37, tl.float32)
    square = tl.zeros((ROWS,), tl.float32)
    for first in range(0, width, DEPTH):
        values = tl.load(x + (first + k) * column_stride, present[:, None] & (first + k < d), 0).to(tl.float32)
        higher = tl.maximum(peak, tl.max(tl.abs(values), 1))
        values /= higher[:, None]
        square = square * (peak / higher) * (peak / higher) + tl.sum(values * values, 1)
        peak = higher
    inverse = tl.where(square == 0, 0, 1 / tl.sqrt_rn(tl.where(square == 0, 1, square)) / peak)
    for first in range(0, width, DEPTH):
        values = tl.load(x + (first + k) * column_stride, present[:, None] & (first + k < d), 0).to(tl.float32)
        unit = operand(values * inverse[:, None], z.dtype.element_ty, PRECISION)
        tl.store(z + at[:, None] * width + first + k, unit, first + k < width)
    tl.store(reals + at, tl.zeros((ROWS,), tl.float32))
    tl.store(reals + padded + at, tl.zeros((ROWS,), tl.float32))
    tl.store(reals + 2 * padded + at, inverse)
    tl.store(reals + 3 * padded + at, present.to(tl.float32))


@triton.jit
def are_negatives(ids, reals, padded, own_labels, j, COLUMNS: tl.constexpr):
    columns = j + tl.arange(0, COLUMNS)
    present = tl.load(reals + 3 * padded + columns) != 0
    return (own_labels[:, None] != tl.load(ids + columns)[None, :]) & present[None, :]


@triton.jit
def are_positives(ids, reals, padded, i, j, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = (i + tl.arange(0, ROWS))[:, None], (j + tl.arange(0, COLUMNS))[None, :]
    start, end = tl.load(ids + 2 * padded + rows).to(tl.int32), tl.load(ids + 3 * padded + rows).to(tl.int32)
    positive = (columns >= start) & (columns < end) & (tl.load(reals + 3 * padded + columns) != 0)
    positive &= tl.load(ids + rows) == tl.load(ids + columns)
    return positive & (tl.load(ids + padded + rows) != tl.load(ids + padded + columns))


@triton.jit
def positives_span(ids, gaps, padded, i, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The columns, from a tile's edge, that hold all positives of the rows from i. They start at `start`, and from
    `gap` on they lie `skip` further to the right. `end` does not count the skipped ones."""
    rows = i + tl.arange(0, ROWS)
    start, end = tl.load(ids + 2 * padded + rows).to(tl.int32), tl.load(ids + 3 * padded + rows).to(tl.int32)
    gap, skip = 0, 0
    if gaps is not None:
        gap = tl.cdiv(tl.max(tl.load(gaps + rows)), COLUMNS) * COLUMNS
        skip = tl.maximum(tl.min(tl.load(gaps + padded + rows)) // COLUMNS * COLUMNS - gap, 0)
    return tl.min(start) // COLUMNS * COLUMNS, tl.max(end) - skip, gap, skip


@triton.jit
def past_gap(column, gap, skip, COLUMNS: tl.constexpr):
    return tl.multiple_of(column + tl.where(column >= gap, skip, 0), COLUMNS)


@triton.jit
def over(scale, tau):
    """A temperature on the device is not part of `scale`, since reading it would make the host wait."""
    if tau is not None:
        scale = scale / tl.load(tau)
    return scale


@triton.jit
def sigmoid(margin):
    """Of a margin to base 2."""
    tail = tl.exp2(-tl.abs(margin))
    return tl.where(margin > 0, 1, tail) / (1 + tail)


@triton.jit
def softplus(margin):
    """Of a margin to base 2, in natural units. `log(1 + tail)` alone would round a small tail away."""
    tail = tl.exp2(-tl.abs(margin))
    series = tail * (1 - tail * (1 / 2 - tail * (1 / 3 - tail * (1 / 4 - tail / 5))))
    return tl.maximum(margin, 0) * LN2 + tl.where(tail < 0.0625, series, tl.log(1 + tail))


@triton.jit
def cosines(
    z, stored, padded, i, j, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    if stored is None:
        tile = inner_products(z, i, j, width, ROWS, COLUMNS, DEPTH, PRECISION)
    else:
        tile = tl.load(block(stored, i, j, padded, ROWS, COLUMNS))
    return tile


@triton.jit(do_not_specialize=["span"])
def negatives_kernel(
    z, stored, ids, reals, partial, tau, padded, span, scale, width,
    NARROW: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS entries against `span` tiles of columns. Their negatives' log-sum-exp goes to `partial`.

    If NARROW, the features are DEPTH wide and its own stay loaded. It keeps the cosines in `stored`, if given. Bound by
    the products, and below a width of 128 by the exponentials.
    """
    scale = over(scale, tau)
    i, split = tl.program_id(0) * ROWS, tl.program_id(1)
    own_labels = tl.load(ids + i + tl.arange(0, ROWS))
    if NARROW:
        own = tl.load(block(z, i, 0, DEPTH, ROWS, DEPTH))
    peak = tl.full((ROWS,), NEVER, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for tile in range(split * span, tl.minimum(split * span + span, padded // COLUMNS)):
        j = tile * COLUMNS
        if NARROW:
            s = tl.dot(own, tl.trans(tl.load(block(z, j, 0, DEPTH, COLUMNS, DEPTH))), input_precision=PRECISION)
        else:
            s = inner_products(z, i, j, width, ROWS, COLUMNS, DEPTH, PRECISION)
        if stored is not None:
            tl.store(block(stored, i, j, padded, ROWS, COLUMNS), s)
        s = tl.where(are_negatives(ids, reals, padded, own_labels, j, COLUMNS), s * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(s, 1))
        total = total * tl.exp2(peak - higher) + tl.sum(tl.exp2(s - higher[:, None]), 1)
        peak = higher
    tl.store(partial + split.to(tl.int64) * padded + i + tl.arange(0, ROWS), peak + tl.log2(tl.maximum(total, 1)))


@triton.jit(do_not_specialize=["splits"])
def positives_kernel(
    z, stored, ids, gaps, reals, partial, tau, padded, splits, scale,
    width, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS entries. It joins their `partial`s, visits the tiles that hold their positives, and writes
    their lse, slope, loss and number of pairs. Bound by latency for matched rows, which have one or two such tiles.
    """
    scale = over(scale, tau)
    i = tl.program_id(0) * ROWS
    rows = i + tl.arange(0, ROWS)
    peak = tl.full((ROWS,), NEVER, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for first in range(0, splits, 16):
        split = (first + tl.arange(0, 16)).to(tl.int64)[None, :]
        parts = tl.load(partial + split * padded + rows[:, None], split < splits, float("-inf"))
        higher = tl.maximum(peak, tl.max(parts, 1))
        total = total * tl.exp2(peak - higher) + tl.sum(tl.exp2(parts - higher[:, None]), 1)
        peak = higher
    lse = peak + tl.log2(total)

    slope, loss, pairs = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    start, end, gap, skip = positives_span(ids, gaps, padded, i, ROWS, COLUMNS)
    for step in range(start, end, COLUMNS):
        j = past_gap(step, gap, skip, COLUMNS)
        margin = lse[:, None] - cosines(z, stored, padded, i, j, width, ROWS, COLUMNS, DEPTH, PRECISION) * scale
        positive = are_positives(ids, reals, padded, i, j, ROWS, COLUMNS)
        slope += tl.sum(tl.where(positive, sigmoid(margin), 0), 1)
        loss += tl.sum(tl.where(positive, softplus(margin), 0), 1)
        pairs += tl.sum(positive.to(tl.float32), 1)
    tl.store(reals + rows, lse)
    tl.store(reals + padded + rows, slope)
    tl.store(reals + 4 * padded + rows, loss)
    tl.store(reals + 5 * padded + rows, pairs)


@triton.jit(do_not_specialize=["own", "mean"])
def total_kernel(reals, totals, loss, padded, own, mean, BLOCK: tl.constexpr):
    """One program adds up the own entries, in a fixed order, and writes `totals` and `loss`. Bound by latency."""
    losses, pairs = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    steepest = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, padded, BLOCK):
        at = first + tl.arange(0, BLOCK)
        poison = tl.load(reals + 2 * padded + at, at < padded, 0) * 0  # NaN counts even in an entry with no pair.
        losses += (tl.load(reals + 4 * padded + at, at < own, 0) + poison).to(tl.float64)
        pairs += tl.load(reals + 5 * padded + at, at < own, 0).to(tl.float64)
        steepest = tl.maximum(steepest, tl.load(reals + padded + at, at < own, 0))
    total, count = tl.sum(losses), tl.sum(pairs)
    tl.store(totals, total)
    tl.store(totals + 1, count)
    tl.store(totals + 2, tl.max(steepest).to(tl.float64))
    tl.store(loss, (total / tl.where((mean != 0) & (count > 0), count, 1)).to(tl.float32))
