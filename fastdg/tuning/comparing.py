"""`compare`.

`compare.json` has:

- `kind` ("compare"), `data`, `objective`, `rule`, `trials` (None without a search), `seeds`, `notes`;
- `metric`, which selects; `metrics`, which are tabulated; and `higher_is_better`, for each of those;
- `columns`, the held-out domains; `methods`; `baseline` and `reference`, which name the linear and the ERM row, if any;
- `runs`, each with `method`, `held_out`, `seed`, `folder` (None for the baseline), `error`, the chosen `settings`,
  `trials` (their count by status), `validation` (of `metric`), `test` (by metric), `seconds`, `search_seconds` and
  `warnings`;
- `rows`, each with `method` and `cells`, by column and then "mean of all" if there are several. A cell has `runs`,
  `validation` and `test[metric]` as `{mean, std, error, seeds}`, `against_erm[metric]` as
  `{mean, low, high, level, pairs}` or None, `seconds` and `search_seconds`. A figure that the runs cannot give is None.
- `names`, which the tables use for methods from a file; `aligned`, the methods that saw the held-out inputs.

Of several data sets its `kind` is "data sets". It has `rows` with a cell for each, and their own files in `data_sets`.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg._shared._settings import check_number
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config, as_yaml, layered, python_files, read_config
from fastdg.learners.folds import FORWARD, HELD_OUT, IN_DOMAIN, ORACLE
from fastdg.objectives import OBJECTIVES, merit, selections
from fastdg.outputs import COMPARED, DATA_SETS, SHARED, OutputFolder, require_free
from fastdg.reading.task import TEST_INPUTS
from fastdg.tuning import data_sets, rules
from fastdg.tuning.grid import Columns, find_columns, folder_name, one_run, run_folder, stored_recipe
from fastdg.tuning.outlines import Outline, survey
from fastdg.tuning.pages import figure_of
from fastdg.tuning.runs import SUPERSEDED, finished, score, train
from fastdg.tuning.scheduler import Plan, Scheduler, WorkItem
from fastdg.tuning.spaces import LINEAR, Methods, linear_baseline, variants_of
from fastdg.tuning.standings import RunRecord, rows_of
from fastdg.tuning.study import Study, Tell, metric_of, published, rule_for, tell_losses
from fastdg.tuning.tables import write_tables

Key = tuple[str, str, int]  # method, column, seed


def compare(
    experiment: Experiment,
    out: str | os.PathLike[str],
    *,
    methods: Methods | None = None,
    data: Sequence[str | os.PathLike[str]] | None = None,
    defaults: str | os.PathLike[str] | None = None,
    seeds: int = 3,
    trials: int | None = None,
    selection: str | None = None,
    metrics: Sequence[str] | None = None,
    baseline: bool = True,
    keep_checkpoints: bool = False,
    jobs: int | None = 1,
    slurm: Mapping[str, Any] | None = None,
    tell: Tell = tell_losses,
) -> dict[str, Any]:
    """Train each method with each domain held out, for each seed. Write the tables to `out` and return `compare.json`.

    The experiment's test domains are held out in turn. The same call continues a comparison that was stopped, and
    whatever it leaves out comes from the folder.

    Args:
        methods: as `search` takes them. By default ERM and the experiment's own. A mapping's keys name the rows.
        data: several data sets, in place of the experiment's. Each gets a folder in `out`, beside a table of them all.
            A config file is a data set, whose settings fill in what the experiment leaves out.
        defaults: a config file that fills in what both of those leave out.
        seeds: the runs have the seeds 0 to `seeds` - 1.
        trials: the budget of a search inside each method, held-out domain and seed. The first trial has the defaults.
        selection: how that search chooses: "in-domain" (the default), "held-out-domain" or "oracle".
        metrics: those to tabulate. By default the objective's usual one, and for classes the worst group's accuracy.
        baseline: whether to add a row for a linear model.
        keep_checkpoints: whether the runs that this call trains keep theirs, from which more epochs can go on.
        jobs, slurm: as `search` takes them.
        tell: gets `("note", text)`, `("start", run)`, `("trial", record)` and `("end", run)`.
            By default, what is left out is a warning.
    """
    folder = Path(out).expanduser()
    _check(seeds, trials, selection)
    asked = variants_of(experiment, ["erm", experiment.method.name or "erm"] if methods is None else methods)
    one = partial(
        _compare_one,
        seeds=seeds,
        trials=trials,
        selection=selection,
        metrics=metrics,
        baseline=baseline,
        keep_checkpoints=keep_checkpoints,
        jobs=jobs,
        slurm=slurm,
        tell=tell,
    )

    def on(source: str, place: Path, only_check: bool = False) -> dict[str, Any]:
        settings = data_sets.settings_of(source, read_config(defaults) if defaults else {})
        for file in python_files(settings | {"method": {}}) if only_check or not data else ():
            tell("note", f"running {file}, which the stored settings name")
        own = {title: data_sets.on_data_set(variant, settings) for title, variant in asked.items()}
        return one(data_sets.on_data_set(experiment, settings | {"method": {}}), own, place, only_check=only_check)

    if not data:
        source = experiment.data.source
        return on(source, folder) if defaults or data_sets.is_config(source) else one(experiment, asked, folder)
    sources = data_sets.named([data] if isinstance(data, str) else [str(one) for one in data])
    folders = {name: folder_name(name) for name in sources}
    require_free(folder, data_sets.JOB)
    for name in sources:  # A mistake in the last must not come to light days in.
        on(sources[name], folder / folders[name], only_check=True)
    with closing(OutputFolder(folder, data_sets.JOB)) as output:
        output.write_json(DATA_SETS, {"folders": folders})
        summaries = {}
        for name in sources:
            tell("note", f"comparing on {name}")
            summaries[name] = on(sources[name], folder / folders[name])
        with output.together():
            return data_sets.write(output, data_sets.joined(summaries, folders))


def _compare_one(
    experiment: Experiment,
    asked: dict[str, Experiment],
    folder: Path,
    *,
    seeds: int,
    trials: int | None,
    selection: str | None,
    metrics: Sequence[str] | None,
    baseline: bool,
    keep_checkpoints: bool,
    jobs: int | None,
    slurm: Mapping[str, Any] | None,
    tell: Tell,
    only_check: bool = False,
) -> dict[str, Any]:
    with closing(Scheduler(folder, "comparison", jobs, slurm)) as scheduler:
        before = read_config(folder / SHARED, begun=True) if (folder / SHARED).is_file() else {}
        shared: Config = layered(before, experiment.to_dict()) | {"method": {}}
        trials, rule = _searches(scheduler, trials, selection)
        variants = {name: _as_stored(scheduler, name, variant, before) for name, variant in asked.items()}
        stored_files = {file for variant in variants.values() for file in python_files(variant.to_dict())}
        for file in sorted(stored_files.difference(*(python_files(variant.to_dict()) for variant in asked.values()))):
            tell("note", f"running {file}, which the stored settings name")
        erms = [
            name
            for name, variant in variants.items()
            if variant.method.name == "erm" and variant.model.learner == "network"
        ]
        reference = "erm" if "erm" in erms else next(iter(erms), None)
        model = variants[reference or next(iter(variants))]

        data = Experiment({"source": model.data.source} | shared["data"])
        columns, objective = scheduler.executor.alone(partial(find_columns, shared=data, out=folder))
        _check_metrics(metrics, objective)
        grid = _Grid(folder, variants, columns, seeds, trials, rule, keep_checkpoints, tell)
        # A method that cannot use the data, or runs made with other settings, must not come to light hours in.
        if trials:
            grid.survey(scheduler)
        else:
            grid.check_stored_runs(scheduler)
        if baseline:
            grid.add_baseline(scheduler, linear_baseline(model))

        if only_check:
            return {}

        output = scheduler.claim(with_plan=bool(trials))
        output.write(SHARED, as_yaml(shared))
        scheduler.carry_out(grid.plans())
        about = {"kind": "compare", "data": model.data.source, "methods": list(asked), "reference": reference}
        about["names"] = _own_names(asked)
        about["aligned"] = [
            name for name, one in variants.items() if one.data.unlabelled == TEST_INPUTS and one.method.kind.aligns
        ]
        with output.together():
            summary = scheduler.report(COMPARED, about | _summary(grid, objective, metrics, reference))
            write_tables(output, summary)
            output.write("compare.svg", figure_of({"": summary}))
    return summary


def _own_names(variants: Mapping[str, Experiment]) -> dict[str, str]:
    """For the tables, without the file that a user's class is in, unless that is all that tells two apart."""
    names = {
        name: name.replace(one.method.name or "erm", one.method.kind.flag, 1)
        for name, one in variants.items()
        if ".py:" in name
    }
    taken = [LINEAR, *(names.get(name, name) for name in variants)]
    return {name: own for name, own in names.items() if taken.count(own) == 1}


