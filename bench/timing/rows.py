"""What a benchmark row is, and the pieces from which the modules in `bench.ops` make theirs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fastdg._shared._cases import Answer, judge

OUR_TORCH = "our PyTorch path"  # the baseline that is `backend="torch"`
GRAPHED = "reduce-overhead"  # the mode of `torch.compile` that replays a CUDA graph
Side = Callable[[], Any]  # one whole call on inputs made beforehand; returns its answer


class NotRun(Exception):
    """This machine lacks something that a row or a baseline needs."""


@dataclass(frozen=True)
class Problem:
    """Inputs of one size, and the sides that race on them."""

    shape: str
    ours: Side
    baselines: Mapping[str, Side]  # "dense/eager" and "dense/compiled" are forms of "dense": the fastest one counts
    verify: Callable[[Any, Any], None]  # given our answer and a baseline's, raises if they differ
    work: tuple[float, float] | None = None  # the fewest bytes to move and operations to do, for the floor
    wrong_rows: Callable[[Any], float] | None = None  # the share of an answer's rows that are not float64's
    inexact: tuple[str, ...] = ()  # baselines that are held to no answer: their `wrong_rows` stand beside their time


@dataclass(frozen=True)
class Row:
    op: str
    device: str
    name: str
    build: Callable[[str, bool], Problem]  # from the device, and whether to shrink the inputs for a trial
    goals: Mapping[str, float | None] = field(default_factory=dict)  # baselines to time, and the speed-up to reach
    memory_goal: str | None = None  # if given, extra memory is measured too
    sweep: tuple[int, int] | None = None  # its N and D, in a row of the sweep
    min_rounds: int = 5  # more where the goal is a difference of a few per cent; with 1, a slow row is timed only once
    slow: tuple[
        str, ...
    ] = ()  # baselines that compile nothing and take many seconds: the checked call is the timed one

    @property
    def id(self) -> str:
        return f"{self.op}-{self.device}-{self.name}".replace(" ", "_")

    def sides(self, problem: Problem) -> dict[str, Side]:
        wanted = {name: side for name, side in problem.baselines.items() if name.split("/")[0] in self.goals}
        return {"fastdg": problem.ours, **wanted}


def peer(module: str) -> Any:
    """Another library, to be run as itself."""
    try:
        return import_module(module)
    except (ImportError, RuntimeError) as error:
        raise NotRun(f"{module} does not import") from error


def with_backward(loss: Callable[..., Tensor], features: Tensor, *others: Any) -> Side:
    """A side that runs a loss forward and backward."""
    leaf = features.detach().requires_grad_()

    def side() -> Answer:
        value = loss(leaf, *others)
        return value.detach(), torch.autograd.grad(value, leaf)[0]

    return side


def forms(name: str, loss: Callable[..., Tensor], features: Tensor, *others: Any) -> dict[str, Side]:
    """A formula as it stands, compiled, and on a GPU compiled into a CUDA graph."""

    def compiled(mode: str | None) -> Side:
        return with_backward(torch.compile(loss, fullgraph=True, dynamic=False, mode=mode), features, *others)

    sides = {f"{name}/eager": with_backward(loss, features, *others), f"{name}/compiled": compiled(None)}
    if features.is_cuda:
        sides[f"{name}/{GRAPHED}"] = partial(_as_new_step, compiled(GRAPHED))
    return sides


def _as_new_step(side: Side) -> Any:
    torch.compiler.cudagraph_mark_step_begin()
    return side()


def cannot_run(reason: str) -> Side:
    def side() -> None:
        raise NotRun(reason)

    return side


def same_loss(ours: Answer, theirs: Answer) -> None:
    # A bfloat16 baseline rounds logits of up to 1 / tau to eight bits.
    rounded = ours[1] is not None and ours[1].dtype == torch.bfloat16
    status, detail = judge(ours, theirs, 1e-2, 5e-2) if rounded else judge(ours, theirs)
    if status != "ok":
        raise AssertionError(detail)
