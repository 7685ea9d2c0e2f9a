"""`fastdg data`."""

import json
from dataclasses import replace
from typing import Any

import torch

from fastdg._shared._text import aligned, printable
from fastdg.cli.console import Parser
from fastdg.cli.flags import Flags
from fastdg.encoding.encoder import Context
from fastdg.encoding.kinds import encoded
from fastdg.encoding.sentences import NONE
from fastdg.experiment.columns import leak_warnings, profile, profile_notes, profile_table
from fastdg.reading.sources import read, what_is_unlearnable
from fastdg.reading.task import SOURCES, Request, Task, skipped_notes

OF_TRAINING = ("source", "image_size", "augment", "check_inputs", "text_encoder", "unlabelled")
MOST_SHOWN = 400  # rows of the terminal's table


def main(parser: Parser, words: list[str]) -> int:
    flags = Flags(parser)
    flags.add_argument("source", nargs="?", metavar="NAME|PATH", help=SOURCES)
    flags.add_argument("--json", action="store_true", help="print JSON, with every skipped file")
    flags.add_section("data", leave_out=OF_TRAINING)
    given, own = flags.read(words)
    if not own.source and len(given["data"].get("label_column", ())) < 2:
        flags.error("give the data's name or path")
    source = own.source or given["data"]["label_column"].pop()  # That flag takes all the words that follow it.
    experiment = flags.experiment({"data": {"source": source}}, given)
    request = Request(**experiment.data)
    task = encoded(read(request), experiment.model, Context(replace(request, text_encoder=NONE, cache=False)))
    columns = profile(task)
    notes = task.notes + profile_notes(columns) + leak_warnings(columns)
    notes += [f"fastdg train will refuse this: {why}" for why in filter(None, [what_is_unlearnable(task)])]
    counts, classes = _counts(task), task.train.classes if task.train.goal.has_classes else ["samples"]
    if own.json:
        print(json.dumps(_summary(task, counts, classes, notes) | {"features": columns}, indent=1))
        return 0
    print(_table(counts, classes))
    kind = task.train.goal.in_words(len(classes))
    sizes = ", ".join(f"{name} {len(part)}" for name, part in task.parts().items())
    print(f"\n{kind}, {len(counts)} domains; {sizes}")
    if task.layout:
        print(f"the folders are read as {printable(task.layout)}")
    if task.columns:
        print(f"\n{aligned(profile_table(columns, task.columns), left=2)}")
    for note in notes + skipped_notes(task.skipped):
        print(f"note: {printable(note)}")
    return 0


def _counts(task: Task) -> dict[Any, dict[Any, int]]:
    """By domain and class, of the pairs that have samples."""
    data, classifies = task.train, task.train.goal.has_classes
    domains = torch.cat([part.domains for part in task.parts().values()])
    labels = torch.cat([part.labels for part in task.parts().values()]) if classifies else 0
    width, counts = len(data.classes), dict[Any, dict[Any, int]]()
    for pair, count in zip(*(t.tolist() for t in (domains * width + labels).unique(return_counts=True)), strict=True):
        name = data.classes[pair % width] if classifies else "samples"
        counts.setdefault(data.domain_names[pair // width], {})[name] = count
    return counts


def _summary(task: Task, counts: dict[Any, dict[Any, int]], classes: list[Any], notes: list[str]) -> dict[str, Any]:
    """Absent pairs of class and domain are listed, unless there are millions."""
    absent = {
        name: [c for c in classes if c not in row] for name, row in counts.items() if len(counts) * len(classes) < 1e6
    }
    return {
        "counts": {name: dict.fromkeys(classes if absent else (), 0) | row for name, row in counts.items()},
        "splits": {name: len(part) for name, part in task.parts().items()},
        "gaps": {name: gaps for name, gaps in absent.items() if gaps},
        "skipped": [{"name": name, "reason": why} for why, some in task.skipped.items() for name in some],
        "notes": notes,
        "objective": task.train.objective,
        "layout": task.layout,
        "columns": task.columns,
    }


def _table(counts: dict[Any, dict[Any, int]], classes: list[Any]) -> str:
    if len(counts) > MOST_SHOWN or len(counts) * len(classes) > 20 * MOST_SHOWN:
        sizes = sorted(((name, sum(row.values())) for name, row in counts.items()), key=lambda pair: -pair[1])
        return aligned([("largest domains", "samples"), *sizes[:20]])
    rows: list[list[object]] = [["", *counts, "all"]]
    for name in classes:
        cells = [row.get(name, 0) for row in counts.values()]
        rows.append([name, *(cell or "-" for cell in cells), sum(cells)])
    if classes != ["samples"]:
        totals = [sum(row.values()) for row in counts.values()]
        rows.append(["all", *totals, sum(totals)])
    return aligned(rows if len(counts) <= len(classes) or len(counts) < 8 else list(zip(*rows, strict=True)))
