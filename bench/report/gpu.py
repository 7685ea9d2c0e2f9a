"""What has run on a GPU and how it compared, from the records of `make gpu-check`."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from bench import results
from bench.gpu_check import source_hash
from bench.report import ops
from bench.report.tables import table

Record = dict[str, Any]


def _records(folder: Path) -> dict[Path, Record]:
    records = {path: results.load(path) for path in sorted(folder.glob("gpu-check-*.json"))}
    return {path: record for path, record in records.items() if record["source_sha256"]}


def _where(record: Record) -> str:
    parts = [*record["steps"].values(), *record["rows"].values()]
    commits = sorted({part["commit"] or "unknown" for part in parts if "commit" in part})
    text = f"{record['hardware']}, at commit{'s' * (len(commits) > 1)} {' and '.join(commits)}."
    if record["source_sha256"] != source_hash(results.ROOT):
        text += " **The kernels have changed since, and no run of them as they now stand is recorded.**"
    return text


def _ranges(record: Record) -> str:
    """Each op's least and greatest speed-up. Our own other paths and a bare copy are no rivals."""
    ratios = defaultdict(list)
    for row in record["rows"].values():
        if row["status"] != "measured" or "sweep" in row or not row["op"].isidentifier():  # The last are the trainer's.
            continue
        if rivals := [ratio for side, ratio in ops.speed_ups(row).items() if not side.startswith(("our ", "copy"))]:
            ratios[row["op"]].append(min(rivals))
    lines = [
        [f"`{op}`", str(len(own)), " to ".join(dict.fromkeys(map(_times, (min(own), max(own)))))]
        for op, own in ratios.items()
    ]
    return table(["Op", "Shapes timed", "Speed-up over the strongest baseline"], lines)


def _times(ratio: float) -> str:
    return f"{ratio:.2g}x" if ratio < 10 else f"{ratio:.0f}x"


def _step_line(name: str, step: Record) -> list[str]:
    status = step["status"] if step["status"] in ("passed", "not run") else f"**{step['status']}**"
    counts = ", ".join(f"{count:,} {kind}" for kind, count in step.get("counts", {}).items())
    return [name, status, step.get("reason", counts).partition("\n")[0]]


def speed(folder: Path) -> str:
    return "\n\n".join(f"{_ranges(record)}\n\n{_where(record)}".strip() for record in _records(folder).values())


def runs(folder: Path) -> str:
    parts = []
    for path, record in _records(folder).items():
        steps = record["steps"] | {"FAISS's GPU indexes": record["faiss_gpu"]}
        versions = ", ".join(map(" ".join, record["versions"].items()))
        parts += [
            f"{_where(record)} It ran on {record['date']} with {versions}."
            f" [The record](../../bench/results/{path.name}) names each test that failed or was not run.",
            table(["Step", "Result", "Details"], [_step_line(name, step) for name, step in steps.items()]),
            _ranges(record),
        ]
    return "\n\n".join(filter(None, parts))
