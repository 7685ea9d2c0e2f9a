"""The launcher of CORAL. fastdg/losses/coral.py describes its arguments and the two forms.

    order, owner   [n]               the rows sorted by domain, and each one's domain
    starts, sizes  [domains]         each domain's span in that order
    counts         [domains]         `sizes`, or their sums over all ranks
    y              [n, width]        the sorted rows, centred, divided by sqrt(count - 1) and padded with zeros
    products       [.., side, side]  pieces of Y Y^T (Gram form), or of each domain's Y^T Y (covariance form)
    w              [.., side, side]  Y Y^T times (1 within a domain, less 1 / usable domains), or each covariance less
                                     their mean
    scales, pulls  [domains], [domains, width]   a row's gradient is its product with `w`, times the one, plus the other

If `masked`, the last domain holds the rows that take no part. Its count is 0, and its features are never read.
Every output has one writer, and the host never learns the domains' sizes.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _launch, _plan
from ._launch import UNSPILLED, Example, Tile, ceil_div, precision, product_dtype, round_up, shaped, splits_to_fill
from ._plan import Buffer, Deferred, Plan, planned
from .coral_products import gradient_kernel, gram_kernel, moments_kernel, spread_kernel
from .coral_rows import centre_kernel, group_kernel, rename_kernel, tally_kernel

PADDING = 128  # Of the width: a multiple of every tile's side.
PROGRAMS = 384  # Domains are cut into pieces until there are about this many programs,
PIECE_ROWS = 256  # or until the pieces are this short.
STRIPS: dict[str, Any] = {"ROWS": 32, "COLUMNS": PADDING, "num_warps": 8}
BLOCK = 1024

GRAM = Tile(64, 16, 32, 4, 3)  # Its rows are a multiple of the rows and the depth of GRAM_GRADIENT.
GRAM_GRADIENT = Tile(64, 32, 32, 4, 3)
# By Hopper or not, and then by bytes in an element.
MOMENTS = {
    True: {2: Tile(128, 128, 64, 4, 3), 4: Tile(128, 128, 32, 8, 3)},
    False: {2: Tile(128, 128, 32, 8, 3), 4: Tile(64, 64, 16, 8, 3)},
}
GRADIENT = {
    True: {2: Tile(128, 128, 64, 8, 3), 4: Tile(128, 128, 32, 8, 3)},
    False: {2: Tile(128, 64, 64, 8, 3), 4: Tile(64, 32, 32, 4, 3)},
}


def group_by_domain(
    plan: Plan, ids: Buffer, domains: int, counter: Buffer, counts: Buffer | None = None
) -> list[Buffer]:
    """`order`, `owner`, `starts` and `sizes`. `counts` gets the sizes too, but 0 for the last domain."""
    (n,), (stride,) = ids.shape, ids.strides or (1,)
    groups = [plan.kept(length, dtype=torch.int32) for length in (n, n, domains, domains)]
    span = round_up(ceil_div(max(n, 1), splits_to_fill(domains, n, BLOCK)), BLOCK)
    grid, tallies = (domains, ceil_div(max(n, 1), span)), None
    if grid[1] > 1:
        tallies = plan.scratch(*grid, dtype=torch.int32)
        plan.launch(tally_kernel, grid, ids, tallies, stride, n, span, BLOCK)
    plan.launch(
        group_kernel, grid, ids, tallies, *groups, counts, counter, stride, n, span, BLOCK, debug=True, **UNSPILLED
    )
    return groups


@planned
def launcher(
    plan: Plan, features: Buffer, ids: Buffer, domains: int, gram: bool, weight: float, mean_weight: float,
    masked: bool, *pool: Buffer,
) -> None:  # fmt: skip
    n, d = features.shape
    width = round_up(d, PADDING)
    strips, side = width // PADDING, round_up(n, GRAM.rows) if gram else width
    # Covariances pass float16's range, so float16 takes TF32 products. The Gram form cancels, and keeps float32's.
    rounded = torch.float32 if gram else features.dtype
    dtype = product_dtype(rounded) if rounded == torch.bfloat16 else torch.float32
    shared = width, precision(rounded)

    def pieces(programs_each: int) -> int:
        return max(1, min(PROGRAMS // (domains * programs_each), n // (domains * PIECE_ROWS)))

    if domains > n and not (pool or masked):
        names = plan.scratch(n, dtype=torch.int64)
        plan.launch(rename_kernel, (n,), ids, names, *ids.strides, n, domains, BLOCK, debug=True, **UNSPILLED)
        ids, domains = names, max(n, 1)
    counter = plan.scratch(dtype=torch.int32)
    unmasked = plan.scratch(domains, dtype=torch.int32) if masked and not pool else None
    order, owner, starts, sizes = group_by_domain(plan, ids, domains, counter, unmasked)

    counts, means = pool[:2] or (unmasked or sizes, plan.scratch(domains, d, dtype=torch.float64))
    # Unaligned rows take an address for each element, and Hopper's tiles leave no registers for those.
    last = GRAM_GRADIENT if gram else GRADIENT[plan.hopper and d % 16 == 0][dtype.itemsize]
    y, splits = plan.kept(n + last.rows, width, dtype=dtype), pieces(strips)  # The gradient's tiles read past row n.
    sums = plan.scratch(domains * splits, width) if splits > 1 and not pool else None
    for out in (None, y) if sums else (y,):
        plan.launch(
            centre_kernel, (domains * splits, strips), features, order, starts, sizes, counts, sums, means, out, splits,
            *features.strides, d, *shared, bool(pool), masked, **STRIPS, **UNSPILLED,
        )  # fmt: skip

    if gram:
        tiles = side // GRAM.rows, side // GRAM.columns
        span = round_up(ceil_div(width, splits_to_fill(tiles[0] * tiles[1], width, PADDING)), PADDING)
        splits = ceil_div(width, span)
        products = plan.scratch(splits, side, side)
        plan.launch(gram_kernel, (*tiles, splits), y, products, n, side, span, *shared, **GRAM.options())
    else:
        tile = MOMENTS[plan.hopper][dtype.itemsize]
        splits = pieces((side // tile.rows) ** 2)
        products, programs = plan.scratch(domains, splits, side, side), domains * splits * (side // tile.rows) ** 2
        plan.launch(moments_kernel, (programs,), y, starts, sizes, products, splits, *shared, **tile.options())
    if pool:  # Each rank has its own number of pieces.
        own, products, splits = products, plan.scratch(domains, side, side), 1
        plan.call(lambda parts, total: torch.sum(parts, 1, out=total), own, products)
        plan.call(pool[2], products)

    w, programs = plan.kept(1 if gram else domains, side, side, dtype=dtype), strips + side * side // BLOCK
    scales, pulls, shares = plan.kept(domains), plan.kept(domains, width), plan.scratch(programs, dtype=torch.float64)
    plan.launch(
        spread_kernel, (programs,), products, means, owner, counts, w, scales, pulls, shares, counter, plan.loss,
        n, domains, splits, side, weight, mean_weight, d, *shared, gram, BLOCK, PADDING, **UNSPILLED,
    )  # fmt: skip

    grad, heads = plan.gradient(n, d), 0 if gram else domains
    plan.launch(
        gradient_kernel, ((heads + ceil_div(n, last.rows)) * (width // last.columns),), y, w, order, owner, starts,
        scales, pulls, plan.upstream, grad, n, heads, side, d, *shared, gram, **last.options(),
        maxnreg=128 if plan.hopper and dtype.itemsize == 2 and last.warps == 8 else 255,  # For two programs at once.
    )  # fmt: skip


def coral(
    features: Tensor, ids: Tensor, domains: int, gram: bool, weight: float, mean_weight: float, need_grad: bool,
    pool: tuple[Any, ...] | None, mask: Tensor | None,
) -> tuple[Tensor, Deferred]:  # fmt: skip
    if mask is None:
        return launcher(features, ids, domains, gram, weight, mean_weight, False, *pool or ())
    if pool:
        counts, means, add_up = pool
        pool = F.pad(counts, (0, 1)), F.pad(means, (0, 0, 0, 1)), lambda covariances: add_up(covariances[:-1])
    return launcher(features, ids.where(mask, domains), domains + 1, gram, weight, mean_weight, True, *pool or ())


def example(shape: tuple[int, int], dtype: torch.dtype, *options: str, domains: int = 3, tf32: bool = False) -> Example:
    x, ids = shaped(*shape, dtype=dtype), shaped(shape[0], dtype=torch.int64)
    pool = shaped(domains, dtype=torch.int32), shaped(domains, shape[1], dtype=torch.float64), id
    arguments = x, ids, domains, "gram" in options, 1.0, 1.0, "mask" in options, *(pool if "pooled" in options else ())
    return _plan.example(_launch.title_of("coral", x, *options), launcher, *arguments, tf32=tf32)


def examples(hopper: bool) -> Iterator[Example]:
    yield example((96, 2048), torch.float32, "gram", tf32=True)
    yield example((96, 256), torch.bfloat16, "gram", domains=345)
    yield example((65536, 512), torch.bfloat16)
    yield example((65536, 512), torch.float32, "pooled")
    yield example((65536, 512), torch.bfloat16, "mask")
    yield example((1000, 123), torch.float16)
