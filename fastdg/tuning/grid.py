"""The comparison on one data set: which domains are held out, where each run is kept, and what each run gave."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg._shared._random import seed_for
from fastdg._shared._settings import check_number
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config, as_yaml, layered, python_files, read_config, stored_config
from fastdg.learners.folds import FORWARD, HELD_OUT, IN_DOMAIN, ORACLE
from fastdg.methods import METHODS
from fastdg.objectives import OBJECTIVES, merit, selections
from fastdg.outputs import SHARED
from fastdg.reading.task import TEST_INPUTS
from fastdg.train.held_out import domain_groups
from fastdg.tuning import rules
from fastdg.tuning.outlines import Outline, survey
from fastdg.tuning.pages import publish
from fastdg.tuning.runs import SUPERSEDED, finished, score, train
from fastdg.tuning.scheduler import Plan, Scheduler, WorkItem
from fastdg.tuning.spaces import LINEAR, with_learner
from fastdg.tuning.standings import RunRecord, rows_of
from fastdg.tuning.study import Study, Tell
from fastdg.tuning.tasks import Tasks

OWN_TEST_SET = "test set"
EACH_RUNS_OWN = ("seed", "test_domains", "train_domains")
MOST_COLUMNS = 100  # More domains than this are held out in a few groups.

Columns = dict[str, list[str] | None]  # each one's test domains; None for the data's own test set
Key = tuple[str, str, int]  # method, column, seed


@dataclass(frozen=True)
class Terms:
    """Those of `compare`'s arguments that hold for each of its data sets."""

    seeds: int
    trials: int | None
    selection: str | None
    metrics: Sequence[str] | None
    baseline: bool
    keep_checkpoints: bool
    tell: Tell

    def __post_init__(self) -> None:
        check_number("--seeds", self.seeds, whole=True, at_least=1)
        if self.trials is not None:
            check_number("--trials", self.trials, whole=True, at_least=1)
        if (selection := self.selection) not in (None, IN_DOMAIN, HELD_OUT, FORWARD, ORACLE):
            raise InputError(f"--selection must be {IN_DOMAIN}, {HELD_OUT}, {FORWARD} or {ORACLE}, got {selection!r}")


