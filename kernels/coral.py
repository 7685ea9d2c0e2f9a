"""The launcher of CORAL. fastdg/losses/alignment.py describes its arguments and the two forms.

    order, owner   [n]          the rows sorted by domain, and each one's domain
    starts, sizes  [domains]    each domain's span in that order
    counts         [domains]    `sizes`, or their sums over all ranks
    y              [n, width]   the sorted rows, centred and divided by sqrt(count - 1), padded with zeros
    w              Gram form: [padded, padded], Y Y^T times (1 within a domain, less 1 / usable domains);
                   covariance form: [domains, width, width], each covariance less their mean
    pulls          [domains, d] the gradient of the means' term in any row of the domain
    partial        float64 shares of the covariances' term, then of the means' term

Every output has one writer, and the host never learns the domains' sizes.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import _launch
from ._launch import UNSPILLED, Example, Tile, ceil_div, precision, product_dtype, round_up, shaped, splits_to_fill
from .coral_products import gradient_kernel, gram_kernel, moments_kernel, spread_kernel, value_kernel, weigh_kernel
from .coral_rows import centre_kernel, group_kernel, means_kernel, sums_kernel, tally_kernel

PADDING = 128  # Of the width: a multiple of every tile's side.
PROGRAMS = 512  # Domains are cut into pieces until there are about this many programs,
PIECE_ROWS = 256  # or until the pieces are this short.
STRIPS: dict[str, Any] = {"ROWS": 32, "COLUMNS": 128, "num_warps": 8}
BLOCK = 1024

GRAM = Tile(64, 16, 32, 4, 3)  # Its rows are a multiple of those, and of the depth, of float32's GRADIENT.
# By bytes in an element.
MOMENTS = {2: Tile(128, 128, 32, 8, 3), 4: Tile(64, 64, 16, 8, 3)}
GRADIENT = {2: Tile(128, 64, 64, 8, 3), 4: Tile(64, 32, 32, 4, 3)}


def group_by_domain(ids: Tensor, domains: int, padded: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`order`, `owner`, `starts` and `sizes`."""
    ids, n = ids.contiguous(), len(ids)
    order, owner = ids.new_empty((2, padded), dtype=torch.int32)
    starts, sizes = ids.new_empty((2, round_up(domains, 4)), dtype=torch.int32)  # Aligned, or it would compile anew.
    splits = splits_to_fill(domains, n, BLOCK)
    span, tallies = round_up(ceil_div(n, splits), BLOCK), None
    if splits > 1:
        splits = ceil_div(n, span)
        tallies = ids.new_empty((domains, splits), dtype=torch.int32)
        _launch.launch(tally_kernel, (domains, splits), ids, tallies, n=n, span=span, BLOCK=BLOCK)
    _launch.launch(
        group_kernel, (domains, splits), ids, tallies, order, owner, starts, sizes,
        n=n, domains=domains, span=span, BLOCK=BLOCK, debug=True, **UNSPILLED,
    )  # fmt: skip
    return order, owner, starts, sizes


def weighted_gram(y: Tensor, owner: Tensor, counts: Tensor, partial: Tensor, domains: int, precision: str) -> Tensor:
    """The Gram form's `w`. Its shares of the loss go to the start of `partial`."""
    (n, width), padded = y.shape, len(owner)
    tiles = padded // GRAM.rows, padded // GRAM.columns
    span = round_up(ceil_div(width, splits_to_fill(tiles[0] * tiles[1], width, PADDING)), PADDING)
    splits = ceil_div(width, span)
    w = y.new_empty((padded, padded))
    pieces = y.new_empty((splits, padded, padded)) if splits > 1 else None
    shared = {"n": n, "padded": padded, "domains": domains, "PRECISION": precision}
    _launch.launch(
        gram_kernel, (*tiles, splits), y, pieces, owner, counts, w, partial,
        span=span, width=width, **shared, **GRAM.options(),
    )  # fmt: skip
    if pieces is not None:
        _launch.launch(
            weigh_kernel, tiles, pieces, owner, counts, w, partial,
            splits=splits, ROWS=GRAM.rows, COLUMNS=GRAM.columns, **shared,
        )  # fmt: skip
    return w