def _check(seeds: int, trials: int | None, selection: str | None) -> None:
    check_number("--seeds", seeds, whole=True, at_least=1)
    if trials is not None:
        check_number("--trials", trials, whole=True, at_least=1)
    if selection not in (None, IN_DOMAIN, HELD_OUT, FORWARD, ORACLE):
        raise InputError(f"--selection must be {IN_DOMAIN}, {HELD_OUT}, {FORWARD} or {ORACLE}, got {selection!r}")


def _check_metrics(metrics: Sequence[str] | None, objective: str) -> None:
    known = selections(OBJECTIVES[objective])
    if unknown := [name for name in metrics or () if name not in known]:
        raise InputError(f"--metrics takes {', '.join(known)} for {objective}, got {unknown[0]!r}")


def _searches(scheduler: Scheduler, trials: int | None, selection: str | None) -> tuple[int | None, str]:
    """The budget and the rule of the searches inside the comparison. The budget is None where there are none."""
    if not scheduler.agreed:
        if trials is None and selection in (None, IN_DOMAIN):
            return None, IN_DOMAIN
        if any(scheduler.path.glob("*/*/seed-*")):
            raise InputError(f"{scheduler.path} was run before, without --trials or --selection; choose another --out")
    scheduler.agree("selection", selection or scheduler.agreed.get("selection", IN_DOMAIN))
    scheduler.agreed["trials"] = trials or scheduler.agreed.get("trials", 1)
    return scheduler.agreed["trials"], scheduler.agreed["selection"]


