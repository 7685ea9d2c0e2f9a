"""The leading figures: whole jobs beside the plain way, and the ops against their strongest baselines."""

from pathlib import Path
from typing import Any

from bench import results
from bench.report import ops
from bench.report.tables import job_line, table
from bench.rows import OUR_TORCH

FILE = "ops-intel-xeon-processor-avx512-2-threads.json"
JOBS = ("folder", "photographs", "parallel")
OPS = (
    "augment-cpu-one_core",
    "match_infonce-cpu-64x5x2048",
    "supcon-cpu-8192x128",
    "coral-cpu-3x32x2048",
    "mmd-cpu-3x32x2048",
    "match_nearest-cpu-500000x256",
)


def whole_jobs(folder: Path, names: tuple[str, ...] = JOBS) -> str:
    files = [results.load(path) for name in names if (path := folder / f"jobs-{name}.json").exists()]
    lines = [job_line(line) for file in files for line in file["lines"]]
    if not lines:
        return ""
    hardware = "; ".join(sorted({file["hardware"] for file in files}))
    return f"{table(['Job', 'fastdg', 'The plain way', 'Its result', 'Ratio'], lines)}\n\nMeasured on: {hardware}."


def _op_line(row: dict[str, Any]) -> list[str]:
    ratios = {side.replace("/", ", "): ratio for side, ratio in ops.speed_ups(row).items() if side != OUR_TORCH}
    strongest, *others = ((f"{ratio:.{1 if ratio < 10 else 0}f}x", name) for name, ratio in ratios.items())
    return [f"`{row['op']}`", row["shape"], "**{}** {}".format(*strongest), "; ".join(map(" ".join, others))]


def text(folder: Path) -> str:
    file = results.load(folder / FILE)
    lines = [_op_line(file["rows"][op]) for op in OPS if file["rows"].get(op, {}).get("status") == "measured"]
    head = ["Op", "Shape", "Over the strongest baseline", "Over others"]
    where = f"Measured on: {file['hardware']}. Losses are timed forward plus backward."
    return "\n\n".join(filter(None, [whole_jobs(folder, JOBS[:2]), table(head, lines), where]))
