"""Measure one row: equal answers first, then interleaved times, then peak memory."""

import gc
import itertools
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench import machine
from bench.timing.rows import GRAPHED, NotRun, Problem, Row, Side
from fastdg._shared import _backends

SAMPLE_SECONDS = 0.02  # quick calls are repeated to fill one sample
ROW_SECONDS = {"cpu": 3.0, "cuda": 1.0}  # rounds are fitted to this, between the row's least and the limit below
MAX_ROUNDS, TINY_ROUNDS = 51, 5
SWEEP_SECONDS = 0.6  # the same for the sweep, whose slowest rows are timed only once


def measure(row: Row, benchmark: Any, tiny: bool) -> dict[str, Any]:
    """The row's figures, as the results file keeps them. `benchmark` is pytest-benchmark's fixture."""
    if row.device == "cuda" and not torch.cuda.is_available():
        raise NotRun("no CUDA device")
    problem = build(row, tiny)
    _backends.used.clear()
    ours = problem.ours()
    backend = ", ".join(sorted(set(_backends.used.values()))) or "-"
    checked = verified(row.sides(problem), problem, ours, row.device)
    sides = checked.sides
    del ours
    record: dict[str, Any] = {
        "shape": problem.shape,
        "backend": backend,
        "baselines_not_run": checked.missing,
    }
    if checked.wrong_rows:
        record["wrong_rows"] = checked.wrong_rows
    if row.goals:
        quick = {name: side for name, side in sides.items() if name not in row.slow}
        record["seconds"] = interleaved(quick, row.device, benchmark, tiny, bool(row.sweep), row.min_rounds)
        record["seconds"] |= {name: _single(checked.seconds[name]) for name in sides if name in row.slow}
    if row.sweep:
        record["sweep"] = row.sweep
    elif row.goals and problem.work and not tiny:
        record["floor"] = floor(problem, row.device)
    if row.memory_goal:
        # A graph keeps its memory between calls, so a call would seem to take none.
        record["extra_bytes"] = {
            name: extra_memory(row, name, side, tiny) for name, side in sides.items() if not name.endswith(GRAPHED)
        }
    return record


def floor(problem: Problem, device: str) -> dict[str, float]:
    """The machine's rates, the work, and on the CPU the share of our time that is spent inside the extension."""
    assert problem.work
    figures = machine.rates(device) | dict(zip(("bytes", "operations"), problem.work, strict=True))
    if device != "cpu" or _backends.why_not("native", torch.device("cpu")):
        return figures
    from fastdg import _C

    inside = 0.0

    def timed(function: Any, *args: Any) -> Any:
        nonlocal inside
        inside -= time.perf_counter()
        result = function(*args)
        inside += time.perf_counter()
        return result

    passes = {
        name: partial(timed, getattr(_C, name)) for name in ("infonce", "coral", "distance", "search", "mix", "mmd")
    }
    with mock.patch.multiple(_C, **passes):  # type: ignore[call-overload]
        start = time.perf_counter()
        while time.perf_counter() - start < 0.5:
            problem.ours()
        return figures | {"share_in_extension": inside / (time.perf_counter() - start)}


def build(row: Row, tiny: bool) -> Problem:
    torch.manual_seed(0)
    forget()
    return row.build(row.device, tiny)


def forget() -> None:
    """Earlier rows' shapes would count against the limit on recompiling, and their graphs hold a card's memory."""
    torch.compiler.reset()
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@dataclass
class Checked:
    sides: dict[str, Side] = field(default_factory=dict)  # those that can run here
    missing: dict[str, str] = field(default_factory=dict)  # why the others cannot
    seconds: dict[str, float] = field(default_factory=dict)  # of each baseline's checked call
    wrong_rows: dict[str, float] = field(default_factory=dict)


