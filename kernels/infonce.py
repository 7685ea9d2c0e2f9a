"""The launcher of both InfoNCE losses. fastdg/losses/contrastive.py describes its arguments.

An entry is one feature vector. These buffers have `padded` entries, so that the tile kernels mask no load:

    z       [padded, width]  the unit features, in the products' dtype; zeros for absent entries
    ids     [5, padded]      label; part; start and end of the entries that may be positives; index in the input
    gaps    [2, padded]      with other ranks' sorted entries: the stretch between start and end that has no positive
    reals   [6, padded]      lse (the negatives' log-sum-exp, base 2); slope (the summed loss's derivative in it);
                             1 / norm; 1 if present; loss; number of pairs
    totals  [3]              summed loss; number of pairs; largest slope

Positives share a label, lie within each other's start and end, and differ in part. Every output has one writer.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _launch
from ._launch import UNSPILLED, Example, Tile, ceil_div, precision, product_dtype, round_up, shaped
from .infonce_forward import negatives_kernel, positives_kernel, prepare_kernel, total_kernel
from .infonce_gradient import narrow_kernel, project_kernel, weights_kernel

PADDING = 128  # A multiple of every tile's side.
PROGRAMS = 512  # Rows are split among programs until there are about this many.
STORED_ENTRIES = 2048  # Up to here a batch keeps its cosines instead of computing them again.
FEW_ENTRIES = 256  # Up to here a batch has too few tiles of positives to be worth spreading over the card.
PIECE_ENTRIES = 256  # The fewest columns of W that a program of `narrow_kernel` takes.
SORTED_ENTRIES = 1024  # Past here a flat batch is sorted by label, so that few tiles hold positives.
CHUNK_ELEMENTS = 1 << 26  # Of W at a time.

# By (Hopper, bytes in an element, padded width): the tiles of `negatives_kernel` and `narrow_kernel`.
NARROW = {
    (True, 2, 64): (Tile(128, 64, 64, 8, 3), Tile(128, 64, 64, 8, 3)),
    (True, 2, 128): (Tile(128, 64, 128, 8, 3), Tile(128, 32, 128, 8, 3)),
    (True, 2, 256): (Tile(128, 64, 256, 8, 3), Tile(64, 16, 256, 8, 3)),
    (True, 4, 64): (Tile(128, 32, 64, 8, 2), Tile(64, 16, 64, 4, 2)),
    (False, 2, 64): (Tile(128, 64, 64, 8, 3), Tile(128, 32, 64, 8, 3)),
    (False, 2, 128): (Tile(128, 32, 128, 8, 3), Tile(64, 32, 128, 8, 2)),
    (False, 4, 64): (Tile(64, 32, 64, 8, 2), Tile(32, 32, 64, 8, 2)),
}
# By bytes in an element: the tiles of wide batches, and of those among them whose cosines are stored.
WIDE = {2: Tile(128, 64, 64, 8, 3), 4: Tile(128, 32, 32, 8, 3)}
SMALL = {2: Tile(64, 32, 64, 4, 3), 4: Tile(64, 16, 32, 4, 3)}
# The tiles of `positives_kernel`. On stored cosines it takes no product, so a program can have very few rows.
POSITIVES = Tile(2, 64, 32, 4, 2)
TALL_POSITIVES = Tile(64, 16, 32, 4, 2)


class LabelSort(NamedTuple):
    """Where the sorted entries come from, and where the own ones' positives lie. All None for an unsorted batch."""

    order: Tensor | None = None
    starts: Tensor | None = None
    ends: Tensor | None = None
    gaps: Tensor | None = None


def sort_by_label(labels: Tensor, own: int, padded: int) -> LabelSort:
    """The own entries must stay first, so they and the other ranks' are sorted apart, and a label has a run in each."""
    mine, order = labels[:own].sort(stable=True)
    starts, ends = torch.searchsorted(mine, mine), torch.searchsorted(mine, mine, right=True)
    if own == len(labels):
        return LabelSort(order, starts, ends)
    theirs, their_order = labels[own:].sort(stable=True)
    gaps = labels.new_zeros((2, padded), dtype=torch.int32)
    gaps[0, :own], gaps[1, :own] = ends, own + torch.searchsorted(theirs, mine)
    gaps[1, own:].fill_(padded)
    ends = own + torch.searchsorted(theirs, mine, right=True)
    return LabelSort(torch.cat([order, own + their_order]), starts, ends, gaps)