def _as_stored(scheduler: Scheduler, name: str, asked: Experiment, before: Config) -> Experiment:
    """The runs of a search hold the settings that it drew, so there the plan says what was given."""
    if scheduler.agreed:
        return asked.over(layered(before, scheduler.agreed.get("variants", {}).get(name, {})))
    return asked.over(layered(before, stored_recipe(scheduler.path, name, asked.to_dict())))


@dataclass
class _Grid:
    """The runs of one comparison."""

    folder: Path
    variants: dict[str, Experiment]
    columns: Columns
    seeds: int
    trials: int | None
    rule: str
    keep_checkpoints: bool
    tell: Tell
    outlines: dict[tuple[str, str], Outline] = field(default_factory=dict)  # by method and column
    finished: dict[Path, dict[str, Any] | None] = field(default_factory=dict)  # the stored results
    records: dict[Key, RunRecord] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def keys(self) -> list[Key]:
        """Runs on the same data follow one another."""
        return [(name, column, seed) for column in self.columns for name in self.variants for seed in range(self.seeds)]

    def experiment(self, method: str, column: str, seed: int = 0) -> Experiment:
        return one_run(self.variants[method], self.columns[column], seed)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.tell("note", text)

    def check_stored_runs(self, scheduler: Scheduler) -> None:
        firsts = {(name, next(iter(self.columns)), 0) for name in self.variants}
        keys = [key for key in self.keys() if key in firsts or (self.folder / run_folder(*key)).exists()]
        runs = {self.folder / run_folder(*key): self.experiment(*key) for key in keys}
        self.finished = scheduler.executor.alone(partial(finished, runs=runs))

    def survey(self, scheduler: Scheduler) -> None:
        given = {name: one.without_incidentals() for name, one in self.variants.items()}
        for sections in given.values():  # More domains may be held out later.
            sections["data"].pop("test_domains", None)
        scheduler.agree("variants", given)
        for column in self.columns:
            outline = scheduler.survey({name: self.experiment(name, column) for name in self.variants}, column)
            for name, reason in outline.refused.items():
                raise InputError(f"{name}, with {column} held out: {reason}")
            rule_for(self.rule, outline)
            metric_of(outline)
            self.outlines |= {(name, column): outline for name in self.variants}

    def add_baseline(self, scheduler: Scheduler, linear: Experiment) -> None:
        try:
            for column, held_out in self.columns.items():
                work = partial(survey, variants={LINEAR: one_run(linear, held_out, 0)})
                self.outlines[LINEAR, column] = scheduler.executor.alone(work)
        except InputError as error:
            self.note(f"there is no linear baseline: {error}")
        else:
            self.variants = self.variants | {LINEAR: linear}

    def plans(self) -> Iterator[Plan]:
        numbers = {key: number for number, key in enumerate((key for key in self.keys() if key[0] != LINEAR), 1)}
        for key in self.keys():
            record: RunRecord = dict(zip(("method", "held_out", "seed"), key, strict=True))
            if key in numbers:
                done = bool(self.finished.get(self.folder / run_folder(*key)))
                self.tell("start", record | {"number": numbers[key], "of": len(numbers), "finished_before": done})
            self.records[key] = record | {"folder": None, "error": None, "settings": {}, "trials": {}}
            self.records[key] |= {"splits": {}, "seconds": None, "search_seconds": 0.0, "warnings": []}
            yield self._one(key, self.records[key])

    def _one(self, key: Key, record: RunRecord) -> Plan:
        experiment: Experiment | None = self.experiment(*key)
        budget = 1 if key[0] == LINEAR else self.trials or 1
        if budget > 1 or self.rule != IN_DOMAIN:
            experiment = yield from self._search(key, budget, record)
        if experiment is not None and key[0] == LINEAR:
            yield from self._score(key, experiment, record)
        elif experiment is not None:
            yield from self._train(key, experiment, record)
        self.tell("end", {name: record[name] for name in ("method", "held_out", "seed", "error", "warnings")})

    def _search(self, key: Key, budget: int, record: RunRecord) -> Plan:
        """Returns the experiment that scored best, as DomainBed chooses."""
        method, column, seed = key
        outline = self.outlines[method, column].for_seed(seed)
        metric = metric_of(outline)
        study = Study(
            variants={method: self.experiment(*key)},
            methods=[method],
            baselines=[],
            outline=outline,
            rule=self.rule,
            metric=metric,
            seed=seed,
            budget=budget,
            with_test=True,
            done=lambda trial: self.tell("trial", published(trial) | {"metric": metric}),
        )
        yield from study.plan()
        record["trials"] = dict(Counter(trial["status"] for trial in study.trials))
        record["search_seconds"] = sum(trial["seconds"] for trial in study.trials)
        if (winner := rules.leader(study.trials, metric)) is None:
            record["error"] = f"no trial finished; the first: {study.trials[0]['status']} ({study.trials[0]['reason']})"
            return None
        record |= {"settings": winner["settings"], "validation": winner["score"]}
        return study.experiments[winner["number"]]

    def _score(self, key: Key, experiment: Experiment, record: RunRecord) -> Plan:
        """The baseline has no folder: a program that collects the folders' results finds only the methods it named."""
        same_run = digest(self.outlines[key[:2]].identities[LINEAR], key[2])
        (answer,) = yield [WorkItem(partial(score, experiment=experiment), same_run)]
        record |= {"error": answer["reason"], "splits": answer.get("splits", {}), "seconds": answer["seconds"]}

    def _train(self, key: Key, experiment: Experiment, record: RunRecord) -> Plan:
        place = run_folder(*key)
        record["folder"] = place.as_posix()
        if not (results := self.finished.get(self.folder / place)):
            places: dict[str, Any] = {"folder": self.folder / place, "superseded": self.folder / SUPERSEDED / place}
            work = partial(train, experiment=experiment, tuned=bool(self.trials), **places)
            (answer,) = yield [WorkItem(partial(work, keep_checkpoint=self.keep_checkpoints))]
            for text in answer.get("notes", ()):
                self.note(text)
            if not (results := answer.get("results")):
                record["error"] = answer["reason"]
                return
        record |= {"splits": results["splits"], "select": results["config"]["select"]}
        record |= {"seconds": _seconds_of(results["timing"]), "warnings": results["warnings"]}


