"""Running plans on an executor. A plan is a generator that yields lists of requests, and is sent their answers."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from fastdg.tuning.executors import Executor, Work, WorkerDiedError
from fastdg.tuning.journal import Journal
from fastdg.tuning.work import KILLED, OUT_OF_TIME, outcome


@dataclass(frozen=True)
class Request:
    work: Work[dict[str, Any]]
    key: str | None = None  # under which the journal keeps its answer
    cost: float = 0.0  # The dearest start first, so that a round's last are short.
    done: Callable[[dict[str, Any]], object] = lambda answer: None  # not for one that the journal had


Plan = Generator[list[Request], list[dict[str, Any]], Any]


@dataclass
class _Waiting:
    plan: Plan
    requests: list[Request]
    answers: dict[int, dict[str, Any]]


def carry_out(plans: Iterable[Plan], executor: Executor, journal: Journal) -> None:
    """A plan gets its answers together and in order, so nothing depends on which finished first."""
    unstarted, ready = iter(plans), list[tuple[_Waiting, int]]()
    running: dict[Future[dict[str, Any]], tuple[_Waiting, int]] = {}

    def advance(plan: Plan, answers: Any) -> None:
        while True:
            try:
                requests = plan.send(answers)
            except StopIteration:
                return
            known = {i: journal.outcomes[one.key] for i, one in enumerate(requests) if one.key in journal.outcomes}
            if lacking := [i for i in range(len(requests)) if i not in known]:
                if executor.jobs > 1:
                    lacking.sort(key=lambda i: -requests[i].cost)
                waiting = _Waiting(plan, requests, known)
                ready.extend((waiting, i) for i in lacking)
                return
            answers = list(known.values())

    while True:
        while len(running) < executor.jobs:
            if ready:
                waiting, place = ready.pop(0)
                running[executor.submit(waiting.requests[place].work)] = waiting, place
            elif (plan := next(unstarted, None)) is not None:
                advance(plan, None)
            else:
                break
        if not running:
            return
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            waiting, place = running.pop(future)
            request = waiting.requests[place]
            try:
                answer = future.result()
            except WorkerDiedError as error:
                answer = outcome(KILLED, str(error))
            if request.key:
                journal.add(None if answer["status"] == OUT_OF_TIME else request.key, answer)
            request.done(answer)
            waiting.answers[place] = answer
            if len(waiting.answers) == len(waiting.requests):
                advance(waiting.plan, [waiting.answers[i] for i in range(len(waiting.requests))])
