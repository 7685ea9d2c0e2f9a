"""One of Sinkhorn's half-steps: a log-sum-exp over each row of a product that is never stored."""

from collections.abc import Iterator
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from . import _launch
from ._launch import Example, shaped
from ._tiles import inner_products
from .nearest import PADDING, SPARE_ROWS, TILES


@triton.jit(do_not_specialize=["count", "end"])
def logsumexp_kernel(
    points, bias, out, count, end, scale,
    width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS of the first `count` points. It reads all the others, up to `end`, and writes one value for
    each of its own. Every tile has a real column, so the running maximum is finite. Bound by the products.
    """
    top, lanes = tl.program_id(0) * ROWS, tl.arange(0, COLUMNS)
    peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(count, end, COLUMNS):
        tile = inner_products(points, top, first, width, ROWS, COLUMNS, DEPTH, "tf32x3") * scale
        tile += tl.load(bias + (first - count) + lanes, first + lanes < end, float("-inf"))[None, :]
        higher = tl.maximum(peak, tl.max(tile, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(tile - higher[:, None]), 1)
        peak = higher
    rows = top + tl.arange(0, ROWS)
    tl.store(out + rows, peak + tl.log(total), rows < count)


def logsumexp(a: Tensor, b: Tensor, bias: Tensor, scale: float) -> Tensor:
    """`(scale * a @ b.T + bias).logsumexp(1)`, for finite float32."""
    tile, (count, width) = TILES[_launch.is_hopper(a.device)], a.shape
    points = a.new_zeros(count + len(b) + SPARE_ROWS, _launch.round_up(width, PADDING))
    points[:count, :width], points[count:-SPARE_ROWS, :width] = a, b
    out = a.new_empty(count)
    _launch.launch(
        logsumexp_kernel, (_launch.ceil_div(count, tile.rows),), points, bias.contiguous(), out, count, count + len(b),
        scale, width=points.shape[1], **tile.options(),
    )  # fmt: skip
    return out


def examples(hopper: bool) -> Iterator[Example]:
    run = partial(logsumexp, shaped(300, 512), shaped(200, 512), shaped(200), scale=20.0)
    yield Example("`match_balanced`, a half-step", run)
