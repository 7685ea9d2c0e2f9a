"""The order of a search's trials: the likeliest gains first, and an end once there are no more."""

from dataclasses import dataclass

from fastdg.tuning import rules
from fastdg.tuning.rules import COMPLETE, Trial
from fastdg.tuning.scheduler import Plan
from fastdg.tuning.spaces import LINEAR
from fastdg.tuning.study import Study
from fastdg.tuning.trials import REFUSED

FIRST_METHODS, TUNED, ROUND = 2, 2, 4  # methods that speak for the rest; families that are tuned; trials
IN_REACH, A_GAIN = 0.05, 0.003  # as shares of the best loss


@dataclass(kw_only=True)
class OrderedStudy(Study):
    """`families` are tried first, since they differ most. Methods and settings follow where a gain is within reach."""

    families: list[str]
    patience: float  # trials without a gain
    quiet_since: int = 0  # the number of the first that is tuned

    def plan(self) -> Plan:
        usable = [name for name in self.families if name in self.outline.resolved]
        first = dict.fromkeys([LINEAR, *usable[: int(min(self.budget, len(usable)))], *self.baselines])
        refused = [name for name in self.methods if name not in self.outline.resolved]
        yield from self._round([(name, {}) for name in (*first, *refused)], at_any_cost={LINEAR, *usable[:1]})

        methods = [name for name in self.methods if name not in (*self.families, *refused)]
        networks = [trial for trial in self.trials if self._is_network(trial["method"])]
        if self._must_try_methods() or any(self._shortfall(trial) < IN_REACH for trial in networks):
            before, best = len(self.trials), max(networks, key=self._merit, default=None)
            yield from self._defaults(methods[:FIRST_METHODS])
            gained = best and any(self._shortfall(t) < self._shortfall(best) - A_GAIN for t in self.trials[before:])
            if gained or self.patience == float("inf"):
                yield from self._defaults(methods[FIRST_METHODS:])
        self.quiet_since = len(self.trials)
        ranked = sorted(
            (t for t in self.trials if t["method"] != LINEAR and t["status"] != REFUSED), key=self._shortfall
        )
        close = [trial for trial in ranked if self._shortfall(trial) < IN_REACH or self.patience == float("inf")]
        yield from self._tune(close[:TUNED])

    def _is_network(self, method: str) -> bool:
        return bool(self.variants[method].model.learner == "network")

    def _must_try_methods(self) -> bool:
        """Only a method can use unlabelled data."""
        return self.patience == float("inf") or any(one.data.unlabelled for one in self.variants.values())

    def _pace_for(self, method: str) -> list[float]:
        """A network goes on while it keeps up with the best one. A forest grows its folds together, and cannot."""
        if self._must_try_methods() or not self._is_network(method):
            return []
        ranked, metric = self.ranked([t for t in self.trials if "status" in t and self._is_network(t["method"])])
        best = rules.leader(ranked, metric)
        return rules.pace(best, metric) if best else []

    def _defaults(self, names: list[str]) -> Plan:
        if (names := names[: int(min(len(names), max(0, self.budget - self.used())))]) and not self._out_of_time():
            yield from self._round([(name, {}) for name in names])

    def _shortfall(self, trial: Trial, before: int | None = None) -> float:
        """Of the best of the trials `before` that number, or of all."""
        best = max(map(self._merit, self.trials[:before]))
        return (best - self._merit(trial)) / max(abs(best), 1e-12) if trial["status"] == COMPLETE else float("inf")

    def _round_size(self) -> int:
        return ROUND

    def _goes_on(self) -> bool:
        later = self.trials[self.quiet_since :]
        gains = [trial["number"] for trial in later if self._shortfall(trial, trial["number"]) < -A_GAIN]
        return super()._goes_on() and len(self.trials) - max([self.quiet_since - 1, *gains]) - 1 < self.patience

    def finalists(self) -> list[Trial]:
        """The best of each family. The networks that a method trains are one."""
        by_family: dict[str, list[Trial]] = {}
        for trial in (trial for trial in self.trials if trial.get("status") == COMPLETE and self.may_win(trial)):
            by_family.setdefault(trial["method"] if trial["method"] in (LINEAR, *self.families) else "", []).append(
                trial
            )
        chosen = (rules.simplest_as_good(*self.ranked(trials)) for trials in by_family.values())
        return [self.trials[trial["number"]] for trial in chosen if trial]
