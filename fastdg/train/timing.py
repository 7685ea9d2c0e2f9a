"""Where a run's time goes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TypeVar

import torch

T = TypeVar("T")
PARTS = ("seconds", "waiting_for_data", "steps", "evaluation", "warming_up", "borrowed")
LONG_WAIT_SECONDS, LONG_WAIT_SHARE = 10, 0.25


class Timing:
    """`parts` has seconds. What none of them covers goes to checkpoints and to a method's work between epochs.

    `warming_up` is what a process's first run alone would pay for. `borrowed` is the work of an earlier run that this
    one used, and is no part of its `seconds`.
    """

    def __init__(self) -> None:
        self.parts = dict.fromkeys(PARTS, 0.0)
        self.started = perf_counter()

    def so_far(self) -> dict[str, float]:
        return self.parts | {"seconds": self.parts["seconds"] + perf_counter() - self.started}

    @contextmanager
    def of(self, part: str) -> Iterator[None]:
        """Time that is counted for another part meanwhile is not counted twice."""
        start, counted = perf_counter(), sum(self.parts.values())
        yield
        self.parts[part] += perf_counter() - start - (sum(self.parts.values()) - counted)

    def waiting_for(self, batches: Iterable[T], device: torch.device) -> Iterator[T]:
        """A GPU that is still at work when the next batch arrives has not waited for it."""
        done, asked = torch.cuda.Event() if device.type == "cuda" else None, perf_counter()
        for batch in batches:
            if done is None or done.query():
                self.parts["waiting_for_data"] += perf_counter() - asked
            yield batch
            if done is not None:
                done.record(torch.cuda.current_stream(device))
            asked = perf_counter()


def advice(timing: dict[str, float]) -> list[str]:
    waited = timing["waiting_for_data"]
    if waited < max(LONG_WAIT_SECONDS, LONG_WAIT_SHARE * timing["seconds"]):
        return []
    return [
        f"training waited for data for {waited:.0f} of {timing['seconds']:.0f} seconds; give it more workers, "
        "leave the image cache on, keep the data on a local disk, or store the inputs as an array"
    ]
