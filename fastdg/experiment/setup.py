"""The settings of a run, as a value."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from fastdg.experiment.config import Config, as_section, layered
from fastdg.experiment.method_choice import MethodChoice
from fastdg.experiment.schema import SCHEMAS
from fastdg.experiment.section import Section
from fastdg.identity import what_matters
from fastdg.train.method import Method

Values = Mapping[str, Any] | None


@dataclass(frozen=True, init=False)
class Setup:
    """All of an `Experiment` but running it, in terms of which jobs and recipes are written."""

    data: Section
    model: Section
    method: MethodChoice
    training: Section

    def __init__(
        self,
        data: Values | str | os.PathLike[str] = None,
        model: Values = None,
        method: Values | str | Method | MethodChoice = None,
        training: Values = None,
    ) -> None:
        vars(self)["method"] = MethodChoice.of({} if method is None else method)
        for title, given in {"data": data, "model": model, "training": training}.items():
            vars(self)[title] = Section(title, SCHEMAS[title], as_section(title, given))

    def to_dict(self) -> Config:
        """Plain values, from which `Experiment(**values)` makes it again."""
        method = self.method.to_dict()
        return {"data": dict(self.data), "model": dict(self.model), "method": method, "training": dict(self.training)}

    def updated(self, **parts: Any) -> Self:
        """With some settings changed, as in `updated(training={"lr": 0.01})`. Another method starts afresh."""
        if unknown := parts.keys() - self.to_dict().keys():
            raise TypeError(f"an experiment has no part {min(unknown)!r}")
        if isinstance(parts.get("method"), Method):
            return type(self)(self.data, self.model, parts.pop("method"), self.training).updated(**parts)
        return self._from(layered(self.to_dict(), {title: as_section(title, parts[title]) for title in parts}))

    def over(self, defaults: Config) -> Self:
        """With what this one leaves out taken from `defaults`."""
        return self._from(layered(defaults, self.to_dict()))

    def _from(self, config: Config) -> Self:
        return type(self)(config["data"], config["model"], self.method.updated(config["method"]), config["training"])

    def without_incidentals(self) -> Config:
        """Its settings, without those that say only where and how it runs."""
        return {title: own if title == "method" else what_matters(own) for title, own in self.to_dict().items()}
