"""A view is the few numbers that say how one image is augmented. They are drawn apart from the pixels, so every
back end and device renders the same batch.

    top, left, height, width   the crop, in whole source pixels
    flip, grey                 1 or 0
    brightness, contrast, saturation   factors; 1 changes nothing
    hue                        a share of the colour wheel, from -0.5 to 0.5
    order                      of those four changes, as the digits of a number in base 4, the lowest first
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

COLUMNS = ("top", "left", "height", "width", "flip", "brightness", "contrast", "saturation", "hue", "order", "grey")
ASPECTS = (3 / 4, 4 / 3)
ATTEMPTS = 10  # at a crop that fits


@dataclass(frozen=True)
class Strengths:
    area: tuple[float, float] = (0.7, 1.0)
    flip: float = 0.5
    jitter: float = 0.3
    grey: float = 0.1


def whole_views(count: int, height: int, width: int, device: torch.device | None = None) -> Tensor:
    """Views that only resize. They are made on the device, with no copy from the host."""
    views = torch.zeros(count, len(COLUMNS), dtype=torch.float32, device=device)
    views[:, 2].fill_(height)
    views[:, 3].fill_(width)
    views[:, 5:8].fill_(1)
    return views


def draw_views(
    count: int, height: int, width: int, strengths: Strengths, generator: torch.Generator | None = None
) -> Tensor:
    """`[count, 11]`, distributed as torchvision's RandomResizedCrop, flip, ColorJitter and RandomGrayscale."""
    device = "cpu" if generator is None else generator.device
    # `torch.rand` with a `generator` argument, even None, does not compile for a count that varies.
    luck = torch.empty(count, 2 * ATTEMPTS + 12, dtype=torch.float32, device=device).uniform_(generator=generator)
    areas, aspects, corner, coins, factors, hue, order = luck.split([ATTEMPTS, ATTEMPTS, 2, 2, 3, 1, 4], dim=1)

    areas = _between(*strengths.area, areas) * (height * width)
    aspects = _between(math.log(ASPECTS[0]), math.log(ASPECTS[1]), aspects).exp()
    heights, widths = (areas / aspects).sqrt().round(), (areas * aspects).sqrt().round()
    fits = (heights >= 1) & (heights <= height) & (widths >= 1) & (widths <= width)
    found, first = fits.any(1, keepdim=True), fits.byte().argmax(1, keepdim=True)
    # Where no attempt fits, the crop is the largest central one of an allowed shape.
    heights = torch.where(found, heights.gather(1, first), min(height, round(width / ASPECTS[0])))
    widths = torch.where(found, widths.gather(1, first), min(width, round(height * ASPECTS[1])))
    room = torch.cat([height - heights, width - widths], 1)
    corner = torch.where(found, (corner * (room + 1)).floor().minimum(room), (room / 2).floor())

    factors = _between(max(0, 1 - strengths.jitter), 1 + strengths.jitter, factors)
    turn = min(strengths.jitter, 0.5)
    order = (order.argsort(1) * 4 ** torch.arange(4, device=device)).sum(1, keepdim=True)
    flip, grey = coins[:, :1] < strengths.flip, coins[:, 1:] < strengths.grey
    return torch.cat([corner, heights, widths, flip, factors, _between(-turn, turn, hue), order, grey], 1)


def _between(low: float, high: float, uniform: Tensor) -> Tensor:
    return low + (high - low) * uniform
