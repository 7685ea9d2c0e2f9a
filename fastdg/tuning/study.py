"""The trials of one search, asked for in rounds that depend only on the rounds before."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastdg import migrations
from fastdg._shared._digest import digest
from fastdg._shared._errors import warn_of_losses
from fastdg.experiment import Experiment
from fastdg.learners.folds import IN_DOMAIN
from fastdg.tuning import rules
from fastdg.tuning.budget import Budget
from fastdg.tuning.outlines import Outline
from fastdg.tuning.rules import COMPLETE, Trial
from fastdg.tuning.scheduler import Plan, WorkItem
from fastdg.tuning.spaces import LINEAR, Proposer, space_of, with_settings
from fastdg.tuning.trials import OUT_OF_TIME, REFUSED, STOPPED, Outcome, TrialWork, outcome

ROUND = 8  # trials, or half as many as there have been if that is more
FAMILIES_ROUND = 4  # the same where there are families, whose tuning may end after any round
FIRST_METHODS, TUNED = 2, 2  # methods that speak for the rest; families that are tuned
IN_REACH, A_GAIN = 0.05, 0.003  # as shares of the best loss

Tell = Callable[[str, Any], object]  # gets the kind of an event, and what there is to say of it


def tell_losses(kind: str, value: Any) -> None:
    """Where nobody listens, what was left out is still a warning."""
    warn_of_losses([value] if kind == "note" else [], stacklevel=4)


@dataclass(kw_only=True)
class Study:
    """`baselines` are tried once, and `methods` share the trials. Those in both count as methods."""

    variants: Mapping[str, Experiment]
    methods: list[str]
    outline: Outline
    rule: str
    seed: int
    most_trials: float
    tell: Tell
    baselines: Sequence[str] = ()
    also_may_win: Sequence[str] = ()  # of the baselines
    families: Sequence[str] = ()  # of the methods
    patience: float = math.inf  # tuned trials without a gain
    budget: Budget | None = None
    with_test: bool = False
    by_loss: bool = False  # whether trials are ranked by it, and not by the metric
    most_rows: int | None = None
    answers: Path | None = None  # the folder for the trials' held-out outputs

    def __post_init__(self) -> None:
        self.metric = self.outline.metric()
        self.ranked_by = rules.BY_LOSS if self.by_loss else self.metric
        self.trials: list[Trial] = []
        self.experiments: list[Experiment] = []  # by the trial's number
        self.files: dict[int, Path] = {}  # the same, of their answers

    def plan(self) -> Plan:
        """The defaults first, and then other settings. The linear model and one more finish whatever the time."""
        usable = [name for name in self.families or self.methods if name in self.outline.resolved]
        tried = usable[: int(min(self.most_trials, len(usable)))]
        refused = [name for name in self.methods if name not in self.outline.resolved]
        if self.families:  # They differ most, so they are the likeliest gains.
            yield from self._defaults([LINEAR, *tried, *self.baselines, *refused], at_any_cost=[LINEAR, *tried[:1]])
            yield from self._other_methods([name for name in self.methods if name not in (*self.families, *refused)])
            yield from self._tune(self._leaders())
        else:
            yield from self._defaults([*self.baselines, *tried, *refused], at_any_cost=[*self.baselines, *tried[:1]])
            yield from self._tune([t for t in self.trials if t["method"] in tried and t["status"] != REFUSED])

    def _defaults(self, names: list[str], at_any_cost: Sequence[str] = ()) -> Plan:
        yield from self._round([(name, {}) for name in dict.fromkeys(names)], at_any_cost)

    def _other_methods(self, names: list[str]) -> Plan:
        """A few if a network is within reach of the best trial, and the rest if one of those gains."""
        networks, before = self._networks(), len(self.trials)
        if not self._must_try_methods() and all(self._shortfall(trial) >= IN_REACH for trial in networks):
            return
        best = max(networks, key=self._merit, default=None)
        yield from self._defaults(self._with_room(names[:FIRST_METHODS]))
        gained = best and any(self._shortfall(t) < self._shortfall(best) - A_GAIN for t in self.trials[before:])
        if gained or self.patience == math.inf:
            yield from self._defaults(self._with_room(names[FIRST_METHODS:]))

    def _leaders(self) -> list[Trial]:
        """Those whose settings are worth tuning."""
        close = [trial for trial in self.trials if trial["method"] != LINEAR and trial["status"] != REFUSED]
        if self.patience < math.inf:
            close = [trial for trial in close if self._shortfall(trial) < IN_REACH]
        return sorted(close, key=self._shortfall)[:TUNED]

    def _tune(self, defaults: list[Trial]) -> Plan:
        """The settings of the methods that had these first trials."""
        spaces = {t["method"]: space_of(*self._both(t["method"])) for t in defaults}
        spaces = {name: space for name, space in spaces.items() if space}
        if not spaces or not self._room():
            return
        proposer, quiet_since = Proposer(spaces, self.outline.resolved, self.seed), len(self.trials)
        for trial in defaults:
            if trial["method"] in spaces:
                proposer.tell(proposer.ask(trial["method"])[0], self._merit(trial))
        while self._room() and len(self.trials) - quiet_since < self.patience:
            size = FAMILIES_ROUND if self.families else max(ROUND, self.used() // 2)
            asked = [proposer.ask() for _ in range(int(min(size, self._room())))]
            new = yield from self._round([(method, drawn) for _, method, drawn in asked])
            for (ticket, _, _), trial in zip(asked, new, strict=True):
                proposer.tell(ticket, self._merit(trial))
                if self._shortfall(trial, before=trial["number"]) < -A_GAIN:
                    quiet_since = trial["number"] + 1
            if {trial["status"] for trial in new} == {REFUSED} and self.most_trials == math.inf:
                return

    def used(self) -> int:
        """A method whose defaults are refused takes none of the trials."""
        own = (trial for trial in self.trials if trial["method"] in self.methods)
        return sum(bool(trial["settings"]) or trial["status"] != REFUSED for trial in own)

    def out_of_time(self) -> bool:
        return any(trial["status"] == OUT_OF_TIME for trial in self.trials)

    def _room(self) -> float:
        """For how many more trials."""
        return 0 if self.out_of_time() else max(0, self.most_trials - self.used())

    def _with_room(self, names: list[str]) -> list[str]:
        return names[: int(min(len(names), self._room()))]

    def finalists(self) -> list[Trial]:
        """The best of each family. The networks that a method trains are one, and without families all trials are."""
        apart, by_family = (LINEAR, *self.families) if self.families else (), dict[str, list[Trial]]()
        for trial in self.trials:
            if trial["status"] == COMPLETE and self.may_win(trial):
                by_family.setdefault(trial["method"] if trial["method"] in apart else "", []).append(trial)
        return [rules.simplest_as_good(trials, self.ranked_by) for trials in by_family.values()]

    def may_win(self, trial: Trial) -> bool:
        return trial["method"] in (*self.methods, *self.also_may_win)

    def _both(self, method: str) -> tuple[Experiment, Experiment]:
        return self.variants[method], self.outline.resolved[method]

    def _networks(self) -> list[Trial]:
        return [trial for trial in self.trials if self.variants[trial["method"]].model.learner == "network"]

    def _must_try_methods(self) -> bool:
        """Only a method can use unlabelled data."""
        return self.patience == math.inf or any(one.data.unlabelled for one in self.variants.values())

    def _merit(self, trial: Trial) -> float:
        """A stopped trial's folds may be the easy ones, so it ranks with those that failed."""
        return rules.merit_of(trial, self.ranked_by) if trial["status"] == COMPLETE else -math.inf

    def _shortfall(self, trial: Trial, before: int | None = None) -> float:
        """Of the best of the trials `before` that number, or of all."""
        best = max(map(self._merit, self.trials[:before]))
        return (best - self._merit(trial)) / max(abs(best), 1e-12) if trial["status"] == COMPLETE else math.inf

    def _round(self, asked: list[tuple[str, dict[str, Any]]], at_any_cost: Sequence[str] = ()) -> Plan:
        """Returns its trials, once all have ended."""
        # A default is finished even if it is weak, since it may serve a blend.
        is_tuning = any(drawn for _, drawn in asked)
        peers = [trial for trial in self.trials if trial["method"] in self.methods and is_tuning]
        cutoffs = rules.cutoffs(peers, self.ranked_by)
        halfway = rules.halfway_cutoff(peers, self.metric) if self.rule == IN_DOMAIN else -math.inf
        # A network goes on while it keeps up with the best one. A forest grows its folds together, and cannot.
        best = None if self._must_try_methods() else rules.leader(self._networks(), self.ranked_by)
        pace = rules.pace(best, self.ranked_by) if best else []
        deadline = self.budget.deadline(self.finalists()) if self.budget else math.inf
        new, waiting, requests = [], [], []
        for number, (method, drawn) in enumerate(asked, len(self.trials)):
            new.append(trial := self._new_trial(number, method, drawn))
            experiment, reason = self.variants[method], self.outline.refused.get(method)
            try:
                experiment = experiment if reason else with_settings(*self._both(method), drawn)
            except ValueError as error:  # Settings may rule each other out.
                reason = str(error)
            self.experiments.append(experiment)
            if reason:
                trial |= self._report(trial, outcome(REFUSED, reason))
                continue
            keys = self._keys(method, experiment, number if drawn else None)
            if self.answers:
                self.files[number] = self.answers / f"{keys[0]}.safetensors"
                experiment = _for_folds(experiment, self.outline.resolved[method])
            work = TrialWork(
                experiment,
                self.rule,
                self.metric,
                self.with_test,
                cutoffs=pace if pace and experiment.model.learner == "network" else cutoffs,
                halfway_cutoff=halfway,
                deadline=math.inf if method in at_any_cost else deadline,
                ranked_by=self.ranked_by,
                most_rows=self.most_rows,
                answers=self.files.get(number),
            )
            requests.append(WorkItem(work, *keys, cost=self._cost(method), done=partial(self._report, trial)))
            waiting.append(trial)
        for trial, answer in zip(waiting, (yield requests), strict=True):
            trial |= self._with_score(answer)
        self.trials += new
        return new

    def _keys(self, method: str, experiment: Experiment, number: int | None) -> tuple[str, str | None]:
        """A trial's key in the journal, and the one that an older release gave it."""
        outline, resolved = self.outline, self.outline.resolved[method].to_dict()
        more = [self.most_rows, self.by_loss] if self.answers else []
        given = migrations.given_as_keyed(experiment.without_incidentals())
        key = digest(outline.identities[method], given, self.rule, number, *more)
        if not outline.crcs:
            return key, None
        return key, migrations.trial_key(experiment.to_dict(), resolved, self.rule, outline.crcs, number)

    def _new_trial(self, number: int, method: str, drawn: dict[str, Any]) -> Trial:
        """From the simplest: the linear model, ERM's defaults, another method's, then ERM and the others tuned."""
        plain = self.variants[method].method.name == "erm"
        complexity = 0 if method == LINEAR else 1 + (not plain) + 2 * bool(drawn)
        return {"number": number, "method": method, "settings": drawn, "complexity": complexity}

    def _with_score(self, answer: Outcome) -> Outcome:
        return answer | {"score": rules.score(answer, self.metric) if answer["status"] == COMPLETE else None}

    def _report(self, trial: Trial, answer: Outcome) -> Trial:
        self.tell("trial", published(ended := trial | self._with_score(answer)) | {"metric": self.metric})
        return ended

    def _cost(self, method: str) -> float:
        timed = (t for t in self.trials if t["method"] == method and t["status"] in (COMPLETE, STOPPED))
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


def published(trial: Trial) -> Trial:
    """Without what only the rules need."""
    hidden = ("resamples", "loss_resamples", "halfway")
    return trial | {"folds": [{k: v for k, v in fold.items() if k not in hidden} for fold in trial["folds"]]}
