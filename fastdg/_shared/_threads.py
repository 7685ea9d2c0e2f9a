"""What lets threads share a model."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn


class Lock:
    """A forked process finds it free, since the thread that held it is not there to release it."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.condition = threading.Condition()

    def __enter__(self) -> threading.Condition:
        self.condition.acquire()
        return self.condition

    def __exit__(self, *error: object) -> None:
        self.condition.release()


_MOVING = Lock()
_USERS = Counter[int]()  # by the module's id; they are kept out of the module, which must pickle


@contextmanager
def held(module: nn.Module, device: torch.device | None = None) -> Iterator[None]:
    """The module is on `device`, or else where it was, and no thread that asks here moves it meanwhile.

    `Module.to` replaces the weights one by one, so a thread that used or moved them too could read freed memory.
    """
    with _MOVING as changed:
        while device is not None and not _is_on(module, device):
            if _USERS[id(module)]:
                changed.wait()
            else:
                module.to(device)
                break
        _USERS[id(module)] += 1
    try:
        yield
    finally:
        with _MOVING as changed:
            _USERS[id(module)] -= 1
            if not _USERS[id(module)]:
                del _USERS[id(module)]
                changed.notify_all()


def _is_on(module: nn.Module, device: torch.device) -> bool:
    return all(tensor.device == device for tensor in chain(module.parameters(), module.buffers()))
