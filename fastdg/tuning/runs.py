"""Whole runs, as pieces of work that an executor calls with its process's `Tasks`."""

import time
from collections.abc import Mapping
from contextlib import closing, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

from fastdg import identity
from fastdg._shared._digest import plain
from fastdg._shared._errors import InputError
from fastdg.experiment import Experiment
from fastdg.experiment.job import prepare
from fastdg.experiment.recipes import LARGE
from fastdg.outputs import RESULTS
from fastdg.train.checkpoint import RunFolder, has_checkpoint
from fastdg.train.evaluation import Observed
from fastdg.tuning import rules
from fastdg.tuning.tasks import Tasks
from fastdg.tuning.trials import Outcome, ending_of, outcome, threads_for

SUPERSEDED = "superseded"  # the folder of runs that a larger budget has bettered, or whose Python has changed


def train(
    tasks: Tasks,
    experiment: Experiment,
    folder: Path,
    superseded: Path,
    tuned: bool,
    held_out: Observed | None = None,
    keep_checkpoint: bool = True,
) -> dict[str, Any]:
    """An ordinary run, continued if it was begun. Gives its `results` or the `reason` that ended it, and `notes`.

    Another run that is in the way is moved to `superseded`. One that is `tuned` rounds as its trials did.
    """
    task = tasks(experiment)
    threads = nullcontext() if held_out and len(task.train) > LARGE else threads_for(task, images_too=tuned)
    with threads, closing(prepare(experiment, task).sharing()) as job:
        job.held_out = held_out
        try:
            if results := job.finished_in(folder):
                return {"results": results}
            if is_in_the_way := (folder / RESULTS).exists() and not has_checkpoint(folder):
                job.notes.append("finished runs that kept no checkpoint cannot go on, so they are trained anew")
        except identity.OtherRunError:
            is_in_the_way = True
        if is_in_the_way:
            superseded.mkdir(parents=True, exist_ok=True)
            folder.rename(next(path for n in count(1) if not (path := superseded / f"run-{n}").exists()))
        job.open(folder, resume=True)
        assert job.folder is not None
        try:
            job.folder.write(lambda own: own.plan_checkpoint(keep_checkpoint))
            results = job.finish()
            job.folder.write(RunFolder.drop_passing_checkpoint)
            return {"results": plain(results), "notes": job.notes}
        except Exception as error:
            return {"reason": str(error) if isinstance(error, OSError) else ending_of(error)[1], "notes": job.notes}


def finished(tasks: Tasks, runs: Mapping[Path, Experiment]) -> dict[Path, dict[str, Any] | None]:
    """The results of each run that has nothing left to train. One that cannot run, or was run otherwise, raises."""
    results = {}
    for folder, experiment in runs.items():
        with closing(prepare(experiment, tasks(experiment))) as job:
            try:
                results[folder] = job.finished_in(folder)
            except InputError as error:
                if not (isinstance(error, identity.OtherRunError) and error.only_in_code):
                    raise InputError(f"{folder} was run before, and {error}; choose another --out") from error
    return results


def score(tasks: Tasks, experiment: Experiment) -> Outcome:
    """A run's scores on its validation and test data, as its results would have them. It writes nothing."""
    task, started = tasks(experiment), time.monotonic()
    try:
        with threads_for(task), closing(prepare(experiment, task).sharing()) as job:
            job.learner.train()
            parts = {"val": job.run.val, "test": job.task.test}
            splits = {name: job.observe(part).scores() for name, part in parts.items() if part}
    except Exception as error:
        return outcome(*ending_of(error))
    pooled = {name: {k: v for k, v in scores.items() if k != "domains"} for name, scores in splits.items()}
    seconds = time.monotonic() - started + job.run.timing.parts["borrowed"]
    return outcome(rules.COMPLETE, seconds=seconds) | {"splits": pooled}
