"""What `make tune` does with candidates that fail, and how it times the others."""

import os
import signal
import time
from contextlib import closing, nullcontext

import pytest
import torch
from helpers import HANG

from bench.timing import tune
from bench.timing.isolated import Child


def test_a_child_is_replaced_after_an_error_a_crash_and_a_hang():
    with closing(Child(seconds=HANG)) as child:
        first = child.call(os.getpid)
        assert child.call(os.getpid) == first != os.getpid()
        assert child.call(float, "tile").startswith("ValueError: could not convert")
        assert child.call(os.getpid) != first
        assert child.call(signal.raise_signal, signal.SIGKILL) == "its process died"
        child.seconds = 0.1
        assert child.call(time.sleep, 600) == "it took over 0.1 s"
        child.seconds = HANG
        assert child.call(float, "2") == 2


def test_a_tile_that_does_not_compile_is_listed_and_the_next_is_timed(monkeypatch, capsys):
    pytest.importorskip("triton")
    monkeypatch.setattr(tune, "neighbours", lambda tile, free: [tile._replace(rows=48), tile._replace(stages=1)])
    tune.main(["--tiny", "--only", "SMALL"])
    out = capsys.readouterr().out
    assert out.count("passed over") == 1 and "passed over Tile(rows=48" in out
    assert "] = Tile(" in out and "] = Tile(rows=48" not in out


def test_a_side_that_is_wrong_or_raises_is_listed_and_never_adopted(capsys):
    def make(backend):
        return {"wrong": lambda: torch.zeros(1), "raises": lambda: 1 / 0}.get(backend, lambda: torch.ones(1))

    sides = {name: ({"backend": name}, nullcontext) for name in ("wrong", "raises", "right")}
    tune.switch(tune.Bench("cpu", tiny=True), "A switch", [1], lambda size: make, lambda size: "wrong", **sides)
    out = capsys.readouterr().out
    assert "wrong failed: it gave a wrong answer" in out and "raises failed: ZeroDivisionError" in out
    assert "adopt right" in out


def test_on_a_gpu_a_tile_is_timed_in_a_graph_with_the_candidate_in_force(monkeypatch):
    testing, table = pytest.importorskip("triton.testing"), {"key": 1.0}
    entry = tune.Entry("table", table, "key", problem=None, free=())
    monkeypatch.setattr(tune, "_prepared", lambda *_: (entry, lambda: torch.ones(1), torch.ones(1)))
    monkeypatch.setattr(testing, "do_bench_cudagraph", lambda side, return_mode: table["key"])  # in milliseconds
    assert tune.time_tile("cuda", False, 0, 250.0) == 0.25 and table == {"key": 1.0}


def test_every_entry_names_a_tile_that_the_kernels_have():
    pytest.importorskip("triton")
    for entry in tune.tile_tables(tune.Bench("cpu", tiny=True)):
        assert tune.neighbours(entry.table[entry.key], entry.free)
