"""A folder of things that are slow to make, shared by every run on a machine. Anything in it may be deleted."""

import math
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from fastdg._shared._errors import InputError
from fastdg._shared._folders import ENTRY, cache_folder

T = TypeVar("T")

GB = 10**9
USUAL_LIMIT_GB = 50
KEPT_FREE = GB // 2  # of the disk, for the run's own files
# The folder may hold a user's files too. Only names that end in one of these are ever deleted.
WHOLE, PARTIAL, LOCK = ENTRY, f"{ENTRY}-partial", f"{ENTRY}-lock"


class Entry(NamedTuple):
    name: str
    size: int  # in bytes
    used: float  # when it was last asked for
    whole: bool  # False while it is being written, or if its writer was killed


@dataclass(frozen=True)
class Cache:
    """Each entry is a folder. It appears whole or not at all, and never changes, so its name must say all it holds."""

    folder: Path
    limit: int  # in bytes

    @staticmethod
    def at(folder: str | os.PathLike[str] | None = None) -> "Cache":
        """In `folder`, else in FASTDG_CACHE_DIR, else in the user's own. FASTDG_CACHE_GB limits its size."""
        return Cache(cache_folder(folder), _limit())

    def get(
        self, name: str, *, size: int, build: Callable[[Path], None], load: Callable[[Path], T], notes: list[str]
    ) -> T | None:
        """`load` of an entry's folder, which `build` fills first if need be, while other processes wait for it.

        `size` is about how many bytes `build` writes. If the entry cannot be kept, the result is None and `notes`
        gains the reason. `load` must open all that it needs, as the entry may be evicted afterwards. If it raises
        OSError, ValueError or EOFError, the entry counts as damaged and is built again.
        """
        try:
            return self.require(name, size=size, build=build, load=load)
        except OSError as error:
            notes.append(f"going on without the cache in {self.folder}: {error.strerror or error}")
            return None

    def require(self, name: str, *, size: int, build: Callable[[Path], None], load: Callable[[Path], T]) -> T:
        """As `get`, but an entry that cannot be kept raises OSError. A `size` of 0 says that room has been made."""
        whole, partial = self._path(name, WHOLE), self._path(name, PARTIAL)
        if (found := self.find(name, load)) is not None:  # With no lock, so that a read-only cache serves too.
            return found
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with _in_turn(FileLock(self._path(name, LOCK))):
            if (found := self.find(name, load)) is not None:
                return found
            self._delete(name)
            if size:
                self.make_room(size)
            try:
                partial.mkdir()
                build(partial)
                _flush(partial)
                partial.rename(whole)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return load(whole)

    def find(self, name: str, load: Callable[[Path], T]) -> T | None:
        """`load` of an entry's folder, or None if it is absent or damaged. To ask counts as a use."""
        if not os.path.isdir(folder := self._path(name, WHOLE)):
            return None
        with suppress(OSError):
            os.utime(folder)
        try:
            return load(folder)
        except (OSError, ValueError, EOFError):
            return None

    def has(self, name: str) -> bool:
        return bool(self.find(name, bool))

    def is_being_written(self, name: str) -> bool:
        with suppress(Timeout), FileLock(self._path(name, LOCK), timeout=0):
            return False
        return True

    def entries(self) -> list[Entry]:
        """The least recently used first."""
        found = []
        for path in (*self.folder.glob(f"*{WHOLE}"), *self.folder.glob(f"*{PARTIAL}")):
            with suppress(FileNotFoundError):  # Another process has just renamed or evicted it.
                size = sum(file.stat().st_size for file in path.rglob("*"))
                found.append(Entry(path.stem, size, path.stat().st_mtime, whole=path.suffix == WHOLE))
        return sorted(found, key=lambda entry: entry.used)

    def clear(self) -> list[Entry]:
        """Delete every entry that is not being written, and return those. Runs that have one open go on with it."""
        return [entry for entry in self.entries() if self.evict(entry.name)]

    def make_room(self, size: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if size > self.limit:
            raise OSError(f"it needs {in_words(size)}, and its limit is {in_words(self.limit)} (FASTDG_CACHE_GB)")
        for entry in self.entries():
            if not entry.whole:
                self.evict(entry.name)
        entries = self.entries()
        held, free = sum(entry.size for entry in entries), max(0, shutil.disk_usage(self.folder).free - KEPT_FREE)
        lacking = max(held + size - self.limit, size - free)
        if size <= held + free:  # Otherwise evicting would not help.
            for entry in entries:
                if lacking > 0 and self.evict(entry.name):
                    lacking -= entry.size
        if lacking > 0:
            raise OSError(f"there is no room for {in_words(size)} more (--cache-dir chooses another place)")

    def evict(self, name: str) -> bool:
        try:
            with FileLock(self._path(name, LOCK), timeout=0):
                self._delete(name)
        except (Timeout, PermissionError):
            return False
        return True

    def _delete(self, name: str) -> None:
        """Under the entry's lock. It is renamed first, so that no reader finds half of it."""
        whole, partial = self._path(name, WHOLE), self._path(name, PARTIAL)
        shutil.rmtree(partial, ignore_errors=True)
        if whole.exists():
            whole.rename(partial)
            shutil.rmtree(partial, ignore_errors=True)

    def _path(self, name: str, suffix: str) -> Path:
        return self.folder / (name + suffix)


def in_words(size: int) -> str:
    return f"{size / GB:.1f} GB" if size >= GB else f"{size / 10**6:.1f} MB"


def _limit() -> int:
    text = os.environ.get("FASTDG_CACHE_GB") or str(USUAL_LIMIT_GB)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * GB)
    raise InputError(f"FASTDG_CACHE_GB must be a number of gigabytes, got {text!r}")


def _in_turn(lock: FileLock) -> AbstractContextManager[object]:
    """The lock, once it is free. Whoever holds it may be decoding for minutes, so a terminal is told of the wait."""
    with suppress(Timeout):
        return lock.acquire(timeout=0)
    with tqdm(bar_format="waiting for another process to fill the cache", leave=False, disable=None):
        return lock.acquire()


def _flush(folder: Path) -> None:
    """After a power cut, a file that was renamed before it reached the disk may be full of zeros."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
