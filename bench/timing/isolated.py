"""Calls in a child process, for work that may crash a compiler, hang, or leave a GPU's context unusable."""

import os
import signal
from collections.abc import Callable
from concurrent import futures
from multiprocessing import get_context
from typing import Any


def describe(error: BaseException) -> str:
    """An error on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class Child:
    """One process serves call after call, and a new one takes over after any that fails."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.pid = seconds, 0
        self.pool: futures.ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., float | str], *arguments: Any) -> float | str:
        """The function's result, or why there is none."""
        if self.pool is None:
            self.pool = futures.ProcessPoolExecutor(1, get_context("spawn"))
            self.pid = self.pool.submit(os.getpid).result()
        future = self.pool.submit(function, *arguments)
        if not futures.wait([future], self.seconds).done:
            os.kill(self.pid, signal.SIGKILL)
            self.close()
            return f"it took over {self.seconds:g} s"
        if error := future.exception():
            self.close()
            return "its process died" if isinstance(error, futures.BrokenExecutor) else describe(error)
        return future.result()

    def close(self) -> None:
        if self.pool is not None:
            self.pool.shutdown()
            self.pool = None
