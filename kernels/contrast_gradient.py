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
    meets,
    narrow_exponents,
    narrow_rows,
    pair_masks,
    plain_and_masked,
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
def band_weights(
    s, runs, ids, stats, padded, i, j, boost, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    own, other = stats_of(stats, padded, i, boost, ROWS), stats_of(stats, padded, j, boost, COLUMNS)
    pushed, pulled = pair_masks(runs, ids, padded, i, j, KIND, ROWS, COLUMNS)
    if KIND.supcon and KIND.masked:
        pulls = (2 / tl.maximum(tl.load(stats + 3 * padded + i + tl.arange(0, ROWS)), 1))[:, None]
    elif KIND.supcon:
        runs += i + tl.arange(0, ROWS)
        pulls = (2 / tl.maximum(tl.load(runs + padded) - tl.load(runs) - 1, 1))[:, None]
    elif KIND.bounded:
        own_sum, other_sum = tl.exp2(own[0])[:, None], tl.exp2(other[0])[None, :]
        pulls = own_sum / (own_sum + tl.exp2(s)) + other_sum / (other_sum + tl.exp2(s))
    else:
        pulls = 1 / (1 + tl.exp2(s - own[0][:, None])) + 1 / (1 + tl.exp2(s - other[0][None, :]))
    return tl.where(pushed, pushes(s, own, other, KIND.bounded), 0) - tl.where(pulled, pulls * boost, 0)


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
    lowest, skipped, plain, masked = plain_and_masked(labels[0], labels[1], n, COLUMNS)
    dz = tl.zeros((ROWS, DEPTH), tl.float32)
    for t in range(split, plain, splits):
        j = (t + tl.where(t >= lowest, skipped, 0)) * COLUMNS
        other_stats, other = stats_of(stats, padded, j, boost, COLUMNS), narrow_rows(z, low, j, COLUMNS, DEPTH)
        w = pushes(narrow_exponents(own, other, scale, low is not None), own_stats, other_stats, KIND.bounded)
        if KIND.masked:  # An absent entry is zeros, so its weight need only be finite.
            w = tl.minimum(w, 65504)
        dz = add_product(dz, w.to(tl.float16), remainder(w), other[0], other[1], low is not None)
    positives = band(runs, padded, i, POSITIVES, ROWS)
    for t in tl.range(split, masked, splits, num_stages=2):
        j = tl.where(t < skipped, lowest + t, n // COLUMNS) * COLUMNS
        if not KIND.matched or (has_negatives(labels, j, COLUMNS) | meets(positives, j, COLUMNS)):
            other = narrow_rows(z, low, j, COLUMNS, DEPTH)
            s = narrow_exponents(own, other, scale, low is not None)
            w = band_weights(s, runs, ids, stats, padded, i, j, boost, KIND, ROWS, COLUMNS)
            dz = add_product(dz, w.to(tl.float16), remainder(w), other[0], other[1], low is not None)
    tl.store(block(out, split * (padded - first) + i - first, 0, DEPTH, ROWS, DEPTH), dz)


@triton.jit
def weights_kernel(
    z, low, runs, totals, stats, w, w_low, top, left, stride, padded, width, KIND: tl.constexpr,
    SYMMETRIC: tl.constexpr, LONG: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of a block of W, and takes every pair for a negative. A branch for the band would spill,
    so `band_kernel` writes over those tiles afterwards. Bound by the product.
    """
    i, j, boost = top + tl.program_id(0) * ROWS, left + tl.program_id(1) * COLUMNS, weight_scale(totals)
    if (j >= i // DIAGONAL * DIAGONAL if SYMMETRIC else True) & has_negatives(
        band(runs, padded, i, LABEL, ROWS), j, COLUMNS
    ):
        own, other = stats_of(stats, padded, i, boost, ROWS), stats_of(stats, padded, j, boost, COLUMNS)
        s = products(z, low, i, j, width, ROWS, COLUMNS, DEPTH, LONG) * scale_of(totals, KIND)
        weights = tl.minimum(pushes(s, own, other, KIND.bounded), 65504)  # Padding and absent entries are zeros.
        store_weights(w, w_low, weights, i - top, j - left, stride, ROWS, COLUMNS)


@triton.jit
def band_kernel(
    z, low, runs, totals, stored, ids, stats, length, w, w_low, top, left, stride, padded, width, KIND: tl.constexpr,
    SYMMETRIC: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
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
            s = wide_exponents(z, low, stored, i, j, padded, width, scale, ROWS, COLUMNS, DEPTH)
            weights = band_weights(s, runs, ids, stats, padded, i, j, boost, KIND, ROWS, COLUMNS)
        store_weights(w, w_low, weights, i - top, j - left, stride, ROWS, COLUMNS)
