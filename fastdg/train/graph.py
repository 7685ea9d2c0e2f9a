"""One step as a CUDA graph, with the buffers that it reads and writes."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastdg.data.transfer import map_tensors, tensors_in
from fastdg.train.batches import Batch
from fastdg.train.host_state import Uncapturable
from fastdg.train.recording import RecordedBatch, Tape
from fastdg.train.step import Terms

ON_THE_DEVICE = ("x", "labels", "domains", "extras", "companions")  # of a batch's fields
GROWTH = 4  # of the intervals between a graph's comparisons with the eager step


def _parts(batch: Batch) -> list[Any]:
    return [batch.x, batch.labels, batch.domains, *batch.extras.values(), batch.companions]


def inputs_of(batch: Batch) -> list[Tensor]:
    return [tensor for part in _parts(batch) if part is not None for tensor in tensors_in(part)]


def form_of(batch: Batch) -> tuple[object, ...]:
    """Batches of one form fit the same buffers."""

    def of_tensor(tensor: Tensor) -> object:
        if not tensor.is_cuda or tensor.layout != torch.strided or tensor.requires_grad:
            raise Uncapturable("a batch holds a tensor that is on the host, is sparse or takes a gradient")
        return tensor.shape, tensor.stride(), tensor.dtype

    def of_other(value: object) -> object:
        if not isinstance(value, int | float | str | None):
            raise Uncapturable(f"a batch holds a {type(value).__name__}, which has no place in a graph's buffers")
        return value

    def of(part: Any) -> object:
        if part is None or isinstance(part, Tensor):
            return part if part is None else of_tensor(part)
        return repr(map_tensors(of_tensor, part, of_other))

    return *map(of, _parts(batch)), *batch.extras, *batch.counts


def copy_of(batch: Batch) -> Batch:
    return replace(batch, **{name: map_tensors(torch.clone, getattr(batch, name)) for name in ON_THE_DEVICE})


class Graph:
    """Capturing runs nothing. `step` takes the step on a recorded batch, and gives its terms.

    Graphs may share a `buffer` and a `pool`, since nothing in them has to outlast a replay.
    """

    def __init__(
        self, step: Callable[[RecordedBatch], Terms], batch: Batch, buffer: Tensor, stream: Any, pool: Any
    ) -> None:
        batch = copy_of(batch)
        self.inputs, self.tape, self.graph = inputs_of(batch), Tape(batch, buffer), torch.cuda.CUDAGraph()
        self.uses, self.next_check = 0, GROWTH
        with torch.cuda.device(buffer.device), _capturing(self.graph, stream, pool):
            terms = step(RecordedBatch.of(batch, self.tape))
            self.names, self.terms = list(terms), torch.stack([term.float() for term in terms.values()] or [buffer[0]])

    def replay(self, batch: Batch, answers: list[tuple[int, Tensor]]) -> Terms:
        for buffer, tensor in zip(self.inputs, inputs_of(batch), strict=True):
            buffer.copy_(tensor)
        self.tape.send(answers)
        self.graph.replay()
        return dict(zip(self.names, self.terms.clone().unbind(), strict=False))  # The next replay overwrites them.


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, stream: Any, pool: Any) -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()  # Freeing another graph meanwhile would break the capture.
    try:
        with _on_stream(graph, stream, pool), _refusing_waits():
            yield
    except Exception:
        # A capture that breaks leaves the generator expecting a capture, until one ends well.
        with suppress(RuntimeError), _on_stream(torch.cuda.CUDAGraph(), stream, None):
            torch.zeros(1, device="cuda")
        raise
    finally:
        if collects:
            gc.enable()


@contextmanager
def _on_stream(graph: torch.cuda.CUDAGraph, stream: Any, pool: Any) -> Iterator[None]:
    with (
        torch.cuda.stream(torch.cuda.current_stream()),  # A capture that breaks does not put the stream back.
        torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
    ):
        yield


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """PyTorch then raises before CUDA sees the wait, and the capture can still end in order."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
