"""Image files, decoded once into a memory map in the cache."""

import json
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastdg._shared._digest import digest
from fastdg.data.cache import Cache, in_words
from fastdg.data.spans import File, Span, contents_of
from fastdg.data.workers import ahead, usable_cores

VERSION = 2  # Raise it whenever a file would decode to other pixels.
PIXELS, RECORD = "pixels.u8", "record.json"
MOST_THREADS = 16  # Pillow releases the GIL while it decodes and resizes, but not between.
FILES_AT_ONCE = 64  # for one thread to digest
BLOCK = 256  # images that are in memory at once
CLOCK_TICK_NS = 3 * 10**9  # On the coarsest file systems, two writes this close may get the same time.

Decode = Callable[[int], Tensor]  # raises ValueError for a damaged image


class Decoded(NamedTuple):
    rows: Tensor  # uint8 [N, 3, side, side], read-only; a damaged image's row is zeros
    faults: dict[int, str]


def decode_each(decode: Decode, positions: Sequence[int], title: str) -> Iterator[tuple[int, Tensor | str]]:
    """Each position with its pixels or what is wrong with it, in order, from several threads."""
    attempts = ahead(partial(_attempt, decode), positions, BLOCK, min(MOST_THREADS, usable_cores()))
    return zip(positions, tqdm(attempts, title, len(positions), leave=False, disable=None, delay=0.5), strict=True)


def decoded(
    cache: Cache, files: Sequence[str], decode: Decode, count: int, side: int, recipe: object, notes: list[str]
) -> Decoded | None:
    """The `count` images that `decode` makes of `files` as they are now. `notes` gains where they are, or why not.

    `recipe` holds, as plain values, all else that decides what `decode` makes of a file.
    """
    started, stamps = time.time_ns(), [stamp_of(file) for file in files]
    name = f"images-{digest(VERSION, PIL.__version__, count, side, recipe, stamps)}"
    size = count * 3 * side * side

    def build(folder: Path) -> None:
        # A file that has only just been written could change again and keep its stamp, so its bytes are checked too.
        recent = [i for i, stamp in enumerate(stamps) if stamp and abs(started - stamp.changed) < CLOCK_TICK_NS]
        checksums, damaged = [(i, file_digest(files[i])) for i in recent], []
        with (folder / PIXELS).open("wb") as file:  # Writing to a memory map would crash on a full disk.
            for position, pixels in decode_each(decode, range(count), "decoding images"):
                if isinstance(pixels, str):
                    damaged.append(position)
                file.write(bytes(3 * side * side) if isinstance(pixels, str) else pixels.numpy().data)
        (folder / RECORD).write_text(json.dumps([checksums, damaged]))

    def load(folder: Path) -> Decoded:
        checksums, damaged = json.loads((folder / RECORD).read_text())
        if any(file_digest(files[i]) != checksum for i, checksum in checksums):
            raise OSError("an image changed while it was being decoded")
        faults = {i: why for i in damaged if isinstance(why := _attempt(decode, i), str)}
        if len(faults) < len(damaged):
            raise OSError("an image could be read at one time and not at another")
        rows = np.memmap(folder / PIXELS, np.uint8, "r", shape=(count, 3, side, side))
        with warnings.catch_warnings():  # A writable map would be counted against the machine's memory.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return Decoded(torch.from_numpy(rows), faults)

    if (found := cache.get(name, size=size, build=build, load=load, notes=notes)) is not None:
        notes.append(f"the decoded images take {in_words(size)} in {cache.folder} (fastdg cache --clear frees it)")
    return found


class _Stamp(NamedTuple):
    """What the file system says of a file. Tools that copy one keep `modified`, but cannot keep `changed`."""

    inode: int
    size: int
    modified: int
    changed: int
    path: str


def stamp_of(file: File) -> _Stamp | None:
    file = file.holder.shard if isinstance(file, Span) else file
    try:
        status = os.stat(file)
    except OSError:
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.path.abspath(file))


def file_digest(file: File) -> str | None:
    try:
        return digest(contents_of(file))
    except OSError:
        return None


def file_digests(files: Sequence[str], one: Callable[[str], str | None] = file_digest) -> Iterator[str | None]:
    """In order, from several threads."""
    blocks = (files[start : start + FILES_AT_ONCE] for start in range(0, len(files), FILES_AT_ONCE))
    with ThreadPoolExecutor(min(MOST_THREADS, usable_cores())) as pool:
        for digests in pool.map(lambda block: list(map(one, block)), blocks):
            yield from digests


def _attempt(decode: Decode, position: int) -> Tensor | str:
    try:
        return decode(position)
    except ValueError as error:
        return str(error)
