"""One backbone's features in the cache, by the digest of each input."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdg._shared._digest import digest
from fastdg.data.cache import WHOLE, Cache

KEYS, FEATURES = "keys.npy", "features.npy"
SMALL_BYTES, MOST_SMALL = 1 << 24, 32  # More small entries than this are merged, as a look-up opens each.

Rows = NDArray[np.float32]
Found = dict[str, Rows]  # by key, one row


class Entry(NamedTuple):
    """It is mapped, so it outlives its eviction. Its keys are sorted, so a look-up reads only the pages it needs."""

    name: str
    keys: np.ndarray
    rows: Rows

    def at(self, places: np.ndarray | slice) -> Found:
        return dict(zip(self.keys[places].astype(str).tolist(), self.rows[places], strict=True))


class FeatureStore:
    """Each `save` adds an entry."""

    def __init__(self, cache: Cache | None, backbone: str, notes: list[str]) -> None:
        self.cache, self.kind, self.notes = cache, f"features-{backbone}", notes

    def entries(self) -> Iterator[Entry]:
        """A damaged one is dropped, and so its samples are embedded again."""
        if self.cache is None:
            return
        for folder in sorted(self.cache.folder.glob(f"{self.kind}-*{WHOLE}")):
            if entry := self.cache.find(folder.stem, _opened):
                yield entry
            else:
                with suppress(OSError):  # The cache may be read-only.
                    self.cache.evict(folder.stem)

    def save(self, new: Found) -> None:
        if self.cache is None or not new:
            return
        small = [entry for entry in self.entries() if entry.rows.nbytes < SMALL_BYTES]
        merged = small if len(small) >= MOST_SMALL else []
        for entry in merged:
            new = new | entry.at(slice(None))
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
            if entry.name != name:
                self.cache.evict(entry.name)


def found_in(entries: Iterable[Entry], keys: Collection[str]) -> Found:
    found: Found = {}
    wanted = np.unique(np.array(list(keys), "S"))
    for entry in entries:
        places = entry.keys.searchsorted(wanted).clip(max=len(entry.keys) - 1)
        found |= entry.at(places[entry.keys[places] == wanted])
        if len(found) == len(wanted):
            break
    return found


def _opened(folder: Path) -> Entry:
    keys, rows = (np.asarray(np.load(folder / name, mmap_mode="r")) for name in (KEYS, FEATURES))
    if len(keys) != len(rows):
        raise OSError(f"{folder} is damaged")
    return Entry(folder.stem, keys, rows)
