"""The README's figures: whole jobs, and then the ops against their strongest baselines."""

from pathlib import Path
from typing import Any

from bench import results
from bench.report.tables import table
from bench.rows import OUR_TORCH

FILE = "ops-amd-epyc-avx512-2-threads.json"
OPS = (
    "match_infonce-cpu-64x5x2048",
    "supcon-cpu-8192x128",
    "coral-cpu-3x32x2048",
    "mmd-cpu-3x32x2048",
    "match_nearest-cpu-500000x256",
    "mix_gather-cpu-uint8",
    "augment-cpu-one_core",
)


def _line(row: dict[str, Any]) -> list[str]:
    best: dict[str, float] = {}  # each baseline's faster form
    for side, seconds in sorted(row["seconds"].items(), key=lambda item: item[1]["median"]):
        best.setdefault(side.split("/")[0], seconds["median"])
    ours = best.pop("fastdg")
    best.pop(OUR_TORCH, None)
    strongest, *others = (f"**{seconds / ours:.1f}x** {name}" for name, seconds in best.items())
    return [f"`{row['op']}`", row["shape"], strongest, "; ".join(others).replace("**", "")]


def text(folder: Path) -> str:
    file, folder_job = results.load(folder / FILE), results.load(folder / "jobs-folder.json")["lines"]
    (time, score, _), largest = folder_job, results.load(folder / "scale.json")["runs"][-1]
    jobs = [
        [
            time["work"],
            f"**{time['ours']:.0f} s, {score['ours']:.1f}%** on an unseen domain",
            f"{time['theirs']:.0f} s and {score['theirs']:.1f}% by {time['against']}",
        ],
        [
            f"MatchDG on {largest['samples']:,} vectors: an epoch of each phase, and a match update",
            f"**{sum(largest['seconds'].values()):.0f} s**, in {largest['private_bytes'] / 2**30:.1f} GiB",
            "",
        ],
    ]
    ops = table(["Op", "Shape", "Over the strongest baseline", "Over others"], [_line(file["rows"][op]) for op in OPS])
    where = f"Measured on: {file['hardware']}. Losses are timed forward plus backward."
    return f"{table(['Job', 'fastdg', 'The plain way'], jobs)}\n\n{ops}\n\n{where}"