def exchange_in_input_order(
    exchange: Callable[[Tensor, Tensor], None], stats: Tensor, totals: Tensor, order: Tensor | None
) -> None:
    """The ranks share natural logarithms, and know nothing of each other's sorts."""
    shared = stats if order is None else torch.empty_like(stats).index_copy_(1, order, stats)
    shared[0] *= math.log(2)
    exchange(shared, totals)
    shared[0] /= math.log(2)
    if order is not None:
        stats.copy_(shared.index_select(1, order))


def infonce(
    features: Tensor,
    labels: Tensor,
    domains: Tensor | None,
    mask: Tensor | None,
    tau: float | Tensor,
    mean: bool,
    need_grad: bool,
    own: int,
    exchange: Callable[[Tensor, Tensor], None] | None,
    slope: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    launch, new = _launch.launch, features.new_empty
    matched, d = features.dim() == 3, features.shape[-1]
    per_row = features.shape[1] if matched else 1
    grad = new((own, *features.shape[1:]) if need_grad else 0, dtype=_launch.gradient_dtype(features.dtype))
    entries, own = features.shape[0] * per_row, own * per_row
    if not entries:
        return features.new_zeros((), dtype=torch.float32), grad

    dtype = product_dtype(features.dtype)
    width = max(64, 1 << (d - 1).bit_length())
    narrow = NARROW.get((_launch.is_hopper(features.device), dtype.itemsize, width))
    width, padded = width if narrow else round_up(d, 128), round_up(entries, PADDING)
    z, ids = new((padded, width), dtype=dtype), new((5, padded), dtype=torch.int64)
    reals, totals = new((6, padded), dtype=torch.float32), new(3, dtype=torch.float64)
    loss = new((), dtype=torch.float32)
    stores = padded <= STORED_ENTRIES and (not narrow or padded > FEW_ENTRIES)
    stored = new((padded, padded), dtype=torch.float32) if stores else None
    tile = narrow[0] if narrow else (SMALL if stores else WIDE)[dtype.itemsize]
    on_device, inverse_tau = (tau, 1.0) if isinstance(tau, Tensor) else (None, 1 / tau)
    scale = inverse_tau / math.log(2)
    products: dict[str, Any] = {"width": width, "PRECISION": precision(dtype)}
    strips = {"ROWS": 16, "DEPTH": width if narrow else 256, "num_warps": 8}

    sort = sort_by_label(labels, own, padded) if not matched and entries > SORTED_ENTRIES else LabelSort()
    launch(
        prepare_kernel, (padded // strips["ROWS"],), features, labels.contiguous(),
        None if domains is None else domains.contiguous(), None if mask is None else mask.contiguous(),
        sort.order, sort.starts, sort.ends, z, ids, reals, entries=entries, own=own, per_row=per_row, padded=padded,
        row_stride=features.stride(0), entry_stride=features.stride(1) if matched else 0,
        column_stride=features.stride(-1), d=d, MATCHED=matched, **products, **strips, **UNSPILLED,
    )  # fmt: skip

    # Rows run on to a whole multiple of PADDING, so that kernels with different tiles read only what was written.
    height, columns = round_up(own, PADDING), padded // tile.columns
    span = ceil_div(columns, ceil_div(PROGRAMS, max(height // tile.rows, 1)))
    splits = ceil_div(columns, span)
    partial = new((splits, padded), dtype=torch.float32)
    launch(
        negatives_kernel, (height // tile.rows, splits), z, stored, ids, reals, partial, on_device,
        padded=padded, span=span, scale=scale, NARROW=bool(narrow), **products, **tile.options(),
    )  # fmt: skip
    positives = POSITIVES if stores and padded > FEW_ENTRIES else TALL_POSITIVES
    launch(
        positives_kernel, (ceil_div(own, positives.rows),), z, stored, ids, sort.gaps, reals, partial, on_device,
        padded=padded, splits=splits, scale=scale, **products, **positives.options(), **UNSPILLED,
    )  # fmt: skip
    launch(total_kernel, (1,), reals, totals, loss, padded=padded, own=own, mean=int(mean), BLOCK=1024, num_warps=8)
    if exchange:
        exchange_in_input_order(exchange, reals[:2, :entries], totals[:2], sort.order)
        totals[2] = reals[1, :entries].max()
        loss = (totals[0] / totals[1].clamp(min=1) if mean else totals[0]).float()
    if not need_grad:
        return loss, grad

    alongs = None if slope is None else new(own, dtype=torch.float32)  # each entry's z . dL/dz
    gradient = {"padded": padded, "own": own, "inverse_tau": inverse_tau, "mean": int(mean), "d": d}

    def project(dz: Tensor, *, first: int, rows: int, splits: int) -> None:
        launch(
            project_kernel, (ceil_div(rows, strips["ROWS"]),), z, dz, ids, reals, totals, grad, on_device, alongs,
            splits=splits, first=first, width=width, **gradient, **strips, **UNSPILLED,
        )  # fmt: skip

    if narrow:
        programs = ceil_div(own, narrow[1].rows)
        span = round_up(ceil_div(padded, _launch.splits_to_fill(programs, padded, PIECE_ENTRIES)), PADDING)
        splits = ceil_div(padded, span)
        pieces = new((splits, padded, width), dtype=torch.float32) if splits > 1 else None
        launch(
            narrow_kernel, (programs, splits), z, ids, sort.gaps, reals, totals, grad, pieces, on_device, alongs,
            span=span, scale=scale, PRECISION=products["PRECISION"], **gradient, **narrow[1].options(), **UNSPILLED,
        )  # fmt: skip
        if pieces is not None:
            project(pieces, first=0, rows=own, splits=splits)
    else:
        step = max(PADDING, CHUNK_ELEMENTS // padded // PADDING * PADDING)
        chunk = new((min(step, height), padded), dtype=dtype)
        for first in range(0, height, step):
            rows = min(step, height - first)
            launch(
                weights_kernel, (columns, rows // tile.rows), z, stored, ids, sort.gaps, reals, totals, chunk,
                on_device, padded=padded, first=first, scale=scale, **products, **tile.options(),
            )  # fmt: skip
            project(_launch.matmul(chunk[:rows], z), first=first, rows=rows, splits=1)
    if slope is not None and alongs is not None:
        slope.copy_(alongs.sum() / (-2 * tau))
    return loss, grad


def example(shape: tuple[int, ...], dtype: torch.dtype, *options: str, tf32: bool = False) -> Example:
    features, ids = shaped(*shape, dtype=dtype), shaped(shape[0], dtype=torch.int64)
    shared, tau = "two ranks" in options, shaped() if "tensor tau" in options else None

    def run() -> None:
        infonce(
            features, ids, domains=ids if "domains" in options else None,
            mask=shaped(*shape[:2], dtype=torch.bool) if "mask" in options else None, mean=True,
            tau=0.05 if tau is None else tau, slope=tau, need_grad=True, own=shape[0] // 2 if shared else shape[0],
            exchange=(lambda stats, totals: None) if shared else None,
        )  # fmt: skip

    return Example(_launch.title_of("match_infonce" if len(shape) == 3 else "infonce", features, *options), run, tf32)


def examples(hopper: bool) -> Iterator[Example]:
    """Float16 and bfloat16 share their tiles, as do the two float32 precisions, so each tile meets one of each pair
    on every architecture, and the narrowest and the widest meet both."""
    for on_hopper, size, width in NARROW:
        if on_hopper == hopper:
            dtype = torch.bfloat16 if size == 2 else torch.float32
            yield example((8192, 4, width), dtype, tf32=size == 4)
            yield example((512, 4, width), dtype)
    for dtype in (torch.bfloat16, torch.float32):
        yield example((64, 5, 2048), dtype, "mask")
        yield example((8192, 4, 512), dtype, tf32=dtype == torch.float32)
    yield example((8192, 64), torch.float16, "domains")
    yield example((8192, 128), torch.bfloat16, "two ranks")
    yield example((8192, 512), torch.bfloat16, "two ranks")
    yield example((100, 507), torch.float16)
    yield example((8192, 4, 64), torch.float32, "tensor tau", tf32=True)
    yield example((100, 507), torch.float32, "tensor tau")
