"""One trial of a search, as a piece of work that an executor calls with its process's `Tasks`."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastdg._shared._errors import InputError
from fastdg.encoding.kinds import Encoded
from fastdg.experiment import Experiment
from fastdg.experiment.job import prepare
from fastdg.learners import LEARNERS, Learner
from fastdg.learners.answers import FoldAnswers, gathered, held_out_answers
from fastdg.learners.calibration import class_offsets
from fastdg.learners.folds import FORWARD, HELD_OUT, Folds
from fastdg.models.small import BUILT_IN
from fastdg.objectives import merit
from fastdg.tuning import rules
from fastdg.tuning.answers import fold_record, has_answers, scored_folds, write_answers
from fastdg.tuning.tasks import Tasks

STOPPED, OUT_OF_TIME = "stopped early", "out of time"
REFUSED, DIVERGED, OUT_OF_MEMORY, KILLED = "refused", "diverged", "out of memory", "killed"

Outcome = dict[str, Any]  # `status`, `reason`, `folds` and `seconds`


class _StopError(Exception):
    """Its arguments are a status and the reason."""


def outcome(status: str, reason: str | None = None, folds: Sequence[Any] = (), seconds: float = 0.0) -> Outcome:
    return {"status": status, "reason": reason, "folds": list(folds), "seconds": seconds}


def is_small(model: Any) -> bool:
    """Whether what trains is one of the built-in networks, which gain little from a second thread."""
    return bool(model.freeze_backbone or model.backbone in (None, *BUILT_IN))


@contextmanager
def threads_for(task: Encoded, images_too: bool = True) -> Iterator[None]:
    """Rounding depends on the number of threads. A small network takes one, however many jobs share the cores."""
    before = torch.get_num_threads()
    if is_small(task.model) and (images_too or len(task.encoder.shape) < 3):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class TrialWork:
    """One trial: its folds in turn, for as long as it stays above the `cutoffs`."""

    experiment: Experiment
    rule: str
    metric: str  # A fold's own labels might call for another.
    with_test: bool = False
    cutoffs: Sequence[float] = ()
    halfway_cutoff: float = -math.inf
    deadline: float = math.inf  # as `time.time()` counts
    ranked_by: str = rules.BY_LOSS  # the metric of the cutoffs
    most_rows: int | None = None  # that a fold trains on
    answers: Path | None = None  # the file for its held-out outputs, which is all that it writes

    def __call__(self, tasks: Tasks) -> Outcome:
        if time.time() > self.deadline:
            return outcome(OUT_OF_TIME)
        return self.on(tasks(self.experiment, self.with_test), tasks)

    def on(self, task: Encoded, tasks: Tasks | None = None) -> Outcome:
        folds: list[dict[str, Any]] = []
        status, reason, started = rules.COMPLETE, None, time.monotonic()
        try:
            with threads_for(task):
                parts = (tasks or Tasks()).folds(task, self.rule, self.most_rows, always_held=bool(self.answers))
                self._run(task, parts, folds)
        except Exception as error:
            status, reason = ending_of(error)
        if status == REFUSED and self.rule in (HELD_OUT, FORWARD) and not folds:
            reason = f"{reason}, once a training domain is held out (--selection in-domain holds out none)"
        return outcome(status, reason, folds, time.monotonic() - started)

    def _run(self, task: Encoded, parts: Folds, folds: list[dict[str, Any]]) -> None:
        metric, answers, started = self.metric, list[FoldAnswers](), time.monotonic()
        with closing(held_out_answers(LEARNERS[self.experiment.model.learner], self._learner, parts)) as each:
            for learner, fold in each:
                number, record = len(answers), self._scored(task, fold, len(answers)) | self._of_training(learner)
                del learner  # The next model is built before this one would be dropped.
                answers.append(fold)
                folds.append(record | {"seconds": time.monotonic() - started})
                started, so_far = time.monotonic(), {"folds": folds}
                if number < len(self.cutoffs) and rules.merit_of(so_far, self.ranked_by) < self.cutoffs[number]:
                    raise _StopError(STOPPED, f"behind the earlier trials after {number + 1} fold(s)")
        if rules.score({"folds": folds}, metric) is None:
            raise _StopError(REFUSED, f"no fold's data can support {metric}; select another")
        if self.answers:  # From here on, a trial has only the score of its calibrated answers.
            held, learnt = gathered(task, answers)
            for record, final in zip(folds, scored_folds(task, self.experiment, held, metric)[0], strict=True):
                record |= final | {"learnt": learnt, **{key: record[key] for key in ("loss", "loss_resamples")}}
            write_answers(self.answers, held)

    def _learner(self, part: Encoded) -> Learner:
        experiment = self.experiment.updated(training={"tensorboard": False, "select": self.metric})
        learner = prepare(experiment, part).sharing().learner
        learner.watch, epochs = self._check_time, learner.run.settings.epochs
        if learner.trainer is not None:
            learner.trainer.callbacks.append(self._watcher(math.ceil(epochs / 2) if epochs > 1 else 0))
        return learner

    def _scored(self, task: Encoded, fold: FoldAnswers, number: int) -> dict[str, Any]:
        """Its loss is after a calibration of its own, so that a trial can be stopped before its other folds."""
        if not has_answers(task) or not torch.isin(fold.seen.data.positions, task.train.positions).all():
            return fold_record(fold.seen, self.metric, number)
        held = gathered(task, [fold])[0]
        outputs = held.joined(held.weights())
        seen = held.observed(outputs, class_offsets(task.train, self.metric)) if self.answers else fold.seen
        return fold_record(seen, self.metric, number, held.losses(outputs), resampled=not self.answers)

    def _of_training(self, learner: Learner) -> dict[str, Any]:
        record = {"best_epoch": None, "halfway": None, "trained_on": len(learner.run.data), "learnt": learner.learnt}
        if (trainer := learner.trainer) is None or trainer.best is None:
            return record
        key, half = f"val_{self.metric}", math.ceil(learner.run.settings.epochs / 2)
        curve = [epoch[key] for epoch in trainer.history if key in epoch][:half]
        return record | {
            "best_epoch": trainer.best["epoch"],
            "halfway": max(curve, key=partial(merit, self.metric), default=None),
        }

    def _check_time(self) -> None:
        if time.time() > self.deadline:
            raise _StopError(OUT_OF_TIME, None)

    def _watcher(self, half: int) -> Any:
        curve = []

        def watch(record: dict[str, Any]) -> None:
            self._check_time()
            if f"val_{self.metric}" in record:
                curve.append(merit(self.metric, record[f"val_{self.metric}"]))
                if len(curve) == half and max(curve) < self.halfway_cutoff:
                    raise _StopError(STOPPED, f"well below the median trial after {len(curve)} epoch(s)")

        return watch


def ending_of(error: Exception) -> tuple[str, Any]:
    """The status and its reason. An error that no settings can bring about is a bug, and is raised again."""
    reason = str(error) or type(error).__name__
    if isinstance(error, _StopError):
        return error.args[0], error.args[1]
    if isinstance(error, InputError):
        return REFUSED, reason
    if isinstance(error, FloatingPointError | torch.linalg.LinAlgError):
        return DIVERGED, reason
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    if on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError):
        return OUT_OF_MEMORY, reason
    raise error