def coral(
    features: Tensor,
    ids: Tensor,
    domains: int,
    gram: bool,
    weight: float,
    mean_weight: float,
    need_grad: bool,
    pool: tuple[Tensor, Tensor, Callable[[Tensor], Any]] | None,
) -> tuple[Tensor, Tensor]:
    launch, new, (n, d) = _launch.launch, features.new_empty, features.shape
    width, padded = round_up(d, PADDING), round_up(n, GRAM.rows)
    # Covariances pass float16's range, so float16 takes TF32 products. The Gram form cancels, and keeps float32's.
    rounded = torch.float32 if gram else features.dtype
    dtype = product_dtype(rounded) if rounded == torch.bfloat16 else torch.float32
    products: dict[str, Any] = {"width": width, "PRECISION": precision(rounded)}

    def pieces(programs_each: int) -> int:
        return max(1, min(PROGRAMS // (domains * programs_each), n // (domains * PIECE_ROWS)))

    order, owner, starts, sizes = group_by_domain(ids, domains, padded)
    counts, means = pool[:2] if pool else (sizes, new((domains, d), dtype=torch.float64))
    splits, spans, sums = pieces(width // STRIPS["COLUMNS"]), (order, starts, sizes), None
    grid: tuple[int, ...] = domains * splits, width // STRIPS["COLUMNS"]
    if splits > 1 and not pool:
        sums = new((domains * splits, width), dtype=torch.float32)
        launch(sums_kernel, grid, features, *spans, sums, splits, *features.stride(), d=d, width=width, **STRIPS)
    y = new((n, width), dtype=dtype)
    launch(
        centre_kernel, grid, features, *spans, counts, sums, means, y, splits, *features.stride(),
        d=d, POOLED=bool(pool), **products, **STRIPS, **UNSPILLED,
    )  # fmt: skip

    grid = (padded // GRAM.rows, padded // GRAM.columns) if gram else (width * width // BLOCK, 1)
    parts, mean_parts = grid[0] * grid[1], width // PADDING if mean_weight else 0
    partial = new(parts + mean_parts, dtype=torch.float64)
    if gram:
        w = weighted_gram(y, owner, counts, partial, domains, products["PRECISION"])
    else:
        tile = MOMENTS[dtype.itemsize]
        tiles = (width // tile.rows) ** 2
        splits = pieces(tiles)
        moments = new((domains, splits, width, width), dtype=torch.float32)
        programs = domains * splits * tiles
        launch(moments_kernel, (programs,), y, starts, sizes, moments, splits, **products, **tile.options())
        if pool:
            moments, splits = moments.sum(1), 1
            pool[2](moments)
        w = new((domains, width, width), dtype=dtype)
        launch(spread_kernel, grid, moments, counts, w, partial, splits, domains, **products, BLOCK=BLOCK)

    pulls = new((domains, d), dtype=torch.float32) if mean_weight else None
    if mean_weight:
        launch(means_kernel, (mean_parts,), means, counts, pulls, partial[parts:], domains, mean_weight, d, PADDING)
    loss = new((), dtype=torch.float32)
    grad = new((n, d) if need_grad else 0, dtype=_launch.gradient_dtype(features.dtype))
    launch(value_kernel, (1,), partial, counts, loss, parts, parts + mean_parts, domains, weight, mean_weight, BLOCK)
    if need_grad:
        tile = GRADIENT[dtype.itemsize]
        launch(
            gradient_kernel, (ceil_div(n, tile.rows) * (width // tile.columns),), y, w, order, owner, counts, pulls,
            grad, n, padded, domains, weight, d=d, GRAM=gram, **products, **tile.options(), **UNSPILLED,
        )  # fmt: skip
    return loss, grad


def example(shape: tuple[int, int], dtype: torch.dtype, *options: str, tf32: bool = False) -> Example:
    features, ids = shaped(*shape, dtype=dtype), shaped(shape[0], dtype=torch.int64)
    pool = shaped(3, dtype=torch.int32), shaped(3, shape[1], dtype=torch.float64), id

    def run() -> None:
        coral(
            features, ids, domains=3, gram="gram" in options, weight=1.0, mean_weight=1.0, need_grad=True,
            pool=pool if "pooled" in options else None,
        )  # fmt: skip

    return Example(_launch.title_of("coral", features, *options), run, tf32)


def examples(hopper: bool) -> Iterator[Example]:
    yield example((96, 2048), torch.float32, "gram", tf32=True)
    yield example((96, 256), torch.bfloat16, "gram")
    yield example((65536, 512), torch.bfloat16)
    yield example((65536, 512), torch.float32, "pooled")
    yield example((1000, 123), torch.float16)
