"""`augment` in PyTorch, a strip of images at a time and with no wait for a GPU. op.py has checked the arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdg._shared import _private
from fastdg._shared._numeric import strip_rows

GRID = 16  # Contrast is about the mean grey of GRID x GRID evenly spread output pixels.


class Mixing(NamedTuple):
    second: Tensor
    views: Tensor
    lam: Tensor


def check_indices(index: Tensor, mixing: Mixing | None, count: int) -> None:
    checked = [("index", index, 0)] if mixing is None else [("index", index, 0), ("second", mixing.second, -1)]
    for name, values, lowest in checked:
        stray = (values < lowest) | (values >= count)
        if values.is_cuda:
            _private.assert_async(~stray.any(), f"Augment: a value in {name} is out of range")
        elif stray.any():
            raise IndexError(f"{name} holds {int(values[stray][0])}, but source has {count} images") from None


@torch.no_grad()
def fill(
    source: Tensor,
    index: Tensor,
    views: Tensor,
    mixing: Mixing | None,
    scale: list[float],
    shift: list[float],
    out: Tensor,
) -> None:
    check_indices(index, mixing, len(source))
    size, exact = out.shape[-1], torch.promote_types(out.dtype, torch.float32)
    step = strip_rows(3 * max(size, *source.shape[2:]) ** 2, source.device)
    for start in range(0, len(index), step):
        rows = slice(start, start + step)
        x = _render(source[index[rows]], views[rows].to(exact), size)
        if mixing is not None:
            other = _render(source[mixing.second[rows]], mixing.views[rows].to(exact), size)
            mixed = other.lerp_(x, mixing.lam[rows].to(exact).view(-1, 1, 1, 1))
            x = torch.where(mixing.second[rows].view(-1, 1, 1, 1) < 0, x, mixed)
        for channel, (factor, offset) in enumerate(zip(scale, shift, strict=True)):
            x[:, channel].mul_(factor).add_(offset)
        out[rows] = x.nan_to_num_().round_().clamp_(0, 255) if out.dtype == torch.uint8 else x


def _render(images: Tensor, views: Tensor, size: int) -> Tensor:
    top, left, height, width, flip, brightness, contrast, saturation, hue, order, grey = views.T[..., None, None, None]
    steps = torch.arange(size, dtype=views.dtype, device=views.device)
    x = _resampled(images, 2, steps[:, None], top, height)
    x = _resampled(x, 3, torch.where(flip != 0, size - 1 - steps, steps), left, width, size)
    spread = (2 * torch.arange(GRID, device=x.device) + 1) * size // (2 * GRID)
    for turn in range(4):
        # Three of the changes stretch the levels away from an origin, so one pass serves whichever an image has now.
        change, greys = order.clamp(0, 255).long() >> 2 * turn & 3, _grey(x)
        mean = greys[:, :, spread][..., spread].mean((2, 3), keepdim=True)
        origin = torch.where(change == 2, greys, mean * (change == 1))
        factor = torch.where(change == 0, brightness, torch.where(change == 1, contrast, saturation))
        stretched = (origin + (x - origin) * factor).clamp_(0, 255)
        x = torch.where(change == 3, _turned(x, hue), stretched)
    return torch.where(grey != 0, _grey(x), x)


def _resampled(x: Tensor, dim: int, steps: Tensor, start: Tensor, length: Tensor, size: int | None = None) -> Tensor:
    size = size or len(steps)
    inside = ((steps + 0.5) * (length / size) - 0.5).clamp(min=0).minimum(length - 1)
    place = (start + inside).nan_to_num().clamp(0, x.shape[dim] - 1)
    shape = [*x.shape[:dim], size, *x.shape[dim + 1 :]]
    near = place.long()
    taps = (x.gather(dim, tap.expand(shape)).to(place.dtype) for tap in (near, (near + 1).clamp(max=x.shape[dim] - 1)))
    return torch.lerp(next(taps), next(taps), place - near)


def _grey(x: Tensor) -> Tensor:
    return x if x.shape[1] == 1 else 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def _turned(x: Tensor, turn: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return x
    (red, green, blue), high, low = x.split(1, 1), x.amax(1, keepdim=True), x.amin(1, keepdim=True)
    span = (high - low).clamp(min=1e-6)
    others = torch.where(high == green, 2 + (blue - red) / span, 4 + (red - green) / span)
    hue = (torch.where(high == red, (green - blue) / span, others) + 6 * turn) % 6
    shares = torch.cat([(hue - 3).abs() - 1, 2 - (hue - 2).abs(), 2 - (hue - 4).abs()], 1)
    return low + (high - low) * shares.clamp_(0, 1)
