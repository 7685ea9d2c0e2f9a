"""`fastdg compare`."""

import os
import sys
from pathlib import Path
from typing import Any

from fastdg._shared._text import aligned, printable
from fastdg.cli.console import Parser, fail, note, say
from fastdg.cli.variants import METHODS_HELP, add_shared, read_variants, show, slurm_settings
from fastdg.data.ranks import launched
from fastdg.experiment.config import layered, read_config
from fastdg.learners.folds import FORWARD, HELD_OUT, IN_DOMAIN, ORACLE
from fastdg.reading.task import SOURCES
from fastdg.tuning.comparing import compare, is_config
from fastdg.tuning.grid import folder_name
from fastdg.tuning.spaces import LINEAR, OTHER_LEARNERS
from fastdg.tuning.tables import score_tables


def main(parser: Parser, words: list[str]) -> int:
    _add_flags(parser)
    own = parser.early(words)
    if launched() and os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE"):
        # Whole runs share a machine better than one run's steps do, so the first rank starts a worker for each.
        if os.environ.pop("RANK") != "0":
            return 0
        own.jobs = own.jobs or int(os.environ["WORLD_SIZE"])
        for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            os.environ.pop(name, None)
    learners = ["erm" if name == "network" else name for name in own.learners or () if name != LINEAR]
    specs, sources = [*(own.methods or ()), *learners], own.data
    # A data set's own file comes between --config and the flags.
    defaults, config = (own.config, None) if any(map(is_config, sources)) else (None, own.config)
    base = layered(read_config(config) if config else {}, {"data": {"source": sources[0]} if sources else {}})
    shared, variants = read_variants(parser, words, specs, base, leave_out=["seed", "source"])
    if not (own.methods or own.learners):
        parser.error("the following arguments are required: --methods")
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
    for caption, table in score_tables(summary).items():
        say(f"\n{caption}\n{aligned(table)}")
    each = summary["data_sets"].values() if sources[1:] else [summary]
    failed = sum(bool(run["error"]) for one in each for run in one["runs"] if run["method"] != LINEAR)
    say(f"\nwrote {out / 'compare.md'} and {out / 'compare.csv'}" + (f"; {failed} run(s) failed" if failed else ""))
    return int(failed > 0)


def _add_flags(parser: Parser) -> None:
    add, learners = parser.add_argument, ["network", *OTHER_LEARNERS, LINEAR]
    add("--data", nargs="+", default=[], metavar="NAME|PATH", help=f"one or more of: a config file, {SOURCES}")
    add("--methods", nargs="+", metavar="M", help=METHODS_HELP)
    add("--learners", nargs="+", choices=learners, metavar="L", help="more rows: forest, blend, or network for ERM")
    add("--seeds", type=int, default=3, metavar="N", help="runs with the seeds 0 to N - 1 (default: 3)")
    add("--trials", type=int, metavar="N", help="search this many settings for each method, held-out domain and seed")
    add("--selection", metavar="RULE", help=f"for --trials: {IN_DOMAIN} (default), {HELD_OUT}, {FORWARD} or {ORACLE}")
    add("--metrics", nargs="+", metavar="NAME", help="to tabulate, of those that --select takes (default: the usual)")
    add("--no-baseline", action="store_true", help="leave out the row of a linear model")
    add("--keep-checkpoints", action="store_true", help="of finished runs too, so that more --epochs can go on")
    add_shared(parser, jobs="1")
    add("--out", type=Path, metavar="DIR", help="for the runs and the tables (default: runs/compare-<data>)")


def _show(kind: str, value: Any) -> None:
    if kind in ("note", "trial"):
        show(kind, value, indent="  ")
    elif kind == "start":
        state = ": finished before" if value["finished_before"] else ""
        say(f"[{value['number']}/{value['of']}] {_name(value)}{state}", sys.stderr)
    elif value["error"] and value["method"] == LINEAR:
        note([f"{_name(value)}: {value['error']}"])
    elif value["error"]:
        fail("compare", f"{printable(value['error'])} ({_name(value)})", status=1)
    else:
        note(value["warnings"], "warning")


def _name(run: dict[str, Any]) -> str:
    return printable(f"{run['method']}, {run['held_out']}, seed {run['seed']}")
