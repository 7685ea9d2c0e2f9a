"""`make gpu-check`: build, test and benchmark on an offline GPU machine, and write one results file.

This process imports only the standard library. Each step is a child with a deadline, so whatever fails, crashes
or hangs is recorded and the rest still runs.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from bench import outcomes, results
from bench.results import ROOT

GPU_SOURCES = ("kernels/**/*.py", "csrc/**/*.cu", "csrc/**/*.cuh")
GPU_TESTS, FAISS_TESTS = "tests/gpu/", "tests/gpu/test_faiss.py"
ROWS = "not sweep"
SET_UP = ("build", "machine")  # These steps run nothing on the GPU.


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float  # time that a step leaves unused goes to those after it
    arguments: list[str]  # for Python
    needs_gpu: bool = False  # it would pass on the CPU, and so say nothing
    overlaps: bool = False  # it times nothing and leaves room on the card, so it runs beside such neighbours


def plan(scratch: Path, rows: str = ROWS) -> list[Step]:
    cores = os.cpu_count() or 1

    def pytest(*paths: str, workers: int = 0) -> list[str]:
        # Compiling kernels takes most of a test's time, and is work for the host's cores.
        spread = [f"-n{workers}", "--dist=worksteal"] if workers and importlib.util.find_spec("xdist") else []
        options = ["-q", "--tb=short", "-pbench.outcomes", "-pno:cacheprovider", "--continue-on-collection-errors"]
        return ["-m", "pytest", f"-c{ROOT / 'pyproject.toml'}", *options, *spread, *(str(ROOT / p) for p in paths)]

    install = ["-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--no-compile"]
    places = [f"--target={scratch / 'site'}", f"--config-settings=build-dir={scratch / 'build'}"]
    large = f"{GPU_TESTS}test_large_offsets.py"
    nccl = f"{GPU_TESTS}test_nccl.py"
    bench_options = ["-s", "--benchmark-quiet", "--device=cuda", f"-k={rows}", f"--results={scratch / 'rows'}"]
    apart = [f"--ignore={ROOT / path}" for path in (large, nccl)]
    others = [*pytest("tests", workers=cores), f"--ignore={ROOT / GPU_TESTS}"]
    # A deadline is there to end a hang. Each leaves room for compiling every kernel afresh on a host with few cores.
    return [
        Step("build", 600, [*install, *places, str(ROOT)]),
        Step("machine", 120, ["-m", "bench.machine", str(scratch / "machine.json")]),
        Step("fastdg check", 420, ["-m", "fastdg", "check"], overlaps=True),
        Step("train on arrays", 300, ["-m", "tools.train_check", "arrays"], needs_gpu=True, overlaps=True),
        Step("train on images", 300, ["-m", "tools.train_check", "images"], needs_gpu=True, overlaps=True),
        Step("GPU tests", 900, [*pytest(GPU_TESTS, workers=min(cores, 4)), *apart], overlaps=True),
        Step("NCCL", 420, pytest(nccl), overlaps=True),  # apart, so that a collective that hangs costs no other test
        Step("other tests", 1800, others, needs_gpu=True, overlaps=True),
        Step("large offsets", 420, pytest(large)),  # one at a time: each takes much of the card's memory
        Step(
            "embedding", 600, ["-m", "bench.jobs.frozen", "gpu", f"--out={scratch / 'backbones.json'}"], needs_gpu=True
        ),
        Step("benchmarks", 1800, [*pytest("bench/test_ops.py"), *bench_options]),
    ]


def source_hash(root: Path) -> str:
    """SHA-256 of the GPU code: the files' contents, joined in byte order of their paths."""
    paths = sorted((path for pattern in GPU_SOURCES for path in root.glob(pattern)), key=os.fsencode)
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def current_commit() -> str | None:
    """It ends in "-dirty" if tracked files have changed. A copy of the tree has none."""
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def _files(step: Step, scratch: Path) -> tuple[Path, Path]:
    """The log of its tests, and its output."""
    return scratch / f"{results.slug(step.name)}.jsonl", scratch / f"{results.slug(step.name)}.txt"


