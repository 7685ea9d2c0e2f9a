"""The contrastive losses' passes over single entries. kernels/contrast.py launches them, and has their buffers."""

import triton
import triton.language as tl

from ._tiles import added, block, is_last, remainder
from .contrast_gradient import weight_scale


@triton.jit(do_not_specialize=["count"])
def sort_kernel(labels, ordered, order, count, stride, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns ROWS labels, and puts each after all that come before it. Bound by the comparisons."""
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own, before = tl.load(labels + at * stride, at < count, 0)[:, None], tl.zeros((ROWS, BLOCK), tl.int32)
    for first in range(0, count, BLOCK):
        others = first + tl.arange(0, BLOCK)[None, :]
        theirs = tl.load(labels + others.to(tl.int64) * stride, others < count, 0)
        before += (tl.where(others < at.to(tl.int32)[:, None], theirs <= own, theirs < own) & (others < count)).to(
            tl.int32
        )
    place = tl.sum(before, 1)
    tl.store(ordered + place[:, None], own, (at < count)[:, None])
    tl.store(order + place, at, at < count)


@triton.jit
def run_of(labels, row, count):
    """Where the sorted labels equal to that of each `row` start and end, by binary search."""
    label, start, end, step = tl.load(labels + row), row, row, 1
    while step * 2 < count:
        step *= 2
    while step > 0:
        before, after = start >= step, end + step < count
        start = tl.where(before & (tl.load(labels + start - step, before, 0) == label), start - step, start)
        end = tl.where(after & (tl.load(labels + end + step, after, 0) == label), end + step, end)
        step //= 2
    return start, end + 1


@triton.jit(do_not_specialize=["n", "stop", "per_row", "mask_stride", "mask_step", "domain_stride"])
def prepare_kernel(
    x, labels, order, places, domains, mask, learnt, z, low, ids, runs, inverse, totals, counter, n, first, stop,
    per_row, padded, d, width, tau, root, row_stride, entry_stride, column_stride, mask_stride, mask_step,
    domain_stride, MATCHED: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS slots, and writes their `z`, `runs` and 1 / norm. Padding takes the last entry's runs.
    Memory-bound.
    """
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    place = tl.minimum(slot, n - 1) if places is None else tl.load(places + slot).to(tl.int32)
    present, row, entry = (slot < n) | ((slot >= first) & (slot < stop)), place // per_row, place % per_row
    source = tl.load(order + row)
    if mask is not None:
        present &= tl.load(mask + source * mask_stride + entry.to(tl.int64) * mask_step) != 0
    if domains is not None:
        tl.store(ids + slot, tl.load(domains + source * domain_stride))
    start, end = run_of(labels, row, n // per_row)
    tl.store(runs + slot, start * per_row)
    tl.store(runs + padded + slot, end * per_row)
    tl.store(runs + 2 * padded + slot, (row if MATCHED else start) * per_row)
    tl.store(runs + 3 * padded + slot, (row + 1 if MATCHED else end) * per_row)
    tl.store(runs + 4 * padded + slot, tl.where(present, place, -1))
    tl.store(runs + 5 * padded + slot, source * per_row + entry)
    if tl.program_id(0) == 0:
        if learnt is not None:
            tau = tl.load(learnt)
            tl.device_assert((tau > 0) & (tau < float("inf")), "tau must be positive and finite")
        tl.store(totals + 3, tl.div_rn(1.4426950408889634, tau * root * root))
        tl.store(totals + 4, tl.div_rn(1.0, tau))
        tl.store(counter, 0)

    x += (source * row_stride + entry.to(tl.int64) * entry_stride)[:, None]
    k = tl.arange(0, DEPTH).to(tl.int64)[None, :]
    # The squares are taken relative to the largest value so far, so that they neither overflow nor vanish.
    peak, square = tl.full((ROWS,), 1e-37, tl.float32), tl.zeros((ROWS,), tl.float32)
    for at in range(0, width, DEPTH):
        values = tl.load(x + (at + k) * column_stride, present[:, None] & (at + k < d), 0).to(tl.float32)
        higher = tl.maximum(peak, tl.max(tl.abs(values), 1))
        values /= higher[:, None]
        square = square * (peak / higher) * (peak / higher) + tl.sum(values * values, 1)
        peak = higher
    scale = tl.where(square == 0, 0, 1 / tl.sqrt_rn(tl.where(square == 0, 1, square)))
    tl.store(inverse + slot, scale / peak)
    for at in range(0, width, DEPTH):
        values = tl.load(x + (at + k) * column_stride, present[:, None] & (at + k < d), 0).to(tl.float32)
        values, out = values / peak[:, None] * (scale * root)[:, None], slot.to(tl.int64)[:, None] * width + at + k
        tl.store(z + out, values.to(tl.float16), at + k < width)
        if low is not None:
            tl.store(low + out, remainder(values), at + k < width)


@triton.jit
def strip(z, low, dz, i, k, splits, first, padded, width, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """A block of `z`, and that of W Z, whose pieces are added in a fixed order."""
    inside = (k + tl.arange(0, DEPTH) < width)[None, :]
    unit = tl.load(block(z, i, k, width, ROWS, DEPTH), inside, 0).to(tl.float32)
    if low is not None:
        unit += tl.load(block(low, i, k, width, ROWS, DEPTH), inside, 0).to(tl.float32)
    total = tl.load(block(dz, i - first, k, width, ROWS, DEPTH), inside, 0)
    for split in range(1, splits):
        total += tl.load(block(dz, split * (padded - first) + i - first, k, width, ROWS, DEPTH), inside, 0)
    return unit, total


@triton.jit(do_not_specialize=["splits", "stop", "mean"])
def project_kernel(
    z, low, runs, totals, dz, inverse, upstream, grad, slope, alongs, counter, splits, stop, mean, first, padded, d,
    width, root, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS anchors. It drops the part of W Z along each one, undoes the scales and the sort, and writes
    `grad`. The last program adds up those parts for the `slope` in tau. Memory-bound.
    """
    i = first + tl.program_id(0) * ROWS
    rows, along, square = i + tl.arange(0, ROWS), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for k in range(0, width, DEPTH):
        unit, total = strip(z, low, dz, i, k, splits, first, padded, width, ROWS, DEPTH)
        along, square = along + tl.sum(unit * total, 1), square + tl.sum(unit * unit, 1)
    along = tl.where(square == 0, 0, tl.div_rn(along, square))  # Rounding has left `square` a little off root^2.
    pairs, inverse_tau = tl.where(mean != 0, tl.maximum(tl.load(totals + 1), 1), 1), tl.load(totals + 4)
    factor = (tl.load(upstream) * inverse_tau / (pairs * weight_scale(totals))).to(tl.float32)
    scale, source = tl.load(inverse + rows)[:, None], tl.load(runs + 5 * padded + rows).to(tl.int64)[:, None]
    for k in range(0, width, DEPTH):
        unit, total = strip(z, low, dz, i, k, splits, first, padded, width, ROWS, DEPTH)
        tangent, columns = (total - along[:, None] * unit) * (factor / root), k + tl.arange(0, DEPTH)[None, :]
        tl.store(
            grad + source * d + columns,
            tl.where(scale == 0, 0, tangent * scale),
            (rows < stop)[:, None] & (columns < d),
        )
    if slope is not None:
        tl.store(alongs + tl.program_id(0), tl.sum(along))
        if is_last(counter):
            tl.store(slope, (added(alongs, tl.num_programs(0)) * factor * inverse_tau / -2).to(tl.float32))
