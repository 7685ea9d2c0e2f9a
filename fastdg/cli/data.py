"""`fastdg data`."""

import argparse
import json

import torch

from fastdg._text import aligned, printable
from fastdg.cli.flags import Flags
from fastdg.experiment.reading import read, skipped_notes
from fastdg.experiment.schema import SOURCES


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    flags = Flags(parser.prog, parser.description)
    flags.add_argument("source", metavar="NAME|PATH", help=SOURCES)
    flags.add_argument("--json", action="store_true", help="print JSON, with every skipped file")
    flags.add_section(
        "data", leave_out=["source", "image_size", "augment", "full_decode", "check_inputs", "cache", "cache_dir"]
    )
    given, own = flags.read(words)
    task = read(
        flags.experiment({"data": {"source": own["source"], "check_inputs": False, "cache": False}}, given).data
    )
    classes, names, parts = task.train.classes, task.train.domain_names, task.parts()
    groups = torch.cat([part.groups() for part in parts.values()])
    table = groups.bincount(minlength=len(classes) * len(names)).view(len(classes), len(names)).T.tolist()
    counts = {name: dict(zip(classes, row, strict=True)) for name, row in zip(names, table, strict=True) if any(row)}
    if own.get("json"):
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