class Grid:
    """Making one checks all that can be refused, which must not come to light hours in. It writes nothing."""

    def __init__(
        self, scheduler: Scheduler, experiment: Experiment, asked: dict[str, Experiment], terms: Terms
    ) -> None:
        self.scheduler, self.folder, self.asked, self.terms = scheduler, scheduler.path, asked, terms
        self.outlines: dict[tuple[str, str], Outline] = {}  # by method and column
        self.finished: dict[Path, dict[str, Any] | None] = {}  # the stored results
        self.records: dict[Key, RunRecord] = {}
        self.notes: list[str] = []

        before = read_config(self.folder / SHARED, begun=True) if (self.folder / SHARED).is_file() else {}
        self.shared: Config = layered(before, experiment.to_dict()) | {"method": {}}
        self.trials, self.rule = _searches(scheduler, terms.trials, terms.selection)
        self.variants = {name: _as_stored(scheduler, name, one, before) for name, one in asked.items()}
        stored_files = {file for one in self.variants.values() for file in python_files(one.to_dict())}
        for file in sorted(stored_files.difference(*(python_files(one.to_dict()) for one in asked.values()))):
            terms.tell("note", f"running {file}, which the stored settings name")
        erms = [
            name for name, one in self.variants.items() if one.method.name == "erm" and one.model.learner == "network"
        ]
        self.reference = "erm" if "erm" in erms else next(iter(erms), None)
        model = self.variants[self.reference or next(iter(asked))]
        self.source = model.data.source

        data = Experiment({"source": self.source} | self.shared["data"])
        self.columns, self.objective = scheduler.executor.alone(partial(_find_columns, shared=data, out=self.folder))
        known = selections(OBJECTIVES[self.objective])
        if unknown := [name for name in terms.metrics or () if name not in known]:
            raise InputError(f"--metrics takes {', '.join(known)} for {self.objective}, got {unknown[0]!r}")
        if self.trials:
            self._survey()
        else:
            self._check_stored_runs()
        if terms.baseline:
            self._add_baseline(with_learner(model, LINEAR))

    def carry_out(self) -> dict[str, Any]:
        output = self.scheduler.claim(with_plan=bool(self.trials))
        output.write(SHARED, as_yaml(self.shared))
        self.scheduler.carry_out(self._plans())
        return publish(output, self._summary())

    def _keys(self) -> list[Key]:
        """Runs on the same data follow one another."""
        seeds = range(self.terms.seeds)
        return [(name, column, seed) for column in self.columns for name in self.variants for seed in seeds]

    def _experiment(self, method: str, column: str, seed: int = 0) -> Experiment:
        return _one_run(self.variants[method], self.columns[column], seed)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.terms.tell("note", text)

    def _check_stored_runs(self) -> None:
        firsts = {(name, next(iter(self.columns)), 0) for name in self.variants}
        keys = [key for key in self._keys() if key in firsts or (self.folder / _run_folder(*key)).exists()]
        runs = {self.folder / _run_folder(*key): self._experiment(*key) for key in keys}
        self.finished = self.scheduler.executor.alone(partial(finished, runs=runs))

    def _survey(self) -> None:
        given = {name: one.without_incidentals() for name, one in self.variants.items()}
        for sections in given.values():  # More domains may be held out later.
            sections["data"].pop("test_domains", None)
        self.scheduler.agree("variants", given)
        for column in self.columns:
            outline = self.scheduler.survey({name: self._experiment(name, column) for name in self.variants}, column)
            for name, reason in outline.refused.items():
                raise InputError(f"{name}, with {column} held out: {reason}")
            outline.rule(self.rule)
            outline.metric()
            self.outlines |= {(name, column): outline for name in self.variants}

    def _add_baseline(self, linear: Experiment) -> None:
        try:
            for column, held_out in self.columns.items():
                work = partial(survey, variants={LINEAR: _one_run(linear, held_out, 0)})
                self.outlines[LINEAR, column] = self.scheduler.executor.alone(work)
        except InputError as error:
            self._note(f"there is no linear baseline: {error}")
        else:
            self.variants[LINEAR] = linear

    def _plans(self) -> Iterator[Plan]:
        numbers = {key: number for number, key in enumerate((key for key in self._keys() if key[0] != LINEAR), 1)}
        for key in self._keys():
            record: RunRecord = dict(zip(("method", "held_out", "seed"), key, strict=True))
            if key in numbers:
                done = bool(self.finished.get(self.folder / _run_folder(*key)))
                self.terms.tell("start", record | {"number": numbers[key], "of": len(numbers), "finished_before": done})
            self.records[key] = record | {"folder": None, "error": None, "settings": {}, "trials": {}}
            self.records[key] |= {"splits": {}, "seconds": None, "search_seconds": 0.0, "warnings": []}
            yield self._one(key, self.records[key])

    def _one(self, key: Key, record: RunRecord) -> Plan:
        experiment: Experiment | None = self._experiment(*key)
        budget = 1 if key[0] == LINEAR else self.trials or 1
        if budget > 1 or self.rule != IN_DOMAIN:
            experiment = yield from self._search(key, budget, record)
        if experiment is not None and key[0] == LINEAR:
            yield from self._score(key, experiment, record)
        elif experiment is not None:
            yield from self._train(key, experiment, record)
        self.terms.tell("end", {name: record[name] for name in ("method", "held_out", "seed", "error", "warnings")})

    def _search(self, key: Key, budget: int, record: RunRecord) -> Plan:
        """Returns the experiment that scored best, as DomainBed chooses."""
        method, column, seed = key
        study = Study(
            variants={method: self._experiment(*key)},
            methods=[method],
            outline=self.outlines[method, column].for_seed(seed),
            rule=self.rule,
            seed=seed,
            most_trials=budget,
            tell=self.terms.tell,
            with_test=True,
        )
        yield from study.plan()
        record["trials"] = dict(Counter(trial["status"] for trial in study.trials))
        record["search_seconds"] = sum(trial["seconds"] for trial in study.trials)
        if (winner := rules.leader(study.trials, study.metric)) is None:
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
        place = _run_folder(*key)
        record["folder"] = place.as_posix()
        if not (results := self.finished.get(self.folder / place)):
            places: dict[str, Any] = {"folder": self.folder / place, "superseded": self.folder / SUPERSEDED / place}
            work = partial(train, experiment=experiment, tuned=bool(self.trials), **places)
            (answer,) = yield [WorkItem(partial(work, keep_checkpoint=self.terms.keep_checkpoints))]
            for text in answer.get("notes", ()):
                self._note(text)
            if not (results := answer.get("results")):
                record["error"] = answer["reason"]
                return
        record |= {"splits": results["splits"], "select": results["config"]["select"]}
        record |= {"seconds": _seconds_of(results["timing"]), "warnings": results["warnings"]}

    def _summary(self) -> dict[str, Any]:
        objective = OBJECTIVES[self.objective]
        selects = {record.pop("select") for record in self.records.values() if "select" in record}
        metric = selects.pop() if len(selects) == 1 else objective.metrics[0]
        usual = [objective.metrics[0], "worst_group_accuracy"] if objective.has_classes else objective.metrics[:1]
        metrics = list(dict.fromkeys([*(self.terms.metrics or usual), metric]))
        runs = [record for name in self.variants for record in self.records.values() if record["method"] == name]
        for run in runs:
            splits = run.pop("splits")
            run.setdefault("validation", (splits.get("val") or {}).get(metric))
            run["test"] = {name: (splits.get("test") or {}).get(name) for name in metrics}
        aligning = [name for name, one in self.variants.items() if one.method.kind.aligns]
        return {
            "kind": "compare",
            "data": self.source,
            "methods": list(self.asked),
            "reference": self.reference,
            "names": _own_names(self.asked),
            "aligned": [name for name in aligning if self.variants[name].data.unlabelled == TEST_INPUTS],
            "objective": self.objective,
            "rule": self.rule,
            "trials": self.trials,
            "seeds": self.terms.seeds,
            "metric": metric,
            "metrics": metrics,
            "higher_is_better": {name: merit(name, 1) > 0 for name in metrics},
            "columns": list(self.columns),
            "baseline": LINEAR if LINEAR in self.variants else None,
            "rows": rows_of(runs, list(self.columns), metrics, self.reference),
            "runs": runs,
            "notes": self.notes,
        }


