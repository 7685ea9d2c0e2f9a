"""An image encoder's resizing and cropping as a module, so that an exported graph takes images of any size.

ONNX's Resize is not Pillow's, so each pass is a product with a matrix of Pillow's weights, made from the image's size.
They are multiples of 2^-22, as Pillow's are. In float64 every sum is then exact, and every runtime rounds alike.
"""

import math

import torch
from torch import Tensor, nn

from fastdg.data.framing import Framing

UNIT = 2.0**22


class FromDecoded(nn.Module):
    """Levels `[n, 3, height, width]` to `[n, 3, size, size]`."""

    def __init__(self, framing: Framing, size: int, stored_size: int | None) -> None:
        super().__init__()
        self.framing, self.size, self.side = framing, size, stored_size or size

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (torch.arange(length, device=x.device) for length in x.shape[2:])
        shorter = torch.minimum(rows[-1:], columns[-1:]) + 1
        # ONNX Runtime 1.20 fuses a matmul with a transpose or a scale, into an op that it lacks for float64.
        x = _levels(torch.einsum("nchw,sw->nchs", x.double(), self._weights(columns, shorter)))
        x = _levels(torch.einsum("nchw,sh->ncsw", x, self._weights(rows, shorter)))
        if self.side != self.size:  # as in `rendering.whole`: between the two nearest pixels, rounded once, to even
            steps, pixels = (torch.arange(length, device=x.device) for length in (self.size, self.side))
            apart = (2 * pixels + 1) * self.size - (2 * steps[:, None] + 1) * self.side
            weights = _normalised((2 * self.size - apart.abs()).clamp(min=0).double())
            x = (weights @ x @ weights.T).round()
        return x.float()

    def _weights(self, pixels: Tensor, shorter: Tensor) -> Tensor:
        """`[side, length]`, along an axis whose indices are `pixels`. As tensors, lengths stay open in a trace."""
        framing, length = self.framing, pixels[-1:] + 1
        resized = framing.shorter_side(self.side) * length // (shorter if framing.keeps_shape else length)
        spare = resized - self.side
        first = spare // 2 + (spare % 4 // 3 if framing.rounds_to_even else 0)
        centres = (2 * (first + torch.arange(self.side, device=pixels.device)[:, None]) + 1) * length
        if framing.resample == "nearest":
            return (pixels == centres // (2 * resized)).double()
        apart = ((2 * pixels + 1) * resized - centres).abs().double() / (2 * torch.maximum(length, resized)).double()
        return _normalised(_filter(framing.resample, apart))


def _filter(name: str, x: Tensor) -> Tensor:
    if name == "bilinear":
        return (1 - x) * (x < 1)
    if name == "bicubic":
        near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
        return near * (x < 1) + far * ((x >= 1) & (x < 2))
    angle = (x + (x == 0) * 2.0**-30) * math.pi
    return angle.sin() * (angle / 3).sin() / (angle * angle) * (x < 3)


def _normalised(weights: Tensor) -> Tensor:
    return (weights / weights.sum(1, keepdim=True) * UNIT + 0.5).floor() / UNIT


def _levels(x: Tensor) -> Tensor:
    return (x + 0.5).floor().clamp(0, 255)
