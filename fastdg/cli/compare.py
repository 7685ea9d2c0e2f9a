"""`fastdg compare`."""

import argparse
import re
import shlex
import statistics
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from fastdg._random import seed_for
from fastdg._settings import check_number
from fastdg._text import aligned, as_csv, markdown, printable
from fastdg.cli import train
from fastdg.cli.console import note, say
from fastdg.cli.errors import Parser
from fastdg.cli.flags import Flags
from fastdg.data.task import Task
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config, as_yaml, layered, read_config
from fastdg.experiment.frozen import backbone_settings, embedded
from fastdg.experiment.job import Job, prepare
from fastdg.experiment.method_choice import find_method
from fastdg.experiment.reading import read
from fastdg.experiment.recipes import before_reading
from fastdg.experiment.stored import stored_config, stored_results
from fastdg.methods import METHODS
from fastdg.train import Method, identity
from fastdg.train.ranks import launched
from fastdg.train.rundir import CHECKPOINT, METRICS, PREVIOUS

FIGURES = {"test_accuracy": "accuracy", "worst_group_accuracy": "worst-group accuracy"}
OWN_TEST_SET = "test set"
SHARED = "compare.yaml"  # the settings that were given for all methods
EACH_RUNS_OWN = ("seed", "test_domains", "train_domains")

Scores = dict[str, dict[str, dict[int, dict[str, float]]]]  # method -> column -> seed -> figure


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    early = _own_parser(parser.prog, required=False).parse_known_args(words)[0]
    kinds = {spec: find_method(next(iter(shlex.split(spec)), spec)) for spec in early.methods or ()}

    def flags_for(kind: type[Method] | None) -> Flags:
        flags = Flags(parser.prog, parser.description, parents=[_own_parser(parser.prog, required=True)])
        flags.add_section("data")
        flags.add_section("model")
        flags.add_section("training", leave_out=["seed"])
        flags.add_methods(kind, list(kinds.values()))
        return flags

    flags = flags_for(None)
    given = flags.read(words)[0]
    if launched():
        raise ValueError("compare runs in one process; start it without torchrun")
    check_number("--seeds", early.seeds, whole=True, at_least=1)
    file = read_config(early.config) if early.config else {}
    source = flags.experiment(file | {"method": {}}, given).data.source
    out = early.out or Path("runs") / f"compare-{_folder(Path(source).stem)}"
    before = read_config(out / SHARED) if (out / SHARED).is_file() else {}

    variants = {}
    for spec, kind in kinds.items():
        name, *its_flags = shlex.split(spec)
        if {word.partition("=")[0] for word in its_flags} & {"--data", "--test-domains", "--out", "--seed"}:
            raise ValueError(f"{spec!r} cannot have its own --data, --test-domains, --out or --seed")
        flags = flags_for(kind)
        own, rest = flags.read([*words, *its_flags])
        note(f"{flag} has no effect on {kind.flag}" for flag in rest["unused"])
        asked = layered(file, {"method": {"name": name}})
        base = layered(before, _stored_recipe(out, spec, layered(asked, own)), asked)
        train.announce_files(layered(base, own), words)
        variants[spec] = flags.experiment(base, own)

    shared: Config = layered(before, file, given) | {"method": {}}
    first = next(iter(variants.values()))
    columns = _held_out(Experiment({"source": first.data.source} | shared["data"]))
    runs = {
        (spec, column, seed): _one_run(experiment, columns[column], seed)
        for spec, experiment in variants.items()
        for column in columns
        for seed in range(early.seeds)
    }
    folders = {key: out / _folder(key[0]) / _folder(key[1]) / f"seed-{key[2]}" for key in runs}
    read_once = _LatestTask()

    # A method that cannot use the data, or runs made with other settings, must not come to light hours in.
    finished, tried = {}, set()
    for key, experiment in runs.items():
        if key[0] not in tried or folders[key].exists():
            tried.add(key[0])
            with closing(_prepare(experiment, read_once)) as job:
                finished[key] = _checked_results(job, folders[key])
    out.mkdir(parents=True, exist_ok=True)
    (out / SHARED).write_text(as_yaml(shared), encoding="utf-8")

    scores: Scores = {spec: {column: {} for column in columns} for spec in variants}
    failed = 0
    for number, (key, experiment) in enumerate(runs.items(), 1):
        (spec, column, seed), results = key, finished.get(key)
        state = ": finished before" if results else ""
        say(printable(f"[{number}/{len(runs)}] {spec}, {column}, seed {seed}{state}"), sys.stderr)
        if results is None:
            with closing(_prepare(experiment, read_once)) as job:
                job.open(folders[key], resume=True)
                note(job.notes)
                results = train.finish(job, "compare")
        if results is None:
            failed += 1
        else:
            note(results.get("warnings", ()), "warning")
            scores[spec][column][seed] = results
    _tabulate(scores, early.seeds, out)
    say(f"\nwrote {out / 'compare.md'} and {out / 'compare.csv'}" + (f"; {failed} run(s) failed" if failed else ""))
    return int(failed > 0)


