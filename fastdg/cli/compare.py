"""`fastdg compare`."""

import argparse
import copy
import json
import re
import shlex
import statistics
import sys
from pathlib import Path
from typing import Any

from fastdg._random import seed_for
from fastdg._settings import check_number
from fastdg._text import aligned, as_csv, markdown, printable
from fastdg.cli import train
from fastdg.cli.data_flags import request_from
from fastdg.cli.errors import Parser
from fastdg.cli.method_flags import add_method_arguments, build_method
from fastdg.data.readers import read_task
from fastdg.methods import METHODS
from fastdg.train.ranks import launched
from fastdg.train.rundir import RESULTS

FIGURES = {"test_accuracy": "accuracy", "worst_group_accuracy": "worst-group accuracy"}
OWN_TEST_SET = "test set"

Scores = dict[str, dict[str, dict[int, dict[str, float]]]]  # method -> column -> seed -> figure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--methods", nargs="+", required=True, metavar="M",
        help=f'of {", ".join(METHODS)}; one may bring flags of its own, in quotes: "matchdg --matching balanced"',
    )  # fmt: skip
    add("--seeds", type=int, default=3, metavar="N", help="runs with the seeds 0 to N - 1 (default: %(default)s)")
    add("--out", type=Path, metavar="DIR", help="for the runs and the tables (default: runs/compare-<data>)")
    train.add_run_arguments(parser)
    add_method_arguments(parser, choice=False)


def run(args: argparse.Namespace) -> int:
    if launched():
        raise ValueError("compare runs in one process; start it without torchrun")
    check_number("--seeds", args.seeds, whole=True, at_least=1)
    variants = {spec: _variant(args, spec) for spec in args.methods}
    out, held_out = args.out or Path("runs") / f"compare-{_folder(Path(args.data).stem)}", _held_out(args)
    jobs = [(spec, column, seed) for spec in variants for column in held_out for seed in range(args.seeds)]

    def arguments(spec: str, column: str, seed: int) -> argparse.Namespace:
        own = copy.copy(variants[spec])
        own.seed, own.out, own.test_domains = (
            seed,
            out / _folder(spec) / _folder(column) / f"seed-{seed}",
            held_out[column],
        )
        if own.train_domains and own.test_domains:
            own.train_domains = [name for name in own.train_domains if name not in own.test_domains]
        return own

    # A method that cannot use the data, or runs made with other settings, must not come to light hours in.
    for spec in variants:
        finished = [job for job in jobs if job[0] == spec and (arguments(*job).out / RESULTS).exists()]
        _check(arguments(*(finished or [(spec, next(iter(held_out)), 0)])[0]), bool(finished))

    scores: Scores = {spec: {column: {} for column in held_out} for spec in variants}
    failed = 0
    for number, (spec, column, seed) in enumerate(jobs, 1):
        own = arguments(spec, column, seed)
        done = (own.out / RESULTS).exists()
        print(
            printable(f"[{number}/{len(jobs)}] {spec}, {column}, seed {seed}{': finished before' * done}"),
            file=sys.stderr,
        )
        if done or train.run(own, verbose=False) == 0:
            scores[spec][column][seed] = json.loads((own.out / RESULTS).read_text(encoding="utf-8"))
        else:
            failed += 1

    tables = {title: _table(scores, figure, args.seeds) for figure, title in FIGURES.items()}
    caption = f"Test {{}} in percent: mean ± standard deviation over {args.seeds} seed(s)"
    page = "\n".join(f"{caption.format(title)}\n\n{markdown(table)}" for title, table in tables.items())
    (out / "compare.md").write_text(page, encoding="utf-8")
    (out / "compare.csv").write_text(as_csv(_records(scores, args.seeds)), encoding="utf-8")
    for title, table in tables.items():
        print(f"\n{caption.format(title)}\n{aligned(table)}")
    print(f"\nwrote {out / 'compare.md'} and {out / 'compare.csv'}" + f"; {failed} run(s) failed" * bool(failed))
    return int(failed > 0)


def _variant(args: argparse.Namespace, spec: str) -> argparse.Namespace:
    """The shared flags, with one method's own on top."""
    train.add_arguments(parser := Parser(prog="fastdg compare"))
    own = parser.parse_args(["--method", *shlex.split(spec)], copy.deepcopy(args))
    if any(getattr(own, name) != getattr(args, name) for name in ("data", "test_domains", "out")) or own.seed:
        raise ValueError(f"{spec!r} cannot have its own --data, --test-domains, --out or --seed")
    own.resume = True
    build_method(own, {})
    return own


def _held_out(args: argparse.Namespace) -> dict[str, list[str] | None]:
    """Each of --test-domains in turn; else the data's own test set; else each domain in turn."""
    everything = copy.copy(args)
    everything.train_domains = None if args.test_domains else args.train_domains
    for name in args.test_domains or [None]:
        everything.test_domains = name and [name]
        task = read_task(args.data, request_from(everything))
    if not args.test_domains and len(task.test):
        return {OWN_TEST_SET: None}
    return {str(name): [str(name)] for name in args.test_domains or task.train.present_domains()}


def _check(own: argparse.Namespace, finished: bool) -> None:
    training = train.prepare(own)[0]
    if finished:
        try:
            training.open(own.out, resume=True)
        except ValueError as error:
            raise ValueError(f"{own.out} was run before, and {error}; choose another --out") from error
        finally:
            training.close()


def _folder(name: str) -> str:
    """Safe in any file system, and different for different names."""
    safe = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:60]
    return safe if safe == name else f"{safe}-{seed_for(ascii(name)):08x}".lstrip("-")


def _columns(by_column: dict[str, dict[int, Any]], figure: str, seeds: int) -> dict[str, list[float]]:
    """Each column's values and, if there are several, each seed's mean over them."""
    values = {column: [run[figure] for run in runs.values()] for column, runs in by_column.items()}
    whole = [seed for seed in range(seeds) if all(seed in runs for runs in by_column.values())]
    means = [statistics.mean(runs[seed][figure] for runs in by_column.values()) for seed in whole]
    return values | ({"mean of all": means} if len(values) > 1 else {})


def _table(scores: Scores, figure: str, seeds: int) -> list[list[str]]:
    def cell(values: list[float]) -> str:
        spread = f" ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return (
            f"{100 * statistics.mean(values):.1f}{spread}" + f" ({len(values)} of {seeds})" * (len(values) < seeds)
            if values
            else "failed"
        )

    rows = {spec: _columns(by_column, figure, seeds) for spec, by_column in scores.items()}
    return [["method", *next(iter(rows.values()))], *([spec, *map(cell, row.values())] for spec, row in rows.items())]


def _records(scores: Scores, seeds: int) -> list[list[object]]:
    rows: list[list[object]] = [
        ["method", "held_out", "runs", *(f"{f}_{part}" for f in FIGURES for part in ("mean", "std"))]
    ]
    for spec, by_column in scores.items():
        figures = [_columns(by_column, figure, seeds) for figure in FIGURES]
        for column in figures[0]:
            rows.append([spec, column, len(figures[0][column])])
            for values in (figure[column] for figure in figures):
                rows[-1] += [statistics.mean(values) if values else "", statistics.stdev(values) if values[1:] else ""]
    return rows
