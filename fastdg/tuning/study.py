"""The trials of one search, asked for in rounds that depend only on the rounds before."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fastdg import migrations
from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError, warn_of_losses
from fastdg.experiment import Experiment
from fastdg.learners.folds import FORWARD, HELD_OUT, IN_DOMAIN
from fastdg.objectives import merit
from fastdg.tuning import rules
from fastdg.tuning.outlines import Outline
from fastdg.tuning.rules import COMPLETE, Trial
from fastdg.tuning.scheduler import Plan, WorkItem
from fastdg.tuning.spaces import LINEAR, Proposer, space_of, with_settings
from fastdg.tuning.trials import OUT_OF_TIME, REFUSED, STOPPED, TrialWork, outcome

ROUND = 8  # trials, or half as many as there have been if that is more

Tell = Callable[[str, Any], object]  # gets the kind of an event, and what there is to say of it


def tell_losses(kind: str, value: Any) -> None:
    """Where nobody listens, what was left out is still a warning."""
    warn_of_losses([value] if kind == "note" else [], stacklevel=4)


@dataclass(kw_only=True)
class Study:
    """`baselines` are tried once, and `methods` share the budget. Those in both count as methods."""

    variants: Mapping[str, Experiment]
    methods: list[str]
    baselines: list[str]
    outline: Outline
    rule: str
    metric: str
    seed: int
    budget: float  # of trials
    with_test: bool = False
    deadline: Callable[[], float] = lambda: math.inf
    by_loss: bool = False  # whether trials are ranked by it, and not by the metric
    also_may_win: Sequence[str] = ()  # of the baselines
    most_rows: int | None = None
    answers: Path | None = None  # the folder for the trials' held-out outputs
    done: Callable[[Trial], object] = lambda trial: None
    trials: list[Trial] = field(default_factory=list)
    experiments: list[Experiment] = field(default_factory=list)  # by the trial's number
    files: dict[int, Path] = field(default_factory=dict)  # the same, of their answers

    def plan(self) -> Plan:
        usable = [name for name in self.methods if name in self.outline.resolved]
        tried = usable[: int(min(self.budget, len(usable)))]
        refused = [name for name in self.methods if name not in usable]
        first = list(dict.fromkeys([*self.baselines, *tried, *refused]))
        # The baselines and the first method finish whatever the time, so that there is a winner to compare.
        yield from self._round([(name, {}) for name in first], at_any_cost={*self.baselines, *tried[:1]})
        yield from self._tune(
            [trial for trial in self.trials if trial["method"] in tried and trial["status"] != REFUSED]
        )

    def _tune(self, defaults: list[Trial]) -> Plan:
        """The settings of the methods that had these first trials."""
        spaces = {t["method"]: space_of(*self._both(t["method"])) for t in defaults}
        spaces = {name: space for name, space in spaces.items() if space}
        if not spaces or not self._goes_on():
            return
        proposer = Proposer(spaces, self.outline.resolved, self.seed)
        for trial in defaults:
            if trial["method"] in spaces:
                proposer.tell(proposer.ask(trial["method"])[0], self._merit(trial))
        while self._goes_on():
            asked = [proposer.ask() for _ in range(int(min(self._round_size(), self.budget - self.used())))]
            yield from self._round([(method, drawn) for _, method, drawn in asked])
            for (ticket, _, _), trial in zip(asked, self.trials[-len(asked) :], strict=True):
                proposer.tell(ticket, self._merit(trial))
            if {trial["status"] for trial in self.trials[-len(asked) :]} == {REFUSED} and self.budget == math.inf:
                return

    def used(self) -> int:
        """A method whose defaults are refused takes nothing from the budget."""
        own = (trial for trial in self.trials if trial["method"] in self.methods)
        return sum(bool(trial["settings"]) or trial["status"] != REFUSED for trial in own)

    def _round_size(self) -> int:
        return max(ROUND, self.used() // 2)

    def _goes_on(self) -> bool:
        return self.used() < self.budget and not self._out_of_time()

    def finalists(self) -> list[Trial]:
        """Those among which the winner is chosen."""
        chosen = rules.simplest_as_good(*self.ranked([t for t in self.trials if "status" in t and self.may_win(t)]))
        return [self.trials[chosen["number"]]] if chosen else []

    def may_win(self, trial: Trial) -> bool:
        return trial["method"] in (*self.methods, *self.also_may_win)

    def _both(self, method: str) -> tuple[Experiment, Experiment]:
        return self.variants[method], self.outline.resolved[method]

    def _out_of_time(self) -> bool:
        return any(trial["status"] == OUT_OF_TIME for trial in self.trials)

    def _merit(self, trial: Trial) -> float:
        """A stopped trial's folds may be the easy ones, so it ranks with those that failed."""
        (ranked,), name = self.ranked([trial])
        return merit(name, rules.score(ranked, name) if trial["status"] == COMPLETE else None)

    def ranked(self, trials: Sequence[Trial]) -> tuple[list[Trial], str]:
        """As the rules are to compare them, and by which metric."""
        return (list(map(rules.by_loss, trials)), rules.BY_LOSS) if self.by_loss else (list(trials), self.metric)

    def _round(self, asked: list[tuple[str, dict[str, Any]]], at_any_cost: set[str] | None = None) -> Plan:
        peers = [trial for trial in self.trials if trial["method"] in self.methods]
        if not any(
            drawn for _, drawn in asked
        ):  # A default is finished even if it is weak, since it may serve a blend.
            peers = []
        limits: dict[str, Any] = {"cutoffs": rules.cutoffs(*self.ranked(peers))}
        if self.rule == IN_DOMAIN:
            limits["halfway_cutoff"] = rules.halfway_cutoff(peers, self.metric)
        requests, waiting = [], []
        for method, drawn in asked:
            experiment, reason = self.variants[method], self.outline.refused.get(method)
            try:
                experiment = experiment if reason else with_settings(*self._both(method), drawn)
            except ValueError as error:  # Settings may rule each other out.
                reason = str(error)
            self.trials.append(trial := self._new_trial(method, drawn))
            self.experiments.append(experiment)
            if reason:
                self.done(self._fill(trial, outcome(REFUSED, reason)))
                continue
            deadline = math.inf if method in (at_any_cost or ()) else self.deadline()
            keys = self._keys(method, experiment, trial["number"] if drawn else None)
            if self.answers:
                self.files[trial["number"]] = self.answers / f"{keys[0]}.safetensors"
                experiment = _for_folds(experiment, self.outline.resolved[method])
            own: dict[str, Any] = {
                "cutoffs": self._pace_for(method) or limits["cutoffs"],
                "by_loss": self.by_loss,
                "most_rows": self.most_rows,
                "answers": self.files.get(trial["number"]),
            }
            work = TrialWork(experiment, self.rule, self.metric, self.with_test, deadline=deadline, **limits | own)
            requests.append(WorkItem(work, *keys, cost=self._cost(method), done=partial(self._report, trial)))
            waiting.append(trial)
        for trial, answer in zip(waiting, (yield requests), strict=True):
            self._fill(trial, answer)

    def _pace_for(self, method: str) -> list[float]:
        """The cutoffs for a trial of it, where they are not the median trial's."""
        return []

    def _keys(self, method: str, experiment: Experiment, number: int | None) -> tuple[str, str | None]:
        """A trial's key in the journal, and the one that an older release gave it."""
        outline, resolved = self.outline, self.outline.resolved[method].to_dict()
        more = [self.most_rows, self.by_loss] if self.answers else []
        given = migrations.given_as_keyed(experiment.without_incidentals())
        key = digest(outline.identities[method], given, self.rule, number, *more)
        if not outline.crcs:
            return key, None
        return key, migrations.trial_key(experiment.to_dict(), resolved, self.rule, outline.crcs, number)

    def _new_trial(self, method: str, drawn: dict[str, Any]) -> Trial:
        """From the simplest: the linear model, ERM's defaults, another method's, then ERM and the others tuned."""
        plain = self.variants[method].method.name == "erm"
        complexity = 0 if method == LINEAR else 1 + (not plain) + 2 * bool(drawn)
        return {"number": len(self.trials), "method": method, "settings": drawn, "complexity": complexity}

    def _fill(self, trial: Trial, answer: dict[str, Any]) -> Trial:
        trial.update(answer, score=rules.score(answer, self.metric) if answer["status"] == COMPLETE else None)
        return trial

    def _report(self, trial: Trial, answer: dict[str, Any]) -> None:
        self.done(self._fill(dict(trial), answer))

    def _cost(self, method: str) -> float:
        timed = (t for t in self.trials if t["method"] == method and t.get("status") in (COMPLETE, STOPPED))
        return statistics.mean([trial["seconds"] for trial in timed] or [0.0])


