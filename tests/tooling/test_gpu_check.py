"""The driver's logic, with small programs in place of the real steps."""

import hashlib
import json
import os
import subprocess
import sys

import pytest
import torch
from gpu import test_nccl
from helpers import HANG

from bench import gpu_check, results
from bench.gpu_check import Step
from tools import train_check

SUITE = """
import os, signal, pytest
def test_passes(): pass
def test_fails(): raise ValueError(f"bad file {__file__}")
def test_skips(): pytest.skip("needs two GPUs")
def test_dies(): os.kill(os.getpid(), signal.SIGKILL)
def test_never_reached(): pass
def test_unchosen(): pass
"""


def python(name, code, seconds=HANG, **options):
    return Step(name, seconds, ["-c", code], **options)


def machine(cuda):
    description = json.dumps({"cuda": cuda, "hardware": "Test Card", "versions": {}})
    return python("machine", f"open('machine.json', 'w').write({description!r})")


def logs(*lines):
    text = "".join(json.dumps(line) + "\n" for line in lines)
    return python("tests", f"import os; open(os.environ['FASTDG_OUTCOMES'], 'w').write({text!r})")


def run(monkeypatch, out, *steps, flags=()):
    monkeypatch.setattr(gpu_check, "plan", lambda scratch, rows="": list(steps))
    status = gpu_check.main(["--out", str(out), *flags])
    (path,) = out.iterdir()
    return status, path.name, results.load(path)


def test_the_plan_leaves_minutes_for_compiling_and_names_files_that_exist(tmp_path):
    steps = gpu_check.plan(tmp_path)
    assert all(step.seconds >= 300 for step in steps if step.name != "machine")
    assert {"NCCL", "train on arrays", "train on images"} <= {step.name for step in steps}
    paths = [word for step in steps for word in step.arguments if word.startswith(str(results.ROOT))]
    assert all(map(os.path.exists, [*paths, results.ROOT / gpu_check.FAISS_TESTS]))


