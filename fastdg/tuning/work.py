"""The pieces of work that an executor is given. Each is called with its process's `Tasks`."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from fastdg import identity, migrations
from fastdg._shared._digest import digest, plain
from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset
from fastdg.encoding.kinds import Encoded
from fastdg.experiment import Experiment
from fastdg.experiment.job import Job, prepare
from fastdg.experiment.recipes import LARGE
from fastdg.learners import LEARNERS, Network
from fastdg.learners.folds import FORWARD, HELD_OUT
from fastdg.learners.network import Fold
from fastdg.learners.pooling import Pool, centre_of, outputs_of
from fastdg.models.small import BUILT_IN
from fastdg.objectives import merit
from fastdg.train.evaluation import Observed
from fastdg.tuning import rules
from fastdg.tuning.answers import has_answers, write_answers
from fastdg.tuning.records import fold_record
from fastdg.tuning.spaces import LINEAR
from fastdg.tuning.tasks import Folds, Tasks

STOPPED, OUT_OF_TIME = "stopped early", "out of time"
REFUSED, DIVERGED, OUT_OF_MEMORY, KILLED = "refused", "diverged", "out of memory", "killed"
SUPERSEDED = "superseded"  # the folder of runs that a larger budget has bettered, or whose Python has changed

Outcome = dict[str, Any]  # `status`, `reason`, `folds` and `seconds`


class _StopError(Exception):
    """Its arguments are a status and the reason."""


def outcome(status: str, reason: str | None = None, folds: Sequence[Any] = (), seconds: float = 0.0) -> Outcome:
    return {"status": status, "reason": reason, "folds": list(folds), "seconds": seconds}


def is_small(model: Any) -> bool:
    """Whether what trains is one of the built-in networks, which gain little from a second thread."""
    return bool(model.freeze_backbone or model.backbone in (None, *BUILT_IN))


@contextmanager
def _threads(task: Encoded, images_too: bool = True) -> Iterator[None]:
    """Rounding depends on the number of threads. A small network takes one, however many jobs share the cores."""
    before = torch.get_num_threads()
    if is_small(task.model) and (images_too or len(task.encoder.shape) < 3):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Outline:
    """What planning needs to know of some experiments on the same data."""

    resolved: dict[str, Experiment]
    identities: dict[str, str]  # a digest of each one's
    refused: dict[str, str]  # why each of the others cannot run
    domains: list[Any]  # to train on
    objective: str
    data: identity.Identity
    crcs: identity.Identity  # of the data, for a folder that an older release began
    notes: list[str]
    rows: int  # to train on
    width: int  # of an encoded sample; 0 for tokens and graphs
    has_answers: bool  # whether held-out outputs are few enough to keep

    def for_seed(self, seed: int) -> "Outline":
        resolved = {name: one.updated(training={"seed": seed}) for name, one in self.resolved.items()}
        return replace(self, resolved=resolved)


def survey(
    tasks: Tasks, variants: Mapping[str, Experiment], with_test: bool = True, with_crcs: bool = False
) -> Outline:
    """Reads the data, which fills the caches, and trains nothing. A mistake that is not one variant's own raises."""
    resolved, identities, refused, notes = {}, {}, {}, list[str]()
    first = tasks(next(iter(variants.values())), with_test)
    for name, experiment in variants.items():
        task = tasks(experiment, with_test) if name != LINEAR else None  # Only the baseline's encoder may refuse.
        try:
            with closing(prepare(experiment, task or tasks(experiment, with_test))) as job:
                resolved[name], identities[name] = (
                    Experiment(**vars(job.experiment)),
                    digest(migrations.as_keyed(job.run.chosen), job.run.digests),
                )
                notes += job.notes if name != LINEAR or len(variants) == 1 else []
            del job
        except InputError as error:
            refused[name] = str(error)
    if not resolved:
        raise InputError(next(iter(refused.values())))
    data = {name: value for name, value in first.digests.items() if " data's " in name}
    crcs = (
        migrations.plan_fingerprint(first, first.model.freeze_backbone or not first.encoder.shape) if with_crcs else {}
    )
    about = first.train.present_domains(), first.train.objective
    sizes = len(first.train), math.prod(first.encoder.shape or [0])
    return Outline(
        resolved, identities, refused, *about, data, crcs, list(dict.fromkeys(notes)), *sizes, has_answers(first)
    )


