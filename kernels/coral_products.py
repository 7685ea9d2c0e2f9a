"""CORAL's products, in the Gram and the covariance form. kernels/coral.py describes the buffers."""

import triton
import triton.language as tl

from ._tiles import block, operand
from .coral_rows import pair_share, row_scale, slice_of, usable_domains


@triton.jit
def rows_before(matrix, i, j, stride, end, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A block of a matrix, with zeros in its rows from `end` on."""
    return tl.load(block(matrix, i, j, stride, ROWS, COLUMNS), (i + tl.arange(0, ROWS) < end)[:, None], 0)


@triton.jit
def weigh(
    gram, owner, counts, w, partial, n, padded, domains,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """From this program's tile of Y Y^T, write that tile of `w` and one `partial`."""
    i, j = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    rows, columns = i + tl.arange(0, ROWS), j + tl.arange(0, COLUMNS)
    same = tl.load(owner + rows, rows < n, 0)[:, None] == tl.load(owner + columns, columns < n, 0)[None, :]
    usable = tl.maximum(usable_domains(counts, domains), 1)
    weights = tl.where(same, usable - 1, -1) * gram
    total = tl.sum(weights.to(tl.float64) * gram.to(tl.float64)) / usable.to(tl.float64)
    tl.store(partial + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), total)
    tl.store(block(w, i, j, padded, ROWS, COLUMNS), operand(weights / usable, tl.float32, PRECISION))


