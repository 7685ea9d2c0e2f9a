"""Decoding images into RGB inputs."""

import copy
import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from fastdg.data.cache import Cache
from fastdg.data.decoded import Decoded, decoded
from fastdg.data.rendering import random_views, rendered, whole

SUFFIXES = (".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp", ".avif")
HEIC = (".heic", ".heif")
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")  # by content; EPS would start a program
MAX_PIXELS = 80_000_000
MARGIN = 256 / 224
DAMAGE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) or (name.lower().endswith(HEIC) and "HEIF" in _formats())


def why_not_read(name: str) -> str:
    return "HEIC, which needs a plug-in: pip install pillow-heif" if name.lower().endswith(HEIC) else "not an image"


@cache
def _formats() -> tuple[str, ...]:
    if find_spec("pillow_heif") is None:
        return FORMATS
    import_module("pillow_heif").register_heif_opener()
    return *FORMATS, "HEIF"


class ImageFiles(Dataset[Tensor]):
    """Images as uint8 `[3, size, size]`. A `Loader` renders batches of them from the cache, if there is one.

    Each image is first squeezed to `stored_size`, a little larger, so that a crop of it is still sharp. With
    `full_decode` that is None: it is squeezed straight to `size`, and no JPEG is decoded at a smaller scale.
    """

    def __init__(
        self,
        paths: Sequence[str],
        size: int,
        augment: bool = False,
        *,
        full_decode: bool = False,
        cache: Cache | None = None,
    ) -> None:
        self.paths, self.size, self.augment, self.cache = paths, size, augment, cache
        self.stored_size = None if full_decode else round(size * MARGIN)
        self.notes: list[str] = []  # on the cache, since it was last opened

    @property
    def side(self) -> int:
        return self.stored_size or self.size

    def __len__(self) -> int:
        return len(self.paths)

    def files(self) -> Sequence[str]:
        """Every file that the images depend on."""
        return self.paths

    def decode(self, index: int, least: int | None = None) -> Image.Image:
        return decode(self.paths[index], least)

    def stored(self, index: int) -> Tensor:
        return as_stored(self.decode(index, self.stored_size), self.side)

    def __getitem__(self, index: int) -> Tensor:
        return from_stored(self.stored(index), self.size)

    def open_cache(self) -> Decoded | None:
        """The stored images of the files as they are now. A cache that cannot keep them is not asked again."""
        if self.cache is None:
            return None
        self.notes, draft = [], self.stored_size is not None
        found = decoded(
            self.cache, self.files(), self.stored, count=len(self), side=self.side, draft=draft, notes=self.notes
        )
        if found is None:
            self.cache = None
        return found

    def augmented(self, index: int) -> Tensor:
        """For a data set with a `collate`, which is read an item at a time. It draws from torch's generator."""
        if not self.augment:
            return self[index]
        views = random_views(1, self.side, int(torch.randint(2**31, ())))
        return rendered(self.stored(index)[None], self.size, torch.uint8, first=torch.tensor([0]), views=views)[0]


class StoredImages(Dataset[Tensor]):
    """The rows that the cache would hold, decoded when asked for."""

    def __init__(self, images: ImageFiles) -> None:
        self.images = images

    def __getitem__(self, index: int) -> Tensor:
        return self.images.stored(index)


def for_fingerprint(images: ImageFiles) -> StoredImages:
    """Pixels that depend on no device or back end, and that every release's checkpoints have used."""
    same = copy.copy(images)
    same.stored_size = None
    return StoredImages(same)


def as_stored(image: Image.Image, side: int) -> Tensor:
    """Planar. NumPy does the copy, since torch would start threads of its own in each decoding thread."""
    return torch.from_numpy(np.ascontiguousarray(as_input(image, (side, side)).numpy()))


def from_stored(pixels: Tensor, size: int) -> Tensor:
    return whole(pixels[None], torch.tensor([0]), size)[0].contiguous()


def decode(path: str | os.PathLike[str], least: int | None = None) -> Image.Image:
    try:
        with Image.open(path, formats=_formats()) as image:
            return upright_rgb(image, least)
    except DAMAGE as error:
        unread = str(path).lower().endswith(HEIC) and not is_image(str(path))
        reason = f"it is {why_not_read(str(path))}" if unread else error
        raise ValueError(f"cannot read the image {path}: {reason}") from error


def upright_rgb(image: Image.Image, least: int | None = None) -> Image.Image:
    """With `least`, a JPEG is decoded at the smallest scale, down to an eighth, that keeps its sides that long."""
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
    if least is not None:
        image.draft(None, (least, least))
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which Pillow's own conversion clips at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is not known; save it with 8 or 16 bits")
    if image.has_transparency_data:  # dropping the alpha channel would leave black strokes on black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_input(image: Image.Image, shape: tuple[int, int]) -> Tensor:
    """Uint8 `[channels, *shape]`."""
    pixels = np.array(image.resize(shape[::-1], Image.Resampling.BILINEAR))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
