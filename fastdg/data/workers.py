"""Reading batches from where the inputs are stored, in this process or in others that last from pass to pass."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler, StackDataset, default_collate

from fastdg._shared._errors import InputError
from fastdg._shared._private import tree_map
from fastdg._shared._random import seeded
from fastdg._shared._threads import Lock
from fastdg.data.dataset import LazyRows

T = TypeVar("T")
Inputs = Any  # a tensor [n, ...], a dictionary of them, or whatever a data set's `collate` gives
MOST_KEPT = 2  # data sets whose workers a lasting crew keeps
SEEDING = Lock()  # Threads that seeded the global state at once would not put the caller's back.


class ReadOrder(NamedTuple):
    """One batch to read. Its rows are an array, since a tensor takes a file descriptor on its way to a worker."""

    rows: np.ndarray
    seed: int | None  # given only in training: it turns augmentation on, and fixes it


def usable_cores() -> int:
    """A job under Slurm or `taskset` has only some of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ahead(function: Callable[[Any], T], items: Iterable[Any], depth: int, threads: int = 1) -> Generator[T, None, None]:
    """`function` of each item, in order. Threads work on the next `depth` items while one result is used."""
    waiting: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def arrays_of(x: Any) -> Any:
    """`x` as a tensor, an array or a dictionary of them, or None if it has to be read an item at a time."""
    if isinstance(x, Tensor | np.ndarray):
        return x
    parts = x.datasets if type(x) is StackDataset else None
    if isinstance(parts, dict) and all(isinstance(part, Tensor | np.ndarray) for part in parts.values()):
        return parts
    return None


def as_tensor(rows: Tensor | np.ndarray) -> Tensor:
    """In this machine's byte order, and sharing memory where torch can."""
    if isinstance(rows, Tensor):
        return rows.detach()
    return torch.from_numpy(np.require(rows, rows.dtype.newbyteorder("="), ["C", "A", "W", "E"]))


class Reader(Dataset[Inputs]):
    """Gives an order's rows as they are stored."""

    def __init__(self, x: Any, collate: Callable[[list[Any]], Inputs] | None) -> None:
        self.x, self.collate = x, collate

    def __getitem__(self, order: ReadOrder) -> Inputs:
        if isinstance(self.x, LazyRows) and not self.collate:
            return as_tensor(self.x[order.rows])
        arrays = None if self.collate else arrays_of(self.x)
        if arrays is not None:  # A memory map reads only the rows that are asked for.
            return tree_map(lambda array: as_tensor(array[order.rows]), arrays)
        # Whatever a Dataset draws depends on the batch alone: not on the number of workers, nor on a resume.
        with SEEDING, seeded("load", int(order.rows[0]) if order.seed is None else order.seed):
            read = self.x.augmented if order.seed is not None and hasattr(self.x, "augmented") else self.x.__getitem__
            return (self.collate or _stack)([read(row) for row in order.rows.tolist()])


class Workers:
    """Processes that read one `x`. They start at the first pass, serve one pass at a time, and end with this object."""

    def __init__(self, reader: Reader, count: int, pin: bool) -> None:
        self.orders = _Orders()
        # With a generator of its own, the loader does not draw from the random state that dropout uses.
        self.loader = DataLoader(
            reader,
            batch_size=None,
            sampler=self.orders,
            num_workers=count,
            collate_fn=_as_it_is,
            pin_memory=pin,
            generator=torch.Generator(),
            persistent_workers=True,
        )

    def read(self, orders: Iterator[ReadOrder]) -> Iterator[Inputs]:
        self.orders.current = orders
        return iter(self.loader)


class Crew:
    """Workers that are between passes. A loader has a crew of its own, unless it is made `within` one.

    That one outlasts the loader, so a search's folds and trials start no new processes. `jobs` such crews are at work
    on the machine, and share its cores.
    """

    current: ClassVar["Crew | None"] = None

    def __init__(self, jobs: int = 1) -> None:
        self.jobs = jobs
        self._idle: dict[tuple[int, ...], list[Workers]] = {}  # by the ids of what they read, and so keep alive

    def share_of(self, workers: int, on_cpu: bool) -> int:
        """Where the jobs train on every core, a worker would only take time from them."""
        if self.jobs == 1:
            return workers
        return max(0, min(workers // self.jobs, usable_cores() // self.jobs - 1 if on_cpu else workers))

    def idle(self, *key: int) -> list[Workers]:
        self._idle[key] = found = self._idle.pop(key, [])
        if self is Crew.current and len(self._idle) > MOST_KEPT:
            del self._idle[next(iter(self._idle))]
        return found

    def dismiss(self) -> None:
        self._idle.clear()

    @contextmanager
    def within(self) -> Iterator[None]:
        before, Crew.current = Crew.current, self
        try:
            yield
        finally:
            Crew.current = before


class _Orders(Sampler[ReadOrder]):
    current: Iterator[ReadOrder]

    def __iter__(self) -> Iterator[ReadOrder]:
        return self.current


def _stack(items: list[Any]) -> Inputs:
    inputs = [item[0] if isinstance(item, tuple | list) else item for item in items]
    if isinstance(inputs[0], Mapping):  # Tokenisers give lists of numbers, in a mapping of their own.
        return {key: _stack([torch.as_tensor(item[key]) for item in inputs]) for key in inputs[0]}
    if not isinstance(inputs[0], Tensor | np.ndarray):
        raise TypeError(
            "without a collate, x must give tensors, arrays or dictionaries of them, or tuples that start with one; "
            f"got {type(inputs[0]).__name__}"
        )
    if len(shapes := {tuple(x.shape) for x in inputs}) > 1:
        raise InputError(
            f"x must give inputs of one shape, unless a collate pads them; got {min(shapes)} and {max(shapes)}"
        )
    return default_collate(inputs)


def _as_it_is(batch: Inputs) -> Inputs:
    return batch
