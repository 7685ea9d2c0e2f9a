"""The README's figures. Each sets fastdg against the strongest baseline that was measured, wins and losses alike."""

import re
from pathlib import Path
from typing import Any

from bench import results
from bench.report import ops
from bench.report.tables import table
from bench.timing.rows import OUR_TORCH

FILE = "ops-intel-xeon-processor-avx512-2-threads.json"
OPS = (
    "supcon-cpu-8192x128",
    "match_infonce-cpu-64x5x2048",
    "coral-cpu-3x32x2048",
    "match_nearest-cpu-500000x256",
    "augment-cpu-one_core",
)


def _strongest(row: dict[str, Any]) -> tuple[float, list[str]]:
    side, ratio = next(one for one in ops.speed_ups(row).items() if one[0] not in (OUR_TORCH, "torch.add"))
    return ratio, [f"`{row['op']}`", row["shape"], side.replace("/", ", "), f"{ratio:.2g}x"]


def speed(folder: Path) -> str:
    """With the slowest of the mixing rows."""
    file = results.load(folder / FILE)
    rows = {name: row for name, row in file["rows"].items() if row["status"] == "measured" and "sweep" not in row}
    slowest = min(_strongest(row) for row in rows.values() if row["op"] == "mix_gather")
    lines = [*(_strongest(rows[name])[1] for name in OPS), slowest[1]]
    return f"{table(['Op', 'Shape', 'Strongest baseline', 'Speed-up'], lines)}\n\n{file['hardware']}."


def _seconds(cells: list[str]) -> str:
    total = sum(map(int, re.findall(r"(\d+) s", " ".join(cells))))
    return f"{total} s"


def quality(folder: Path) -> str:
    tables, images, by_hand, adapting = (
        results.load(folder / f"grid-{name}.json")["rows"]
        for name in ("search-tables", "search-images", "search-by-hand", "adapt-gains")
    )
    *each, mean = tables
    lines = [
        [
            f"Mean score on six tables, beside {peer}",
            f"{mean[2]} in {_seconds([row[2] for row in each])}",
            f"{mean[place]} in {_seconds([row[place] for row in each])}",
        ]
        for place, peer in ((5, "AutoGluon"), (4, "CatBoost's defaults"))
    ]
    scores = (f"{rows[-1][1]} in {_seconds([row[2] for row in rows])}" for rows in (images, by_hand))
    lines.append(["800 PACS images, each domain held out, beside SigLIP and a logistic regression by hand", *scores])
    gains = {row[0]: row[-1] for row in adapting}
    best = max((gain for name, gain in gains.items() if "SKADA" in name or "by hand" in name), key=float)
    work = "Points gained from unlabelled PACS features, beside the best of SKADA and standardising by hand"
    return table(
        ["In domains that training never saw", "fastdg", "The other"], [*lines, [work, gains["Unlabelled"], best]]
    )