def _own_parser(prog: str, required: bool) -> Parser:
    parser = Parser(prog=prog, add_help=False)
    add = parser.add_argument
    add(
        "--methods",
        nargs="+",
        required=required,
        metavar="M",
        help=f"of {', '.join(METHODS)}, or FILE.py:CLASS; one may bring flags of its own, in quotes: "
        '"matchdg --matching balanced"',
    )
    add("--seeds", type=int, default=3, metavar="N", help="runs with the seeds 0 to N - 1 (default: 3)")
    add("--config", metavar="FILE", help=train.CONFIG_HELP)
    add("--out", type=Path, metavar="DIR", help="for the runs and the tables (default: runs/compare-<data>)")
    return parser


def _stored_recipe(out: Path, spec: str, asked: Config) -> Config:
    """The settings of one stored run of this method, to which all its runs are then held.

    A method that is new to the folder takes those of a plain built-in one, unless it is asked to differ from them.
    """

    def first_of(name: str) -> Config:
        runs = sorted(out.joinpath(_folder(name)).glob("*/seed-*"))
        configs = filter(None, map(stored_config, runs))
        config = next(configs, {})
        if config and "source" not in config["data"]:  # An unfinished run of fastdg 0.1.0 does not know it.
            config = next((other for other in configs if "source" in other["data"]), config)
        return {title: {k: v for k, v in values.items() if k not in EACH_RUNS_OWN} for title, values in config.items()}

    if own := first_of(spec):
        return own
    other: Config = next(filter(None, map(first_of, METHODS)), {}) | {"method": {}}
    differs = any(other[title].get(key, value) != value for title in other for key, value in asked[title].items())
    return {} if differs else other


def _held_out(shared: Experiment) -> dict[str, list[str] | None]:
    """Each of --test-domains in turn; else the data's own test set; else each domain in turn."""
    unchecked = shared.updated(data={"check_inputs": False, "skip_bad_images": False})
    if names := shared.data.test_domains:
        for name in names:
            read(unchecked.updated(data={"test_domains": [name], "train_domains": None}).data)
    elif len((task := read(unchecked.data)).test):
        return {OWN_TEST_SET: None}
    else:
        names = task.train.present_domains()
    return {str(name): [str(name)] for name in names}


def _one_run(experiment: Experiment, held_out: list[str] | None, seed: int) -> Experiment:
    sources = experiment.data.train_domains
    if sources and held_out:
        sources = [name for name in sources if str(name) not in held_out]
    return experiment.updated(data={"test_domains": held_out, "train_domains": sources}, training={"seed": seed})


class _LatestTask:
    """Runs that follow one another on the same data, and the same frozen backbone, share its reading and embedding."""

    def __init__(self) -> None:
        self.kept: dict[object, Task] = {}

    def __call__(self, experiment: Experiment) -> Task:
        key = experiment.data, experiment.model.freeze_backbone and backbone_settings(experiment.model)
        if key not in self.kept:
            self.kept = {key: embedded(experiment, read(experiment.data))}
        return self.kept[key]


def _prepare(experiment: Experiment, task_for: _LatestTask) -> Job:
    experiment = before_reading(experiment)
    return prepare(experiment, task_for(experiment))


def _checked_results(job: Job, folder: Path) -> dict[str, Any] | None:
    """The results of the run in `folder`, if it has nothing left to train. One with other settings raises."""
    results = stored_results(folder)
    try:
        if results and not any((folder / name).exists() for name in (CHECKPOINT, PREVIOUS)):
            now = {name: value for name, value in job.run.config.items() if name not in identity.MAY_CHANGE}
            identity.require_same(job.run.defaults | results["config"], identity.plain(now), "its results")
        elif any((folder / name).exists() for name in (METRICS, CHECKPOINT, PREVIOUS)):
            job.open(folder, resume=True)
    except ValueError as error:
        raise ValueError(f"{folder} was run before, and {error}; choose another --out") from error
    return results if results and results["config"]["epochs"] == job.experiment.training.epochs else None


def _tabulate(scores: Scores, seeds: int, out: Path) -> None:
    tables = {title: _table(scores, figure, seeds) for figure, title in FIGURES.items()}
    caption = f"Test {{}} in percent: mean ± standard deviation over {seeds} seed(s)"
    page = "\n".join(f"{caption.format(title)}\n\n{markdown(table)}" for title, table in tables.items())
    (out / "compare.md").write_text(page, encoding="utf-8")
    (out / "compare.csv").write_text(as_csv(_records(scores, seeds)), encoding="utf-8")
    for title, table in tables.items():
        say(f"\n{caption.format(title)}\n{aligned(table)}")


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
