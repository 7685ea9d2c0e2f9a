"""`fastdg data`."""

import argparse
import json

import torch

from fastdg._text import aligned, printable
from fastdg.cli.data_flags import SOURCES, add_data_arguments, request_from, skipped_notes
from fastdg.data.inspection import bad_inputs, without
from fastdg.data.readers import read_task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="NAME|PATH", help=SOURCES)
    parser.add_argument("--json", action="store_true", help="print JSON, with every skipped file")
    add_data_arguments(parser)


def run(args: argparse.Namespace) -> int:
    task = read_task(args.data, request_from(args))
    if args.skip_bad_images:
        task = without(task, bad_inputs(task, skip=True))
    classes, names, parts = task.train.classes, task.train.domain_names, task.parts()
    groups = torch.cat([part.groups() for part in parts.values()])
    table = groups.bincount(minlength=len(classes) * len(names)).view(len(classes), len(names)).T.tolist()
    counts = {name: dict(zip(classes, row, strict=True)) for name, row in zip(names, table, strict=True) if any(row)}
    if args.json:
        summary = {
            "counts": counts,
            "splits": {name: len(part) for name, part in parts.items()},
            "gaps": {name: gaps for name, row in counts.items() if (gaps := [c for c, n in row.items() if not n])},
            "skipped": [{"name": name, "reason": why} for why, some in task.skipped.items() for name in some],
            "notes": task.notes,
        }
        print(json.dumps(summary, indent=1))
        return 0

    rows: list[list[object]] = [["", *counts, "all"]]
    rows += [[c, *(row[c] or "-" for row in counts.values()), sum(row[c] for row in counts.values())] for c in classes]
    rows.append(["all", *(sum(row.values()) for row in counts.values()), len(groups)])
    print(aligned(rows if len(counts) <= len(classes) or len(counts) < 8 else list(zip(*rows, strict=True))))
    print(
        f"\n{len(classes)} classes, {len(counts)} domains; "
        + ", ".join(f"{name} {len(part)}" for name, part in parts.items())
    )
    for note in task.notes + skipped_notes(task.skipped):
        print(f"note: {printable(note)}")
    return 0