def _for_folds(experiment: Experiment, resolved: Experiment) -> Experiment:
    """Each has the network that the final run will. Where there is no epoch to pick, it trains on all its rows."""
    training, model = resolved.training, resolved.model
    if model.backbone in ("table", "tabular"):
        experiment = experiment.updated(model={"backbone": model.backbone})
    picks_an_epoch = model.learner == "network" and (training.average_weights is not True or training.patience)
    if picks_an_epoch or "val_share" in experiment.training:
        return experiment
    return experiment.updated(training={"val_share": 0.0})


def rule_for(selection: str | None, outline: Outline) -> str:
    if selection in (HELD_OUT, FORWARD) and len(outline.domains) < 2:
        raise InputError(f"{selection} selection needs two training domains; use --selection {IN_DOMAIN}")
    return selection or (HELD_OUT if len(outline.domains) > 1 else IN_DOMAIN)


def metric_of(outline: Outline) -> str:
    metrics: set[str] = {resolved.training.select for resolved in outline.resolved.values()}
    if len(metrics) > 1:
        raise InputError(f"all methods must have the same --select, got {' and '.join(sorted(metrics))}")
    return metrics.pop()


def published(trial: Trial) -> Trial:
    """Without what only the rules need."""
    folds = [
        {k: v for k, v in fold.items() if k not in ("resamples", "loss_resamples", "halfway")}
        for fold in trial["folds"]
    ]
    return trial | {"folds": folds}
