"""The index of one of WebDataset's tar shards: where each sample's image is, and what lies beside it."""

import json
import multiprocessing
import os
import sys
import tarfile
import threading
from collections import defaultdict
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from fastdg._shared._errors import InputError
from fastdg.data.images import is_image
from fastdg.reading.cells import as_text
from fastdg.reading.folders import is_litter
from fastdg.reading.shards import unreadable

KEY, START, SIZE = "__key__", "__start__", "__size__"
COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
MOST_BYTES = 1 << 24  # of a file beside an image

Members = dict[str, tuple[int, int]]  # of a sample: the start and the size of each, by its extension


def index_of(shard: Path, field: str | None) -> Any:
    """An Arrow table. `field` is the images' extension, where a sample has several. One with none has a size of 0."""
    import pyarrow as pa

    rows = []
    with shard.open("rb") as file:
        if file.read(8).startswith(COMPRESSED):
            raise InputError(f"{shard} is compressed as a whole, so it cannot be read at random; unpack it")
        for key, members in _samples(file, shard).items():
            start, size = _image_among(members, field, where := f"the sample {key!r} of {shard}")
            if (cells := _cells(file, members, where)) or size:
                rows.append(cells | {KEY: key, START: start, SIZE: size})
    if not any(row[SIZE] for row in rows):
        raise InputError(f"{shard} holds no image named KEY.{field or 'jpg or the like'}; move it away")
    types = {header: pa.large_string() for row in rows for header in row} | {START: pa.int64(), SIZE: pa.int64()}
    return pa.Table.from_pylist(rows, pa.schema(types))


def _samples(file: IO[bytes], shard: Path) -> dict[str, Members]:
    """A key ends at the first dot of a file's name."""
    samples, spans = defaultdict[str, Members](dict), dict[str, tuple[int, int]]()
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="backslashreplace") as tar:
        for member in tar:
            folder, slash, name = member.name.removeprefix("./").rpartition("/")
            if member.isreg() and not member.issparse():
                span = spans[member.name] = member.offset_data, member.size
            else:  # tar stores a file's second name as a link to its first.
                span = spans.get(member.linkname, (0, 0)) if member.islnk() else (0, 0)
            if member.isdir() or is_litter(name):
                continue
            stem, _, extension = name.partition(".")
            if extension.lower() in samples[key := folder + slash + stem]:
                raise InputError(f"{shard} has {member.name!r} twice; write it again, with a key for each sample")
            samples[key][extension.lower()] = span
        file.seek(tar.offset)
    # tarfile stops in silence at a header that is missing or damaged. A whole archive has only zeros from here on.
    if len(rest := file.read(MOST_BYTES)) < tarfile.BLOCKSIZE or rest.strip(b"\0") or len(rest) == MOST_BYTES:
        raise unreadable(shard)
    return samples


def _image_among(members: Members, field: str | None, where: str) -> tuple[int, int]:
    if field:
        return members.get(field.lower(), (0, 0))
    found = [extension for extension in members if is_image(f".{extension}")]
    if len(found := [extension for extension in found if "." not in extension] or found) > 1:  # as beside KEY.mask.png
        raise InputError(f"{where} has several images ({', '.join(found[:5])}); name one with --path-column")
    return members[found[0]] if found else (0, 0)


def _cells(file: IO[bytes], members: Members, where: str) -> dict[str, Any]:
    """The plain values in its JSON, its .cls, and each KEY.HEADER.txt."""
    cells: dict[str, Any] = {}
    for extension, (start, size) in members.items():
        if extension.rpartition(".")[2] not in ("json", "cls", "txt"):
            continue
        file.seek(start)
        try:
            text = file.read(min(size, MOST_BYTES)).decode("utf-8-sig").strip()
            value = json.loads(text) if extension.endswith("json") else text
        except (ValueError, RecursionError):
            raise InputError(f"{where} has a .{extension} that cannot be read; write the shard again") from None
        cells |= value if isinstance(value, dict) else {extension.partition(".")[0]: value}
    return {header: as_text(value) for header, value in cells.items() if not isinstance(value, dict | list)}


def indexers(count: int) -> Executor:
    """Processes, as tarfile holds the GIL, wherever they start without importing the user's script again."""
    if count == 1 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(count)
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), initializer=_end_with_parent)


def _end_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
