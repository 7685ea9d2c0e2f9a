"""The contrastive losses' gradient. kernels/contrast.py launches these and describes their buffers.

With W the summed loss's derivative in the similarities plus its transpose, the gradient in the unit features is W Z.
W is scaled so that its largest possible entry is 2^14, which keeps the small ones within float16's range.
"""

import triton
import triton.language as tl

from ._tiles import add_product, block, remainder
from ._wide import DIAGONAL, products, store_weights
from .contrast_value import (
    LABEL,
    POSITIVES,
    band,
    has_negatives,
    masked_tile,
    meets,
    narrow_exponents,
    narrow_rows,
    pair_masks,
    plain_and_masked,
    plain_tile,
    runs_of,
    scale_of,
    wide_exponents,
)


@triton.jit
def weight_scale(totals):
    return 8192 / tl.maximum(tl.load(totals + 2).to(tl.float32), 1e-20)


@triton.jit
def stats_of(stats, padded, i, boost, ROWS: tl.constexpr):
    stats += i + tl.arange(0, ROWS)
    return tl.load(stats), tl.load(stats + padded) * boost, tl.load(stats + 2 * padded) * boost


@triton.jit
def pushes(s, own, other, BOUNDED: tl.constexpr):
    """A tile of W, were every pair in the denominator."""
    if BOUNDED:
        w = tl.exp2(s) * (own[2][:, None] + other[2][None, :])
    else:
        w = own[1][:, None] * tl.exp2(tl.minimum(s - own[0][:, None], 0))
        w += other[1][None, :] * tl.exp2(tl.minimum(s - other[0][None, :], 0))
    return w


@triton.jit
def pulls(s, own, other, stats, padded, i, boost, KIND: tl.constexpr):
    """Minus a tile of W, were every pair a positive."""
    if KIND.supcon:
        w = (2 / tl.maximum(tl.load(stats + 3 * padded + i + tl.arange(0, s.shape[0])), 1))[:, None]
    elif KIND.bounded:
        own_sum, other_sum = tl.exp2(own[0])[:, None], tl.exp2(other[0])[None, :]
        w = own_sum / (own_sum + tl.exp2(s)) + other_sum / (other_sum + tl.exp2(s))
    else:
        w = 1 / (1 + tl.exp2(s - own[0][:, None])) + 1 / (1 + tl.exp2(s - other[0][None, :]))
    return w * boost


