"""What runs under `search` and `compare`: their folder, their executor, and the journal of finished trials.

A plan is a generator that yields lists of requests, and is sent their answers. Planning is deterministic, so continuing
is planning again from the start, and finding most answers in the journal.
"""

import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastdg import identity, migrations
from fastdg._shared._digest import plain
from fastdg._shared._errors import InputError
from fastdg.experiment import Experiment
from fastdg.outputs import PLAN, TRIALS, OutputFolder, parsed, read_json, require_free
from fastdg.tuning.executors import Work, WorkerDiedError, executor_for
from fastdg.tuning.outlines import Outline, survey
from fastdg.tuning.trials import KILLED, OUT_OF_TIME, Outcome, outcome


@dataclass(frozen=True)
class WorkItem:
    work: Work[Outcome]
    key: str | None = None  # under which the journal keeps its answer
    old_key: str | None = None  # under which an older release did
    cost: float = 0.0  # The dearest start first, so that a round's last are short.
    done: Callable[[Outcome], object] = lambda answer: None  # not for one that the journal had


Plan = Generator[list[WorkItem], list[Outcome], Any]


@dataclass
class _Waiting:
    plan: Plan
    requests: list[WorkItem]
    answers: dict[int, Outcome]


class Scheduler:
    """It writes nothing until `claim`, so all that can be refused comes before that.

    `agreed` is the folder's plan.json: the settings and the data to which every later sitting is held.
    """

    def __init__(self, path: Path, job: str, jobs: int | None, slurm: Mapping[str, Any] | None) -> None:
        require_free(path, job)
        self.path, self.job = path, job
        self.agreed: dict[str, Any] = migrations.plan(stored) if (stored := read_json(path / PLAN)) else {}
        self.folder: OutputFolder | None = None
        self.outcomes: dict[str, Outcome] = {}
        self.executor = executor_for(jobs, slurm, path)

    def agree(self, part: str, now: Any) -> None:
        """Hold this sitting to what the earlier ones said of that part. A mapping may gain entries."""
        now, before = plain(now), self.agreed.get(part, plain(now))
        shared = before.keys() & now.keys() if isinstance(now, dict) else ()
        for there, here in [(before[name], now[name]) for name in shared]:
            self._require_same(_flat(there), _flat(here))
        if not isinstance(now, dict):
            self._require_same({part: before}, {part: now})
        self.agreed[part] = before | now if isinstance(now, dict) else now

    def survey(self, variants: Mapping[str, Experiment], column: str = "", with_test: bool = True) -> Outline:
        """Of experiments on the same data, which must be what the folder's plan has for that column."""
        known = self.agreed.setdefault("data", {})
        is_old = migrations.has_crcs(known.get(column, {}))
        outline = self.executor.alone(partial(survey, variants=variants, with_test=with_test, with_crcs=is_old))
        now = outline.data | migrations.identity(outline.crcs) if is_old else outline.data
        self._require_same(known.get(column, {}), now, on_both_sides=True)
        known[column] = outline.data
        return outline

    def _require_same(self, before: dict[str, Any], now: dict[str, Any], on_both_sides: bool = False) -> None:
        blank = dict.fromkeys(() if on_both_sides else before | now, "left out")
        try:
            identity.require_same(blank | before, blank | now, "it")
        except InputError as error:
            raise InputError(f"{self.path} was run before, and {error}; choose another --out") from error

    def claim(self, with_plan: bool = True) -> OutputFolder:
        """`began` is when the work would have started, had the earlier sittings led straight to this one."""
        self.folder, journal = OutputFolder(self.path, self.job), self.path / TRIALS
        whole, newline, cut_short = (journal.read_bytes() if journal.exists() else b"").rpartition(b"\n")
        lines = [parsed(line, journal) for line in whole.splitlines()]
        if cut_short:  # by a kill
            os.truncate(journal, len(whole + newline))
        self.outcomes = {line["key"]: line["outcome"] for line in lines if line["key"]}
        self.began = time.time() - max((line["clock"] for line in lines), default=0.0)
        if with_plan:
            self.folder.write_json(PLAN, self.agreed)
        return self.folder

    def carry_out(self, plans: Iterable[Plan]) -> None:
        """A plan gets its answers together and in order, so nothing depends on which finished first."""
        unstarted, ready = iter(plans), list[tuple[_Waiting, int]]()
        running: dict[Future[Outcome], tuple[_Waiting, int]] = {}
        while True:
            while len(running) < self.executor.jobs:
                if ready:
                    waiting, place = ready.pop(0)
                    running[self.executor.submit(waiting.requests[place].work)] = waiting, place
                elif (plan := next(unstarted, None)) is not None:
                    ready += self._advance(plan, None)
                else:
                    break
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                waiting, place = running.pop(future)
                waiting.answers[place] = self._answer(waiting.requests[place], future)
                if len(waiting.answers) == len(waiting.requests):
                    ready += self._advance(waiting.plan, [waiting.answers[i] for i in range(len(waiting.requests))])

    def _advance(self, plan: Plan, answers: Any) -> list[tuple[_Waiting, int]]:
        """To its first requests that the journal cannot answer."""
        while True:
            try:
                requests = plan.send(answers)
            except StopIteration:
                return []
            for one in requests:
                if one.key not in self.outcomes and one.old_key in self.outcomes:
                    self._record(one.key, self.outcomes[one.old_key])
            known = {i: self.outcomes[one.key] for i, one in enumerate(requests) if one.key in self.outcomes}
            if lacking := [i for i in range(len(requests)) if i not in known]:
                if self.executor.jobs > 1:
                    lacking.sort(key=lambda i: -requests[i].cost)
                waiting = _Waiting(plan, requests, known)
                return [(waiting, i) for i in lacking]
            answers = list(known.values())

    def _answer(self, request: WorkItem, future: Future[Outcome]) -> Outcome:
        try:
            answer = future.result()
        except WorkerDiedError as error:
            answer = outcome(KILLED, str(error))
        if request.key:
            self._record(None if answer["status"] == OUT_OF_TIME else request.key, answer)
        request.done(answer)
        return answer

    def _record(self, key: str | None, answer: Outcome) -> None:
        """Without a key, only the time counts."""
        assert self.folder is not None
        self.folder.append(TRIALS, {"key": key, "clock": time.time() - self.began, "outcome": answer})
        if key:
            self.outcomes[key] = answer

    def close(self) -> None:
        self.executor.close()
        if self.folder is not None:
            self.folder.close()


def _flat(sections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{title}.{key}": value for title, values in sections.items() for key, value in values.items()}
