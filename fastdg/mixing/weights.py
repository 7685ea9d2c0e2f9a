"""The mixing weight."""

import math

import torch
from torch import Tensor

from fastdg._shared import _checks, _private

CPU = torch.device("cpu")


def check_beta(alpha: float, beta: float | None) -> None:
    for name, value in (("alpha", alpha), ("beta", 0 if beta is None else beta)):
        if not 0 <= _checks.number(name, value) < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, got {value}")


def draw_lam(
    count: int, alpha: float, beta: float | None, generator: torch.Generator | None, near: torch.device = CPU
) -> Tensor:
    """Float32 draws from Beta(alpha, beta or alpha), on the generator's device. `alpha` is above 0.

    With no generator they are drawn on `near` if that is a CUDA device, and otherwise on the CPU.

    They are a ratio of two gammas, taken in logarithms. At small alpha the gammas themselves underflow, which is why
    torch's own sampler then gives exactly 0.5.
    """
    device = near if near.type == "cuda" else CPU
    if generator is not None:
        device = generator.device
    shapes = torch.stack([torch.full((count,), v, dtype=torch.float64, device=device) for v in (alpha, beta or alpha)])
    uniform = torch.rand(2, count, dtype=torch.float64, generator=generator, device=device)
    logs = _private.standard_gamma(shapes + 1, generator).log() + (-uniform).log1p() / shapes
    return (logs[0] - logs[1]).sigmoid().float()