@triton.jit(do_not_specialize=["n", "domains"])
def gram_kernel(
    y, pieces, owner, counts, w, partial, n, padded, domains, span, width,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of Y Y^T over `span` columns of Y. If that is all of them it weighs the tile. Otherwise
    it writes the tile to `pieces`, for `weigh_kernel`. Bound by its loop's latency.
    """
    i, j, split = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS, tl.program_id(2)
    gram = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(split * span, tl.minimum(split * span + span, width), DEPTH):
        a, b = rows_before(y, i, k, width, n, ROWS, DEPTH), rows_before(y, j, k, width, n, COLUMNS, DEPTH)
        gram = tl.dot(a, tl.trans(b), gram, input_precision=PRECISION)
    if pieces is None:
        weigh(gram, owner, counts, w, partial, n, padded, domains, PRECISION, ROWS, COLUMNS)
    else:
        tl.store(block(pieces, split * padded + i, j, padded, ROWS, COLUMNS), gram)


@triton.jit(do_not_specialize=["n", "domains", "splits"])
def weigh_kernel(
    pieces, owner, counts, w, partial, n, padded, domains, splits,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of Y Y^T. It adds up its `pieces`, in a fixed order, and weighs it. Bound by latency."""
    i, j = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    gram = tl.zeros((ROWS, COLUMNS), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        gram += tl.load(block(pieces, split * padded + i, j, padded, ROWS, COLUMNS))
    weigh(gram, owner, counts, w, partial, n, padded, domains, PRECISION, ROWS, COLUMNS)


@triton.jit(do_not_specialize=["splits"])
def moments_kernel(
    y, starts, sizes, moments, splits,
    width, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one square tile of Y^T Y, and its mirror image, for one piece of a domain. Bound by the product.

    Neighbouring programs read the same rows, which they then find in L2.
    """
    tl.static_assert(ROWS == COLUMNS)
    side = width // ROWS
    piece, tile = tl.program_id(0) // (side * side), tl.program_id(0) % (side * side)
    i, j = tile // side * ROWS, tile % side * ROWS
    if i <= j:
        start, end = slice_of(starts, sizes, piece, splits)
        total = tl.zeros((ROWS, ROWS), tl.float32)
        for k in range(start, end, DEPTH):
            a, b = rows_before(y, k, i, width, end, DEPTH, ROWS), rows_before(y, k, j, width, end, DEPTH, ROWS)
            # These are rounded already. But Hopper cannot transpose TF32 operands, and unless they pass through
            # registers Triton transposes them as it loads, 4 bytes at a time.
            a, b = operand(a, a.dtype, PRECISION), operand(b, b.dtype, PRECISION)
            total = tl.dot(tl.trans(a), b, total, input_precision=PRECISION)
        out = moments + piece.to(tl.int64) * width * width
        tl.store(block(out, i, j, width, ROWS, ROWS), total)
        if i < j:
            tl.store(block(out, j, i, width, ROWS, ROWS), tl.trans(total))


@triton.jit
def covariance(moments, k, splits, width, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for piece in range(k * splits, k * splits + splits):
        total += tl.load(moments + tl.cast(piece, tl.int64) * width * width)
    return total


@triton.jit(do_not_specialize=["splits", "domains"])
def spread_kernel(moments, counts, w, partial, splits, domains, width, PRECISION: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns BLOCK entries of every covariance, and writes those of `w` and one `partial`. Memory-bound."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mean, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for k in range(domains):
        mean += covariance(moments + at, k, splits, width, BLOCK)
    mean /= tl.maximum(usable_domains(counts, domains), 1)
    for k in range(domains):
        gap = (covariance(moments + at, k, splits, width, BLOCK) - mean) * (tl.load(counts + k) >= 2).to(tl.float32)
        squares += gap * gap
        tl.store(w + tl.cast(k, tl.int64) * width * width + at, operand(gap, w.dtype.element_ty, PRECISION))
    tl.store(partial + tl.program_id(0), tl.sum(squares.to(tl.float64)))


@triton.jit
def added_up(partial, start, end, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float64)
    for first in range(start, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        total += tl.load(partial + at, at < end, 0)
    return tl.sum(total)


@triton.jit(do_not_specialize=["parts", "all_parts", "domains"])
def value_kernel(partial, counts, loss, parts, all_parts, domains, weight, mean_weight, BLOCK: tl.constexpr):
    """One program adds up `partial`, in a fixed order, and writes `loss`. Bound by latency."""
    spread = added_up(partial, 0, parts, BLOCK)
    total = tl.where(spread < 0, 0, spread) * weight + added_up(partial, parts, all_parts, BLOCK) * mean_weight
    tl.store(loss, total.to(tl.float32) * pair_share(usable_domains(counts, domains)))


@triton.jit(do_not_specialize=["n", "domains"])
def gradient_kernel(
    y, w, order, owner, counts, pulls, grad, n, padded, domains, weight,
    d, width, GRAM: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of W Y (if GRAM) or Y W, and writes it, scaled and unsorted, to `grad`.

    Bound by the product. In the covariance form, a tile that spans several domains makes a pass for each.
    """
    i, j = tl.program_id(0) // (width // COLUMNS) * ROWS, tl.program_id(0) % (width // COLUMNS) * COLUMNS
    rows, columns = i + tl.arange(0, ROWS), j + tl.arange(0, COLUMNS)
    owners = tl.load(owner + tl.minimum(rows, n - 1))
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if GRAM:
        for k in range(0, n, DEPTH):
            a, b = tl.load(block(w, i, k, padded, ROWS, DEPTH)), rows_before(y, k, j, width, n, DEPTH, COLUMNS)
            total = tl.dot(a, b, total, input_precision=PRECISION)
    else:
        for domain in range(tl.min(owners), tl.max(owners) + 1):
            mine, gap = ((owners == domain) & (rows < n))[:, None], w + tl.cast(domain, tl.int64) * width * width
            for k in range(0, width, DEPTH):  # The gap is symmetric, and TF32 wants its operand transposed.
                a = tl.load(block(y, i, k, width, ROWS, DEPTH), mine, 0)
                b = tl.load(block(gap, j, k, width, COLUMNS, DEPTH))
                total = tl.dot(a, tl.trans(b), total, input_precision=PRECISION)
    factor = 4 * weight * pair_share(usable_domains(counts, domains))
    total *= (factor * row_scale(tl.load(counts + owners)))[:, None]
    wanted = (rows < n)[:, None] & (columns < d)[None, :]
    if pulls is not None:
        total += tl.load(pulls + owners.to(tl.int64)[:, None] * d + columns[None, :], wanted, 0)
    tl.store(grad + tl.load(order + rows, rows < n, 0).to(tl.int64)[:, None] * d + columns[None, :], total, wanted)
