"""Whole jobs, ours beside another way: `python -m bench.jobs NAME`. Each is a function that yields `Line`s."""

import multiprocessing
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Line(NamedTuple):
    work: str
    ours: float
    against: str
    theirs: float
    unit: str = "s"
    at_most: float | None = None  # the goal for ours over theirs
    at_least: float | None = None
    detail: Any = None


def in_a_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def seconds_of_command(*words: object) -> float:
    """Of a `fastdg` command, with Python's start."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "fastdg", *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - started


def private_bytes() -> int:
    """What the system cannot drop and read again from a file. Linux only."""
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_text())))


@contextmanager
def peak_private_bytes() -> Iterator[list[int]]:
    """Its one item, sampled every 5 ms."""
    peak, done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()