def test_the_hash_joins_gpu_sources_in_byte_order_of_their_paths(tmp_path):
    hashed = [
        "csrc/a.cu",
        "csrc/a.cuh",
        "csrc/a/z.cu",
        "kernels/Z.py",
        "kernels/_a.py",
        "kernels/a.py",
        "kernels/a/b.py",
    ]
    for name in [*reversed(hashed), "csrc/a.cpp", "kernels/a.pyc", "fastdg/kernels/a.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    assert gpu_check.source_hash(tmp_path) == hashlib.sha256("".join(hashed).encode()).hexdigest()


def test_it_carries_on_past_a_hang_and_a_failure(monkeypatch, tmp_path):
    hangs = python("hangs", "import time; time.sleep(600)", seconds=0.2)
    fails = python("fails", "raise SystemExit('no compiler')")
    steps = hangs, fails, machine(False), python("on CUDA", "pass", needs_gpu=True)
    status, _, report = run(monkeypatch, tmp_path, *steps)
    assert status == 1
    assert [step["status"] for step in report["steps"].values()] == ["timed out", "failed", "passed", "not run"]
    assert report["steps"]["fails"]["output"] == ["no compiler"]


def test_each_test_is_accounted_for_when_pytest_dies(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_it.py").write_text(SUITE)
    step = Step("tests", HANG, ["-m", "pytest", "-pbench.outcomes", "test_it.py", "-k", "not unchosen"])
    ((_, record, _),) = gpu_check.run_all([step], HANG, tmp_path)
    assert record["status"] == "failed"
    assert record["counts"] == {"passed": 1, "failed": 1, "not run": 3}
    assert record["failed"] == {"test_it.py::test_fails": "ValueError: bad file .../test_it.py"}
    assert record["not run"]["test_it.py::test_skips"] == "needs two GPUs"
    assert record["not run"]["test_it.py::test_never_reached"] == "the step ended first"
    assert str(tmp_path) not in json.dumps(record)


@pytest.mark.parametrize(
    ("cuda", "outcome", "vouches"), [(True, "passed", True), (True, "not run", False), (False, "passed", False)]
)
def test_only_a_run_on_a_gpu_records_the_code(cuda, outcome, vouches, monkeypatch, tmp_path):
    status, name, report = run(monkeypatch, tmp_path, machine(cuda), logs(["tests/gpu/test_a.py::a", outcome, ""]))
    assert report["source_sha256"] == (gpu_check.source_hash(results.ROOT) if vouches else None)
    assert (status, name) == ((0, "gpu-check-test-card.json") if vouches else (1, "gpu-check-no-gpu.json"))
    assert report["steps"]["tests"]["status"] == outcome
    assert report["faiss_gpu"]["status"] == "not run"


@pytest.mark.parametrize("outcome", ["passed", "not run", "failed"])
def test_faiss_counts_as_tried_only_if_all_its_tests_pass(outcome):
    tests = {f"{gpu_check.FAISS_TESTS}::a": ("passed", ""), f"{gpu_check.FAISS_TESTS}::b": (outcome, "why")}
    assert gpu_check.faiss_verdict(tests)["status"] == outcome


def test_a_benchmark_row_that_was_cut_off_is_listed(monkeypatch, tmp_path):
    _, _, report = run(monkeypatch, tmp_path, logs(["bench/test_ops.py::test_row[op-cuda-8]", "not run", "cut off"]))
    assert report["rows"]["op-cuda-8"].items() >= {"status": "not run", "reason": "cut off"}.items()


def test_a_failed_step_still_records_what_passed_and_at_which_commit(monkeypatch, tmp_path):
    step = logs(["tests/ops/test_a.py::a", "passed", ""], ["tests/ops/test_a.py::b", "failed", "why"])
    step = python("tests", step.arguments[1] + "; raise SystemExit(1)")
    status, name, report = run(monkeypatch, tmp_path, machine(True), step, flags=["--commit", "abc1234"])
    assert (status, name) == (1, "gpu-check-test-card.json") and report["source_sha256"]
    assert report["steps"]["tests"]["counts"] == {"passed": 1, "failed": 1}
    assert report["steps"]["tests"]["commit"] == "abc1234"


def test_untimed_steps_overlap_and_the_next_waits_for_them(monkeypatch, tmp_path):
    meets = "import os, time; open({0!r}, 'w')\nwhile not os.path.exists({1!r}): time.sleep(0.01)\nopen({0!r} * 2, 'w')"
    both = [python(own, meets.format(own, other), overlaps=True) for own, other in ("ab", "ba")]
    _, _, report = run(monkeypatch, tmp_path, *both, python("timed", "open('aa'), open('bb')"))
    assert [step["status"] for step in report["steps"].values()] == ["passed"] * 3


def test_the_whole_check_can_have_a_deadline(monkeypatch, tmp_path):
    steps = python("hangs", "import time; time.sleep(600)", seconds=600), python("late", "pass")
    _, _, report = run(monkeypatch, tmp_path, *steps, flags=["--within", "1"])
    assert [step["status"] for step in report["steps"].values()] == ["timed out", "not run"]


def test_rows_join_those_of_an_earlier_run_and_keep_its_measurements(tmp_path):
    def saved(**statuses):
        report = {"hardware": "Card", "source_sha256": "x", "versions": {}, "steps": {}, "faiss_gpu": {}, "note": ""}
        path = gpu_check.save(report | {"rows": {k: {"status": v} for k, v in statuses.items()}}, tmp_path, [])
        return {name: row["status"] for name, row in results.load(path)["rows"].items()}

    saved(a="measured", b="measured", c="measured")
    assert saved(b="not run", c="failed", d="measured") == dict.fromkeys("abd", "measured") | {"c": "failed"}


def test_the_plan_runs_every_test_file_once(tmp_path):
    def runs(step, file):
        ignored = [word.removeprefix("--ignore=") for word in step.arguments if word.startswith("--ignore=")]
        return any(map(file.is_relative_to, step.arguments)) and not any(map(file.is_relative_to, ignored))

    steps = [step for step in gpu_check.plan(tmp_path) if "pytest" in step.arguments]
    assert {sum(runs(step, file) for step in steps) for file in results.ROOT.glob("tests/**/test_*.py")} == {1}


def test_chosen_steps_run_alone_and_join_an_earlier_run_of_the_same_code(monkeypatch, tmp_path):
    def statuses(*flags):
        status, _, report = run(monkeypatch, tmp_path, *steps, flags=flags)
        return status, [step["status"] for step in report["steps"].values()]

    steps = machine(True), python("Step One", "pass"), python("two", "raise SystemExit(1)"), python("three", "pass")
    assert statuses("--steps", "step-one") == (0, ["passed", "passed", "not run", "not run"])
    assert statuses("--steps", "three", "two") == (1, ["passed", "passed", "failed", "passed"])
    monkeypatch.setattr(gpu_check, "source_hash", lambda root: "other code")
    assert statuses("--steps", "three") == (0, ["passed", "not run", "not run", "passed"])


def test_a_run_that_is_cut_short_keeps_its_finished_steps(monkeypatch, tmp_path):
    path = tmp_path / "gpu-check-test-card.json"
    reads = python("reads", f"import json; assert json.load(open({str(path)!r}))['steps']['one']['status'] == 'passed'")
    assert run(monkeypatch, tmp_path, machine(True), python("one", "pass"), reads)[0] == 0


def test_deadlines_scale(monkeypatch, tmp_path):
    slow = python("slow", "import time; time.sleep(5)", seconds=100)
    _, _, report = run(monkeypatch, tmp_path, slow, flags=["--deadline-scale", "0.001"])
    assert report["steps"]["slow"]["status"] == "timed out"


@pytest.mark.parametrize("flags", [["--steps", "nope"], ["--deadline-scale", "0"], ["--deadline-scale", "nan"]])
def test_a_bad_flag_is_refused_before_any_step(flags, monkeypatch, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch, tmp_path, machine(True), flags=flags)
    assert "====" not in capsys.readouterr().out


def test_make_passes_on_its_variables():
    command = ["make", "-n", "gpu-check", "STEPS=build nccl", "DEADLINE_SCALE=2"]
    line = subprocess.check_output(command, cwd=results.ROOT, text=True)
    assert "--steps build nccl --deadline-scale 2" in line


@pytest.mark.parametrize("data", train_check.WRITERS)
def test_the_training_step_passes_on_the_cpu_through_the_extension(data):
    pytest.importorskip("fastdg._C")
    assert train_check.main([data, "--device", "cpu", "--samples", "480"]) == 0


def test_the_training_step_fails_on_pytorchs_paths(monkeypatch, capsys):
    monkeypatch.setenv("FASTDG_BACKEND", "torch")
    assert train_check.main(["arrays", "--device", "cpu", "--samples", "120"]) == 1
    assert "match_infonce ran on torch, not on native" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"backends": {"match_infonce": "triton", "match_nearest": "triton"}}, "mix_gather ran on None"),
        ({"kernel_checks": {"coral": "a wrong answer"}}, "coral failed its trial: a wrong answer"),
        ({"kernel_checks": {}}, "match_nearest was not tried"),
        ({"config": {"device": "cpu"}}, "it trained on cpu"),
        ({"test_accuracy": 0.4}, "accuracy is 0.400"),
    ],
)
def test_the_training_step_names_each_fault_of_a_gpu_run(change, fault):
    ran = {"match_infonce": "triton", "match_nearest": "triton", "mix_gather": "native"}
    checks = dict.fromkeys(ran, "passed")
    good = {"backends": ran, "kernel_checks": checks, "config": {"device": "cuda:0"}, "test_accuracy": 1.0}
    assert not train_check.faults(good, "arrays", "cuda")
    assert fault in "\n".join(train_check.faults(good | change, "arrays", "cuda"))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_the_nccl_tests_hold_on_gloo(monkeypatch, tmp_path):
    torch.manual_seed(0)
    cpu = torch.device("cpu")
    with test_nccl.one_rank("gloo", tmp_path) as group:
        for name in test_nccl.LOSSES:
            test_nccl.test_a_loss_with_a_group_is_the_loss_without(name, torch.float32, group, cpu)
        test_nccl.test_training_in_a_group_is_training_alone("matchdg", group, cpu, monkeypatch, tmp_path)
