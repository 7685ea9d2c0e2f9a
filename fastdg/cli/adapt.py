"""`fastdg adapt`."""

import argparse
from pathlib import Path
from typing import Any

from fastdg._shared._text import aligned, printable
from fastdg.adapting import adapt
from fastdg.cli.console import note, say
from fastdg.cli.predict import add_reading, add_run
from fastdg.experiment.figures import figure, signed, title_of
from fastdg.outputs import REPORT


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_run(parser)
    add = parser.add_argument
    add("inputs", type=Path, metavar="NEW_DATA", help="as fastdg predict takes it; any labels in it are used")
    add("--out", type=Path, required=True, metavar="DIR", help="for the adapted run")
    add("--data", metavar="PATH", help="the run's training data, if it has moved")
    add_reading(parser)
    flags = vars(parser.parse_args(words))
    summary = adapt(**flags, tell=lambda text: note([text], "warning"))
    say(_steps(summary))
    say("\n".join(map(printable, _findings(summary))))
    files = f"{REPORT} and {summary['to_label']}"
    say(printable(f"wrote {flags['out']}, with {files}; its model holds no row of the new data"))
    return 0


def _steps(summary: dict[str, Any]) -> str:
    metric, rows = summary["gain_metric"], [["step", "verdict", "rehearsed gain"]]
    for step in summary["steps"] + summary["passed_over"]:
        verdict = ("applied" if step["applied"] else "passed over") + (f": {step['reason']}" if step["reason"] else "")
        rows.append([step["name"], verdict, signed(step["gain"], metric)])
    return f"{summary['samples']:,} new samples, {summary['labels']:,} with a label\n{aligned(rows, left=2)}\n"


def _findings(summary: dict[str, Any]) -> list[str]:
    estimate, shift = summary["estimate"], summary["shift"]
    value, low, high = (figure(estimate[key], estimate["metric"]) for key in ("value", "low", "high"))
    lines = [
        f"estimated {title_of(estimate['metric'])}: {value} ({estimate['level']:.0%} interval {low} to {high})",
        f"  {estimate['caveat']}",
    ]
    if not summary["steps"]:
        lines.insert(0, "no step helped without doing harm, so nothing is changed; that is a good result too")
    if shift["columns"]:
        shifts = (f"{one['name']} ({one['shift']:.0%})" for one in shift["columns"][:5])
        lines.append(f"columns that shifted: {', '.join(shifts)}")
    if moved := [one for one in shift["classes"] if abs(one["new"] - one["training"]) > 0.05]:
        shares = (f"{one['name']} ({one['training']:.0%} to {one['new']:.0%})" for one in moved[:5])
        lines.append(f"classes whose shares seem to have changed: {', '.join(shares)}")
    unfamiliar = shift["unfamiliar"]
    return [*lines, f"samples unlike any in training: {unfamiliar['count']:,} ({unfamiliar['share']:.0%})"]