@dataclass(frozen=True)
class Try:
    """One trial: its folds in turn, for as long as it stays above the `cutoffs`."""

    experiment: Experiment
    rule: str
    metric: str  # A fold's own labels might call for another.
    with_test: bool
    cutoffs: Sequence[float] = ()
    halfway_cutoff: float = -math.inf
    deadline: float = math.inf  # as `time.time()` counts
    by_loss: bool = False  # whether the cutoffs are
    most_rows: int | None = None  # that a fold trains on
    answers: Path | None = None  # the file for its held-out outputs, which is all that it writes

    def __call__(self, tasks: Tasks) -> Outcome:
        if time.time() > self.deadline:
            return outcome(OUT_OF_TIME)
        return self.on(tasks(self.experiment, self.with_test), tasks)

    def on(self, task: Encoded, tasks: Tasks | None = None) -> Outcome:
        status, reason, folds, started = rules.COMPLETE, None, list[dict[str, Any]](), time.monotonic()
        try:
            with _threads(task):
                parts = (tasks or Tasks()).folds(task, self.rule, self.most_rows, always_held=bool(self.answers))
                self._run(task, parts, folds)
        except _StopError as stop:
            status, reason = stop.args
        except Exception as error:
            if (failure := _failure(error)) is None:
                raise
            status, reason = failure, str(error) or type(error).__name__
        if status == REFUSED and self.rule in (HELD_OUT, FORWARD) and not folds:
            reason = f"{reason}, once a training domain is held out (--selection in-domain holds out none)"
        return outcome(status, reason, folds, time.monotonic() - started)

    def _run(self, task: Encoded, parts: Folds, folds: list[dict[str, Any]]) -> None:
        metric, answers, started = self.metric, [], time.monotonic()
        runs = (self._fold(part, scored) for part, scored in parts)
        with closing(LEARNERS[self.experiment.model.learner].rehearsed(runs)) as trained:
            for number in count():
                if (fold := next(trained, None)) is None:
                    break
                seen, record = self._scored(task, *fold, number)
                del fold  # The next model is built before this one is dropped.
                answers.append(seen)
                folds.append(record | {"seconds": time.monotonic() - started})
                started, so_far = time.monotonic(), {"folds": folds}
                ranked, name = (rules.by_loss(so_far), rules.BY_LOSS) if self.by_loss else (so_far, metric)
                if number < len(self.cutoffs) and merit(name, rules.score(ranked, name)) < self.cutoffs[number]:
                    raise _StopError(STOPPED, f"behind the earlier trials after {number + 1} fold(s)")
        if rules.score({"folds": folds}, metric) is None:
            raise _StopError(REFUSED, f"no fold's data can support {metric}; select another")
        if self.answers:
            write_answers(self.answers, answers)

    def _fold(self, part: Encoded, scored: DomainDataset | None) -> Fold:
        run = prepare(self.experiment.updated(training={"tensorboard": False, "select": self.metric}), part).run
        half = math.ceil(run.settings.epochs / 2)
        run.callbacks.append(self._watcher(half if half < run.settings.epochs else 0))
        run.watch = self._check_time
        return run, scored

    def _scored(
        self, task: Encoded, run: Network, scored: DomainDataset | None, number: int
    ) -> tuple[Observed, dict[str, Any]]:
        seen, metric, losses = run.observe(scored), self.metric, None
        if not math.isfinite(seen.loss):
            raise FloatingPointError("the model's outputs are NaN or infinite")
        if has_answers(task):
            pool = Pool(outputs_of(seen)[None].double(), seen.data, centre_of(task.train))
            losses = pool.losses(pool.joined(pool.weights()))
        curve = [record[f"val_{metric}"] for record in run.history if f"val_{metric}" in record]
        halfway = max(curve[: math.ceil(run.settings.epochs / 2)], key=lambda value: merit(metric, value), default=None)
        assert run.best is not None
        extra = {"best_epoch": run.best["epoch"], "halfway": halfway, "trained_on": len(run.data), "learnt": run.learnt}
        return seen, fold_record(seen, metric, number, losses) | extra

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


def _failure(error: Exception) -> str | None:
    """The status, if it is one that some settings can bring about."""
    if isinstance(error, InputError):
        return REFUSED
    if isinstance(error, FloatingPointError | torch.linalg.LinAlgError):
        return DIVERGED
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return OUT_OF_MEMORY if on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError) else None


def train(
    tasks: Tasks, experiment: Experiment, folder: Path, superseded: Path, tuned: bool, held_out: Observed | None = None
) -> dict[str, Any]:
    """An ordinary run, continued if it was begun. Gives its `results` or the `reason` that ended it, and `notes`.

    Another run that is in the way is moved to `superseded`. One that is `tuned` rounds as its trials did.
    """
    task = tasks(experiment)
    threads = nullcontext() if held_out and len(task.train) > LARGE else _threads(task, images_too=tuned)
    with threads, closing(prepare(experiment, task)) as job:
        job.run.held_out = held_out
        try:
            if results := job.finished_in(folder):
                return {"results": results}
        except identity.OtherRunError:
            superseded.mkdir(parents=True, exist_ok=True)
            folder.rename(next(path for n in count(1) if not (path := superseded / f"run-{n}").exists()))
        job.run.open(folder, resume=True)
        try:
            return {"results": plain(job.finish()), "notes": job.notes}
        except Exception as error:
            if not _failure(error) and not isinstance(error, OSError):
                raise
            return {"reason": str(error) or type(error).__name__, "notes": job.notes}


def finished(tasks: Tasks, runs: Mapping[Path, Experiment]) -> dict[Path, dict[str, Any] | None]:
    """The results of each run that has nothing left to train. One that cannot run, or was run otherwise, raises."""
    results = {}
    for folder, experiment in runs.items():
        with closing(prepare(experiment, tasks(experiment))) as job:
            results[folder] = _finished_in(job, folder)
    return results


def _finished_in(job: Job, folder: Path) -> dict[str, Any] | None:
    try:
        return job.finished_in(folder)
    except InputError as error:
        if isinstance(error, identity.OtherRunError) and error.only_in_code:
            return None
        raise InputError(f"{folder} was run before, and {error}; choose another --out") from error


def score(tasks: Tasks, experiment: Experiment) -> Outcome:
    """A run's scores on its validation and test data, as its results would have them. It writes nothing."""
    task, started = tasks(experiment), time.monotonic()
    try:
        with _threads(task), closing(prepare(experiment, task)) as job:
            job.run.train()
            parts, observe = {"val": job.run.val, "test": job.task.test}, job.run.selection.observe
            splits = {name: observe(job.run.model, part, True).scores() for name, part in parts.items() if part}
    except Exception as error:
        if (failure := _failure(error)) is None:
            raise
        return outcome(failure, str(error) or type(error).__name__)
    pooled = {name: {k: v for k, v in scores.items() if k != "domains"} for name, scores in splits.items()}
    return outcome(rules.COMPLETE, seconds=time.monotonic() - started + job.run.timing.parts["borrowed"]) | {
        "splits": pooled
    }
