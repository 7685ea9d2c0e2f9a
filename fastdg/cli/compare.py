"""`fastdg compare`."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from fastdg._shared._text import aligned, printable
from fastdg.cli.console import Parser, fail, note, say
from fastdg.cli.variants import METHODS_HELP, add_shared, read_variants, show, slurm_settings
from fastdg.data.ranks import launched
from fastdg.learners.folds import HELD_OUT, IN_DOMAIN, ORACLE
from fastdg.tuning.comparing import compare
from fastdg.tuning.data_sets import is_config, table_of
from fastdg.tuning.grid import folder_name
from fastdg.tuning.spaces import LINEAR, OTHER_LEARNERS
from fastdg.tuning.tables import score_tables


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    sources, words = _data_sets(parser.prog, words)
    own = _own_parser(parser.prog).parse_known_args(words)[0]
    if not (own.methods or own.learners or {"-h", "--help"} & set(words)):
        parser.error("the following arguments are required: --methods")
    if launched() and os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE"):
        # Whole runs share a machine better than one run's steps do, so the first rank starts a worker for each.
        if os.environ.pop("RANK") != "0":
            return 0
        own.jobs = own.jobs or int(os.environ["WORLD_SIZE"])
        for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            os.environ.pop(name, None)
    learners = ["erm" if name == "network" else name for name in own.learners or () if name != LINEAR]
    specs, own_parser = [*(own.methods or ()), *learners], partial(_own_parser, parser.prog)
    # A data set's own file comes between --config and the flags.
    defaults, config = (own.config, None) if any(map(is_config, sources)) else (None, own.config)
    shared, variants = read_variants(parser, own_parser, words, specs, config, leave_out=["seed"])
    name = folder_name("-".join(Path(one).stem for one in sources or [shared.data.source]))
    out = own.out or Path("runs") / f"compare-{name}"
    summary = compare(
        shared,
        out,
        methods=variants,
        data=sources if sources[1:] else None,
        defaults=defaults,
        seeds=own.seeds,
        trials=own.trials,
        selection=own.selection,
        metrics=own.metrics,
        baseline=not own.no_baseline,
        keep_checkpoints=own.keep_checkpoints,
        jobs=own.jobs,
        slurm=slurm_settings(own.slurm),
        tell=_show,
    )
    for caption, table in (table_of if sources[1:] else score_tables)(summary).items():
        say(f"\n{caption}\n{aligned(table)}")
    each = summary["data_sets"].values() if sources[1:] else [summary]
    failed = sum(bool(run["error"]) for one in each for run in one["runs"] if run["method"] != LINEAR)
    say(f"\nwrote {out / 'compare.md'} and {out / 'compare.csv'}" + (f"; {failed} run(s) failed" if failed else ""))
    return int(failed > 0)


def _data_sets(prog: str, words: list[str]) -> tuple[list[str], list[str]]:
    """What `--data` names, and the words with only the first of those."""
    (parser := Parser(prog=prog, add_help=False)).add_argument("--data", nargs="+", default=[])
    own, rest = parser.parse_known_args(words)
    return (own.data, [*rest, f"--data={own.data[0]}"]) if own.data[1:] else (own.data, words)


def _own_parser(prog: str) -> Parser:
    parser = Parser(prog=prog, add_help=False)
    add = parser.add_argument
    add("--methods", nargs="+", metavar="M", help=METHODS_HELP)
    add(
        "--learners",
        nargs="+",
        choices=["network", *OTHER_LEARNERS, LINEAR],
        metavar="L",
        help="more rows: forest, blend, or network for ERM",
    )
    add("--seeds", type=int, default=3, metavar="N", help="runs with the seeds 0 to N - 1 (default: 3)")
    add("--trials", type=int, metavar="N", help="search this many settings for each method, held-out domain and seed")
    add("--selection", metavar="RULE", help=f"which trial wins: {IN_DOMAIN} (the default), {HELD_OUT} or {ORACLE}")
    add("--metrics", nargs="+", metavar="NAME", help="to tabulate, of those that --select takes (default: the usual)")
    add("--no-baseline", action="store_true", help="leave out the row of a linear model")
    add(
        "--keep-checkpoints",
        action="store_true",
        help="of finished runs too, so that more --epochs can go on from them",
    )
    add_shared(parser, jobs="1")
    add("--out", type=Path, metavar="DIR", help="for the runs and the tables (default: runs/compare-<data>)")
    return parser


def _show(kind: str, value: Any) -> None:
    if kind in ("note", "trial"):
        show(kind, value, indent="  ")
    elif kind == "start":
        state = ": finished before" if value["finished_before"] else ""
        say(f"[{value['number']}/{value['of']}] {_name(value)}{state}", sys.stderr)
    elif value["error"] and value["method"] == LINEAR:
        note([f"{_name(value)}: {value['error']}"])
    elif value["error"]:
        fail("compare", ValueError(f"{printable(value['error'])} ({_name(value)})"), status=1)
    else:
        note(value["warnings"], "warning")


def _name(run: dict[str, Any]) -> str:
    return printable(f"{run['method']}, {run['held_out']}, seed {run['seed']}")