def _seconds_of(timing: Mapping[str, float]) -> float | None:
    """So that it makes no difference which method goes first."""
    return timing["seconds"] - timing.get("warming_up", 0) + timing.get("borrowed", 0) if "seconds" in timing else None


def _summary(grid: _Grid, objective: str, metrics: Sequence[str] | None, reference: str | None) -> dict[str, Any]:
    usual = OBJECTIVES[objective].metrics[0]
    selects = {record.pop("select") for record in grid.records.values() if "select" in record}
    metric = selects.pop() if len(selects) == 1 else usual
    if not metrics:
        metrics = [usual, "worst_group_accuracy"] if OBJECTIVES[objective].has_classes else [usual]
    metrics = list(dict.fromkeys([*metrics, metric]))
    runs = [record for name in grid.variants for record in grid.records.values() if record["method"] == name]
    for run in runs:
        splits = run.pop("splits")
        run.setdefault("validation", (splits.get("val") or {}).get(metric))
        run["test"] = {name: (splits.get("test") or {}).get(name) for name in metrics}
    return {
        "objective": objective,
        "rule": grid.rule,
        "trials": grid.trials,
        "seeds": grid.seeds,
        "metric": metric,
        "metrics": metrics,
        "higher_is_better": {name: merit(name, 1) > 0 for name in metrics},
        "columns": list(grid.columns),
        "baseline": LINEAR if LINEAR in grid.variants else None,
        "rows": rows_of(runs, list(grid.columns), metrics, reference),
        "runs": runs,
        "notes": grid.notes,
    }
