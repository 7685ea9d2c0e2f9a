"""A featurizer's training passes under `torch.compile`, where that is asked for or repays its wait."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fastdg._shared import _private, _random
from fastdg._shared._digest import digest
from fastdg._shared._private import tree_leaves, tree_map_only
from fastdg.models.speed import called_through
from fastdg.models.tally import Tally

# From ResNet-50 on an H100. A pass of 96 images makes 175 tensors with 3.6e9 values, and 31 s of compiling take 13 ms
# off its step.
SECONDS_SAVED_PER_VALUE = 3.6e-12
SECONDS_TO_START, SECONDS_PER_TENSOR = 10, 0.12
REPAID = 2  # times over
MOST_GRAPHS = 32  # of one architecture, over all the runs of a process
MOST_DRY_RUNS = 32  # in a stage; by then every size that varies is symbolic
COMPILED = "yes"

_suspended = ContextVar("compiling is suspended", default=False)


@contextmanager
def uncompiled() -> Iterator[None]:
    """For forward passes that will be differentiated twice, which compiled code cannot be."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def repays(one_pass: Tally, steps: int) -> bool:
    """Compiling saves trips to memory. What it saves in launches is not counted, since a CUDA graph saves that too."""
    wait = SECONDS_TO_START + SECONDS_PER_TENSOR * one_pass.tensors
    return steps * one_pass.values * SECONDS_SAVED_PER_VALUE >= REPAID * wait


class Compiled:
    """One stage's use of the compiler. One graph serves all batch sizes above 1.

    Unless it is `asked` for, the first pass runs as it is and decides. With a `refusal` nothing is compiled.
    """

    def __init__(self, module: nn.Module, device: torch.device, asked: bool, refusal: str | None = None) -> None:
        self.module, self.device, self.parts = module, device, list(module.modules())
        self.wanted, self.refusal, self.steps = asked, refusal, 0
        self.fast: Callable[..., Any] | None = None
        self.hooks, self.tried = self._count_hooks(), set[tuple[Any, ...]]()
        # A rank that made a dry run alone would wait for the others' statistics.
        self.tries_first = not any(isinstance(part, nn.SyncBatchNorm) for part in self.parts)

    @property
    def outcome(self) -> str:
        if self.refusal is not None:
            return f"no: {self.refusal}"
        return COMPILED if self.fast else "no: the method made no plain training pass through the featurizer"

    def in_use(self, steps: int) -> AbstractContextManager[None]:
        """`steps` are those that the stage has left."""
        self.steps = steps
        return called_through(self.module, self._call if self.refusal is None else None)

    def _call(self, *inputs: Any, **options: Any) -> Any:
        # Compiled code would ignore a hook that was added since, such as the one that mixes at a layer.
        if self.refusal or options or _suspended.get() or not self.module.training or self._count_hooks() != self.hooks:
            return _private.plain_call(self.module, *inputs, **options)
        if not self.wanted:
            return self._deciding(inputs)
        try:
            kind = self._kind_of(inputs)
            if self.tries_first and kind not in self.tried and len(self.tried) < MOST_DRY_RUNS:
                self._dry_run(inputs)
                self.tried.add(kind)
            return self._compiled(inputs)
        except Exception as error:  # The compiler's errors have no common class.
            first_line = str(error).strip().partition("\n")[0]
            failure = f"torch.compile failed ({type(error).__name__}: {first_line})"
        outputs = _private.plain_call(self.module, *inputs)  # If the fault is the model's own, this raises it.
        self._give_up(failure)
        warnings.warn(f"{failure}, so training goes on uncompiled", RuntimeWarning, stacklevel=2)
        return outputs

    def _deciding(self, inputs: tuple[Any, ...]) -> Any:
        with Tally() as tally:
            outputs = _private.plain_call(self.module, *inputs)
        self.wanted = repays(tally, self.steps)
        if not self.wanted:
            self._give_up("the planned steps would not repay it")
        return outputs

    def _give_up(self, reason: str) -> None:
        """The module is at once as later epochs will find it, so a step that is captured now stays good."""
        self.refusal = reason
        if getattr(self.module, _private.OWN_CALL) == self._call:
            setattr(self.module, _private.OWN_CALL, None)

    def _compiled(self, inputs: tuple[Any, ...]) -> Any:
        if self.fast is None:
            self.fast = torch.compile(_entry_for(digest(repr(self.module))))
        for x in tree_leaves(inputs):
            if isinstance(x, Tensor) and x.dim():
                _private.mark_dynamic(x, 0)
        with _private.at_most_graphs(MOST_GRAPHS), _private.allowing_retain_graph():
            return self.fast(self.module, *inputs)

    def _dry_run(self, inputs: tuple[Any, ...]) -> None:
        """A pass there and back that leaves no trace. Within a step, a failed backward pass would end the run."""
        buffers, random = [(buffer, buffer.clone()) for buffer in self.module.buffers()], _random.capture(self.device)
        copies = tree_map_only(Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), inputs)
        try:
            if outputs := _needing_gradients(self._compiled(copies)):
                sources = _needing_gradients([copies, list(self.module.parameters())])
                with torch.autocast(self.device.type, enabled=False), _private.allowing_retain_graph():
                    torch.autograd.grad(outputs, sources, [torch.zeros_like(x) for x in outputs], allow_unused=True)
        finally:
            for buffer, before in buffers:
                buffer.data.copy_(before)
            _random.restore(random, self.device)

    def _kind_of(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """What may make the compiler start again."""
        tensors = [(x.shape, x.dtype, x.requires_grad) for x in tree_leaves(inputs) if isinstance(x, Tensor)]
        modes = [part.training for part in self.parts]
        return torch.is_grad_enabled(), torch.is_autocast_enabled(self.device.type), *tensors, *modes

    def _count_hooks(self) -> int:
        return sum(len(hooks) for part in self.parts for hooks in _private.hooks_of(part))


def _needing_gradients(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.requires_grad]


@cache
def _entry_for(architecture: str) -> Callable[..., Any]:
    """Dynamo keeps graphs, and counts them against its limit, by code object. So each architecture has its own.

    It is a function of ours, as PyTorch 2.11 starts no graph in its own code, such as a bare `nn.Sequential`.
    """
    return FunctionType(_private.plain_call.__code__.replace(co_name=f"featurizer_{architecture}"), globals())
