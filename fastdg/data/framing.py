"""How an image of any size becomes a square. encoding/pixels.py does the same inside an exported graph."""

from typing import NamedTuple

import numpy as np
from PIL import Image

FILTERS = ("bilinear", "bicubic", "lanczos", "nearest")
LONGEST = 32  # times the square's side; of a longer strip only the part that is kept is resized


class Framing(NamedTuple):
    """An image is resized, and the square at its centre is kept. The default squeezes all of it into the square."""

    resample: str = "bilinear"
    zoom: float = 1.0  # the resized image's shorter side, over the square's
    keeps_shape: bool = False  # or else both sides are resized to that length
    rounds_to_even: bool = False  # half of an odd margin, as torchvision does; Hugging Face rounds it down

    def shorter_side(self, side: int) -> int:
        return round(side * self.zoom)

    def square(self, image: Image.Image, side: int) -> Image.Image:
        shorter = self.shorter_side(side)
        width, height = (shorter * own // min(image.size) if self.keeps_shape else shorter for own in image.size)
        left, top = (round(spare / 2) if self.rounds_to_even else spare // 2 for spare in (width - side, height - side))
        if self.resample == "nearest":  # Pillow's choice between two equally near pixels depends on rounding errors.
            rows = (2 * np.arange(top, top + side) + 1) * image.height // (2 * height)
            columns = (2 * np.arange(left, left + side) + 1) * image.width // (2 * width)
            return Image.fromarray(np.asarray(image)[np.ix_(rows, columns)])
        resample = Image.Resampling[self.resample.upper()]
        if max(width, height) > LONGEST * side:
            x, y = image.width / width, image.height / height
            box = left * x, top * y, min((left + side) * x, image.width), min((top + side) * y, image.height)
            return image.resize((side, side), resample, box)
        image = image.resize((width, image.height), resample)  # Some Pillows change the passes' order for a tall strip.
        return image.resize((width, height), resample).crop((left, top, left + side, top + side))


SQUEEZE = Framing()