def _start(step: Step, scratch: Path) -> subprocess.Popen[bytes]:
    # Steps run in the scratch folder, where the package just built comes first. The checkout serves if that failed.
    path = [str(scratch / "site"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), str(ROOT)]
    log, output = _files(step, scratch)
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, path)), "PYTHONUNBUFFERED": "1"}
    env[outcomes.VARIABLE] = str(log)
    if step.overlaps:  # There is already a process for each core.
        env |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with output.open("w") as file:
        command = [sys.executable, *step.arguments]
        return subprocess.Popen(command, cwd=scratch, env=env, stdout=file, stderr=file, start_new_session=True)


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)  # with any workers, which would keep the card's memory
    child.wait()


def run_together(
    steps: list[Step], deadlines: list[float], scratch: Path
) -> Iterator[tuple[Step, dict[str, Any], outcomes.Outcomes]]:
    """Each step's record and tests, as it ends. The deadlines are on `time.monotonic`."""
    start = time.monotonic()
    running = {_start(step, scratch): (step, deadline) for step, deadline in zip(steps, deadlines, strict=True)}
    try:
        while running:
            time.sleep(0.02)
            for child, (step, deadline) in list(running.items()):
                if child.poll() is None and time.monotonic() < deadline:
                    continue
                status = "timed out" if child.returncode is None else "failed" if child.returncode else "passed"
                _end(child)
                del running[child]
                yield step, *_record(step, status, time.monotonic() - start, scratch)
    finally:
        for child in running:
            _end(child)


def _record(step: Step, status: str, seconds: float, scratch: Path) -> tuple[dict[str, Any], outcomes.Outcomes]:
    log, output = _files(step, scratch)
    text, tests = output.read_text(errors="replace"), outcomes.read(log)
    print(f"\n==== {step.name}: {status}\n{text}", end="", flush=True)
    counts = Counter(outcome for outcome, _ in tests.values())
    if status == "passed" and tests and not counts["passed"]:
        status = "not run"
    record: dict[str, Any] = {"status": status, "seconds": round(seconds, 1)}
    if tests:
        record["counts"] = dict(counts)
        for kind in ("failed", "not run"):
            record[kind] = {test: why for test, (outcome, why) in tests.items() if outcome == kind}
    if not tests or status in ("failed", "timed out"):
        record["output"] = results.without_paths(text).splitlines()[-40:]
    return record, tests


def faiss_verdict(tests: outcomes.Outcomes) -> dict[str, str]:
    """Passed only if every test of the FAISS GPU indexes did."""
    own = [outcome for test, outcome in tests.items() if test.startswith(FAISS_TESTS)]
    for kind in ("failed", "not run"):
        if reasons := [why for status, why in own if status == kind]:
            return {"status": kind, "reason": reasons[0]}
    return {"status": "passed"} if own else {"status": "not run", "reason": "its tests were not reached"}


def _in_turns(steps: list[Step]) -> Iterator[list[Step]]:
    for overlap, neighbours in groupby(steps, lambda step: step.overlaps):
        some = list(neighbours)
        yield from [some] if overlap else [[step] for step in some]


def _machine(scratch: Path) -> dict[str, Any]:
    path = scratch / "machine.json"
    return json.loads(path.read_text()) if path.exists() else {"cuda": False, "hardware": "unknown", "versions": {}}


def run_all(
    steps: list[Step], within: float, scratch: Path
) -> Iterator[tuple[Step, dict[str, Any], outcomes.Outcomes]]:
    deadline = time.monotonic()
    end = deadline + within
    for turn in _in_turns(steps):
        chosen = []
        for step in turn:
            if step.needs_gpu and not _machine(scratch)["cuda"]:
                yield step, {"status": "not run", "reason": "no CUDA device was found"}, {}
            elif time.monotonic() < end:
                print(f"starting {step.name}", flush=True)
                chosen.append(step)
        yield from run_together(chosen, [min(deadline + step.seconds, end) for step in chosen], scratch)
        deadline += max(step.seconds for step in turn)


def check(steps: list[Step], within: float, commit: str | None, scratch: Path) -> Iterator[dict[str, Any]]:
    """The report so far, after each step."""
    sources = source_hash(ROOT)
    records: dict[str, Any] = {}
    tests: outcomes.Outcomes = {}
    for step, record, step_tests in run_all(steps, within, scratch):
        records[step.name] = record | {"commit": commit}
        tests |= step_tests
        machine = _machine(scratch)
        passed = [status == "passed" for status, _ in tests.values()]
        passed += [name not in SET_UP for name, record in records.items() if record["status"] == "passed"]
        yield {
            "date": results.today(),
            "hardware": machine["hardware"],
            "versions": machine["versions"],
            "source_sha256": sources if machine["cuda"] and any(passed) else None,
            "faiss_gpu": faiss_verdict(tests),
            "steps": dict(records),
            "rows": {id_: row | {"commit": commit} for id_, row in benchmark_rows(tests, scratch).items()},
        }


