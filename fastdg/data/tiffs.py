"""What a TIFF's tags say that its pixels mean. docs/guides/export.md does the same for an exported model."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fastdg._shared._errors import InputError

Source = str | os.PathLike[str] | bytes  # a file, or its contents

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
MAX_PIXELS = 80_000_000
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE, CMYK = 0, 1, 2, 3, 5  # photometric interpretations
PREMULTIPLIED, STRAIGHT = 1, 2  # the kinds of extra sample that are an alpha


class Pixels(NamedTuple):
    values: np.ndarray  # [height, width, 1 to 3]; uint8 are levels, and in any other type NaN is a gap
    alpha: np.ndarray | None  # uint8
    orientation: int
    are_floats: bool  # in the file


def is_tiff(source: Source) -> bool:
    if isinstance(source, bytes):
        return source.startswith(SIGNATURES)
    with open(source, "rb", buffering=0) as file:
        return file.read(4) in SIGNATURES


def require_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")


def has_over_8_bits(source: Source) -> bool:
    with _opened(source) as tiff:
        return any(series.dtype not in (np.uint8, bool) for series in _full_size(tiff))


def read(source: Source) -> Pixels | None:
    """None for one page that is left to Pillow: in CMYK, YCbCr or Lab, or compressed as tifffile cannot undo."""
    from tifffile import TIFF

    with _opened(source) as tiff:
        page = (stack := _full_size(tiff))[0].keyframe
        require_size(page.imagewidth, page.imagelength)
        kinds = [kind for kind in page.extrasamples[-1:] if kind in (PREMULTIPLIED, STRAIGHT)]
        pages = _count_pages(stack, alphas=len(kinds))
        if page.photometric > PALETTE or page.compression not in TIFF.DECOMPRESSORS:
            if pages > 1:
                raise InputError(f"its {pages} pages are compressed in a way that is read only for one")
            return None
        planes = np.concatenate([_planes(series) for series in stack], -1)
        masks = [_planes(series) == 0 for series in tiff.series if series.keyframe.is_mask]
        stored, alpha = (planes[..., :-1], planes[..., -1:]) if kinds else (planes, None)
        values, gaps = _meant(stored, page), _gaps(stored, page.tags.valueof("GDAL_NODATA"))
        for mask in masks:
            gaps = gaps | mask if mask.shape[:2] == gaps.shape[:2] else gaps
        if alpha is not None:
            opacity = np.nan_to_num(alpha / _full(page)).clip(0, 1)
            alpha = (255 * opacity[..., 0]).round().astype(np.uint8)
            if kinds == [PREMULTIPLIED]:
                straight = values / np.where(opacity > 0, opacity, 1)
                values = straight.clip(0, 255).round().astype(np.uint8) if values.dtype == np.uint8 else straight
        if gaps.any():
            values = np.where(gaps, np.uint8(0) if values.dtype == np.uint8 else np.nan, values)
        return Pixels(values, alpha, page.tags.valueof("Orientation", 1), page.dtype.kind == "f")


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    from tifffile import TiffFile

    try:
        # An OME-TIFF may name other files, which the caches would not watch.
        with TiffFile(io.BytesIO(source) if isinstance(source, bytes) else source, _multifile=False) as tiff:
            yield tiff
    except (OSError, ValueError):
        raise
    except Exception as error:  # Each codec has its own kind, and a damaged tag may raise any.
        raise InputError(f"it is a damaged TIFF ({type(error).__name__}: {error})") from error


def _full_size(tiff: Any) -> list[Any]:
    """Its series of pages, without masks, overviews and thumbnails."""
    if not (images := [series for series in tiff.series if not series.keyframe.is_mask]):
        raise InputError("it is a TIFF with no image in it")
    images = [series for series in images if not series.keyframe.is_reduced] or images
    widest = max(series.keyframe.imagewidth for series in images)
    return [series for series in images if 2 * series.keyframe.imagewidth > widest]


def _count_pages(stack: list[Any], alphas: int) -> int:
    """It refuses what three channels cannot hold, before any of it is decoded."""
    page = stack[0].keyframe
    if len({(series.keyframe.shape, series.dtype) for series in stack}) > 1:
        raise InputError("its pages differ in size or type, so they are not the channels of one image")
    if page.dtype.kind == "c":
        raise InputError("its pixels are complex numbers; save their parts as channels")
    pages = sum(series.size for series in stack) // (page.imagewidth * page.imagelength * page.samplesperpixel)
    channels = pages * page.samplesperpixel - alphas
    if channels > (4 if page.photometric == CMYK and pages == 1 else 3):
        held = f"{pages} pages of {page.samplesperpixel} band(s) each" if pages > 1 else f"{channels} bands"
        raise InputError(
            f"it has {held}, and a backbone takes at most 3 channels from an image file: "
            "save the three that matter, or give them all as arrays in an .npz"
        )
    return int(pages)


def _planes(series: Any) -> np.ndarray:
    """`[height, width, channels]`, be they pages, planes or interleaved samples."""
    values = series.asarray(maxworkers=1).reshape(-1, *series.keyframe.shape)
    values = np.moveaxis(values, [1 + series.keyframe.axes.index(axis) for axis in "YX"], [0, 1])
    return values.reshape(*values.shape[:2], -1)


def _full(page: Any) -> int:
    return 1 if page.dtype.kind == "f" else 2 ** (page.bitspersample - (page.dtype.kind == "i")) - 1


def _meant(stored: np.ndarray, page: Any) -> np.ndarray:
    """Larger is brighter."""
    if page.photometric == PALETTE and stored.shape[2] == 1:
        colours = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        return colours.T.astype(np.uint8)[stored[..., 0].astype(np.intp)]
    values = stored.astype(np.uint8) if stored.dtype == bool else stored
    if page.photometric == WHITE_IS_ZERO:
        values = ~values if values.dtype.kind == "i" else _full(page) - values
    if values.dtype == np.uint8 and _full(page) < 255:
        return (values * (255 / _full(page))).round().astype(np.uint8)
    return values


def _gaps(stored: np.ndarray, declared: str | None) -> np.ndarray:
    if not declared:
        return np.zeros((*stored.shape[:2], 1), bool)
    mark = float(declared.replace(",", "."))
    if stored.dtype.kind == "f":  # The tag is text, often of six digits.
        return np.isclose(stored.astype(np.float64), mark, rtol=2e-6, atol=0)
    # In 8 bits a single colour may well reach the mark, which is mostly 0 or 255.
    return (stored == mark).all(-1, keepdims=True) if stored.dtype == np.uint8 else stored == mark
