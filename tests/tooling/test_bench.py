import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tooling import hungry

from bench import gpu_check, report, results
from bench.jobs import scale
from bench.ops import all_rows, match_nearest
from bench.timing import measure, tune, warm_up
from bench.timing.rows import NotRun, Problem, Row

FIXTURE = Path(__file__).with_name("ops-format-1.json")  # made-up figures


def cpu_sides(row):
    torch.manual_seed(0)
    problem = row.build("cpu", True)
    return {name: side for name, side in row.sides(problem).items() if "compiled" not in name}, problem


DISTINCT = {name: row for name, row in all_rows().items() if row.sweep in (None, (32, 64))}  # when made tiny


@pytest.mark.parametrize("row", DISTINCT.values(), ids=list(DISTINCT))
def test_each_baseline_gives_our_answer(row, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    names = {"y": rng.choice(["dog", "horse"], 3000), "domain": rng.choice(["photo", "sketch"], 3000)}
    np.savez(tmp_path / "pacs.npz", x=rng.normal(size=(3000, 8)).astype(np.float16), **names)
    monkeypatch.setenv("FASTDG_PACS", str(tmp_path / "pacs.npz"))
    sides, problem = cpu_sides(row)
    checked = measure.verified(sides, problem, problem.ours(), "cpu")
    sides, missing = checked.sides, checked.missing
    assert {name.split("/")[0] for name in [*sides, *missing]} == {"fastdg", *row.goals} - {"compiled"}


def test_the_pacs_row_is_not_run_without_its_file(monkeypatch):
    monkeypatch.delenv("FASTDG_PACS", raising=False)
    with pytest.raises(NotRun, match="FASTDG_PACS"):
        match_nearest.pacs("cpu", False)


@pytest.mark.parametrize(
    ("row_id", "spoil"),
    [
        ("match_infonce-cpu-64x3x512", lambda answer: (answer[0], answer[1] * 1.01)),
        ("match_nearest-cpu-120000x128", lambda table: table.roll(1, 0)),
    ],
)
def test_a_different_answer_stops_the_row(row_id, spoil):
    sides, problem = cpu_sides(all_rows()[row_id])
    with pytest.raises(AssertionError, match="fastdg and spoilt disagree"):
        measure.verified(sides | {"spoilt": lambda: spoil(problem.ours())}, problem, problem.ours(), "cpu")


def test_an_inexact_peer_has_its_wrong_rows_counted_and_shown_and_ours_may_have_none():
    _, problem = cpu_sides(all_rows()["neighbours-cuda-200000x384"])
    distances, indices = ours = problem.ours()
    spoilt = distances, torch.cat([indices[:10].roll(1, 0), indices[10:]])
    wrong = measure.verified({"FlashLib": lambda: spoilt}, problem, ours, "cpu").wrong_rows
    assert wrong == {"fastdg": 0, "FlashLib": 0.05}
    seconds = dict.fromkeys(wrong, dict.fromkeys(("q1", "median", "q3"), 1))
    row = {"op": "", "shape": "", "backend": "", "goals": {"FlashLib": 6}, "baselines_not_run": {}}
    (line,) = report.ops._speed_lines(row | {"seconds": seconds, "wrong_rows": wrong})
    assert line[3:6] == ["1 s (1 to 1)", "FlashLib", "1 s (1 to 1), 5.00% of rows wrong"]
    with pytest.raises(AssertionError, match="fastdg and float64 disagree"):
        measure.verified({}, problem, spoilt, "cpu")


def test_a_slow_baseline_is_called_once(monkeypatch):
    calls = []
    problem = Problem("", lambda: torch.ones(1), {"slow": lambda: calls.append(1)}, verify=lambda ours, theirs: None)
    monkeypatch.setattr(measure, "interleaved", lambda sides, *_: {name: side() for name, side in sides.items()})
    record = measure.measure(Row("op", "cpu", "", lambda *_: problem, {"slow": 2}, slow=("slow",)), None, tiny=True)
    assert calls == [1] and record["seconds"]["slow"]["rounds"] == 1


def test_sides_take_turns_and_get_their_own_quartiles():
    calls, data = [], []

    def pedantic(target, setup, rounds):
        for turn in range(rounds):
            target(*setup()[0])
            data.append({"a": 0, "b": 100}[calls[-1]] + turn // 2)

    benchmark = SimpleNamespace(pedantic=pedantic, stats=SimpleNamespace(stats=SimpleNamespace(data=data)))
    seconds = measure.interleaved(
        {"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}, "cpu", benchmark, True
    )
    assert "".join(calls) == "ab" * 6
    assert seconds["a"] == {"q1": 1, "median": 2, "q3": 3, "rounds": 5}
    assert seconds["b"]["median"] == 102


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's /proc")
def test_peak_memory_counts_what_a_call_frees_and_not_its_inputs():
    row = Row("op", "cpu", "", hungry.problem)
    assert measure.extra_memory(row, "fastdg", None, False) == pytest.approx(hungry.BYTES, rel=0.1)


def test_a_partial_run_keeps_the_other_rows_and_earlier_measurements(tmp_path):
    path = Path(shutil.copy(FIXTURE, tmp_path / "ops-test-cpu.json"))
    before = results.load(path)["rows"]
    results.add_row(tmp_path, "Test CPU", "speed", {"status": "not run"})
    results.add_row(tmp_path, "Test CPU", "memory", {"status": "failed"})
    results.add_row(tmp_path, "Test CPU", "new", {"status": "not run"})
    assert results.load(path)["rows"] == before | {"memory": {"status": "failed"}, "new": {"status": "not run"}}


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "ops.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        results.load(tmp_path / "ops.json")


def test_tables_are_drawn_from_the_files(tmp_path):
    shutil.copy(FIXTURE, tmp_path)
    page = tmp_path / "page.md"
    marks = "".join(f"<!-- {name}: start -->\nstale\n<!-- {name}: end -->\n" for name in ("tables", "goals"))
    page.write_text(f"before\n{marks}after\n")
    report.redraw(page, tmp_path)
    text = page.read_text(encoding="utf-8")
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "| 2 ms (1.9 to 2.1) | dense, compiled | 3 ms (2.5 to 3.5) | **1.50x** |" in text
    assert "| dense | 2x | **missed** |" in text
    assert "| FAISS loop | not run: FAISS does not import |" in text
    assert "| 48 MiB |" in text
    assert "- `absent`: not run (no file)" in text


def test_the_gpu_summary_is_drawn_from_the_record(tmp_path):
    def seconds(**medians):
        return {side.replace("_", "/"): {"median": median} for side, median in medians.items()}

    row = {"op": "mmd", "status": "measured", "commit": "abc1234", "goals": {"dense": 2, "our own": None}}
    rows = {
        "a": row | {"seconds": seconds(fastdg=1, dense_eager=9, dense_compiled=3) | {"our own": {"median": 0.1}}},
        "b": row | {"seconds": seconds(fastdg=2, dense_eager=1, dense_compiled=3)},
    }
    step = {"status": "failed", "counts": {"passed": 7, "failed": 1}, "commit": "abc1234"}
    record = {"hardware": "Card", "date": "2000-01-01", "versions": {"torch": "2"}, "faiss_gpu": {"status": "passed"}}

    def drawn(source):
        whole = record | {"steps": {"tests": step}, "rows": rows, "source_sha256": source}
        results.save(tmp_path / "gpu-check-card.json", whole)
        return report.gpu.speed(tmp_path), report.gpu.runs(tmp_path)

    speed, runs = drawn(gpu_check.source_hash(results.ROOT))
    assert "| `mmd` | 2 | 0.5x to 3x |" in speed and "Card, at commit abc1234." in speed
    assert "| tests | **failed** | 7 passed, 1 failed |" in runs
    assert "have changed" not in speed + runs
    assert all("have changed" in text for text in drawn("other kernels"))


@pytest.mark.parametrize(
    ("goal", "verdict"),
    [
        ("1/5 of dense", "met"),
        ("1/6 of dense", "**missed**"),
        ("under 1.1 GiB", "met"),
        ("under 900 MiB", "**missed**"),
    ],
)
def test_a_memory_goal_is_judged_against_the_leanest_form(goal, verdict, tmp_path):
    sizes = {"fastdg": 1 << 30, "dense/eager": 50 << 30, "dense/compiled": 5 << 30}
    row = {"op": "mmd", "shape": "", "status": "measured", "goals": {}, "memory_goal": goal, "extra_bytes": sizes}
    results.add_row(tmp_path, "Card", "row", row)
    assert f"| {goal} | {verdict} |" in report.goals.text(tmp_path)


def test_the_warm_up_compiles_each_side_and_leaves_no_tuning(tmp_path, monkeypatch, capsys):
    def call(side, tiny):
        calls.append(side[1])
        (tmp_path / "busy.best_config").touch()
        os.utime(tmp_path / "busy.best_config", (time.time() + 1,) * 2)
        return warm_up.OUT_OF_MEMORY if calls == ["fastdg"] else None

    calls = []
    (tmp_path / "earlier.best_config").touch()
    os.utime(tmp_path / "earlier.best_config", (0, 0))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setattr(warm_up, "ProcessPoolExecutor", lambda count, context: ThreadPoolExecutor(1))
    monkeypatch.setattr(warm_up, "_call", call)
    warm_up.compile_rows(["match_distance-cpu-64x5x2048"], True, 1)
    assert calls == ["fastdg", "dense/compiled", "fastdg"] and warm_up.OUT_OF_MEMORY not in capsys.readouterr().out
    assert [path.name for path in tmp_path.glob("*.best_config")] == ["earlier.best_config"]


def test_a_variant_may_have_fewer_seeds_than_the_others():
    scores = [("a", 0, 0.5, 0.7), ("a", 1, 0.7, 0.9), ("b", 0, 0.1, 0.3)]
    runs = [
        {"variant": variant, "held_out": name, "seed": seed, "test_accuracy": score, "seconds": 1}
        for variant, seed, *both in scores
        for name, score in zip("xy", both, strict=True)
    ]
    text = report.tables.accuracy({"runs": runs, "hardware": "", "versions": {"torch": ""}})
    assert "| `a` | 60.0 ± 14.1 | 80.0 ± 14.1 | 70.0 ± 14.1 |" in text and "| `b` | 10.0 | 30.0 | 20.0 |" in text


@pytest.mark.parametrize("published", report.pages(), ids=lambda path: path.name)
def test_the_published_tables_are_those_of_the_recorded_runs(published, tmp_path):
    report.redraw(page := Path(shutil.copy(published, tmp_path)), results.FOLDER)
    assert page.read_bytes() == published.read_bytes(), "run python -m bench.report"


def test_the_tuner_times_candidates_and_both_sides_of_each_switch(capsys):
    pytest.importorskip("triton")
    tune.main(["--tiny", "--only", "GRADIENT"])
    assert "coral.GRADIENT[False][4] = Tile(" in capsys.readouterr().out
    tune.main(["--tiny", "--only", "switches"])
    assert capsys.readouterr().out.count("; adopt ") >= 3


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")
def test_the_scale_benchmark_times_each_part(tmp_path):
    scale.write_data(tmp_path, 2000)
    run = scale.measure(tmp_path)
    assert run["seconds"].keys() == {"contrastive", "embedding", "search", "classifier"} and run["private_bytes"] > 0
