"""Counts the waits, launches and copies, and objects to a wait as `torch.cuda.set_sync_debug_mode` asks."""

import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from .places import first_frame_outside

state = SimpleNamespace(installed=False, sync_debug_mode=0, counting=[], capture=None, on_host=False)


class Wait(NamedTuple):
    what: str
    where: str


class Copy(NamedTuple):
    nbytes: int
    pinned: bool
    where: str


@dataclass(eq=False)
class Counts:
    waits: list[Wait] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)  # from the host to a device
    launches: Counter = field(default_factory=Counter)  # of fastdg's own kernels, by name
    programs: Counter = field(default_factory=Counter)  # of Triton's kernels, summed over their launches
    collectives: Counter = field(default_factory=Counter)


@contextmanager
def counted():
    """Gives the `Counts` of what happens within the block. Blocks may nest."""
    if not state.installed:
        raise RuntimeError("only the pretend GPU can count; run under --pretend-cuda")
    state.counting.append(counts := Counts())
    try:
        yield counts
    finally:
        state.counting.remove(counts)


def _where():
    frame = first_frame_outside((__package__, "torch."))
    return f"{Path(*Path(frame.f_code.co_filename).parts[-3:])}:{frame.f_lineno}"


def wait(what):
    for counts in state.counting:
        counts.waits.append(Wait(what, _where()))
    if state.sync_debug_mode:
        message = f"called a synchronizing CUDA operation ({what} at {_where()})"
        if state.sync_debug_mode == 2:
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)
    refuse_in_a_capture(what)


def refuse_in_a_capture(what):
    if state.capture is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what} at {_where()})")


def copy_to_device(nbytes, pinned):
    if not pinned and state.capture is not None and not state.sync_debug_mode:
        refuse_in_a_capture("a copy from memory that is not pinned")
    for counts in state.counting:
        counts.copies.append(Copy(nbytes, pinned, _where()))


def launch(name, programs=None):
    for counts in state.counting:
        counts.launches[name] += 1
        if programs is not None:
            counts.programs[name] += programs


def collective(name):
    for counts in state.counting:
        counts.collectives[name] += 1
