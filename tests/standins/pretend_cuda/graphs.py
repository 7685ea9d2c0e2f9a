"""CUDA graphs. A replay repeats the recorded operations on the same memory, with the host's values as they were."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_map_only

from . import card, ledger, randomness
from .places import HOST, place_of, share_memory, tensors_in


@contextmanager
def _bare():
    with torch._C.DisableTorchFunction(), no_dispatch(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def _harmless(tensor):
    return torch.zeros_like(tensor) if tensor.dtype == torch.int64 else tensor


class CUDAGraph:
    def __init__(self):
        self.calls, self.place, self.is_whole = [], None, False
        self.known, self.to_undo = {}, []  # storages that the capture has met; those from before it, with their bytes

    def pool(self):
        return 0, id(self)

    def replay(self):
        if not self.is_whole:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with _bare(), randomness.drawing_on(self.place):
            for function, args, kwargs, outputs in self.calls:
                results = tensors_in(function(*args, **kwargs))
                for place, output in outputs:
                    output.copy_(results[place])

    def held(self, tensor):
        """What a replay passes for this argument."""
        storage = tensor.untyped_storage()
        if id(storage) not in self.known:
            if place_of(tensor) is HOST and not tensor.ndim:
                return tensor.clone()  # A number on the host goes to a kernel by value.
            self.known[id(storage)] = storage
            self.to_undo.append((storage, storage.clone()))
        return tensor.detach()

    def run(self, function, args, kwargs):
        """Record a call. It also runs, to give its results their shapes, and that is undone when the capture ends."""
        with _bare():
            held = tree_map_only(Tensor, self.held, (args, kwargs))
        with torch._C.DisableTorchFunction(), no_dispatch():
            try:
                result = function(*args, **kwargs)
            except (IndexError, RuntimeError):  # A card reads no values now, so indices may be anything yet.
                result = function(*tree_map_only(Tensor, _harmless, args), **kwargs)
        with _bare():
            given = tensors_in(args, *kwargs.values())
            found = enumerate(tensors_in(result))
            made = [(place, one.detach()) for place, one in found if not any(share_memory(one, x) for x in given)]
            self.known |= {id(one.untyped_storage()): one.untyped_storage() for _, one in made}
        schema = getattr(function, "_schema", None)
        if schema is None or made or (schema.is_mutable and torch.Tag.inplace_view not in function.tags):
            self.calls.append((function, *held, made))
        return result


class _Recorder(TorchDispatchMode):
    """It is beneath autograd and autocast, and so sees the backward pass and the casts."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would import the compiler

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if ledger.state.on_host or function.namespace == "profiler":
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs or {})
        return ledger.state.capture.run(function, args, kwargs or {})


def launched(function, *args, **kwargs):
    """A kernel's launch, which PyTorch does not see."""
    graph = ledger.state.capture
    return function(*args, **kwargs) if graph is None else graph.run(function, args, kwargs)


@contextmanager
def on_host():
    """What the host computes during a capture happens once, and is in no graph."""
    before, ledger.state.on_host = ledger.state.on_host, ledger.state.capture is not None
    try:
        yield
    finally:
        ledger.state.on_host = before


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    ledger.wait("the start of a capture")
    cuda_graph.place = card.resolve("cuda")
    generator = torch.cuda.default_generators[cuda_graph.place.index]
    state, ledger.state.capture = generator.get_state(), cuda_graph
    _push_mode(_Recorder())  # Entering it would tell the ops that they are being traced.
    try:
        yield
        cuda_graph.is_whole = True
    finally:
        _pop_mode()
        ledger.state.capture = None
        generator.set_state(state)
        with _bare():
            for storage, before in cuda_graph.to_undo:
                storage.copy_(before)


def install():
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph, graph=graph, is_current_stream_capturing=lambda: ledger.state.capture is not None
    )