@triton.jit(do_not_specialize=["n"])
def narrow_gradient_kernel(
    z, low, runs, totals, ids, stats, out, n, first, padded,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program keeps ROWS rows of W Z in registers, takes every `splits`-th tile of columns, and writes its piece to
    `out`. Bound by the two products and the exponential of each pair.
    """
    i, split, splits = first + tl.program_id(0) * ROWS, tl.program_id(1), tl.num_programs(1)
    own, scale, boost = narrow_rows(z, low, i, ROWS, DEPTH), scale_of(totals, KIND), weight_scale(totals)
    own_stats, labels = stats_of(stats, padded, i, boost, ROWS), band(runs, padded, i, LABEL, ROWS)
    plain, masked, layout = plain_and_masked(labels, n, not KIND.supcon, COLUMNS)
    dz = tl.zeros((ROWS, DEPTH), tl.float32)
    for t in range(split, plain, splits):
        j = plain_tile(t, layout) * COLUMNS
        other_stats, other = stats_of(stats, padded, j, boost, COLUMNS), narrow_rows(z, low, j, COLUMNS, DEPTH)
        w = pushes(narrow_exponents(own, other, scale, low is not None), own_stats, other_stats, KIND.bounded)
        if KIND.masked:  # An absent entry is zeros, so its weight need only be finite.
            w = tl.minimum(w, 65504)
        dz = add_product(dz, w.to(tl.float16), remainder(w), other[0], other[1], low is not None)
    own_runs = runs_of(runs, ids, padded, i, ROWS)
    for t in tl.range(split, masked, splits, num_stages=2):
        j = masked_tile(t, layout) * COLUMNS
        other_stats, other = stats_of(stats, padded, j, boost, COLUMNS), narrow_rows(z, low, j, COLUMNS, DEPTH)
        s = narrow_exponents(own, other, scale, low is not None)
        pushed, pulled = pair_masks(own_runs, runs, ids, padded, j, n, KIND, COLUMNS)
        w = tl.where(pushed, pushes(s, own_stats, other_stats, KIND.bounded), 0)
        if KIND.supcon:  # Its pushes and pulls nearly cancel, so they are rounded together.
            w -= tl.where(pulled, pulls(s, own_stats, other_stats, stats, padded, i, boost, KIND), 0)
        dz = add_product(dz, w.to(tl.float16), remainder(w), other[0], other[1], low is not None)
    if not KIND.supcon:
        positives = band(runs, padded, i, POSITIVES, ROWS)
        for t in tl.range(positives[0] // COLUMNS + split, tl.cdiv(positives[1], COLUMNS), splits, num_stages=2):
            j = t * COLUMNS
            other_stats, other = stats_of(stats, padded, j, boost, COLUMNS), narrow_rows(z, low, j, COLUMNS, DEPTH)
            s = narrow_exponents(own, other, scale, low is not None)
            pulled = pair_masks(own_runs, runs, ids, padded, j, n, KIND, COLUMNS)[1]
            w = tl.where(pulled, -pulls(s, own_stats, other_stats, stats, padded, i, boost, KIND), 0)
            dz = add_product(dz, w.to(tl.float16), remainder(w), other[0], other[1], low is not None)
    tl.store(block(out, split * (padded - first) + i - first, 0, DEPTH, ROWS, DEPTH), dz)


@triton.jit
def weights_kernel(
    z, low, runs, totals, stats, w, w_low, top, left, stride, padded, width, KIND: tl.constexpr,
    SYMMETRIC: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of a block of W, and takes every pair for a negative. A branch for the band would spill,
    so `band_kernel` writes over those tiles afterwards. Bound by the product.
    """
    i, j, boost = top + tl.program_id(0) * ROWS, left + tl.program_id(1) * COLUMNS, weight_scale(totals)
    is_read = j >= i // DIAGONAL * DIAGONAL if SYMMETRIC else True
    if is_read & has_negatives(band(runs, padded, i, LABEL, ROWS), j, COLUMNS):
        own, other = stats_of(stats, padded, i, boost, ROWS), stats_of(stats, padded, j, boost, COLUMNS)
        s = products(z, low, i, j, width, ROWS, COLUMNS, DEPTH, KIND.long) * scale_of(totals, KIND)
        weights = tl.minimum(pushes(s, own, other, KIND.bounded), 65504)  # Padding and absent entries are zeros.
        store_weights(w, w_low, weights, i - top, j - left, stride, ROWS, COLUMNS)


@triton.jit(do_not_specialize=["n"])
def band_kernel(
    z, low, runs, totals, stored, ids, stats, n, length, w, w_low, top, left, stride, padded, width,
    KIND: tl.constexpr, SYMMETRIC: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows of a block of W, and writes every few of their tiles in the band, or of all their tiles
    if the exponents are `stored`. Bound by latency.
    """
    i, boost, scale = top + tl.program_id(0) * ROWS, weight_scale(totals), scale_of(totals, KIND)
    labels, positives = band(runs, padded, i, LABEL, ROWS), band(runs, padded, i, POSITIVES, ROWS)
    start, end = tl.maximum(left, i // DIAGONAL * DIAGONAL) if SYMMETRIC else left, left + length
    if stored is None:
        start, end = tl.maximum(start, labels[0]), tl.minimum(end, labels[1])
    for t in range(start // COLUMNS + tl.program_id(1), tl.cdiv(end, COLUMNS), tl.num_programs(1)):
        j, weights = t * COLUMNS, tl.zeros((ROWS, COLUMNS), tl.float32)
        if has_negatives(labels, j, COLUMNS) | meets(positives, j, COLUMNS):
            s = wide_exponents(z, low, stored, i, j, padded, width, scale, KIND, ROWS, COLUMNS, DEPTH)
            own, other = stats_of(stats, padded, i, boost, ROWS), stats_of(stats, padded, j, boost, COLUMNS)
            pushed, pulled = pair_masks(runs_of(runs, ids, padded, i, ROWS), runs, ids, padded, j, n, KIND, COLUMNS)
            weights = tl.where(pushed, pushes(s, own, other, KIND.bounded), 0)
            weights -= tl.where(pulled, pulls(s, own, other, stats, padded, i, boost, KIND), 0)
        store_weights(w, w_low, weights, i - top, j - left, stride, ROWS, COLUMNS)
