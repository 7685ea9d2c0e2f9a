"""Fill Triton's and Inductor's caches on every core, so that rows that are then timed one at a time compile nothing.

Nothing is timed or judged here. A side that fails is named, and fails again in its row, where that is recorded.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import repeat
from pathlib import Path

import torch

from bench.ops import all_rows
from bench.timing import measure
from bench.timing.rows import GRAPHED, NotRun

COMPILING = ("fastdg", "compiled", GRAPHED, "FlexAttention", "FlashLib")  # how the names of compiling sides end
BYTES_EACH = 4 << 30  # of the card, for a process. Most sides take far less, and a few a little more.
OUT_OF_MEMORY = "out of memory"


def processes_for_the_card() -> int:
    return max(1, min(os.cpu_count() or 1, torch.cuda.get_device_properties().total_memory // BYTES_EACH))


def compile_rows(ids: list[str], tiny: bool, processes: int) -> None:
    start = time.time()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Or each process would start a pool of its own.
    try:
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            sides = [(id_, name) for id_, names in zip(ids, pool.map(_sides, ids), strict=True) for name in names]
            sides.sort(key=lambda side: side[1] not in ("fastdg", "FlexAttention"))  # The slowest start first.
            faults = list(pool.map(_call, sides, repeat(tiny)))
            for side, fault in zip(sides, faults, strict=True):
                if fault and OUT_OF_MEMORY in fault:  # It now has the card to itself.
                    fault = pool.submit(_call, side, tiny).result()
                if fault:
                    print(f"warm-up: {' '.join(side)}: {fault}")
        print(f"warm-up: {len(sides)} sides in {processes} processes, {time.time() - start:.0f} s", flush=True)
    except BrokenProcessPool:
        print("warm-up: a process died, so some rows will compile in their turn", flush=True)
    _forget_tuning(since=start)


def _sides(row_id: str) -> list[str]:
    row = all_rows()[row_id]
    try:
        return [name for name in row.sides(row.build(row.device, True)) if name.endswith(COMPILING)]
    except Exception:  # `_call` will say what is wrong.
        return ["fastdg"]


def _call(side: tuple[str, str], tiny: bool) -> str | None:
    """Returns what went wrong, if anything."""
    row, fault = all_rows()[side[0]], None
    try:
        row.sides(measure.build(row, tiny)).get(side[1], lambda: None)()  # A row may be too large for a baseline.
    except NotRun:
        pass
    except Exception as error:
        fault = OUT_OF_MEMORY if OUT_OF_MEMORY in str(error) else f"{type(error).__name__}: {str(error)[-300:]}"
    try:
        measure.forget()
    except RuntimeError as error:  # After an illegal access, every call to CUDA raises.
        fault = fault or str(error)
    return fault


def _forget_tuning(since: float) -> None:
    """Inductor picks among a kernel's launch options by timing them. Its picks on a busy card would slow a baseline."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    for path in Path(cache_dir()).rglob("*.best_config"):
        if path.stat().st_mtime >= since:
            path.unlink()
