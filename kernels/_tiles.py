"""Device functions shared by the kernels. Their matrices are contiguous and padded to whole tiles.

Sizes are ordinary arguments, so that a new one compiles nothing. Triton still notes which are multiples of 16, and that
is all it needs for 16-byte loads.
"""

import triton
import triton.language as tl


@triton.jit
def block(base, first_row, first_column, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers to a block of a row-major matrix. Only the corner's offset can pass 2^31."""
    corner = base + tl.cast(first_row, tl.int64) * stride + first_column
    return corner + tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def inner_products(
    x, i, j, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """The tile of `x @ x.T` whose corner is (i, j)."""
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, width, DEPTH):
        a = tl.load(block(x, i, k, width, ROWS, DEPTH))
        b = tl.load(block(x, j, k, width, COLUMNS, DEPTH))
        products = tl.dot(a, tl.trans(b), products, input_precision=PRECISION)
    return products


@triton.jit
def operand(x, dtype: tl.constexpr, PRECISION: tl.constexpr):
    """Float32 `x` as products will take it. Tensor cores truncate to TF32, which would bias every sum; this rounds."""
    if dtype == tl.float32 and PRECISION == "tf32":
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    return x.to(dtype)
