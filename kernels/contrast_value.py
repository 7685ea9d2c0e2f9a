"""The contrastive losses' value. kernels/contrast.py launches these and describes their buffers."""

import triton
import triton.language as tl

from ._tiles import added, block, is_last
from ._wide import products

NEVER = tl.constexpr(-1e30)  # Stands for log 0, and unlike -inf can be subtracted from itself.
LN2 = tl.constexpr(0.6931471805599453)
LABEL, POSITIVES, PLACE = tl.constexpr(0), tl.constexpr(2), tl.constexpr(4)  # Rows of `runs`.


@triton.jit
def band(runs, padded, i, WHICH: tl.constexpr, ROWS: tl.constexpr):
    """Of the rows from i: the first's start, the last's end, and between them the stretch that all their runs share."""
    runs += WHICH * padded + i
    return tl.load(runs), tl.load(runs + padded + ROWS - 1), tl.load(runs + ROWS - 1), tl.load(runs + padded)


@triton.jit
def has_negatives(labels, j, COLUMNS: tl.constexpr):
    return (j < labels[2]) | (j + COLUMNS > labels[3])


@triton.jit
def meets(stretch, j, COLUMNS: tl.constexpr):
    return (j + COLUMNS > stretch[0]) & (j < stretch[1])


@triton.jit
def runs_of(runs, ids, padded, i, ROWS: tl.constexpr):
    """Of each row from i: its label's run, its positives' run, its place and its domain."""
    rows = i + tl.arange(0, ROWS)
    runs += rows
    labels, positives = (
        (tl.load(runs), tl.load(runs + padded)),
        (tl.load(runs + 2 * padded), tl.load(runs + 3 * padded)),
    )
    return labels, positives, tl.load(runs + PLACE * padded), rows if ids is None else tl.load(ids + rows)


@triton.jit
def pair_masks(own, runs, ids, padded, j, n, KIND: tl.constexpr, COLUMNS: tl.constexpr):
    """Which pairs of the rows that have these `runs_of` are in the denominator, and which are positives."""
    labels, positives, place, domain = own
    columns = j + tl.arange(0, COLUMNS)
    other = (tl.load(runs + PLACE * padded + columns) if KIND.masked else tl.where(columns < n, columns, -1))[None, :]
    present = (place >= 0)[:, None]
    near = present & (other >= positives[0][:, None]) & (other < positives[1][:, None]) & (other != place[:, None])
    if ids is not None:
        near &= domain[:, None] != tl.load(ids + columns)[None, :]
    apart = other != place[:, None] if KIND.supcon else (other < labels[0][:, None]) | (other >= labels[1][:, None])
    return present & (other >= 0) & apart, near


@triton.jit
def scale_of(totals, KIND: tl.constexpr):
    return 1.0 if KIND.bounded else tl.load(totals + 3).to(tl.float32)


