"""Images of more than 8 bits, as microscopes, scanners and satellites write them."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

Range = Sequence[float]  # the values that become black and white

SIXTEEN_BITS = (0.0, 65535.0)
TAIL = 0.001  # of an image's pixels at each end, such as hot ones, that may lie outside the range
ODD_IMAGES = 0.02  # of the images, such as overexposed ones, that may too
MOST_PIXELS = 1 << 20  # of one image, that are looked at


def is_deep(image: Image.Image) -> bool:
    """Known from its header."""
    return image.mode.startswith(("I", "F")) or is_deep_colour(image)


def is_deep_colour(image: Image.Image) -> bool:
    """Whether it is a file of 16 bits in each colour that has not been loaded. Loading keeps only the high bytes."""
    layouts = [_arguments(tile)[0] for tile in getattr(image, "tile", ())]
    return bool(layouts) and all(re.fullmatch("RGB[AX]?;16[BLN]", str(layout)) for layout in layouts)


def with_low_bytes(image: Any) -> Image.Image:
    """Tells such a file that its bytes are in the other order, so that loading it keeps the low ones."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    for place, tile in enumerate(image.tile):
        layout, *rest = _arguments(tile)
        swapped = layout[:-1] + other[layout[-1]]
        image.tile[place] = tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *rest))
    return image


def _arguments(tile: Any) -> tuple[Any, ...]:
    return tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)


def in_levels(values: np.ndarray, pixel_range: Range) -> np.ndarray:
    """Uint8. NaN, which marks a gap in a float image, is black."""
    low, high = pixel_range
    return np.nan_to_num((values.astype(np.float64) - low) / (high - low) * 255).clip(0, 255).round().astype(np.uint8)


def range_of(images: Iterable[np.ndarray]) -> list[float] | None:
    """One range for all of these, so that a brighter image stays brighter. None if they have no finite value."""
    ends, whole_numbers = [], True
    for values in images:
        some = values.ravel()[:: values.size // MOST_PIXELS | 1]
        if len(some := some[np.isfinite(some)].astype(np.float64)):
            ends.append(np.quantile(some, [0, TAIL, 1 - TAIL, 1]))
            whole_numbers &= bool((some == some.round()).all())
    if not ends:
        return None
    least, lows, highs, most = np.transpose(ends)
    if whole_numbers and least.min() >= 0 and 127 < most.max() <= 255:  # They are 8-bit levels in a wider type.
        return [0.0, 255.0]
    low, high = np.quantile(lows, ODD_IMAGES, method="higher"), np.quantile(highs, 1 - ODD_IMAGES, method="lower")
    if high <= low:  # All that they show is in the tails.
        low, high = least.min(), most.max()
    return [float(low), float(high if high > low else low + max(1, abs(low)))]


def spread(rows: np.ndarray, most: int) -> list[int]:
    """The images to look at. The step is irrational, so it cannot keep time with classes or domains in turns."""
    if len(rows) > most:
        rows = rows[np.unique((np.arange(most) * (5**0.5 - 1) / 2 % 1 * len(rows)).astype(int))]
    return [int(row) for row in rows]
