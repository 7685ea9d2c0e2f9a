"""Image files on their way to a GPU: each is read once, digested, and decoded if it is new, while the card computes."""

import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import PIL
import torch
from torch import Tensor

from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg.data import decoded
from fastdg.data.dataset import DomainDataset
from fastdg.data.images import SizedImages
from fastdg.data.rendering import rendered
from fastdg.data.spans import called, contents_of
from fastdg.data.transfer import streamed
from fastdg.data.workers import Reader, ReadOrder, Workers, ahead, usable_cores
from fastdg.encoding.encoder import Context
from fastdg.encoding.feature_store import Entry

# Pillow holds the GIL between its steps, so many threads in one process stall each other and the card's launches.
THREADS_OF_A_WORKER, THREADS_ALONE = 2, 8
FOR_WORKERS = 2048  # files; fewer do not repay starting processes
AHEAD = 2  # blocks that are read before they are asked for, as by each worker


def recipe_of(images: SizedImages) -> str:
    """With the digest of a file's bytes, it makes the key of the file's features."""
    return digest(decoded.VERSION, PIL.__version__, images.size, images.side, images.recipe)


class _File(NamedTuple):
    stamp: Any
    digest: str = ""
    key: str = ""
    is_decoded: bool = False
    fault: str | None = None  # An exception would come back from a worker with a traceback in its message.


@dataclass
class _Block:
    files: list[_File]
    pixels: Tensor  # of those that were decoded

    def pin_memory(self) -> "_Block":
        return _Block(self.files, self.pixels.pin_memory())


class _FileReader(Reader):
    def __init__(self, images: SizedImages, cached: list[Entry], threads: int) -> None:
        super().__init__(images, None)
        self.recipe, self.threads = recipe_of(images), threads
        self.cached = [entry.keys for entry in cached]  # A worker that is not forked is sent a copy.

    def __getitem__(self, order: ReadOrder) -> _Block:
        pixels = np.empty((len(order.rows), 3, self.x.side, self.x.side), np.uint8)
        with ThreadPoolExecutor(self.threads) as pool:
            files = list(pool.map(self._read, order.rows.tolist(), pixels))
        kept = [file.is_decoded for file in files]
        return _Block(files, torch.from_numpy(pixels if all(kept) else pixels[kept]))

    def _read(self, row: int, out: np.ndarray) -> _File:
        """The key and the pixels come from the same bytes, whatever happens to the file meanwhile."""
        stamp = decoded.stamp_of(path := self.x.images.paths[row])
        try:
            own = digest(contents := contents_of(path))
            if is_new := not self._is_cached(key := digest(self.recipe, own)):
                out[:] = self.x.planes(row, contents)
        except InputError as error:
            return _File(stamp, fault=str(error))
        except OSError as error:
            return _File(stamp, fault=f"cannot read the image {called(path)}: {error}")
        return _File(stamp, own, key, is_new)

    def _is_cached(self, key: str) -> bool:
        wanted = key.encode()
        return any(keys[min(int(keys.searchsorted(wanted)), len(keys) - 1)] == wanted for keys in self.cached)


class Feed:
    """The distinct images of `data` that are not `cached`. `keys` gains that of each sample, as its file is read."""

    def __init__(self, data: DomainDataset, cached: list[Entry], context: Context) -> None:
        self.data, self.cached, self.runtime = data, cached, context.runtime
        self.advice = "; --skip-bad-images leaves such files out" if context.opens_images else ""
        self.keys: list[str] = []

    def batches(self, size: int) -> Iterator[tuple[list[str], Tensor]]:
        """Keys, and their inputs on the device. All but the last batch are full."""
        new, waiting = list[str](), list[Tensor]()
        places = torch.arange(size, device=self.runtime.device)

        def inputs(source: Tensor) -> Tensor:
            return rendered(source, self.data.x.size, torch.float32, first=places[: len(source)]).contiguous()

        for pixels in streamed(self._new(size, new), self.runtime.device):
            waiting.append(pixels)
            if len(new) >= size:
                source = torch.cat(waiting) if len(waiting) > 1 else pixels
                yield new[:size], inputs(source[:size])
                del new[:size]
                waiting = [source[size:]] if new else []
        if new:
            yield new, inputs(torch.cat(waiting))

    def _new(self, size: int, new: list[str]) -> Iterator[Tensor]:
        """Each block's pixels that are to be embedded. It adds their keys to `new`."""
        images, rows, seen = self.data.x.images, self.data.positions.tolist(), set[str]()
        started = time.time_ns()
        with closing(self._blocks(size)) as blocks:
            for block in blocks:
                firsts = []
                for sample, file in enumerate(block.files, len(self.keys)):
                    if file.fault:
                        raise InputError(file.fault + self.advice)
                    self.keys.append(file.key)
                    images.remember(images.paths[rows[sample]], file.stamp, file.digest, started)
                    if file.is_decoded:
                        firsts.append(file.key not in seen)
                        seen.add(file.key)
                        new += [file.key] if firsts[-1] else []
                if any(firsts):
                    yield block.pixels if all(firsts) else block.pixels[torch.tensor(firsts)]

    def _blocks(self, size: int) -> Generator[_Block, None, None]:
        rows, workers = self.data.positions.numpy(), self.runtime.loader.workers
        orders = (ReadOrder(rows[start : start + size], None) for start in range(0, len(rows), size))
        if workers and len(rows) >= FOR_WORKERS:
            reader = _FileReader(self.data.x, self.cached, THREADS_OF_A_WORKER)
            yield from Workers(reader, workers, pin=True).read(orders)
        else:
            reader = _FileReader(self.data.x, self.cached, min(THREADS_ALONE, usable_cores()))
            yield from ahead(reader.__getitem__, orders, AHEAD)