def benchmark_rows(tests: outcomes.Outcomes, scratch: Path) -> dict[str, Any]:
    rows = {id_: row for path in scratch.glob("rows/*.json") for id_, row in results.load(path)["rows"].items()}
    for test, (status, why) in tests.items():
        if test.startswith("bench/") and test.endswith("]"):  # rows that were cut off could not record themselves
            rows.setdefault(test[test.index("[") + 1 : -1], {"status": status, "reason": why})
    return rows


def save(report: dict[str, Any], folder: Path, all_steps: list[Step]) -> Path:
    """Write the report. What it lacks comes from this card's earlier file, if that is about the same code."""
    # A run that reached no GPU must not replace one that did.
    path = folder / f"gpu-check-{results.slug(report['hardware']) if report['source_sha256'] else 'no-gpu'}.json"
    earlier = results.load(path) if path.exists() and report["source_sha256"] else {}
    whole = dict(report)
    if all(earlier.get(key) == report[key] for key in ("source_sha256", "versions")) and earlier:
        whole["steps"] = earlier["steps"] | report["steps"]
        measured = {id_: row for id_, row in earlier["rows"].items() if row["status"] == "measured"}
        whole["rows"] = earlier["rows"] | {
            id_: row for id_, row in report["rows"].items() if row["status"] != "not run" or id_ not in measured
        }
        if "GPU tests" not in report["steps"]:
            whole["faiss_gpu"] = earlier["faiss_gpu"]
        whole["note"] = report["note"] or earlier["note"]
    left_out = {"status": "not run", "reason": "it was not chosen, or not reached"}
    whole["steps"] = {step.name: whole["steps"].get(step.name, left_out) for step in all_steps}
    results.save(path, whole)
    return path


def parse(argv: list[str] | None, steps: list[Step]) -> argparse.Namespace:
    names = [results.slug(step.name) for step in steps]
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=results.FOLDER, help="the folder for the results file")
    parser.add_argument("--note", default="", help="what readers of the figures should know, such as a custom FAISS")
    parser.add_argument(
        "--steps", nargs="+", choices=names, default=names, metavar="STEP",
        help=f"run only these, and machine: {', '.join(names)}",
    )  # fmt: skip
    parser.add_argument("--deadline-scale", type=float, default=1.0, metavar="X", help="multiply every deadline by X")
    parser.add_argument("--within", type=float, default=math.inf, metavar="SECONDS", help="a deadline for the whole")
    parser.add_argument("--rows", default=ROWS, metavar="EXPRESSION", help="the benchmark rows, as pytest's -k")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    args = parser.parse_args(argv)
    if not args.within >= 1:
        parser.error(f"--within must be a second or more, got {args.within}")
    if not 0 < args.deadline_scale < math.inf:
        parser.error(f"--deadline-scale must be a positive number, got {args.deadline_scale}")
    return args


def main(argv: list[str] | None = None) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        args = parse(argv, plan(Path(scratch)))
        steps = plan(Path(scratch), args.rows)
        args.out.mkdir(parents=True, exist_ok=True)
        chosen = [
            replace(step, seconds=step.seconds * args.deadline_scale)
            for step in steps
            if results.slug(step.name) in (*args.steps, "machine")
        ]
        for report in check(chosen, args.within, args.commit or current_commit(), Path(scratch)):
            report["note"] = args.note
            if report["source_sha256"]:  # A job that is cut short keeps the steps that it finished.
                save(report, args.out, steps)
    path = save(report, args.out, steps)
    print("\n==== summary")
    for step, record in (report["steps"] | {"FAISS GPU": report["faiss_gpu"]}).items():
        counts = ", ".join(f"{count} {kind}" for kind, count in record.get("counts", {}).items())
        print(f"{step:<22}{record['status']:<11}{record.get('reason', counts)}")
        for test in list(record.get("failed", {}))[:20]:
            print(f"    {test}")
    print(f"Wrote {path}" if report["source_sha256"] else f"Nothing passed on a GPU, so {path} vouches for no code")
    broken = any(record["status"] in ("failed", "timed out") for record in report["steps"].values())
    return int(broken or not report["source_sha256"])


if __name__ == "__main__":
    sys.exit(main())
