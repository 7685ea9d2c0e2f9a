"""A stage's steps as CUDA graphs, since launching a step's kernels one by one often takes longer than they run.

A replay repeats whatever the host decided. So a step is captured only after it ran eagerly and left Python's state as
it was (`host_state`), and is replayed only on a batch that gives the host the same answers (`recording`).
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdg._shared import _private
from fastdg._shared._numeric import widened
from fastdg.train.batches import Batch
from fastdg.train.graph import GROWTH, Graph, copy_of, form_of
from fastdg.train.host_state import HostState, Uncapturable, global_draws
from fastdg.train.method import Method, Stage
from fastdg.train.recording import RecordedBatch
from fastdg.train.step import Step, Terms, merged

WARM_UP = 3  # steps of a form, in which kernels are compiled and tried, and the optimiser makes its state
MOST_CHANGES = 3  # steps in a row that may change the host's state, as by filling a cache
MOST_GRAPHS = 12
REPAID_AFTER = 20  # replays; beyond the first `MOST_GRAPHS`, each capture must have been earned by so many
PATIENCE = 64  # eager steps more than replays. Watching them costs time too.
FED_BYTES = 8 << 20
TOLERANCES = {torch.float32: 1e-2, torch.bfloat16: 5e-2}  # of a step's change, for sums in no fixed order


def why_not_captured(method: Method) -> str | None:
    """As far as the run's settings tell."""
    settings, runtime = method.context.settings, method.context.runtime
    reasons = {
        "the run is not on a GPU": runtime.device.type != "cuda",
        "the run has several ranks": runtime.ranks.group is not None,
        "float16 needs a gradient scaler": runtime.precision == torch.float16,
        "the optimiser is your own": settings.optimizer is not None,
        "micro-batches set the generator's state": settings.micro_batch is not None,
        "the unlabelled inputs are loaded within the step": method.context.unlabelled is not None,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class CapturedSteps:
    """Takes each step, by a replay where that is safe. Once there is a `refusal`, all the rest are eager."""

    def __init__(self, stage: Stage, method: Method, step: Step, optimizers: list[Optimizer]) -> None:
        self.take_step, self.step, self.optimizers = partial(stage.take_step, step), step, optimizers
        self.runtime, self.is_scheduled = method.context.runtime, not method.context.settings.rate_is_constant
        self.roots = {"self": method, **stage.modules, "the losses": stage.losses, "the step": stage.take_step}
        self.refusal = why_not_captured(method)
        self.graphs: list[tuple[object, Graph]] = []  # with their forms, the last used first
        self.state: HostState | None = None  # that they were captured in
        self.seen: Counter[object] = Counter()
        self.captures = self.replays = self.eager = self.changes_in_a_row = 0
        self.obstacle = "too few steps had batches of one shape"
        self.is_new_epoch = True
        self.shared: tuple[Tensor, torch.cuda.Stream] | None = None  # the graphs' buffer and stream

    def begin_epoch(self) -> None:
        """Hooks and callbacks have run, and may have changed anything."""
        self.is_new_epoch = True

    def summary(self) -> dict[str, Any]:
        why_not = self.refusal or (None if self.replays else self.obstacle)
        return {"captured": not why_not, "why_not": why_not, "graphs": self.captures, "replays": self.replays}

    def __call__(self, batch: Batch) -> None:
        if self.refusal:
            return self.take_step(batch)
        try:
            form = form_of(batch), self._optimizer_settings()
            graph, answers = self._graph_for(form, batch)
            is_due = graph is None or graph.uses >= graph.next_check
            if is_due or self.is_new_epoch:
                self._look_again()
        except Uncapturable as error:
            self._give_up(str(error))
            return self.take_step(batch)
        if graph is not None and self.graphs:
            graph.uses += 1
            if is_due:
                graph.next_check *= GROWTH
                return self._compared(form, batch, graph)
            self.step.logged, self.replays = [graph.replay(batch, answers)], self.replays + 1
            return None
        del graph  # One that was dropped must be gone before the next is captured.
        if not self.eager:  # What is reserved after the warm-up is then what the step needs.
            torch.cuda.empty_cache()
        self.seen[form] += 1
        self.eager += 1
        if self.seen[form] > WARM_UP and self.captures < MOST_GRAPHS + self.replays // REPAID_AFTER:
            self._compared(form, batch, None)
        else:
            self._watched(batch)
        if not self.refusal and self.eager > PATIENCE + self.replays:
            self._give_up(self.obstacle)
        return None

    def _graph_for(self, form: object, batch: Batch) -> tuple[Graph | None, list[tuple[int, Tensor]]]:
        for place, (its_form, graph) in enumerate(self.graphs):
            if its_form == form and (answers := graph.tape.answers(batch)) is not None:
                self.graphs.insert(0, self.graphs.pop(place))
                return graph, answers
        return None, []

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _optimizer_settings(self) -> tuple[object, ...]:
        """A schedule may change more than the rate, which alone is fed to a graph."""
        if not self.is_scheduled:
            return ()
        return tuple((*group["betas"], group["eps"], group["weight_decay"]) for group in self._groups())

    def _host_state(self) -> HostState:
        hooks, own = _private.global_hooks(), [(one.state, *_private.hooks_of(one)) for one in self.optimizers]
        try:
            return HostState(self.roots | {"the global hooks": hooks, "the optimiser's state": own})
        except (RuntimeError, TypeError) as error:  # such as a sparse tensor's, or too deep a recursion
            raise Uncapturable(f"Python's state cannot be watched: {_first_line(error)}") from error

    def _look_again(self) -> None:
        state = self._host_state()
        changed, self.state = self.state and self.state.difference(state), state
        if changed and self.graphs and not self.is_new_epoch:
            reason = f"{changed} changed between steps, and some replays may have missed that"
            _warn(reason)
            raise Uncapturable(reason)
        if changed:
            self.graphs, self.obstacle = [], f"{changed} keeps changing"
        self.is_new_epoch = False

    def _watched(self, batch: Batch) -> bool:
        """Take the step eagerly. Whether it left the host as it was, so that a replay would do as much."""
        draws = global_draws()
        # A graph's rate is a float32, and a resumed run must round alike whichever of its steps are eager.
        with self._groups_with([{"lr": float(np.float32(g["lr"]))} for g in self._groups() if self.is_scheduled]):
            self.take_step(batch)
        try:
            change = self._change_since(draws)
        except Uncapturable as error:
            self._give_up(str(error))
            return False
        self.changes_in_a_row = self.changes_in_a_row + 1 if change else 0
        if change:
            self.graphs, self.obstacle = [], change
        if self.changes_in_a_row > MOST_CHANGES:
            self._give_up(self.obstacle)
        return not change

    def _change_since(self, draws: dict[str, object]) -> str | None:
        assert self.state is not None
        before, self.state = self.state, self._host_state()
        if drawn := [name for name, state in global_draws().items() if state != draws[name]]:
            return f"the step draws from {drawn[0]}"
        changed = before.difference(self.state)
        return changed and f"the step changes {changed} on the host"

    def _compared(self, form: object, batch: Batch, graph: Graph | None) -> None:
        """Take the step eagerly, and again by `graph` or a new one. The run goes on from the eager step."""
        assert self.state is not None
        device = self.runtime.device
        if not self.captures and 2 * torch.cuda.memory_reserved(device) > torch.cuda.mem_get_info(device)[0]:
            self._give_up("a graph needs memory of its own, and too little of the GPU's is free")
            return self.take_step(batch)
        live = [t for t in self.state.tensors if t.numel() and 0 not in t.stride() and not t.is_inference()]
        before, untouched = _Snapshot(live, device), copy_of(batch)  # A step may write to its batch.
        if not self._watched(batch):
            return None
        after, logged = _Snapshot(live, device), self.step.logged
        try:
            graph = graph or self._capture(form, untouched)
            if (answers := graph.tape.answers(untouched)) is None:
                raise RuntimeError("the host answered otherwise for the same batch")
            before.restore()
            terms = graph.replay(untouched, answers)
            if not after.is_reached_from(before, merged(logged), terms, TOLERANCES[self.runtime.precision]):
                raise RuntimeError("a replay differed from the eager step")
        except Exception as error:  # The eager step went well, so whatever the error, it is the capture's.
            self._give_up(_first_line(error))
            if not isinstance(error, Uncapturable):
                _warn(_first_line(error))
        finally:
            after.restore()
            self.step.logged = logged
        return None

    def _capture(self, form: object, batch: Batch) -> Graph:
        device, draws = self.runtime.device, global_draws()
        if self.shared is None or not self.graphs:  # cuBLAS keeps a stream's workspace in its first graph's pool.
            self.shared = torch.zeros(FED_BYTES, dtype=torch.uint8, device=device), torch.cuda.Stream(device)
        (buffer, stream), pool = self.shared, self.graphs[0][1].graph.pool() if self.graphs else None
        gradients = [(parameter, parameter.grad) for parameter in self.step.parameters()]
        try:
            graph = Graph(self._recorded, batch, buffer, stream, pool)
        except Exception as error:
            for parameter, gradient in gradients:
                parameter.grad = gradient
            if "synchronizing" in str(error):
                raise Uncapturable("the step waits for the GPU, as `.item()` or an `if` on a tensor does") from error
            raise
        if change := self._change_since(draws):
            raise RuntimeError(f"under capture, {change}")
        if name := graph.tape.exact_read:
            self.obstacle = f"the step needs the value of {name} on the host"
        self.graphs, self.captures = [(form, graph), *self.graphs[: MOST_GRAPHS - 1]], self.captures + 1
        return graph

    def _recorded(self, batch: RecordedBatch) -> Terms:
        # A fused optimiser computes the same either way, and only asks for this leave.
        changes: list[dict[str, Any]] = [{"capturable": True} for _ in self._groups()]
        for group, change in zip(self._groups(), changes, strict=True) if self.is_scheduled else ():
            change["lr"] = batch.tape.number(partial(_rate, group), torch.float32)
        self.step.logged = []
        with self._groups_with(changes):
            self.take_step(batch)
        return merged(self.step.logged)

    @contextmanager
    def _groups_with(self, changes: list[dict[str, Any]]) -> Iterator[None]:
        pairs = list(zip(self._groups(), changes, strict=False))
        before = [{name: group[name] for name in change} for group, change in pairs]
        for group, change in pairs:
            group.update(change)
        try:
            yield
        finally:
            for (group, _), values in zip(pairs, before, strict=True):
                group.update(values)

    def _give_up(self, reason: str) -> None:
        self.refusal, self.graphs, self.state, self.shared = reason, [], None, None


class _Snapshot:
    """Of the device's side: `live` tensors and the generator."""

    def __init__(self, live: list[Tensor], device: torch.device) -> None:
        self.live, self.device = live, device
        self.values, self.random = [tensor.detach().clone() for tensor in live], torch.cuda.get_rng_state(device)

    def restore(self) -> None:
        for tensor, value in zip(self.live, self.values, strict=True):
            tensor.data.copy_(value)
        torch.cuda.set_rng_state(self.random, self.device)

    @torch.no_grad()
    def is_reached_from(self, before: "_Snapshot", expected: Terms, terms: Terms, tolerance: float) -> bool:
        """Whether the live tensors are now as they were here, and the terms are as expected.

        Adam magnifies the noise in a gradient that should be 0, so the weights are judged together, and so is the rest.
        """
        if expected.keys() != terms.keys():
            return False
        numbers, sizes = [(terms[name], expected[name]) for name in terms], defaultdict(list)
        for now, end, start in zip(self.live, self.values, before.values, strict=True):
            if now.dim() or now.requires_grad:
                sizes[now.requires_grad].append(torch.stack([_distance(now, end), _distance(start, end)]))
            else:  # A count of steps would drown the others' changes.
                numbers.append((now, end))
        totals = [torch.stack(rows).norm(dim=0).tolist() for rows in sizes.values()]
        ours, eager = (torch.stack([number.float() for number in side]) for side in zip(*numbers, strict=True))
        numbers_agree = torch.allclose(ours, eager, tolerance / 10, 1e-5, equal_nan=True)
        return numbers_agree and all(gap <= tolerance * change for gap, change in totals)


def _distance(a: Tensor, b: Tensor) -> Tensor:
    a, b = (widened(values).nan_to_num(1e6, 1e6, -1e6) for values in (a, b))
    distance: Tensor = (a - b).norm().float()
    return distance


def _rate(group: dict[str, Any], batch: Batch) -> float:
    return float(group["lr"])


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _warn(reason: str) -> None:
    warnings.warn(f"steps are not captured in a CUDA graph, and are slower: {reason}", RuntimeWarning, stacklevel=2)
