"""Time candidate tiles and both sides of each switch on this machine, and print what to adopt: `make tune`.

It changes no file. Each candidate must first give the PyTorch path's answer. One that does not, or that fails in any
other way, is listed and passed over. Tiles need a GPU.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple
from unittest import mock

import torch

import fastdg
from bench import machine
from bench.timing.isolated import Child, describe
from bench.timing.rows import Side, same_loss, with_backward
from fastdg._shared import _backends
from fastdg.losses import coral as coral_op

DTYPES = {2: torch.bfloat16, 4: torch.float32}
Make = Callable[..., Side]  # from the op's keywords, a call on inputs made beforehand
Outcome = float | str  # seconds, or why a candidate has none
CANDIDATE_SECONDS = 300  # to compile, check and time one tile


def forget_plans() -> None:
    """They hold the tiles that were in force when they were made."""
    if plans := sys.modules.get("fastdg.kernels._plan"):
        plans.plan_for.cache_clear()


class Bench:
    def __init__(self, device: str, tiny: bool) -> None:
        self.device, self.tiny = device, tiny

    def _inputs(self, rows: int, width: int, size: int, kinds: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows = min(rows, 24) if self.tiny else rows
        ids = torch.arange(rows, device=self.device) % kinds
        return (torch.randn(rows, width, device=self.device) * (1 + ids[:, None] % 2)).to(DTYPES[size]), ids

    def infonce(self, rows: int, width: int, size: int) -> Make:
        x, labels = self._inputs(rows, width, size, 7)
        return lambda **k: with_backward(partial(fastdg.match_infonce, **k), x.view(-1, 4, width), labels[::4])

    def coral(self, rows: int, width: int, size: int) -> Make:
        inputs = self._inputs(rows, min(width, 128) if self.tiny else width, size, 4)
        return lambda **k: with_backward(partial(fastdg.coral, num_domains=4, **k), *inputs)

    def mmd(self, rows: int, width: int, size: int) -> Make:
        x, ids = self._inputs(rows, width, size, 4)
        return lambda **k: with_backward(partial(fastdg.mmd, num_domains=4, **k), x / width**0.5, ids)

    def search(self, rows: int, width: int, classes: int) -> Make:
        x, ids = self._inputs(rows, width, 4, 2 * classes)
        return lambda **k: partial(fastdg.match_nearest, x, ids // 2, ids % 2, **k)

    def shortlists(self, rows: int, width: int) -> Make:
        x = self._inputs(rows, width, 4, 2)[0]
        return lambda **k: lambda: fastdg.neighbours(x, x, 10, **k)[1]

    def seconds(self, side: Side, expected: Any, setting: AbstractContextManager[Any], replay: bool = False) -> Outcome:
        """With `replay`, a GPU's time is taken from a CUDA graph, which leaves out Python's share."""
        with setting:
            forget_plans()
            try:
                answer = side()
            except Exception as error:
                if type(error).__name__ != "OutOfResources":
                    raise
                return "it does not fit this GPU"
            try:
                (same_loss if isinstance(answer, tuple) else torch.testing.assert_close)(answer, expected)
            except AssertionError as error:
                return f"it gave a wrong answer ({describe(error)})"
            if replay and self.device == "cuda":
                from triton.testing import do_bench_cudagraph

                return float(do_bench_cudagraph(side, return_mode="median")) / 1e3
            times: list[float] = []
            while not times or (not self.tiny and (len(times) < 3 or sum(times) < 0.1)):
                start = time.perf_counter()
                side()
                if self.device == "cuda":
                    torch.cuda.synchronize()
                times.append(time.perf_counter() - start)
        return statistics.median(times)


class Entry(NamedTuple):
    """One entry of a tile table."""

    name: str
    table: dict[Any, Any]
    key: Any
    problem: Callable[[], Make]  # a call that uses the entry
    free: tuple[str, ...]  # the fields that may change
    replay: bool = True  # whether a CUDA graph can capture the call


def tile_tables(bench: Bench) -> Iterator[Entry]:
    from fastdg.kernels import _launch, _wide, contrast, coral, mmd, search

    hopper, sides = _launch.is_hopper(torch.device(bench.device)), ("rows", "columns")
    for key in (key for key in contrast.NARROW if key[0] == hopper):
        problem = partial(bench.infonce, 32768, key[2], 4 if key[1] else 2)
        yield Entry("contrast.NARROW", contrast.NARROW, key, problem, sides)
    for size in DTYPES:
        split, wide = size == 4, partial(bench.infonce, 16384, 512, size)
        moments = partial(bench.coral, 65536, 512, size)
        yield Entry("contrast.WIDE", contrast.WIDE, (hopper, split), wide, ("depth",))
        yield Entry("_wide.PRODUCT", _wide.PRODUCT, (hopper, split), wide, (*sides, "depth"))
        yield Entry("mmd.SWEEP", mmd.SWEEP, (hopper, split), partial(bench.mmd, 16384, 128, size), sides)
        yield Entry(f"coral.MOMENTS[{hopper}]", coral.MOMENTS[hopper], size, moments, ("depth",))
        yield Entry(f"coral.GRADIENT[{hopper}]", coral.GRADIENT[hopper], size, moments, ("columns",))
    yield Entry("contrast.SMALL", contrast.SMALL, hopper, partial(bench.infonce, 320, 2048, 4), ("depth",))
    yield Entry("coral", vars(coral), "GRAM", partial(bench.coral, 96, 2048, 4), ("columns", "depth"))
    # A search waits for the device, so no graph can hold it.
    many, some = partial(bench.shortlists, 100_000, 384), partial(bench.search, 200_000, 512, 345)
    for keys, problem in (("many", many), ("some", some), ("few", partial(bench.search, 200_000, 512, 5000))):
        yield Entry("search.TILES", search.TILES, (hopper, keys), problem, sides, replay=False)


def neighbours(entry: Any, free: tuple[str, ...]) -> list[Any]:
    """The entry with one thing changed. An entry is a tile, or a pair of them."""
    if type(entry) is tuple:
        first, second = entry
        return [(tile, second) for tile in neighbours(first, free)] + [
            (first, tile) for tile in neighbours(second, free)
        ]
    sizes = [
        {name: size}
        for name in free
        for size in (getattr(entry, name) // 2, getattr(entry, name) * 2)
        if (16 if getattr(entry, name) >= 16 else 1) <= size <= 128  # A side under 16 is in no product.
    ]
    others = [{"warps": warps} for warps in (4, 8) if warps != entry.warps]
    others += [{"stages": stages} for stages in (entry.stages + 1, entry.stages - 1) if stages]
    return [entry._replace(**change) for change in sizes + others]


@lru_cache(maxsize=1)
def _prepared(device: str, tiny: bool, place: int) -> tuple[Entry, Side, Any]:
    """An entry of `tile_tables`, its call, and the right answer."""
    torch.manual_seed(0)
    entry = list(tile_tables(Bench(device, tiny)))[place]
    make = entry.problem()
    return entry, make(backend="triton"), make(backend="torch")()


def time_tile(device: str, tiny: bool, place: int, candidate: Any) -> Outcome:
    entry, side, expected = _prepared(device, tiny, place)
    setting = mock.patch.dict(entry.table, {entry.key: candidate})
    return Bench(device, tiny).seconds(side, expected, setting, replay=entry.replay)


def shown(outcome: Outcome) -> str:
    return f"failed: {outcome}" if isinstance(outcome, str) else f"{1e3 * outcome:.3g} ms"


def fastest(outcomes: dict[Any, Outcome]) -> Any:
    """None if every candidate failed."""
    times = {candidate: outcome for candidate, outcome in outcomes.items() if not isinstance(outcome, str)}
    return min(times, key=times.__getitem__, default=None)


def tiles(bench: Bench, only: str) -> None:
    # A bad tile can abort the compiler, or fault in a way that fails every later launch of its process.
    with closing(Child(CANDIDATE_SECONDS)) as child:
        for place, entry in enumerate(tile_tables(bench)):
            if only not in entry.name:
                continue
            current, outcomes = entry.table[entry.key], {}
            for candidate in (current, *neighbours(current, entry.free)):
                outcomes[candidate] = outcome = child.call(time_tile, bench.device, bench.tiny, place, candidate)
                if isinstance(outcome, str):
                    print(f"# {entry.name}[{entry.key!r}]: passed over {candidate}, as {outcome}", flush=True)
            if (best := fastest(outcomes)) is None:
                print(f"# {entry.name}[{entry.key!r}]: no candidate worked", flush=True)
            else:
                times = f"{shown(outcomes[best])}; now {shown(outcomes[current])}"
                print(f"{entry.name}[{entry.key!r}] = {best}  # {times}", flush=True)


def switch(
    bench: Bench, title: str, sizes: list[int], problem: Callable[[int], Make], now: Callable[[int], str], **sides: Any
) -> None:
    """Each side is the op's keywords and a setting to be in force.

    The sides launch different numbers of kernels, so here Python's share is part of the time.
    """
    print(f"\n{title}")
    for size in sizes[:1] if bench.tiny else sizes:
        make = problem(size)
        expected = make(backend="torch")()
        outcomes: dict[str, Outcome] = {}
        for name, (keywords, setting) in sides.items():
            try:
                outcomes[name] = bench.seconds(make(**keywords), expected, setting())
            except Exception as error:
                outcomes[name] = describe(error)
        times = ", ".join(f"{name} {shown(outcome)}" for name, outcome in outcomes.items())
        print(f"  {size:>7,}: {times}; adopt {fastest(outcomes) or 'neither'}, now {now(size)}", flush=True)


def switches(bench: Bench) -> None:
    def form(gram: bool) -> tuple[dict[str, str], Any]:
        return {}, partial(mock.patch.object, coral_op, "gram_is_cheaper", lambda *_: gram)

    def coral_forms(width: int) -> None:
        switch(
            bench, f"coral's form by rows, {width} wide (gram_is_cheaper in fastdg/losses/coral.py)",
            [width * quarters // 4 for quarters in (2, 3, 4, 6, 8, 12)], lambda rows: bench.coral(rows, width, 4),
            lambda rows: "gram" if coral_op.gram_is_cheaper(rows, width, 4) else "covariance",
            gram=form(True), covariance=form(False),
        )  # fmt: skip

    for width in (64,) if bench.tiny else (64, 512, 2048):
        coral_forms(width)
    if not _backends.why_not("triton", torch.device(bench.device)):
        from fastdg.kernels import contrast

        limit, triton = partial(mock.patch.object, contrast, "FEW_ENTRIES"), {"backend": "triton"}
        switch(
            bench, "InfoNCE's exponents by entries (FEW_ENTRIES in kernels/contrast.py)", [512, 1024, 2048, 4096],
            lambda rows: bench.infonce(rows, 512, 2),
            lambda rows: "stored" if rows <= contrast.FEW_ENTRIES else "recomputed",
            stored=(triton, partial(limit, 1 << 20)), recomputed=(triton, partial(limit, 0)),
        )  # fmt: skip
        switch(
            bench, "InfoNCE's gradient by width (the keys of NARROW in kernels/contrast.py)", [64, 128],
            lambda width: bench.infonce(32768, width, 2), lambda width: "narrow",
            narrow=(triton, nullcontext), wide=(triton, partial(mock.patch.dict, contrast.NARROW, clear=True)),
        )  # fmt: skip
    own = "triton" if bench.device == "cuda" else "native"
    if reason := _backends.why_not("faiss", torch.device(bench.device)):
        print(f"\nThe search's back ends were not compared: {reason}")
        return
    switch(
        bench, "The search by group size (the choice of FAISS in fastdg/matching/nearest.py)", [512, 2048, 8192, 16384],
        lambda size: bench.search(4 * size, 512, 2),
        lambda size: own,
        **{name: ({"backend": name}, nullcontext) for name in (own, "faiss")},
    )  # fmt: skip


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="make tune", description=__doc__)
    parser.add_argument("--only", default="", help='"switches", or part of a table\'s name, such as coral or NARROW')
    parser.add_argument("--tiny", action="store_true", help="a trial on tiny inputs, whose times mean nothing")
    args = parser.parse_args(argv)
    bench = Bench("cuda" if torch.cuda.is_available() else "cpu", args.tiny)
    print(machine.hardware(bench.device))
    torch.manual_seed(0)
    if reason := _backends.why_not("triton", torch.device(bench.device)):
        print(f"No tile was timed, as Triton cannot run here: {reason}")
    else:
        tiles(bench, args.only)
    if args.only in ("", "switches"):
        switches(bench)


if __name__ == "__main__":
    main()
