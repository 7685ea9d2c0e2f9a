"""Images that lie inside other files. Each is a span of bytes, which is read as a file of its own would be."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastdg._shared._digest import digest

PLACE = np.dtype([("shard", np.int32), ("start", np.int64), ("size", np.int64), ("row", np.int64)])
LOOSE = -1  # the size of an image that its shard only names


def mapped(file: str | Path) -> Any:
    """An Arrow buffer. It outlives the file's eviction, and takes none of the few descriptors that a process has."""
    import pyarrow as pa

    with pa.memory_map(str(file)) as opened:
        return opened.read_buffer()


class Holder:
    """Where a shard's images are: in itself, or in a `copy` of them that the cache holds."""

    def __init__(self, shard: str, copy: str | None = None) -> None:
        self.shard, self.copy = shard, copy
        self._mapped = None if copy is None else mapped(copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return Holder, (self.shard, self.copy)

    def read(self, start: int, size: int) -> bytes:
        if self._mapped is not None:
            return bytes(self._mapped[start : start + size])
        with open(self.shard, "rb", buffering=0) as file:
            file.seek(start)
            contents = file.read(size)
        if len(contents) < size:
            raise OSError("its shard has been cut short")
        return contents


class Span(NamedTuple):
    holder: Holder
    start: int
    size: int
    name: str

    def __str__(self) -> str:
        return self.name


File = str | os.PathLike[str] | Span


@dataclass(frozen=True)
class Spans(Sequence[Any]):
    """It stands for a list of paths, and makes each item when it is asked for."""

    holders: list[Holder]
    places: np.ndarray  # of PLACE
    names: Any  # an Arrow array, by the places' `row`
    paths: Any = None  # the same, of the images that are LOOSE

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | np.integer):
            return replace(self, places=self.places[index])
        shard, start, size, row = self.places[index].item()
        if size == LOOSE:
            return self.paths[row].as_py()
        return Span(self.holders[shard], start, size, str(self.names[row].as_py()))

    def files(self) -> list[str]:
        loose = self[self.places["size"] == LOOSE]
        return [*(holder.shard for holder in self.holders), *loose]

    def layout(self) -> str:
        """With `files`, it decides every image's bytes."""
        return digest(self.places)


def contents_of(file: File) -> bytes:
    return file.holder.read(file.start, file.size) if isinstance(file, Span) else Path(file).read_bytes()


def size_of(file: File) -> int:
    return file.size if isinstance(file, Span) else os.path.getsize(file)


def called(file: File) -> str:
    """For a message."""
    return f"{file.name} in {file.holder.shard}" if isinstance(file, Span) else os.fspath(file)
