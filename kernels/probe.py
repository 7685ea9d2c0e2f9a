"""The smallest kernel, to learn whether Triton can compile and launch on a device at all."""

from typing import Any

import torch
import triton
import triton.language as tl

from . import _launch


@triton.jit
def probe_kernel(out):
    """One program writes one number."""
    tl.store(out, 1.0)


def launch_one(device: torch.device) -> Any:
    """Raises what Triton raises. The result is not read, so this does not wait for the device."""
    return _launch.launch(probe_kernel, (1,), torch.empty(1, dtype=torch.float32, device=device))
