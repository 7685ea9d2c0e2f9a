"""One backbone's features in the cache, by the digest of each input."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from fastdg._shared._digest import digest
from fastdg.data.cache import WHOLE, Cache

KEYS, FEATURES = "keys.npy", "features.npy"
SMALL_BYTES, MOST_SMALL = 1 << 24, 32  # More small entries than this are merged, as a look-up opens each.

Rows = NDArray[np.float32]
Found = dict[str, Rows]  # by key, one row


class StoredKeys:
    """The keys that a store held at one moment. It takes no lock, so a worker process may ask it."""

    def __init__(self, entries: list[np.ndarray]) -> None:
        self.entries = entries

    def __contains__(self, key: str) -> bool:
        wanted = key.encode()
        return any(keys[min(int(keys.searchsorted(wanted)), len(keys) - 1)] == wanted for keys in self.entries)


class FeatureStore:
    """Each `save` adds an entry, whose keys are sorted. So a look-up reads only the pages that it needs."""

    def __init__(self, cache: Cache | None, backbone: str, notes: list[str]) -> None:
        self.cache, self.kind, self.notes = cache, f"features-{backbone}", notes

    def find(self, keys: Collection[str]) -> Found:
        found: Found = {}
        wanted = np.unique(np.array(list(keys), "S"))
        for entry in self._entries():
            if len(found) < len(wanted):
                found |= self._read(entry, partial(_among, wanted))
        return found

    def index(self) -> StoredKeys:
        entries = []
        for entry in self._entries():
            with suppress(OSError, ValueError, EOFError):  # It is damaged or evicted, and `find` sees to that.
                entries.append(np.asarray(_opened(entry)[0]))
        return StoredKeys(entries)

    def save(self, new: Found) -> None:
        if self.cache is None or not new:
            return
        small = [entry for entry in self._entries() if _is_small(entry)]
        merged = small if len(small) >= MOST_SMALL else []
        for entry in merged:
            new = new | self._read(entry, partial(_among, None))
        ordered = sorted(new)
        keys, rows = np.array(ordered, "S"), np.stack([new[key] for key in ordered])

        def build(folder: Path) -> None:
            np.save(folder / KEYS, keys)
            np.save(folder / FEATURES, rows)

        name, size = f"{self.kind}-{digest(keys)}", keys.nbytes + rows.nbytes
        if self.cache.get(name, size=size, build=build, load=_opened, notes=self.notes) is None:
            self.cache = None  # The note says why, once.
            return
        for entry in merged:
            if entry.stem != name:
                self.cache.evict(entry.stem)

    def _entries(self) -> list[Path]:
        return sorted(self.cache.folder.glob(f"{self.kind}-*{WHOLE}")) if self.cache else []

    def _read(self, entry: Path, load: Callable[[Path], Found]) -> Found:
        assert self.cache is not None
        return self.cache.get(entry.stem, size=0, build=_gone, load=load, notes=[]) or {}


def _opened(folder: Path) -> tuple[np.ndarray, Rows]:
    keys, rows = (np.load(folder / name, mmap_mode="r") for name in (KEYS, FEATURES))
    if len(keys) != len(rows):
        raise OSError(f"{folder} is damaged")
    return keys, rows


def _among(wanted: np.ndarray | None, folder: Path) -> Found:
    """The entry's rows for these keys, or all of them."""
    keys, rows = _opened(folder)
    places = np.arange(len(keys)) if wanted is None else keys.searchsorted(wanted).clip(max=len(keys) - 1)
    places = places if wanted is None else places[keys[places] == wanted]
    return dict(zip(keys[places].astype(str).tolist(), np.asarray(rows[places]), strict=True))


def _is_small(entry: Path) -> bool:
    with suppress(OSError):  # Another process has just evicted it.
        return (entry / FEATURES).stat().st_size < SMALL_BYTES
    return False


def _gone(folder: Path) -> NoReturn:
    raise FileNotFoundError("the entry was damaged or evicted, and its samples will be embedded again")
