"""When to write a checkpoint within an epoch: after some minutes, or on SIGTERM, which also ends the run."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.distributed as dist

from fastdg.data.ranks import Ranks


class Terminated(SystemExit):
    """Its exit status is the one that the signal itself would have given."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class Alarm:
    """The ranks agree through a group on their hosts, so asking never waits for a GPU."""

    def __init__(self) -> None:
        self.saved_at, self.signalled = time.monotonic(), False
        self.group: dist.ProcessGroup | None = None

    @contextmanager
    def listening(self, ranks: Ranks) -> Iterator[None]:
        """A handler of the user's own is left alone, and a thread can have none."""
        self.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo")) if ranks.world > 1 else None
        is_main = threading.current_thread() is threading.main_thread()
        ours = is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if ours:
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self.group is not None:
            dist.destroy_process_group(self.group)

    def ask(self, minutes: float) -> tuple[bool, bool]:
        """Whether a checkpoint is due, and whether any rank was signalled. Every rank calls it once a step."""
        due, signalled = time.monotonic() >= self.saved_at + 60 * minutes, self.signalled
        if self.group is not None:
            dist.all_reduce(answers := torch.tensor([due, signalled], dtype=torch.int32), group=self.group)
            due, signalled = map(bool, answers.tolist())
        return due, signalled
