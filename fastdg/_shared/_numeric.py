"""Small pieces of arithmetic shared by the PyTorch paths."""

import torch
from torch import Tensor

FAR_FROM_ZERO = 100  # deviations; float32 then keeps under five digits of what varies


def accumulating(dtype: torch.dtype) -> torch.dtype:
    """The dtype that losses accumulate in."""
    return dtype if dtype == torch.float64 else torch.float32


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def sent(x: Tensor, device: torch.device) -> Tensor:
    """Numbers that were just made, on `device`. A plain copy from the host would wait for a GPU to finish its work."""
    if not (x.is_cpu and device.type == "cuda"):
        return x.to(device)
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph cannot hold a CPU generator's draws or a group's exchange of sizes")
    return x.pin_memory().to(device, non_blocking=True)


def unit_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rows scaled to length 1, and the scales. A row of zeros has scale 0, and so no gradient."""
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    peak = x.detach().abs().amax(-1, keepdim=True)
    zero = peak == 0
    peak = torch.where(zero, 1, peak)
    x = x / peak
    inverse = torch.where(zero, 0, torch.where(zero, 1, x.square().sum(-1, keepdim=True)).rsqrt())
    return x * inverse, inverse / peak


def strip_rows(columns: int, device: torch.device) -> int:
    """How many rows of a matrix this wide a tiled pass holds at once."""
    return max(1, (1 << 20 if device.type == "cpu" else 1 << 25) // max(columns, 1))


def hellinger(x: Tensor) -> Tensor:
    """The roots of each row's shares of its total. A few large counts then no longer drown the rest."""
    return x.sign() * (x.abs() / x.abs().sum(1, keepdim=True).clamp(min=1e-30)).sqrt()
