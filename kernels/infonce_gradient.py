"""InfoNCE's gradient. kernels/infonce.py launches these and describes their buffers.

With W the summed loss's derivative in the similarities plus its transpose, the gradient in the unit features is W Z.
W is scaled so that its largest possible entry is 2^15, which keeps the small ones within float16's range.
"""

import triton
import triton.language as tl

from ._tiles import block, operand
from .infonce_forward import are_negatives, are_positives, cosines, over, past_gap, positives_span, sigmoid


@triton.jit
def weight_scale(totals):
    return 16384 / tl.maximum(tl.load(totals + 2).to(tl.float32), 1e-20)


@triton.jit
def gradient_scale(totals, inverse_tau, mean):
    pairs = tl.load(totals + 1).to(tl.float32)
    return inverse_tau / tl.where((mean != 0) & (pairs > 0), pairs, 1) / weight_scale(totals)


@triton.jit
def push(s, ids, reals, padded, own_labels, own_lse, own_slope, boost, j, COLUMNS: tl.constexpr):
    """The negatives' share of a tile of W."""
    columns = j + tl.arange(0, COLUMNS)
    lse, slope = tl.load(reals + columns), tl.load(reals + padded + columns) * boost
    weights = own_slope[:, None] * tl.exp2(s - own_lse[:, None]) + slope[None, :] * tl.exp2(s - lse[None, :])
    return tl.where(are_negatives(ids, reals, padded, own_labels, j, COLUMNS), weights, 0)


