"""Decoding images into RGB inputs."""

import copy
import io
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile
from torch import Tensor
from torch.utils.data import Dataset

from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg.data import tiffs
from fastdg.data.cache import Cache
from fastdg.data.decoded import CLOCK_TICK_NS, Decoded, decode_each, decoded, file_digest, file_digests, stamp_of
from fastdg.data.depth import SIXTEEN_BITS, Range, in_levels, is_deep, is_deep_colour, with_low_bytes
from fastdg.data.framing import SQUEEZE, Framing
from fastdg.data.rendering import random_views, rendered, whole
from fastdg.data.spans import File, Span, Spans, called, contents_of

SUFFIXES = (".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp", ".avif")
HEIC = (".heic", ".heif")
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")  # by content; EPS would start a program
DAMAGE = (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError)
MAY_BE_DEEP = (".pgm", ".png", ".ppm", ".tif", ".tiff")
NO_RANGE = "its pixels are floats, and no training image gave their range; save it with 8 or 16 bits"
TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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


class ImageFiles:
    """Images as they lie: their paths, `Spans` of other files or, from Python, Pillow images."""

    tiff_reader = "tifffile"  # or "pillow", which takes a TIFF's first page and heeds few of its tags

    def __init__(self, paths: Sequence[Any]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Image.Image:
        return self.decode(index)

    def read_by(self, tiff_reader: str) -> "ImageFiles":
        images = copy.copy(self)
        images.tiff_reader, images._remembered = tiff_reader, self._remembered
        return images

    def files(self, rows: Iterable[int] | None = None) -> Sequence[str]:
        """Every file that these images depend on, or that all do."""
        if isinstance(self.paths, Spans):
            return self.paths.files() if rows is None else self.paths[np.fromiter(rows, np.int64)]
        return self.paths if rows is None else [self.paths[row] for row in rows]

    def some(self, rows: Sequence[int]) -> "ImageFiles":
        return ImageFiles(self.files(rows)).read_by(self.tiff_reader)

    def digest(self, rows: np.ndarray) -> str:
        return digest(list(file_digests(self.files(rows.tolist()), self._file_digest)))

    @cached_property
    def _remembered(self) -> dict[str, tuple[Any, str]]:
        return {}

    def remember(self, file: str, stamp: Any, own: str, since: int) -> None:
        """Spare `digest` a file that was read after `since`, unless it was new enough to change and keep its stamp."""
        if stamp and since - stamp.changed > CLOCK_TICK_NS:
            self._remembered[file] = stamp, own

    def _file_digest(self, file: str) -> str | None:
        known = self._remembered.get(file)
        return known[1] if known and known[0] == stamp_of(file) else file_digest(file)

    def decode(self, index: int, least: int | None = None, pixel_range: Range | None = None) -> Image.Image:
        if not isinstance(image := self._source(index), Image.Image):
            return decode(image, least, pixel_range, None, self.tiff_reader)
        # It may be opened but not yet read. Reading it here would shrink the caller's own image, or cut it to 8 bits.
        is_unread_jpeg = least and isinstance(image, JpegImageFile) and image.tile
        if (is_unread_jpeg or is_deep_colour(image)) and (file := getattr(image, "filename", None)):
            return decode(os.fsdecode(file), least, pixel_range, None, self.tiff_reader)
        return upright_rgb(image, None, pixel_range)

    def _source(self, index: int) -> Any:
        """A TIFF that Pillow has opened, and neither read nor turned to another page, stands for its file."""
        image = self.paths[index]
        is_unread_tiff = isinstance(image, TiffImageFile) and image.tile and not image.tell() and image.filename
        return os.fsdecode(image.filename) if is_unread_tiff and self.tiff_reader == "tifffile" else image

    def deep_values(self, rows: Iterable[int]) -> Iterator[np.ndarray]:
        """Of those that have more than 8 bits. A damaged one is named later, when all are decoded."""
        for source in map(self._source, rows):
            with suppress(*DAMAGE):
                if isinstance(source, Image.Image):
                    yield from [_values(source)] if source.mode.startswith(("I", "F")) else []
                    continue
                source = contents_of(source) if (is_span := isinstance(source, Span)) else source
                if self.tiff_reader == "tifffile" and tiffs.is_tiff(source):
                    pixels = tiffs.read(source) if tiffs.has_over_8_bits(source) else None
                    yield from [pixels.values] if pixels and pixels.values.dtype != np.uint8 else []
                elif is_span or str(source).lower().endswith(MAY_BE_DEEP):
                    with Image.open(io.BytesIO(source) if is_span else source, formats=_formats()) as image:
                        yield from [_values(image)] if is_deep(image) else []

    def common_side(self) -> int | None:
        """Where all are known to be squares of one size."""
        return None


class SizedImages(Dataset[Tensor]):
    """Images as uint8 `[3, size, size]`. A `Loader` renders batches of them from the cache, if there is one.

    Each image is first made a square of `stored_size`, which may be a little larger, so that a crop of it is still
    sharp. None stands for `size`. A JPEG is decoded at the smallest scale that keeps its sides `draft` long.
    """

    def __init__(
        self,
        images: ImageFiles,
        size: int,
        stored_size: int | None,
        augment: bool = False,
        cache: Cache | None = None,
        *,
        framing: Framing = SQUEEZE,
        draft: int | None = None,
        pixel_range: Range | None = None,
    ) -> None:
        self.images, self.size, self.stored_size, self.augment, self.cache = images, size, stored_size, augment, cache
        self.side, self.framing, self.draft = stored_size or size, framing, draft or stored_size
        self.pixel_range = pixel_range
        self.settings = [*framing, self.draft, pixel_range]
        self.recipe = [*self.settings, images.tiff_reader]  # With `side`, it is all that decides a file's pixels.
        self.notes: list[str] = []  # on the cache, since it was last opened

    def __len__(self) -> int:
        return len(self.images)

    def stored(self, index: int) -> Tensor:
        """NumPy does the copy, since torch would start threads of its own in each decoding thread."""
        return torch.from_numpy(self.planes(index).copy())

    def planes(self, index: int, contents: bytes | None = None) -> np.ndarray:
        """A view `[3, side, side]`. `contents` are its file's bytes, if they have been read."""
        if contents is None:
            image = self.images.decode(index, self.draft, self.pixel_range)
        else:
            image = decode(self.images.paths[index], self.draft, self.pixel_range, contents, self.images.tiff_reader)
        return np.asarray(self.framing.square(image, self.side)).transpose(2, 0, 1)

    def __getitem__(self, index: int) -> Tensor:
        return whole(self.stored(index)[None], torch.tensor([0]), self.size)[0].contiguous()

    def digest(self, rows: np.ndarray) -> str:
        return digest(self.size, self.stored_size, self.settings, self.images.digest(rows))

    def open_cache(self) -> Decoded | None:
        """The stored images of the files as they are now. A cache that cannot keep them is not asked again."""
        if self.cache is None:
            return None
        self.notes, paths = [], self.images.paths
        recipe = [self.recipe, paths.layout()] if isinstance(paths, Spans) else self.recipe
        found = decoded(self.cache, self.images.files(), self.stored, len(self), self.side, recipe, self.notes)
        if found is None:
            self.cache = None
        return found

    def augmented(self, index: int) -> Tensor:
        """For a data set with a `collate`, which is read an item at a time. It draws from torch's generator."""
        if not self.augment:
            return self[index]
        views = random_views(1, self.side, int(torch.randint(2**31, ())))
        return rendered(self.stored(index)[None], self.size, torch.uint8, first=torch.tensor([0]), views=views)[0]


def damaged(images: SizedImages, positions: list[int], all_of: bool) -> dict[int, str]:
    """What is wrong with each of these that cannot be decoded, or else with the first. It fills the cache."""
    if (cached := images.open_cache()) is not None:
        return {position: cached.faults[position] for position in positions if position in cached.faults}
    found = (pair for pair in decode_each(images.stored, positions, "checking images") if isinstance(pair[1], str))
    return {position: str(why) for position, why in islice(found, None if all_of else 1)}


class _Contents(io.BytesIO):
    """A file's bytes, which Pillow's errors call by the file's name."""

    def __init__(self, contents: bytes, path: File) -> None:
        super().__init__(contents)
        self.path = str(path)

    def __repr__(self) -> str:
        return repr(self.path)


def decode(
    path: File,
    least: int | None = None,
    pixel_range: Range | None = None,
    contents: bytes | None = None,
    tiff_reader: str = "tifffile",
) -> Image.Image:
    try:
        contents = contents_of(path) if contents is None and isinstance(path, Span) else contents
        source: Any = path if contents is None else contents
        if tiff_reader == "tifffile" and tiffs.is_tiff(source) and (pixels := tiffs.read(source)):
            return _of_tiff(pixels, pixel_range)
        with Image.open(source if contents is None else _Contents(contents, path), formats=_formats()) as image:
            return upright_rgb(image, least, pixel_range)
    except DAMAGE as error:
        unread = str(path).lower().endswith(HEIC) and not is_image(str(path))
        reason = f"it is {why_not_read(str(path))}" if unread else error
        raise InputError(f"cannot read the image {called(path)}: {reason}") from error


def upright_rgb(image: Image.Image, least: int | None = None, pixel_range: Range | None = None) -> Image.Image:
    """With `least`, a JPEG is decoded at the smallest scale, down to an eighth, that keeps its sides that long."""
    tiffs.require_size(*image.size)
    if least is not None:
        image.draft(None, (least, least))
    if image.mode == "F" and pixel_range is None:
        raise InputError(NO_RANGE)
    levels = None
    if image.mode.startswith(("I", "F")) or (pixel_range and is_deep_colour(image)):  # Pillow would clip or cut them.
        levels = Image.fromarray(in_levels(_values(image), pixel_range or SIXTEEN_BITS))
        if image.mode == "RGBA":
            levels.putalpha(image.getchannel("A"))
    image.load()  # A TIFF turns itself as it loads, and then has no orientation.
    return _on_white(image if levels is None else levels, _turn_of(image))


def _of_tiff(pixels: tiffs.Pixels, pixel_range: Range | None) -> Image.Image:
    """One channel is grey, and two are red and green."""
    if pixels.are_floats and pixel_range is None:
        raise InputError(NO_RANGE)
    levels = pixels.values if pixels.values.dtype == np.uint8 else in_levels(pixels.values, pixel_range or SIXTEEN_BITS)
    if levels.shape[2] == 2:
        levels = np.pad(levels, [(0, 0), (0, 0), (0, 1)])
    image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    if pixels.alpha is not None:
        image.putalpha(Image.fromarray(pixels.alpha))
    return _on_white(image, TURNS.get(pixels.orientation))


def _on_white(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    image = image if turn is None else image.transpose(turn)
    if image.has_transparency_data:  # dropping the alpha channel would leave black strokes on black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` writes all the tags again, which fails if one has the wrong type."""
    with suppress(*DAMAGE):  # Tags that cannot be read do the pixels no harm.
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _values(image: Image.Image) -> np.ndarray:
    """Of a deep image, without its alpha."""
    tiffs.require_size(*image.size)
    if not is_deep_colour(image):
        return np.asarray(image)
    file: Any = getattr(image, "filename", None) or image.fp  # type: ignore[attr-defined]
    with Image.open(file, formats=_formats()) as again:
        low = np.asarray(with_low_bytes(again))
    return (np.asarray(image).astype(np.uint16) << 8 | low)[..., :3]


def as_input(image: Image.Image, shape: tuple[int, int]) -> Tensor:
    """Uint8 `[channels, *shape]`."""
    pixels = np.array(image.resize(shape[::-1], Image.Resampling.BILINEAR))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