@triton.jit
def narrow_rows(z, low, i, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    high = tl.load(block(z, i, 0, DEPTH, ROWS, DEPTH))
    return high, high if low is None else tl.load(block(low, i, 0, DEPTH, ROWS, DEPTH))


@triton.jit
def narrow_exponents(own, other, scale, SPLIT: tl.constexpr):
    s = tl.dot(own[0], tl.trans(other[0]))
    if SPLIT:
        s = tl.dot(own[0], tl.trans(other[1]), tl.dot(own[1], tl.trans(other[0]), s))
    return s * scale


@triton.jit
def wide_exponents(
    z, low, stored, i, j, padded, width, scale,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """In the band. SupCon's positives are in its denominator too, and must be rounded as they were there."""
    if stored is None:
        s = products(z, low, i, j, width, ROWS, COLUMNS, DEPTH, KIND.long or not KIND.supcon) * scale
    else:
        s = tl.load(block(stored, i, j, padded, ROWS, COLUMNS))
    return s


@triton.jit
def plain_and_masked(labels, n, SKIP: tl.constexpr, COLUMNS: tl.constexpr):
    """How many tiles need no mask, how many do, and what places them. The latter are the band's and a ragged last one.
    With SKIP, those that hold no negative are left out."""
    whole, inner = n // COLUMNS, tl.cdiv(labels[2], COLUMNS)
    first, last = tl.minimum(labels[0] // COLUMNS, whole), tl.minimum(tl.cdiv(labels[1], COLUMNS), whole)
    hole = tl.maximum(labels[3] // COLUMNS - inner, 0) if SKIP else 0
    return whole - (last - first), tl.cdiv(n, COLUMNS) - whole + last - first - hole, (first, last, inner, hole, whole)


@triton.jit
def plain_tile(t, layout):
    return t + tl.where(t >= layout[0], layout[1] - layout[0], 0)


@triton.jit
def masked_tile(t, layout):
    first, last, inner, hole, ragged = layout
    t += first + tl.where(first + t >= inner, hole, 0)
    return tl.where(t < last, t, ragged)


@triton.jit
def add_terms(peak, total, s, BOUNDED: tl.constexpr):
    """Adds each row's 2^s to `total` times 2^`peak`."""
    if BOUNDED:
        total += tl.sum(tl.exp2(s), 1)
    else:
        higher = tl.maximum(peak, tl.max(s, 1))
        total, peak = total * tl.exp2(peak - higher) + tl.sum(tl.exp2(s - higher[:, None]), 1), higher
    return peak, total


@triton.jit(do_not_specialize=["n"])
def narrow_sums_kernel(
    z, low, runs, totals, parts, n, first, padded,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program keeps ROWS anchors loaded, takes every `splits`-th tile of columns, and writes their denominators'
    log-sum-exp to `parts`. Bound by the products and the exponentials.
    """
    i, split, splits = first + tl.program_id(0) * ROWS, tl.program_id(1), tl.num_programs(1)
    own, scale, labels = narrow_rows(z, low, i, ROWS, DEPTH), scale_of(totals, KIND), band(runs, padded, i, LABEL, ROWS)
    plain, masked, layout = plain_and_masked((i, i + ROWS, i, i) if KIND.supcon else labels, n, True, COLUMNS)
    peak, total = tl.full((ROWS,), 0 if KIND.bounded else NEVER, tl.float32), tl.zeros((ROWS,), tl.float32)
    for t in range(split, plain, splits):
        j = plain_tile(t, layout) * COLUMNS
        s = narrow_exponents(own, narrow_rows(z, low, j, COLUMNS, DEPTH), scale, low is not None)
        if KIND.masked:
            s += tl.where(tl.load(runs + PLACE * padded + j + tl.arange(0, COLUMNS)) < 0, float("-inf"), 0)[None, :]
        peak, total = add_terms(peak, total, s, KIND.bounded)
    own_runs = runs_of(runs, None, padded, i, ROWS)
    for t in range(split, masked, splits):
        j = masked_tile(t, layout) * COLUMNS
        s = narrow_exponents(own, narrow_rows(z, low, j, COLUMNS, DEPTH), scale, low is not None)
        s = tl.where(pair_masks(own_runs, runs, None, padded, j, n, KIND, COLUMNS)[0], s, float("-inf"))
        peak, total = add_terms(peak, total, s, KIND.bounded)
    tl.store(parts + split * padded + i + tl.arange(0, ROWS), peak + tl.log2(total))


@triton.jit
def log_sums(s, AXIS: tl.constexpr, BOUNDED: tl.constexpr):
    if BOUNDED:
        sums = tl.log2(tl.sum(tl.exp2(s), AXIS))
    else:
        peak = tl.maximum(tl.max(s, AXIS), NEVER)
        sums = peak + tl.log2(tl.sum(tl.exp2(s - tl.expand_dims(peak, AXIS)), AXIS))
    return sums


@triton.jit
def store_part(places, sums, adding):
    if adding:
        earlier = tl.load(places)
        peak = tl.maximum(tl.maximum(earlier, sums), NEVER)
        sums = peak + tl.log2(tl.exp2(earlier - peak) + tl.exp2(sums - peak))
    tl.store(places, sums)


@triton.jit(do_not_specialize=["n"])
def wide_sums_kernel(
    z, low, runs, totals, stored, parts, n, top, left, height, padded, width, KIND: tl.constexpr,
    SYMMETRIC: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of a block, and adds its rows' log-sum-exp to `parts`. If SYMMETRIC, a tile above the
    diagonal serves its columns too. It keeps the exponents in `stored`, if given. Bound by the products.
    """
    down, across = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.program_id(1)
    i, j = top + down * ROWS, left + across * COLUMNS
    if (down * ROWS < height) & (i <= j if SYMMETRIC else True):
        labels = band(runs, padded, i, LABEL, ROWS)
        by_row, by_column = tl.full((ROWS,), NEVER, tl.float32), tl.full((COLUMNS,), NEVER, tl.float32)
        if KIND.supcon or stored is not None or has_negatives(labels, j, COLUMNS):
            s = products(z, low, i, j, width, ROWS, COLUMNS, DEPTH, KIND.long) * scale_of(totals, KIND)
            if stored is not None:
                tl.store(block(stored, i, j, padded, ROWS, COLUMNS), s)
            if KIND.masked or (meets((i, i + ROWS) if KIND.supcon else labels, j, COLUMNS) | (j + COLUMNS > n)):
                own_runs = runs_of(runs, None, padded, i, ROWS)
                s = tl.where(pair_masks(own_runs, runs, None, padded, j, n, KIND, COLUMNS)[0], s, float("-inf"))
            by_row, by_column = log_sums(s, 1, KIND.bounded), log_sums(s, 0, KIND.bounded)
        store_part(parts + across.to(tl.int64) * padded + i + tl.arange(0, ROWS), by_row, left > 0)
        if SYMMETRIC and i < j:
            store_part(parts + down.to(tl.int64) * padded + j + tl.arange(0, COLUMNS), by_column, top > 0)


@triton.jit
def sigmoid_and_softplus(margin):
    """Of a margin to base 2. With t = 2^-|margin|, log(1 + t) is 2 atanh(t / (2 + t)), whose series keeps a small t."""
    t = tl.exp2(-tl.abs(margin))
    inverse = 1 / ((1 + t) * (2 + t))
    u = t * (1 + t) * inverse
    v = u * u
    log = u * (2 + v * (2 / 3 + v * (2 / 5 + v * (2 / 7 + v * (2 / 9 + v * (2 / 11))))))
    return tl.where(margin > 0, 1, t) * (2 + t) * inverse, tl.maximum(margin, 0) * LN2 + log


@triton.jit(do_not_specialize=["count", "mean"])
def positives_kernel(
    z, low, runs, totals, stored, ids, parts, inverse, stats, sums, counter, loss, count, mean, first, padded,
    width, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS anchors, which are narrow if `width` is None. It joins their `count` parts, visits the tiles
    of their positives, and writes `stats`. The last one writes `totals` and `loss`. Bound by latency for matched rows.
    """
    program, programs, scale = tl.program_id(0), tl.num_programs(0), scale_of(totals, KIND)
    i = first + program * ROWS
    rows = i + tl.arange(0, ROWS)
    peak, total = tl.full((ROWS,), NEVER, tl.float32), tl.zeros((ROWS,), tl.float32)
    for at in range(0, count, 16):
        part = (at + tl.arange(0, 16)).to(tl.int64)[None, :]
        peak, total = add_terms(peak, total, tl.load(parts + part * padded + rows[:, None], part < count, NEVER), False)
    lse = peak + tl.log2(total)

    positives, own_runs = band(runs, padded, i, POSITIVES, ROWS), runs_of(runs, ids, padded, i, ROWS)
    if width is None:
        own = narrow_rows(z, low, i, ROWS, DEPTH)
    slopes = tl.zeros((ROWS, COLUMNS), tl.float32)
    costs, counts = slopes, slopes
    for t in range(positives[0] // COLUMNS, tl.cdiv(positives[1], COLUMNS)):
        if width is None:
            s = narrow_exponents(own, narrow_rows(z, low, t * COLUMNS, COLUMNS, DEPTH), scale, low is not None)
        else:
            s = wide_exponents(z, low, stored, i, t * COLUMNS, padded, width, scale, KIND, ROWS, COLUMNS, DEPTH)
        positive = pair_masks(own_runs, runs, ids, padded, t * COLUMNS, padded, KIND, COLUMNS)[1]
        counts += positive.to(tl.float32)
        if KIND.supcon:
            costs += tl.where(positive, lse[:, None] - s, 0)
        else:
            sigmoid, softplus = sigmoid_and_softplus(tl.where(positive, lse[:, None] - s, NEVER))
            slopes, costs = slopes + sigmoid, costs + softplus
    slope, cost, pairs = tl.sum(slopes, 1), tl.sum(costs, 1), tl.sum(counts, 1)
    if KIND.supcon:
        tl.store(stats + 3 * padded + rows, pairs)
        slope, cost, pairs = tl.minimum(pairs, 1), cost * LN2 / tl.maximum(pairs, 1), tl.minimum(pairs, 1)
    tl.store(stats + rows, lse)
    tl.store(stats + padded + rows, slope)
    tl.store(stats + 2 * padded + rows, tl.where(slope > 0, slope * tl.exp2(-lse), 0))

    tl.store(sums + program, tl.sum(cost + 0 * tl.load(inverse + rows)))  # NaN counts even in an entry with no pair.
    tl.store(sums + programs + program, tl.sum(pairs))
    tl.store(sums + 2 * programs + program, tl.max(slope))
    if is_last(counter):
        steepest = tl.zeros((256,), tl.float32)
        for at in range(0, programs, 256):
            others = at + tl.arange(0, 256)
            steepest = tl.maximum(
                steepest, tl.load(sums + 2 * programs + others, others < programs, 0, cache_modifier=".cg")
            )
        summed, divisor = added(sums, programs), added(sums + programs, programs)
        tl.store(totals, summed)
        tl.store(totals + 1, divisor)
        tl.store(totals + 2, tl.max(steepest))
        tl.store(loss, (summed / tl.where(mean != 0, tl.maximum(divisor, 1), 1)).to(tl.float32))
