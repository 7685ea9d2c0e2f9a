"""Image files on their way to a GPU: each is read once, digested, and decoded if it is new, while the card computes."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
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
from fastdg.data.runtime import Runtime
from fastdg.data.spans import called, contents_of
from fastdg.data.transfer import streamed
from fastdg.data.workers import Reader, ReadOrder, Workers, usable_cores
from fastdg.encoding.feature_store import StoredKeys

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
    def __init__(self, images: SizedImages, cached: StoredKeys, threads: int) -> None:
        super().__init__(images, None)
        self.recipe, self.cached, self.threads = recipe_of(images), cached, threads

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
            if is_new := (key := digest(self.recipe, own)) not in self.cached:
                out[:] = self.x.planes(row, contents)
        except InputError as error:
            return _File(stamp, fault=str(error))
        except OSError as error:
            return _File(stamp, fault=f"cannot read the image {called(path)}: {error}")
        return _File(stamp, own, key, is_new)


class Feed:
    """The distinct images of `data` that are not `cached`. `keys` and `stamps` grow as its files are read."""

    def __init__(self, data: DomainDataset, cached: StoredKeys, runtime: Runtime, advice: str = "") -> None:
        self.data, self.cached, self.runtime, self.advice = data, cached, runtime, advice
        self.keys: list[str] = []
        self.stamps: dict[str, Any] = {}

    def batches(self, size: int) -> Iterator[tuple[list[int], Tensor]]:
        """Samples, and their inputs on the device. All but the last batch are full."""
        samples, waiting = list[int](), list[Tensor]()
        places = torch.arange(size, device=self.runtime.device)

        def inputs(source: Tensor) -> Tensor:
            return rendered(source, self.data.x.size, torch.float32, first=places[: len(source)]).contiguous()

        for pixels in streamed(self._new(size, samples), self.runtime.device):
            waiting.append(pixels)
            if len(samples) >= size:
                source = torch.cat(waiting) if len(waiting) > 1 else pixels
                yield samples[:size], inputs(source[:size])
                del samples[:size]
                waiting = [source[size:]] if samples else []
        if samples:
            yield samples, inputs(torch.cat(waiting))

    def _new(self, size: int, samples: list[int]) -> Iterator[Tensor]:
        """Each block's pixels that are to be embedded. It adds their samples to `samples`."""
        images, rows, seen = self.data.x.images, self.data.positions.tolist(), set[str]()
        started = time.time_ns()
        with closing(self._blocks(size)) as blocks:
            for block in blocks:
                firsts = []
                for sample, file in enumerate(block.files, len(self.keys)):
                    if file.fault:
                        raise InputError(file.fault + self.advice)
                    self.keys.append(file.key)
                    self.stamps[path := images.paths[rows[sample]]] = file.stamp
                    images.remember(path, file.stamp, file.digest, started)
                    if file.is_decoded:
                        firsts.append(file.key not in seen)
                        seen.add(file.key)
                        samples += [sample] if firsts[-1] else []
                if any(firsts):
                    yield block.pixels if all(firsts) else block.pixels[torch.tensor(firsts)]

    def _blocks(self, size: int) -> Generator[_Block, None, None]:
        rows, workers = self.data.positions.numpy(), self.runtime.loader.workers
        orders = (ReadOrder(rows[start : start + size], None) for start in range(0, len(rows), size))
        if workers and len(rows) >= FOR_WORKERS:
            yield from Workers(_FileReader(self.data.x, self.cached, THREADS_OF_A_WORKER), workers, pin=True).read(
                orders
            )
            return
        reader = _FileReader(self.data.x, self.cached, min(THREADS_ALONE, usable_cores()))
        reading: deque[Future[_Block]] = deque()
        with ThreadPoolExecutor(1) as pool:
            for order in orders:
                reading.append(pool.submit(reader.__getitem__, order))
                if len(reading) > AHEAD:
                    yield reading.popleft().result()
            while reading:
                yield reading.popleft().result()
