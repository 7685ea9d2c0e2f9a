"""W Z for features too wide for a row's gradient to stay in registers, where W is symmetric and weighs the pairs.

A loss writes one block of W at a time, on or above the diagonal, and `product_kernel` uses it twice. So memory is
linear in the batch. `z` `[padded, width]` and W have 16 bits, and `low`, unless None, has each one's `remainder`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl

from ._launch import Tile
from ._plan import Buffer, Plan
from ._tiles import add_product, block, remainder

PADDING = 128  # A multiple of every tile's sides.
DIAGONAL = tl.constexpr(PADDING)  # A symmetric block is read from each square of this side on its diagonal rightwards.
SIDE = 8192  # Of a block of W.
# By (Hopper, split).
PRODUCT = {
    (True, False): Tile(128, 128, 64, 4, 3),
    (True, True): Tile(128, 128, 64, 8, 3),
    (False, False): Tile(128, 128, 32, 8, 3),
    (False, True): Tile(64, 128, 32, 8, 3),
}


class Block(NamedTuple):
    top: int
    left: int
    height: int
    length: int


def blocks(rows: range, columns: int, side: int, symmetric: bool) -> Iterator[Block]:
    """Every row meets the first columns first. If `symmetric`, no block lies below the diagonal."""
    for top in rows[::side]:
        for left in range(top if symmetric else 0, columns, side):
            yield Block(top, left, min(side, rows.stop - top), min(side, columns - left))


@triton.jit
def products(z, low, i, j, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, LONG: tl.constexpr):
    """The tile of `z @ z.T` whose corner is (i, j). A LONG split sum is added outside the tensor cores."""
    s = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, width, DEPTH):
        a, b = tl.load(block(z, i, k, width, ROWS, DEPTH)), tl.trans(tl.load(block(z, j, k, width, COLUMNS, DEPTH)))
        a_low = a if low is None else tl.load(block(low, i, k, width, ROWS, DEPTH))
        b_low = b if low is None else tl.trans(tl.load(block(low, j, k, width, COLUMNS, DEPTH)))
        if low is not None and not LONG:
            s = tl.dot(a, b_low, tl.dot(a_low, b, s))
        s = add_product(s, a, a_low, b, b_low, low is not None and LONG)
    return s


@triton.jit
def store_weights(w, w_low, weights, i, j, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tl.store(block(w, i, j, stride, ROWS, COLUMNS), weights.to(w.dtype.element_ty))
    if w_low is not None:
        tl.store(block(w_low, i, j, stride, ROWS, COLUMNS), remainder(weights))


@triton.jit
def add_stretch(
    total, operands, i, j, start, end,
    DOWN: tl.constexpr, SPLIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Adds the product with rows `start` to `end` of `z`, going along W's rows from i, or DOWN its columns from i."""
    w, w_low, z, low, top, left, stride, width = operands
    for k in range(start, end, DEPTH):
        if DOWN:
            a = tl.trans(tl.load(block(w, k - top, i - left, stride, DEPTH, ROWS)))
            a_low = tl.trans(tl.load(block(w_low, k - top, i - left, stride, DEPTH, ROWS))) if SPLIT else a
        else:
            a = tl.load(block(w, i - top, k - left, stride, ROWS, DEPTH))
            a_low = tl.load(block(w_low, i - top, k - left, stride, ROWS, DEPTH)) if SPLIT else a
        b = tl.load(block(z, k, j, width, DEPTH, COLUMNS))
        b_low = tl.load(block(low, k, j, width, DEPTH, COLUMNS)) if SPLIT else b
        total = add_product(total, a, a_low, b, b_low, SPLIT)
    return total


@triton.jit
def product_kernel(
    w, w_low, z, low, out, first, top, left, height, length, stride, width,
    SYMMETRIC: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of `out`, which starts at row `first`, and adds to it what this block of W gives. Those
    past the block's rows serve its columns. Bound by the products.
    """
    j, down = tl.program_id(0) * COLUMNS, tl.program_id(1) * ROWS
    i = tl.multiple_of(tl.where(down < height, top + down, left + down - height), ROWS)
    start, end, places = left, left + length, block(out, i - first, j, width, ROWS, COLUMNS)
    total = tl.load(places, tl.where(down < height, left, top) > 0, 0)
    operands = w, w if low is None else w_low, z, z if low is None else low, top, left, stride, width
    if SYMMETRIC:
        above = tl.where(i < left, top, tl.minimum(i, top + height))
        total = add_stretch(total, operands, i, j, top, above, True, low is not None, ROWS, COLUMNS, DEPTH)
        start, end = tl.maximum(i, left), tl.where(down < height, end, 0)
    tl.store(places, add_stretch(total, operands, i, j, start, end, False, low is not None, ROWS, COLUMNS, DEPTH))


def multiply(
    plan: Plan, part: Block, w: Buffer, w_low: Buffer | None, z: Buffer, low: Buffer | None, out: Buffer,
    first: int = 0, symmetric: bool = True, tile: Tile | None = None,
) -> None:  # fmt: skip
    """Add to float32 `out` what `part` of W, which lies at the corner of `w`, gives. Its first block overwrites it."""
    tile, width = tile or PRODUCT[plan.hopper, low is not None], z.shape[1]
    rows = part.height + (part.length if symmetric and part.top != part.left else 0)
    plan.launch(
        product_kernel, (width // tile.columns, rows // tile.rows), w, w_low, z, low, out, first, *part, w.shape[1],
        width, symmetric, **tile.options(),
    )  # fmt: skip
