"""CORAL's products, in the Gram and the covariance form. kernels/coral.py describes the buffers."""

import triton
import triton.language as tl

from ._tiles import block, is_last, operand
from .coral_rows import count_within, row_scale, slice_of


@triton.jit
def rows_before(matrix, i, j, stride, end, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A block of a matrix, with zeros in its rows from `end` on."""
    return tl.load(block(matrix, i, j, stride, ROWS, COLUMNS), (i + tl.arange(0, ROWS) < end)[:, None], 0)


@triton.jit(do_not_specialize=["n"])
def gram_kernel(
    y, products, n, side, span, width,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of Y Y^T over `span` columns of Y, and writes it to `products`. Bound by latency."""
    i, j, split = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS, tl.program_id(2)
    gram = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(split * span, tl.minimum(split * span + span, width), DEPTH):
        a, b = rows_before(y, i, k, width, n, ROWS, DEPTH), rows_before(y, j, k, width, n, COLUMNS, DEPTH)
        gram = tl.dot(a, tl.trans(b), gram, input_precision=PRECISION)
    tl.store(block(products, split * side + i, j, side, ROWS, COLUMNS), gram)


@triton.jit(do_not_specialize=["splits"])
def moments_kernel(
    y, starts, sizes, products, splits, width,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one square tile of Y^T Y for one piece of a domain, and writes it and its mirror image to
    `products`. Bound by the product. Neighbouring programs read the same rows, which they then find in L2.
    """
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
        out = products + piece.to(tl.int64) * width * width
        tl.store(block(out, i, j, width, ROWS, ROWS), total)
        if i < j:
            tl.store(block(out, j, i, width, ROWS, ROWS), tl.trans(total))


@triton.jit
def added_up(pieces, start, end, side, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for piece in tl.range(start, end, loop_unroll_factor=4):
        total += tl.load(pieces + tl.cast(piece, tl.int64) * side * side)
    return total


@triton.jit
def pull_means(means, counts, scales, pulls, domains, usable, weight, mean_weight, d, width, COLUMNS: tl.constexpr):
    """Writes this program's columns of `pulls`, and returns their means' squared gaps. The first writes `scales`."""
    j, some = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, 8).to(tl.int64)[:, None]
    total, squares = tl.zeros((8, COLUMNS), tl.float64), tl.zeros((8, COLUMNS), tl.float64)
    for first in range(0, domains, 8):
        k = first + some
        total += tl.load(means + k * d + j, (j < d) & (tl.load(counts + k, k < domains, 0) >= 2), 0)
    centre = tl.sum(total, 0)[None, :] / usable.to(tl.float64)
    for first in range(0, domains, 8):
        k = first + some
        count = tl.load(counts + k, k < domains, 0)
        gap = tl.where(count >= 2, tl.load(means + k * d + j, (j < d) & (k < domains), 0) - centre, 0)
        squares += gap * gap
        tl.store(pulls + k * width + j, gap.to(tl.float32) * (2 * mean_weight / tl.maximum(count, 1)), k < domains)
        tl.store(scales + k, 4 * weight * row_scale(count), (k < domains) & (tl.program_id(0) == 0))
    return tl.sum(squares)


@triton.jit(do_not_specialize=["n", "domains", "splits"])
def spread_kernel(
    products, means, owner, counts, w, scales, pulls, shares, counter, loss, n, domains, splits, side, weight,
    mean_weight, d, width, PRECISION: tl.constexpr, GRAM: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The first programs own COLUMNS columns of the means. The rest own BLOCK entries of each matrix in `w`, which they
    make from `products`. Each writes one of the loss's `shares`, and the last to end adds them up. Bound by latency.
    """
    strips, usable = width // COLUMNS, tl.maximum(count_within(counts, 1, 0, domains, 2, 2**31 - 1, COLUMNS), 1)
    # This turns a sum of squared distances to the domains' mean into the mean squared distance over their pairs.
    per_pair = tl.where(usable >= 2, 2 / tl.maximum(usable - 1, 1), 0)
    weight, mean_weight = weight * per_pair, mean_weight * per_pair
    at = (tl.program_id(0) - strips).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if tl.program_id(0) < strips:
        share = pull_means(means, counts, scales, pulls, domains, usable, weight, mean_weight, d, width, COLUMNS)
    elif GRAM:
        gram, rows, columns = added_up(products + at, 0, splits, side, BLOCK), at // side, at % side
        same = tl.load(owner + rows, rows < n, 0) == tl.load(owner + columns, columns < n, 0)
        weights = tl.where(same, usable - 1, -1) * gram
        tl.store(w + at, operand(weights / usable, tl.float32, PRECISION))
        share = tl.sum(weights.to(tl.float64) * gram.to(tl.float64)) / usable.to(tl.float64)
    else:
        mean, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for k in range(domains):
            mean += added_up(products + at, k * splits, k * splits + splits, side, BLOCK)
        for k in range(domains):
            gap = added_up(products + at, k * splits, k * splits + splits, side, BLOCK) - mean / usable
            gap *= (tl.load(counts + k) >= 2).to(tl.float32)
            squares += gap * gap
            tl.store(w + tl.cast(k, tl.int64) * side * side + at, operand(gap, w.dtype.element_ty, PRECISION))
        share = tl.sum(squares.to(tl.float64))
    tl.store(shares + tl.program_id(0), share)
    if is_last(counter):
        of_means, of_products = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
        for first in range(0, tl.num_programs(0), BLOCK):
            which = first + tl.arange(0, BLOCK)
            some = tl.load(shares + which, which < tl.num_programs(0), 0, cache_modifier=".cg")
            of_means += tl.where(which < strips, some, 0)
            of_products += tl.where(which < strips, 0, some)
        spread = tl.sum(of_products)
        tl.store(loss, (tl.where(spread < 0, 0, spread) * weight + tl.sum(of_means) * mean_weight).to(tl.float32))


@triton.jit(do_not_specialize=["n", "heads"])
def gradient_kernel(
    y, w, order, owner, starts, scales, pulls, upstream, grad, n, heads, side, d, width,
    PRECISION: tl.constexpr, GRAM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of the sorted rows' gradient. It multiplies `y` and `w`, and writes the rows to their
    places in `grad`. Bound by the product.

    In the covariance form a tile serves only its first row's domain, so that the loop has no mask. Each domain has one
    more tile, its head, for its rows up to the first multiple of ROWS.
    """
    tile, j = tl.program_id(0) // (width // COLUMNS), tl.program_id(0) % (width // COLUMNS) * COLUMNS
    is_head, total = tile < heads, tl.zeros((ROWS, COLUMNS), tl.float32)
    i = tl.load(starts + tile, is_head, (tile - heads) * ROWS)
    if GRAM:
        for k in range(0, side, DEPTH):
            a, b = tl.load(block(w, i, k, side, ROWS, DEPTH)), rows_before(y, k, j, width, n, DEPTH, COLUMNS)
            total = tl.dot(a, b, total, input_precision=PRECISION)
    else:
        domain = tl.load(owner + i, tile >= heads, tile).to(tl.int64)
        for k in range(0, width, DEPTH):  # The gap is symmetric, and TF32 wants its operand transposed.
            a = tl.load(block(y, i, k, width, ROWS, DEPTH))
            b = tl.load(block(w, domain * width + j, k, width, COLUMNS, DEPTH))
            total = tl.dot(a, tl.trans(b), total, input_precision=PRECISION)
    rows, columns = i + tl.arange(0, ROWS)[:, None], j + tl.arange(0, COLUMNS)[None, :]
    mine = (rows < n) & (rows < tl.where(is_head, tl.cdiv(i, ROWS) * ROWS, n))
    owners = tl.load(owner + rows, mine, 0).to(tl.int64)
    if GRAM:
        domain = owners
    total = (total * tl.load(scales + domain) + tl.load(pulls + domain * width + columns)) * tl.load(upstream)
    places = grad + tl.load(order + rows, mine, 0).to(tl.int64) * d + columns
    tl.store(places, total.to(grad.dtype.element_ty), mine & (owners == domain) & (columns < d))