@triton.jit
def pull(s, ids, reals, padded, own_lse, boost, i, j, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The positives' share of a tile of W."""
    weights = sigmoid(own_lse[:, None] - s) + sigmoid(tl.load(reals + j + tl.arange(0, COLUMNS))[None, :] - s)
    return tl.where(are_positives(ids, reals, padded, i, j, ROWS, COLUMNS), -boost * weights, 0)


@triton.jit
def write_rows(grad, tangent, ids, reals, padded, own, factor, rows, columns, d):
    """Undo the normalisation's scale and the sort. Absent entries, whose `tangent` may be anything, get zeros."""
    inverse = tl.load(reals + 2 * padded + rows)[:, None]
    at = tl.load(ids + 4 * padded + rows)[:, None] * d + columns[None, :]
    wanted = (rows < own)[:, None] & (columns < d)[None, :]
    tl.store(grad + at, tl.where(inverse == 0, 0, tangent * factor * inverse), wanted)


@triton.jit(do_not_specialize=["own", "mean"])
def narrow_kernel(
    z, ids, gaps, reals, totals, grad, pieces, tau, alongs, padded, own, span, scale, inverse_tau, mean, d,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS entries, whose whole gradient (DEPTH wide) stays in registers while it reads `span` rows
    of `z` and makes each tile of W anew. If that is all of `z` it writes `grad`. Otherwise it writes its share of W Z
    to `pieces`, for `project_kernel`. Bound by the two products and the two exponentials of each pair.
    """
    scale = over(scale, tau)
    i, split = tl.program_id(0) * ROWS, tl.program_id(1)
    rows = i + tl.arange(0, ROWS)
    boost = weight_scale(totals)
    own_labels, own_lse, own_slope = tl.load(ids + rows), tl.load(reals + rows), tl.load(reals + padded + rows) * boost
    own_z = tl.load(block(z, i, 0, DEPTH, ROWS, DEPTH))
    dz = tl.zeros((ROWS, DEPTH), tl.float32)
    for j in range(split * span, tl.minimum(split * span + span, padded), COLUMNS):
        other = tl.load(block(z, j, 0, DEPTH, COLUMNS, DEPTH))
        s = tl.dot(own_z, tl.trans(other), input_precision=PRECISION) * scale
        weights = push(s, ids, reals, padded, own_labels, own_lse, own_slope, boost, j, COLUMNS)
        dz = tl.dot(operand(weights, other.dtype, PRECISION), other, dz, input_precision=PRECISION)
    # The positives have a loop of their own, which keeps a branch out of the long one. Splits take its tiles in turn.
    start, end, gap, skip = positives_span(ids, gaps, padded, i, ROWS, COLUMNS)
    for step in tl.range(start + split * COLUMNS, end, tl.num_programs(1) * COLUMNS, num_stages=1):
        j = past_gap(step, gap, skip, COLUMNS)
        other = tl.load(block(z, j, 0, DEPTH, COLUMNS, DEPTH))
        s = tl.dot(own_z, tl.trans(other), input_precision=PRECISION) * scale
        weights = pull(s, ids, reals, padded, own_lse, boost, i, j, ROWS, COLUMNS)
        dz = tl.dot(operand(weights, other.dtype, PRECISION), other, dz, input_precision=PRECISION)

    if pieces is None:
        unit = tl.load(block(z, i, 0, DEPTH, ROWS, DEPTH), cache_modifier=".cg").to(tl.float32)
        along = tl.sum(dz * unit, 1)
        dz -= along[:, None] * unit
        factor = gradient_scale(totals, over(inverse_tau, tau), mean)
        if alongs is not None:
            tl.store(alongs + rows, along * factor, rows < own)
        write_rows(grad, dz, ids, reals, padded, own, factor, rows, tl.arange(0, DEPTH), d)
    else:
        tl.store(block(pieces, split * padded + i, 0, DEPTH, ROWS, DEPTH), dz)


@triton.jit
def weights_kernel(
    z, stored, ids, gaps, reals, totals, out, tau, padded, first, scale,
    width, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of the chunk of W that starts at row `first`, and writes it to `out` for cuBLAS.

    Bound by the product, or by launch latency when the cosines are `stored`.
    """
    j, i = tl.program_id(0) * COLUMNS, first + tl.program_id(1) * ROWS
    s = cosines(z, stored, padded, i, j, width, ROWS, COLUMNS, DEPTH, PRECISION) * over(scale, tau)
    rows = i + tl.arange(0, ROWS)
    boost = weight_scale(totals)
    own_labels, own_lse, own_slope = tl.load(ids + rows), tl.load(reals + rows), tl.load(reals + padded + rows) * boost
    weights = push(s, ids, reals, padded, own_labels, own_lse, own_slope, boost, j, COLUMNS)
    start, end, gap, skip = positives_span(ids, gaps, padded, i, ROWS, COLUMNS)
    if (j >= start) & (j < end + skip) & ((j < gap) | (j >= gap + skip)):
        weights += pull(s, ids, reals, padded, own_lse, boost, i, j, ROWS, COLUMNS)
    at = (rows - first).to(tl.int64)[:, None] * padded + j + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + at, operand(weights, out.dtype.element_ty, PRECISION))


@triton.jit
def joined(dz, splits, padded, i, k, width, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """A block of W Z: the sum, in a fixed order, of `splits` pieces that lie `padded` rows apart."""
    inside = (k + tl.arange(0, DEPTH) < width)[None, :]
    total = tl.load(block(dz, i, k, width, ROWS, DEPTH), inside, 0)
    for split in range(1, splits):
        total += tl.load(block(dz, split * padded + i, k, width, ROWS, DEPTH), inside, 0)
    return total


@triton.jit
def unit_rows(z, i, k, width, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    return tl.load(block(z, i, k, width, ROWS, DEPTH), (k + tl.arange(0, DEPTH) < width)[None, :], 0).to(tl.float32)


@triton.jit(do_not_specialize=["splits", "own", "mean"])
def project_kernel(
    z, dz, ids, reals, totals, grad, tau, alongs, splits, padded, first, own, inverse_tau, mean, d, width,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows of `dz`, a chunk of W Z in `splits` pieces. It drops the part along each unit row, and
    writes `grad`. Memory-bound.
    """
    i = tl.program_id(0) * ROWS
    along = tl.zeros((ROWS,), tl.float32)
    for k in range(0, width, DEPTH):
        unit = unit_rows(z, first + i, k, width, ROWS, DEPTH)
        along += tl.sum(unit * joined(dz, splits, padded, i, k, width, ROWS, DEPTH), 1)
    factor, rows = gradient_scale(totals, over(inverse_tau, tau), mean), first + i + tl.arange(0, ROWS)
    if alongs is not None:
        tl.store(alongs + rows, along * factor, rows < own)
    for k in range(0, width, DEPTH):
        unit = unit_rows(z, first + i, k, width, ROWS, DEPTH)
        tangent = joined(dz, splits, padded, i, k, width, ROWS, DEPTH) - along[:, None] * unit
        write_rows(grad, tangent, ids, reals, padded, own, factor, rows, k + tl.arange(0, DEPTH), d)
