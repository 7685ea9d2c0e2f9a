"""The parts of SupCon and MMD that take every pair of rows. fastdg/losses/ has the rest of each.

Both gradients are W X for a symmetric W. A kernel writes a chunk of W's rows, and cuBLAS multiplies it, so memory is
linear in the batch. The rows are contiguous and padded with zeros to whole tiles.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from . import _launch
from ._launch import Example, Tile, ceil_div, round_up, shaped
from ._tiles import block, inner_products, operand

TILES = {True: Tile(64, 64, 32, 8, 3), False: Tile(64, 32, 32, 8, 2)}
PADDING = 64
CHUNK_ENTRIES = 1 << 24  # of W at once
NEVER = tl.constexpr(-1e30)  # Stands for log 0, and unlike -infinity can be subtracted from itself.


@triton.jit(do_not_specialize=["count"])
def others_kernel(
    z, inverse_tau, out, count, padded, span,
    width, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows and reads `span` others. It writes each row's log-sum-exp over those, itself left out.
    Bound by the products.
    """
    i, start = tl.program_id(0) * ROWS, tl.program_id(1) * span
    rows, scale = i + tl.arange(0, ROWS), tl.load(inverse_tau)
    peak, total = tl.full((ROWS,), NEVER, tl.float32), tl.zeros((ROWS,), tl.float32)
    for j in range(start, tl.minimum(start + span, padded), COLUMNS):
        columns = j + tl.arange(0, COLUMNS)
        s = inner_products(z, i, j, width, ROWS, COLUMNS, DEPTH, PRECISION) * scale
        s = tl.where((columns < count)[None, :] & (columns[None, :] != rows[:, None]), s, 2 * NEVER)
        higher = tl.maximum(peak, tl.max(s, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(s - higher[:, None]), 1)
        peak = higher
    tl.store(out + tl.program_id(1) * padded + rows, tl.maximum(peak + tl.log(total), NEVER))


@triton.jit(do_not_specialize=["count"])
def shares_kernel(
    z, inverse_tau, lse, out, count, padded, first,
    width, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of the chunk of SupCon's W that starts at row `first`: each of a pair's softmax shares
    in the other's row. A row that is no anchor has a huge `lse`. Bound by the product and two exponentials.
    """
    j, i = tl.program_id(0) * COLUMNS, first + tl.program_id(1) * ROWS
    rows, columns = i + tl.arange(0, ROWS), j + tl.arange(0, COLUMNS)
    s = inner_products(z, i, j, width, ROWS, COLUMNS, DEPTH, PRECISION) * tl.load(inverse_tau)
    weights = tl.exp(s - tl.load(lse + rows)[:, None]) + tl.exp(s - tl.load(lse + columns)[None, :])
    real = (columns < count)[None, :] & (rows < count)[:, None] & (columns[None, :] != rows[:, None])
    tl.store(
        block(out, i - first, j, padded, ROWS, COLUMNS),
        operand(tl.where(real, weights, 0), out.dtype.element_ty, PRECISION),
    )


@triton.jit
def gaussians_kernel(
    x, norms, shares, ids, one_domain, totals, out, padded, first, width, GAMMAS: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of a chunk of MMD's pairs. It writes each row's part of the loss and, unless `out` is
    None, the tile of W. Padding has the share 0. Bound by the exponentials.
    """
    j, i = tl.program_id(0) * COLUMNS, first + tl.program_id(1) * ROWS
    rows, columns = i + tl.arange(0, ROWS), j + tl.arange(0, COLUMNS)
    products = inner_products(x, i, j, width, ROWS, COLUMNS, DEPTH, PRECISION)
    sizes = tl.load(norms + rows)[:, None] + tl.load(norms + columns)[None, :]
    distances = sizes - 2 * products
    equal = (distances <= 2e-6 * sizes) | (columns[None, :] == rows[:, None])  # as far as the product can tell
    distances = tl.where(equal, 0, distances)
    kernel, slope = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for g in tl.static_range(len(GAMMAS)):
        term = tl.exp(distances * -GAMMAS[g])
        kernel += term
        slope += term * GAMMAS[g]
    same = (tl.load(ids + rows)[:, None] == tl.load(ids + columns)[None, :]).to(tl.float32)
    weights = (same - tl.load(one_domain)) * tl.load(shares + rows)[:, None] * tl.load(shares + columns)[None, :]
    # Triton 3.6 cannot compile a further sum of these for sm_100.
    tl.store(totals + (rows - first) * tl.num_programs(0) + tl.program_id(0), tl.sum(weights * kernel, 1))
    if out is not None:
        weights = operand(tl.where(equal, 0, weights * slope), out.dtype.element_ty, PRECISION)
        tl.store(block(out, i - first, j, padded, ROWS, COLUMNS), weights)


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """Float16 has too little range for W."""
    return _launch.product_dtype(dtype) if dtype == torch.bfloat16 else torch.float32


def _padded(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32 and _launch.precision(dtype) == "tf32":  # Tensor cores would truncate; this rounds.
        x = torch.where(x.isnan(), x, ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32))
    return F.pad(x.to(dtype), (0, -x.shape[1] % 32, 0, -len(x) % PADDING)).contiguous()


def _chunks(padded: int) -> list[tuple[int, int]]:
    height = max(PADDING, CHUNK_ENTRIES // max(padded, 1) // PADDING * PADDING)
    return [(first, min(height, padded - first)) for first in range(0, padded, height)]


def supcon(
    z: Tensor, inverse_tau: Tensor, anchors: Tensor, need_grad: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """For float32 unit rows: each one's log-sum-exp over the others, and W Z."""
    tile, (count, width), rows = TILES[_launch.is_hopper(z.device)], z.shape, _padded(z, operand_dtype(dtype))
    padded, blocks = len(rows), len(rows) // tile.rows
    options = {
        "width": rows.shape[1],
        "PRECISION": _launch.precision(rows.dtype),
        **tile.options(),
        **_launch.UNSPILLED,
    }
    span = round_up(ceil_div(max(padded, 1), _launch.splits_to_fill(blocks, padded, tile.columns)), tile.columns)
    parts = z.new_empty(ceil_div(padded, span), padded)
    _launch.launch(others_kernel, (blocks, len(parts)), rows, inverse_tau, parts, count, padded, span, **options)
    lse, pushes = parts.logsumexp(0)[:count], z.new_empty(padded if need_grad else 0, width)
    of_anchors = F.pad(lse.masked_fill(~anchors, 1e30), (0, padded - count), value=1e30)
    for first, height in _chunks(padded) if need_grad else ():
        weights, grid = rows.new_empty(height, padded), (padded // tile.columns, height // tile.rows)
        _launch.launch(shares_kernel, grid, rows, inverse_tau, of_anchors, weights, count, padded, first, **options)
        pushes[first : first + height] = _launch.matmul(weights, rows)[:, :width]
    return lse, pushes[:count]


def mmd(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    one_domain: Tensor,
    gammas: Sequence[float],
    need_grad: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """For float32 centred rows: the weighted sum of the kernel, and each row's sum of W times the way to the others."""
    tile, (count, width), rows = TILES[_launch.is_hopper(x.device)], x.shape, _padded(x, operand_dtype(dtype))
    padded, wide = len(rows), rows.float()
    options = {
        "width": rows.shape[1],
        "PRECISION": _launch.precision(rows.dtype),
        **tile.options(),
        **_launch.UNSPILLED,
    }
    columns = wide.square().sum(1), *(F.pad(column, (0, padded - count)) for column in (shares.float(), ids.int()))
    total, pulls = x.new_zeros((), dtype=torch.float64), x.new_empty(padded if need_grad else 0, width)
    for first, height in _chunks(padded):
        weights, grid = (
            rows.new_empty(height, padded) if need_grad else None,
            (padded // tile.columns, height // tile.rows),
        )
        totals = x.new_empty(height, grid[0])
        _launch.launch(
            gaussians_kernel, grid, rows, *columns, one_domain.float(), totals, weights, padded, first,
            GAMMAS=tuple(gammas), **options,
        )  # fmt: skip
        total += totals.sum(dtype=torch.float64)
        if weights is not None:
            own = wide[first : first + height] * weights.sum(1, keepdim=True, dtype=torch.float32)
            pulls[first : first + height] = (_launch.matmul(weights, rows) - own)[:, :width]
    return total, pulls[:count]


def examples(hopper: bool) -> Iterator[Example]:
    for dtype in (torch.bfloat16, torch.float32):
        x, ids, one = shaped(1024, 128), shaped(1024, dtype=torch.int64), shaped()
        run = partial(supcon, x, one, shaped(1024, dtype=torch.bool), True, dtype)
        yield Example(_launch.title_of("supcon", x.to(dtype)), run)
        gammas = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
        yield Example(
            _launch.title_of("mmd", x.to(dtype)), partial(mmd, x, ids, shaped(1024), one, gammas, True, dtype)
        )