def _seconds_of(timing: Mapping[str, float]) -> float | None:
    """So that it makes no difference which method goes first."""
    return timing["seconds"] - timing.get("warming_up", 0) + timing.get("borrowed", 0) if "seconds" in timing else None


def _own_names(variants: Mapping[str, Experiment]) -> dict[str, str]:
    """For the tables, without the file that a user's class is in, unless that is all that tells two apart."""
    names = {
        name: name.replace(one.method.name or "erm", one.method.kind.flag, 1)
        for name, one in variants.items()
        if ".py:" in name
    }
    taken = [LINEAR, *(names.get(name, name) for name in variants)]
    return {name: own for name, own in names.items() if taken.count(own) == 1}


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
    return asked.over(layered(before, _stored_recipe(scheduler.path, name, asked.to_dict())))


def folder_name(name: str) -> str:
    """Safe in any file system, and different for different names."""
    safe = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:60]
    return safe if safe == name else f"{safe}-{seed_for(ascii(name)):08x}".lstrip("-")


def _run_folder(method: str, column: str, seed: int) -> Path:
    return Path(folder_name(method), folder_name(column), f"seed-{seed}")


def _one_run(experiment: Experiment, held_out: list[str] | None, seed: int) -> Experiment:
    sources = experiment.data.train_domains
    if sources and held_out:
        sources = [name for name in sources if str(name) not in held_out]
    return experiment.updated(data={"test_domains": held_out, "train_domains": sources}, training={"seed": seed})


def _stored_recipe(out: Path, method: str, asked: Config) -> Config:
    """The settings of one stored run of this method, to which all its runs are then held.

    A method that is new to the folder takes those of a plain built-in one, unless it is asked to differ from them.
    """

    def first_of(name: str) -> Config:
        runs = sorted(out.joinpath(folder_name(name)).glob("*/seed-*"))
        configs = filter(None, map(stored_config, runs))
        config = next(configs, {})
        if config and "source" not in config["data"]:  # A config that was made from a checkpoint lacks it.
            config = next((other for other in configs if "source" in other["data"]), config)
        if config.get("training", {}).get("steps"):  # Each held-out domain then has epochs of its own.
            config["training"].pop("epochs", None)
        return {title: {k: v for k, v in values.items() if k not in EACH_RUNS_OWN} for title, values in config.items()}

    if own := first_of(method):
        return own
    other: Config = next(filter(None, map(first_of, METHODS)), {}) | {"method": {}}
    differs = any(other[title].get(key, value) != value for title in other for key, value in asked[title].items())
    return {} if differs else other


def _find_columns(tasks: Tasks, shared: Experiment, out: Path) -> tuple[Columns, str]:
    """Each of the test domains in turn; else the data's own test set; else each domain in turn. And the objective."""
    if names := shared.data.test_domains:
        for name in names:
            task = tasks.raw(shared.updated(data={"test_domains": [name], "train_domains": None}))
    else:
        task = tasks.raw(shared)
        if len(task.test):
            return {OWN_TEST_SET: None}, task.train.objective
        names = task.train.present_domains()
        begun_one_by_one = any(out.glob(f"*/{folder_name(str(names[0]))}/seed-*"))
        if len(names) > MOST_COLUMNS and not begun_one_by_one:
            groups = (sorted(map(str, group)) for group in domain_groups(task.train))
            return {f"fold {n} ({len(some)} domains)": some for n, some in enumerate(groups, 1)}, task.train.objective
    return {str(name): [str(name)] for name in names}, task.train.objective
