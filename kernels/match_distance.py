"""`match_distance`, from the differences of each row's entries, so that an offset costs no precision.

`roots` is -1 for a masked entry. Any other is multiplied twice by its root, which is 1 or, for the cosine, that of its
inverse length, which stays in float32's range. 1 - cos is half their squared distance, and half more for each zero.
"""

import torch
import triton
import triton.language as tl

from ._launch import UNSPILLED, Example, shaped, title_of
from ._plan import Buffer, Plan, example, planned
from ._tiles import is_last

BLOCK = tl.constexpr(1024)
OPTIONS = {"enable_fp_fusion": False, **UNSPILLED}  # A fused product would leave equal entries a difference.


@triton.jit
def roots_kernel(x, mask, roots, counter, k, d, row_step, entry_step, step, mask_row, mask_entry, METRIC: tl.constexpr):
    """A program owns one entry, and writes its root from its mask and values. One clears `counter`. Memory-bound."""
    own, root, squares = tl.program_id(0).to(tl.int64), 1.0, tl.zeros((BLOCK,), tl.float64)
    if METRIC == "cosine":
        for first in range(0, d, BLOCK):
            at = first + tl.arange(0, BLOCK).to(tl.int64)
            mine = tl.load(x + own // k * row_step + own % k * entry_step + at * step, at < d, 0).to(tl.float32)
            squares += mine.to(tl.float64) * mine.to(tl.float64)
        length = tl.sqrt(tl.sum(squares))
        root = tl.where(length == 0, 0, 1 / tl.sqrt(length)).to(tl.float32)
    if mask is not None:
        root = tl.where(tl.load(mask + own // k * mask_row + own % k * mask_entry), root, -1.0)
    tl.store(roots + own, root)
    tl.store(counter, 0, own == 0)


@triton.jit
def pairs_kernel(x, roots, sums, pairs, counter, upstream, out, k, d, row_step, entry_step, step, METRIC: tl.constexpr):
    """A program owns one entry, and reads its whole row, mostly from L2, which bounds it. With `upstream` it writes the
    entry's gradient to `out`. Otherwise it writes three `sums`: its distances, its partners, and its gradient's part
    along itself. The last program to end then writes the number of ordered `pairs`, and the loss to `out`.
    """
    own = tl.program_id(0).to(tl.int64)
    root, row, partners = tl.load(roots + own), x + own // k * row_step, 0
    distances, along = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, d, BLOCK):
        at, slope, partners = first + tl.arange(0, BLOCK).to(tl.int64), tl.zeros((BLOCK,), tl.float32), 0
        mine = tl.load(row + own % k * entry_step + at * step, at < d, 0).to(tl.float32) * root * root
        for other in range(k):  # Its difference from itself brings NaN to the loss even if it is in no pair.
            theirs = tl.load(row + tl.cast(other, tl.int64) * entry_step + at * step, at < d, 0).to(tl.float32)
            their_root = tl.load(roots + own // k * k + other)
            both = (root != -1) & (their_root != -1)
            gap = tl.where(both, mine - theirs * their_root * their_root, 0)
            distances += tl.abs(gap) if METRIC == "l1" else gap * gap
            slope += tl.where(gap > 0, 1, tl.where(gap < 0, -1, gap)) if METRIC == "l1" else gap
            partners += (both & (other != own % k)).to(tl.int32)
        along += slope * mine
        if upstream is not None:
            if METRIC == "cosine":
                slope = tl.where(root == -1, 0, slope - mine * tl.load(sums + 3 * own + 2)) * root * root
            slope *= (4 if METRIC == "sqeuclidean" else 2) * tl.load(upstream) / tl.load(pairs)
            tl.store(out + own * d + at, slope.to(out.dtype.element_ty), at < d)
    if upstream is None:
        tl.store(sums + 3 * own, tl.sum(distances) / (2 if METRIC == "cosine" else 1) + partners * (root == 0))
        tl.store(sums + 3 * own + 1, partners)
        tl.store(sums + 3 * own + 2, tl.sum(along))
        if is_last(counter):
            totals, entries = tl.zeros((BLOCK, 2), tl.float64), tl.num_programs(0)
            for first in range(0, entries, BLOCK):
                some = first + tl.arange(0, BLOCK).to(tl.int64)[:, None]
                totals += tl.load(sums + 3 * some + tl.arange(0, 2)[None, :], some < entries, 0, cache_modifier=".cg")
            total, count = tl.split(tl.sum(totals, 0))
            tl.store(pairs, tl.maximum(count, 1))
            tl.store(out, total / tl.maximum(count, 1))


@planned
def match_distance(plan: Plan, x: Buffer, mask: Buffer | None, metric: str) -> None:
    (b, k, d), counter = x.shape, plan.scratch(dtype=torch.int32)
    roots, sums, pairs, layout = plan.kept(b * k), plan.kept(b * k, 3), plan.kept(), (k, d, *x.strides)
    plan.launch(roots_kernel, (b * k,), x, mask, roots, counter, *layout, *mask.strides if mask else (0, 0), metric)
    plan.launch(pairs_kernel, (b * k,), x, roots, sums, pairs, counter, None, plan.loss, *layout, metric, **OPTIONS)
    if b * k == 0:
        plan.call(torch.Tensor.zero_, plan.loss)
    grad = plan.gradient(b, k, d)
    plan.launch(pairs_kernel, (b * k,), x, roots, sums, pairs, None, plan.upstream, grad, *layout, metric, **OPTIONS)


def examples(hopper: bool) -> list[Example]:
    x, masks = shaped(64, 5, 2048), {"sqeuclidean": None, "l1": None, "cosine": shaped(64, 5, dtype=torch.bool)}
    return [example(title_of("match_distance", x, name), match_distance, x, masks[name], name) for name in masks]
