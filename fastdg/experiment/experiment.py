"""`Experiment`."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastdg.experiment.config import Config, as_section, as_yaml, layered, read_config
from fastdg.experiment.method_choice import MethodChoice
from fastdg.experiment.schema import Data, Model, Training
from fastdg.experiment.section import Section
from fastdg.experiment.stored import stored_config
from fastdg.train.method import Method
from fastdg.train.run import Callback

SCHEMAS = {"data": Data, "model": Model, "training": Training}
Values = Mapping[str, Any] | None


@dataclass(frozen=True, init=False)
class Experiment:
    """All that `fastdg train` is told, as a value that can be saved, compared and sent to another process.

    Each part is a mapping with the keys of `config.yaml`. It holds only what was given, so `"lr" in
    experiment.training` tells whether the rate is yours. Running fills in the rest to suit the data and the backbone.
    An unknown key or a wrong value raises a ValueError that names it.

    Args:
        data: such as `{"source": "PACS/", "test_domains": ["sketch"]}`, or the source alone.
        model: such as `{"backbone": "resnet50"}`.
        method: a name, `"FILE.py:CLASS"`, a mapping such as `{"name": "coral", "penalty": 0.5}`, or a method.
        training: `fit`'s settings, such as `{"epochs": 5}`, and `device`, `precision`, `workers`, `tensorboard`, `tag`.
    """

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

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Experiment":
        """From a YAML file, such as a run's `config.yaml`. A method's Python file that it names is imported."""
        return Experiment(**read_config(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(as_yaml(self.to_dict()), encoding="utf-8")

    def updated(self, **parts: Any) -> "Experiment":
        """With some settings changed, as in `updated(training={"lr": 0.01})`. Another method starts afresh."""
        if unknown := parts.keys() - self.to_dict().keys():
            raise TypeError(f"an experiment has no part {min(unknown)!r}")
        if isinstance(parts.get("method"), Method):
            return Experiment(self.data, self.model, parts.pop("method"), self.training).updated(**parts)
        return self._from(layered(self.to_dict(), {title: as_section(title, parts[title]) for title in parts}))

    def over(self, defaults: Config) -> "Experiment":
        """With what this one leaves out taken from `defaults`."""
        return self._from(layered(defaults, self.to_dict()))

    def _from(self, config: Config) -> "Experiment":
        return Experiment(config["data"], config["model"], self.method.updated(config["method"]), config["training"])

    def run(
        self, out: str | os.PathLike[str], *, resume: bool = False, callbacks: Iterable[Callback] = ()
    ) -> dict[str, Any]:
        """Train and test, write the run's files to `out`, and return the results. Nothing is printed.

        With `resume` it continues the run in `out`, if there is one, and takes from it whatever is left out here.
        Each of `callbacks` gets each epoch's record as it is made.
        """
        from fastdg.experiment.job import prepare  # which is written in terms of this class

        folder = Path(out).expanduser()
        experiment = self.over(stored_config(folder)) if resume else self
        with closing(prepare(experiment, callbacks=callbacks)) as job:
            job.open(folder, resume)
            return job.finish()
