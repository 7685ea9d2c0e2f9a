"""The developers' tables: which goals the recorded runs meet, and how far each op is from its floor."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import results
from bench.report import ops
from bench.report.tables import table


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _of_jobs(folder: Path) -> Iterator[list[str]]:
    for path in sorted(folder.glob("jobs-*.json")):
        for line in results.load(path)["lines"]:
            ratio, start = line["ours"] / line["theirs"], [line["work"], line["against"]]
            if line["at_most"]:
                yield [*start, f"at most {line['at_most']:.3g}x", _verdict(ratio <= line["at_most"])]
            elif line["at_least"]:
                yield [*start, f"at least {line['at_least']:.3g}x", _verdict(ratio >= line["at_least"])]
    if (path := folder / "images.json").exists():
        speed = results.load(path)["speed"]
        yield [speed["work"], "a uint8 array", f"at most {speed['goal']}x", _verdict(speed["ratio"] <= speed["goal"])]


def _memory_is_met(row: dict[str, Any]) -> bool:
    """A goal reads "under 256 MiB", or "1/20 of dense", which is of that baseline's leanest form."""
    sizes, goal = row["extra_bytes"], row["memory_goal"]
    if limit := re.fullmatch(r"under ([\d.]+) ([MG])iB", goal):
        return bool(sizes["fastdg"] < float(limit[1]) * 2 ** {"M": 20, "G": 30}[limit[2]])
    share, baseline = goal.removeprefix("1/").split(" of ")
    return bool(sizes["fastdg"] * int(share) <= min(ops.forms(baseline, sizes).values()))


def _of_ops(path: Path) -> str:
    file, lines = results.load(path), []
    rows = [row for row in file["rows"].values() if row["status"] == "measured" and "sweep" not in row]
    for row in rows:
        start = [f"`{row['op']}`", row["shape"]]
        for side, ratio in ops.speed_ups(row).items():
            if goal := row["goals"][side.split("/")[0]]:
                lines.append([*start, side.split("/")[0], f"{goal:g}x", _verdict(ratio >= goal)])
        if row["memory_goal"]:
            lines.append([*start, "", row["memory_goal"], _verdict(_memory_is_met(row))])
    if not lines:
        return ""
    goals = table(["Op", "Shape", "Against", "Goal", "Result"], lines)
    return f"### {file['hardware']}\n\n{goals}\n\n{ops.floors(rows)}".strip()


def text(folder: Path) -> str:
    jobs = table(["Work", "Against", "Goal", "Result"], list(_of_jobs(folder)))
    return "\n\n".join(filter(None, [jobs, *map(_of_ops, ops.paths(folder))]))
