"""What the launchers share: tile shapes, the precision of products, and the launch itself."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

INTERPRETING: bool = triton.knobs.runtime.interpret
# With no limit given, Triton 3.6's ptxas spills a register or two to fit one more program on a multiprocessor.
UNSPILLED = {"maxnreg": 255}
FULL_CARD = 264  # Two programs for each of an H100's 132 multiprocessors.


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages}


class Example(NamedTuple):
    """A call of a launcher on tensors with no memory. Every module's `examples(hopper)` are compiled for each GPU."""

    title: str
    run: Callable[[], object]
    tf32: bool = False  # Whether to compile it with TF32 products as well.


def shaped(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def title_of(op: str, features: Tensor, *options: str) -> str:
    shape = " x ".join(f"{size:,}" for size in features.shape)
    return ", ".join([f"`{op}`", shape, str(features.dtype).removeprefix("torch."), *options])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def splits_to_fill(programs: int, length: int, shortest: int) -> int:
    """Into how many pieces, of `shortest` or more, to cut the loop of each of `programs` so that they fill the card.

    Joining the pieces takes another launch, which a loop of under four pieces does not repay.
    """
    if length < 4 * shortest:
        return 1
    return max(1, min(FULL_CARD // max(programs, 1), length // shortest))


@cache
def is_hopper(device: torch.device) -> bool:
    """Hopper has twice the shared memory and its own matrix instructions. Other GPUs take tiles that fit sm_86."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    # The interpreter can load bfloat16, but computes with it wrongly.
    return torch.float32 if INTERPRETING and dtype == torch.bfloat16 else dtype


def takes_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def precision(dtype: torch.dtype) -> str:
    """`input_precision` for `tl.dot`. Three TF32 products give float32's accuracy on tensor cores."""
    return "tf32x3" if dtype == torch.float32 and not takes_tf32() else "tf32"


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *args: Any, **options: Any) -> Any:
    """Run `kernel` on the device of its first argument and that device's current stream. Returns it as compiled."""
    if 0 in grid:
        return None
    if first.is_cuda and first.device.index != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            return kernel[grid](first, *args, **options)
    return kernel[grid](first, *args, **options)
