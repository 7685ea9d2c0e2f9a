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
def operand(x, dtype: tl.constexpr, PRECISION: tl.constexpr):
    """Float32 `x` as products will take it. Tensor cores truncate to TF32, which would bias every sum; this rounds."""
    if dtype == tl.float32 and PRECISION == "tf32":
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    return x.to(dtype)


@triton.jit
def remainder(x):
    """What rounding float32 `x` to float16 leaves over. Three products of the two parts give float32's accuracy."""
    return (x - x.to(tl.float16).to(tl.float32)).to(tl.float16)


@triton.jit
def add_product(total, a, a_low, b, b_low, SPLIT: tl.constexpr):
    """Tensor cores truncate their sums, which shows on nearly equal features. So split tiles are added outside them."""
    if SPLIT:
        total += tl.dot(a, b, tl.dot(a, b_low, tl.dot(a_low, b)))
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def is_last(counter):
    """Whether every other program of a flat grid has stored its results. `counter` is 0 before and after the launch.

    The last one can then add them up in a fixed order, which saves a launch. It must load them with ".cg".
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1) == tl.num_programs(0) - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def added(values, count):
    """The float64 sum, in a fixed order, of what other programs have stored."""
    total = tl.zeros((256,), tl.float64)
    for first in range(0, count, 256):
        at = first + tl.arange(0, 256)
        total += tl.load(values + at, at < count, 0, cache_modifier=".cg").to(tl.float64)
    return tl.sum(total)