def verified(sides: dict[str, Side], problem: Problem, ours: Any, device: str) -> Checked:
    """Warm each side up, and check it against ours."""
    checked = Checked()
    assert all(part.isfinite().all() for part in (ours if isinstance(ours, tuple) else [ours])), "not finite"
    if problem.wrong_rows:
        checked.wrong_rows["fastdg"] = share = problem.wrong_rows(ours)
        assert not share, f"fastdg and float64 disagree in {share:.2%} of the rows"
    for name, side in sides.items():
        try:
            if side is not problem.ours:
                for _ in range(3 if name.endswith(GRAPHED) else 1):  # It warms up, records, and only then replays.
                    theirs, checked.seconds[name] = _timed(side, device)
                    if name not in problem.inexact:
                        problem.verify(ours, theirs)
                if problem.wrong_rows:
                    checked.wrong_rows[name] = problem.wrong_rows(theirs)
                del theirs
            checked.sides[name] = side
        except NotRun as reason:
            checked.missing[name] = str(reason)
        except AssertionError as error:
            raise AssertionError(f"fastdg and {name} disagree: {error}") from error
    return checked


def _timed(side: Side, device: str) -> tuple[Any, float]:
    """One call's answer and its seconds."""
    if device == "cuda":
        torch.cuda.synchronize()
    start, answer = time.perf_counter(), side()
    if device == "cuda":
        torch.cuda.synchronize()
    return answer, time.perf_counter() - start


def _single(seconds: float) -> dict[str, float]:
    return {"q1": seconds, "median": seconds, "q3": seconds, "rounds": 1}


def interleaved(
    sides: dict[str, Side], device: str, benchmark: Any, tiny: bool, brief: bool = False, min_rounds: int = 5
) -> dict[str, dict[str, float]]:
    """Quartiles of each side's seconds a call. The sides take turns, so a drift in the machine's speed hits all."""

    def sample(side: Side, calls: int) -> None:
        for _ in range(calls):
            side()
        if device == "cuda":
            torch.cuda.synchronize()

    costs = [_timed(side, device)[1] for side in sides.values()]
    if (brief or min_rounds == 1) and sum(costs) > ROW_SECONDS[device]:
        return dict(zip(sides, map(_single, costs), strict=True))
    calls = [1 if tiny else max(1, int(SAMPLE_SECONDS / cost)) for cost in costs]
    fitting = int((SWEEP_SECONDS if brief else ROW_SECONDS[device]) / sum(max(cost, SAMPLE_SECONDS) for cost in costs))
    rounds = TINY_ROUNDS if tiny else min(max(fitting, min_rounds), MAX_ROUNDS)
    turns = itertools.cycle(zip(sides.values(), calls, strict=True))
    benchmark.pedantic(sample, setup=lambda: (next(turns), {}), rounds=rounds * len(sides))

    seconds = {}
    for turn, name in enumerate(sides):
        times = [total / calls[turn] for total in benchmark.stats.stats.data[turn :: len(sides)]]
        q1, median, q3 = statistics.quantiles(times, n=4, method="inclusive")
        seconds[name] = {"q1": q1, "median": median, "q3": q3, "rounds": len(times)}
    return seconds


def extra_memory(row: Row, name: str, side: Side, tiny: bool) -> int:
    """The most bytes that one call holds beyond its inputs, counting what it returns."""
    if row.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        side()
        return torch.cuda.max_memory_allocated() - before
    if not Path("/proc/self/clear_refs").exists():
        raise NotRun("peak memory is read from Linux's /proc")
    # This process would hide the peak in memory that it has freed and kept.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_resident_growth, row, name, tiny).result()


def _resident_growth(row: Row, name: str, tiny: bool) -> int:
    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])

    row.sides(row.build("cpu", True))[name]()  # a first call loads libraries, which are not the op's memory
    side = row.sides(row.build("cpu", tiny))[name]
    Path("/proc/self/clear_refs").write_text("5")  # the peak restarts from what is resident now
    before = peak()
    side()
    return peak() - before
