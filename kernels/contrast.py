"""The launcher of `match_infonce`, `infonce` and `supcon`. fastdg/losses/_contrast.py describes its arguments.

An entry is one feature vector. The entries are sorted by label, so pairs of one label lie in a band along the diagonal,
and tiles outside it need no mask. With other ranks, a copy of this rank's entries follows, as the only anchors.

    z, low   [padded, width]  float16 unit features times `root`, zeros where absent; their `remainder`, or None
    runs     [6, padded]      start and end of the entries of its label; of its positives; its place among the sorted,
                              or -1 if absent; its index in the input
    stats    [3, padded]      lse (its denominator's log-sum-exp, base 2); slope (the loss's in that); slope / 2^lse;
                              and for SupCon a fourth row, its number of positives
    totals   [5]              the summed loss; pairs; the largest slope; the factor from `z . z` to exponents; 1 / tau
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import _launch, _plan, _wide
from ._launch import Example, Tile, ceil_div, round_up, shaped
from ._plan import Buffer, Plan, planned
from ._wide import PADDING
from .contrast_entries import prepare_kernel, project_kernel, sort_kernel
from .contrast_gradient import band_kernel, narrow_gradient_kernel, weights_kernel
from .contrast_value import narrow_sums_kernel, positives_kernel, wide_sums_kernel

BOUNDED_TAUS = 0.015, 2.0  # Below these a sum of terms overflows float32, and above them `low` vanishes in float16.
FEW_LABELS = 16384  # Up to here one launch sorts them.
FEW_ENTRIES = 1024  # Up to here a wide batch stores its exponents, and takes SMALL tiles.
SHORT_WIDTH = 512  # Up to here the tensor cores' truncated sums stay within float32's bounds.
SUMS_SIDE = 32768  # Of a block of `wide_sums_kernel`.
PIECE = 256  # The fewest columns that a program of a narrow kernel takes.

# By (Hopper, split, width): the tiles of the sums and of the gradient.
NARROW = {
    (True, False, 64): (Tile(128, 128, 64, 8, 3), Tile(64, 64, 64, 4, 3)),
    (True, False, 128): (Tile(128, 64, 128, 8, 3), Tile(64, 64, 128, 4, 3)),
    (True, False, 256): (Tile(128, 128, 256, 8, 2), Tile(128, 64, 256, 8, 3)),
    (True, True, 64): (Tile(128, 64, 64, 8, 3), Tile(64, 64, 64, 4, 3)),
    (True, True, 128): (Tile(128, 64, 128, 8, 3), Tile(64, 64, 128, 4, 2)),
    (False, False, 64): (Tile(128, 64, 64, 8, 3), Tile(128, 32, 64, 8, 3)),
    (False, False, 128): (Tile(128, 32, 128, 8, 3), Tile(64, 32, 128, 8, 2)),
    (False, True, 64): (Tile(128, 32, 64, 8, 2), Tile(64, 32, 64, 8, 2)),
}
SMALL = {True: Tile(64, 64, 64, 4, 3), False: Tile(64, 64, 32, 8, 3)}  # By Hopper. For a wide batch's band too.
# By (Hopper, split).
WIDE = {
    (True, False): Tile(128, 128, 64, 8, 3),
    (True, True): Tile(128, 128, 32, 8, 3),
    (False, False): Tile(128, 128, 32, 8, 3),
    (False, True): SMALL[False],
}
STORED = Tile(16, 64, 0, 4, 2)  # Where the exponents are stored there is no product, and more programs finish sooner.


class Kind(NamedTuple):
    supcon: bool
    masked: bool
    bounded: bool  # `z . z` is the exponent itself, and needs no running maximum.
    long: bool  # Split products are added outside the tensor cores.


def sort(labels: Tensor, ordered: Tensor, order: Tensor) -> None:
    torch.sort(labels, stable=True, out=(ordered, order))


def place_anchors(order: Tensor, places: Tensor, per_row: int, first: int, own: int) -> None:
    """Each slot's place among the sorted entries. Padding repeats the last."""
    entries, rows = torch.arange(first, device=order.device), order.argsort()[: max(own, 1)].sort().values
    places[:first] = entries.clamp(max=len(order) * per_row - 1)
    entries = entries[: len(places) - first].clamp(max=len(rows) * per_row - 1)
    places[first:] = rows[entries // per_row] * per_row + entries % per_row


def share(
    exchange: Callable[..., None], runs: Tensor, stats: Tensor, totals: Tensor, loss: Tensor, n: int, anchors: range,
    mean: bool,
) -> None:  # fmt: skip
    """The ranks exchange natural logarithms, in the input's order."""
    shared, own = stats.new_zeros(2, n), slice(anchors.start, anchors.stop)
    shared[:, runs[5, own]] = stats[:2, own]
    shared[0] *= math.log(2)
    exchange(shared, totals[:2])
    lse, slope = shared[:, runs[5, :n]]
    stats[:, :n] = torch.stack([lse / math.log(2), slope, torch.where(slope > 0, slope / lse.exp(), 0)])
    stats[:, n : anchors.start] = 0
    totals[2] = slope.max()
    loss.copy_(totals[0] / totals[1].clamp(min=1) if mean else totals[0])


@planned
def contrast(
    plan: Plan, features: Buffer, labels: Buffer, domains: Buffer | None, mask: Buffer | None, tau: float | Buffer,
    op: str, mean: bool, need_grad: bool, own: int, exchange: Buffer | None,
) -> None:  # fmt: skip
    count, *middle, d = features.shape
    per_row, learnt = math.prod(middle), isinstance(tau, Buffer)
    n, shape = count * per_row, (own, *middle, d)
    if not n:
        plan.call(Tensor.zero_, plan.loss)
        for gradient in (shape, ())[: 1 + learnt]:
            plan.call(Tensor.zero_, plan.gradient(*gradient))
        return

    bounded = isinstance(tau, float) and BOUNDED_TAUS[0] <= tau <= BOUNDED_TAUS[1]
    root = math.sqrt(1 / tau / math.log(2)) if bounded else 16.0  # type: ignore[operator]
    split = (features.dtype == torch.float32 or learnt) and not plan.tf32
    narrow = NARROW.get((plan.hopper, split, max(64, 1 << (d - 1).bit_length())))
    width, columns = narrow[0].depth if narrow else round_up(d, 128), round_up(n, PADDING)
    first = columns if exchange else 0
    anchors, rows = range(first, first + own * per_row), range(first, first + round_up(own * per_row or 1, PADDING))
    padded, few = rows.stop, not narrow and n <= FEW_ENTRIES
    kind = Kind(op == "supcon", mask is not None, bounded, split and not narrow and (few or width > SHORT_WIDTH))

    ordered, order = plan.scratch(count, dtype=torch.int64), plan.scratch(count, dtype=torch.int64)
    if count <= FEW_LABELS:
        plan.launch(sort_kernel, (ceil_div(count, 8),), labels, ordered, order, count, *labels.strides, 8, 256)
    else:
        plan.call(sort, labels, ordered, order)
    places = plan.scratch(padded, dtype=torch.int64) if exchange else None
    if exchange:
        plan.call(place_anchors, order, places, per_row, first, own)
    z = plan.kept(padded, width, dtype=torch.float16)
    low = plan.kept(padded, width, dtype=torch.float16) if split else None
    ids = plan.scratch(padded, dtype=torch.int64) if domains else None
    runs, inverse = plan.kept(6, padded, dtype=torch.int32), plan.kept(padded)
    stats = plan.scratch(4 if kind.supcon else 3, padded)
    totals, counter = plan.kept(5, dtype=torch.float64), plan.kept(1, dtype=torch.int32)
    strips = {"ROWS": 2048 // width, "DEPTH": width} if narrow else {"ROWS": 4, "DEPTH": 512}
    plan.launch(
        prepare_kernel, (padded // strips["ROWS"],), features, ordered, order, places, domains, mask,
        tau if learnt else None, z, low, ids, runs, inverse, totals, counter, n, first, anchors.stop, per_row, padded,
        d, width, 1.0 if learnt else tau, root, features.strides[0], features.strides[1] if middle else 0,
        features.strides[-1], *(mask.strides if mask else (0, 0)), domains.strides[0] if domains else 0,
        op == "match_infonce", **strips, debug=learnt, sanitize_overflow=False,
    )  # fmt: skip

    def narrow_grid(tile: Tile) -> tuple[int, int]:
        return len(rows) // tile.rows, max(1, min(_launch.FULL_CARD * tile.rows // len(rows), n // PIECE))

    stored = plan.scratch(padded, padded) if few else None
    pairs, symmetric, small = (z, low, runs, totals), not (exchange or few), SMALL[plan.hopper]
    wide = small if few else WIDE[plan.hopper, split]
    if narrow:
        grid = narrow_grid(narrow[0])
        parts = plan.scratch(grid[1], padded)
        plan.launch(narrow_sums_kernel, grid, *pairs, parts, n, first, padded, kind, **narrow[0].options())
    else:
        parts = plan.scratch(min(columns, SUMS_SIDE) // wide.columns, padded)
        for part in _wide.blocks(rows, columns, SUMS_SIDE, symmetric):
            plan.launch(
                wide_sums_kernel, (16, part.length // wide.columns, ceil_div(part.height, 16 * wide.rows)), *pairs,
                stored, parts, n, *part[:3], padded, width, kind, symmetric, **wide.options(),
            )  # fmt: skip
    tile = STORED if few else (narrow[1] if narrow else small)._replace(columns=32)
    programs = len(rows) // tile.rows
    plan.launch(
        positives_kernel, (programs,), *pairs, stored, ids, parts, inverse, stats, plan.scratch(3, programs), counter,
        plan.loss, parts.shape[0], int(mean), first, padded, None if narrow else width, kind, **tile.options(),
    )  # fmt: skip
    if exchange:
        plan.call(share, exchange, runs, stats, totals, plan.loss, n, anchors, mean)
    if not need_grad:
        return

    grid = narrow_grid(narrow[1]) if narrow else (0, 1)
    dz = plan.kept(grid[1] * len(rows), width)
    if narrow:
        plan.launch(narrow_gradient_kernel, grid, *pairs, ids, stats, dz, n, first, padded, kind, **narrow[1].options())
    else:
        sides = min(len(rows), _wide.SIDE), min(columns, _wide.SIDE)
        w = plan.scratch(*sides, dtype=torch.float16)
        w_low = plan.scratch(*sides, dtype=torch.float16) if split else None
        for part in _wide.blocks(rows, columns, _wide.SIDE, symmetric):
            where = w, w_low, part.top, part.left, sides[1], padded, width, kind, symmetric
            if not few:  # With 128 registers, two programs fit.
                plan.launch(
                    weights_kernel, (part.height // wide.rows, part.length // wide.columns), *pairs, stats, *where,
                    **wide.options(), maxnreg=128 if plan.hopper and bounded and not kind.long else None,
                )  # fmt: skip
            tile = STORED if few else small
            plan.launch(
                band_kernel, (part.height // tile.rows, 16), *pairs, stored, ids, stats, n, part.length, *where,
                **tile.options(),
            )  # fmt: skip
            _wide.multiply(plan, part, w, w_low, z, low, dz, first, symmetric, small if few else None)

    programs = len(rows) // strips["ROWS"]
    grad = plan.gradient(*shape)
    slope, alongs = (plan.gradient(), plan.kept(programs)) if learnt else (None, None)
    plan.launch(
        project_kernel, (programs,), *pairs, dz, inverse, plan.upstream, grad, slope, alongs, counter, grid[1],
        anchors.stop, int(mean), first, padded, d, width, root, **strips,
    )  # fmt: skip


def example(op: str, shape: tuple[int, ...], dtype: torch.dtype, *options: str) -> Example:
    features, ids, ranks = shaped(*shape, dtype=dtype), shaped(shape[0], dtype=torch.int64), "two ranks" in options
    return _plan.example(
        _launch.title_of(op, features, *options), contrast, features, ids, ids if "domains" in options else None,
        shaped(*shape[:2], dtype=torch.bool) if "mask" in options else None, shaped() if "learnt" in options else 0.05,
        op, True, True, shape[0] // (1 + ranks), (lambda stats, totals: None) if ranks else None,
    )  # fmt: skip


def examples(hopper: bool) -> Iterator[Example]:
    """Every tile, and every switch on a narrow and a wide batch. The products are float16 whatever the features are."""
    for on_hopper, split, width in NARROW:
        if on_hopper == hopper:
            yield example("match_infonce", (8192, 4, width), torch.float32 if split else torch.bfloat16)
    yield example("match_infonce", (64, 5, 2048), torch.float32, "mask")
    yield example("match_infonce", (8192, 4, 512), torch.bfloat16, "mask")
    yield example("supcon", (8192, 1024), torch.float32)
    yield example("supcon", (8192, 2, 128), torch.bfloat16, "mask")
    yield example("supcon", (4096, 2, 1024), torch.float32, "mask")
    yield example("infonce", (8192, 2, 128), torch.bfloat16, "mask", "domains", "two ranks")
    yield example("infonce", (8192, 64), torch.float16, "domains", "learnt", "two ranks")
    yield example("infonce", (8192, 507), torch.float32, "domains", "learnt", "two ranks")
