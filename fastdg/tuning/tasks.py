"""The data that one process has read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fastdg.encoding.kinds import Encoded
from fastdg.experiment import Experiment
from fastdg.experiment.job import encode, runtime_for
from fastdg.experiment.members import OF_THE_ENCODER
from fastdg.experiment.recipes import before_encoding
from fastdg.learners.folds import Folds, folds_of
from fastdg.models.small import FOR_VECTORS
from fastdg.reading.sources import read
from fastdg.reading.task import Request, Task

MOST_TASKS, MOST_BYTES = 16, 1 << 30  # The latest is kept whatever its size.


class Tasks:
    """Runs on the same data share its reading and, where their backbones allow, its encoding."""

    def __init__(self) -> None:
        self.kept: dict[object, Any] = {}
        self.latest: tuple[Encoded | None, object, Folds] = None, None, []

    def folds(self, task: Encoded, rule: str, most_rows: int | None, always_held: bool) -> Folds:
        """Trials share each fold's encoding too."""
        key = rule, most_rows, always_held
        if self.latest[0] is not task or self.latest[1] != key:
            self.latest = None, None, []
            self.latest = task, key, folds_of(task, *key)
        return self.latest[2]

    def raw(self, experiment: Experiment) -> Task:
        task: Task = self._once(experiment.data, lambda: read(Request(**experiment.data)))
        return task

    def __call__(self, experiment: Experiment, with_test: bool = True) -> Encoded:
        raw = self.raw(experiment)
        experiment = before_encoding(experiment, raw)
        if not with_test:
            raw = replace(raw, test=raw.test.subset(torch.arange(0)))
        model = experiment.model
        is_for_vectors = not model.freeze_backbone and model.backbone in (None, *FOR_VECTORS) and raw.kind != "image"
        key = experiment.data, with_test, is_for_vectors or repr([getattr(model, name) for name in OF_THE_ENCODER])
        task: Encoded = self._once(key, lambda: encode(experiment, raw, runtime_for(experiment.training)))
        return task

    def _once(self, key: object, make: Callable[[], Task]) -> Any:
        if (task := self.kept.pop(key, None)) is None:
            while len(self.kept) >= MOST_TASKS or self._bytes() > MOST_BYTES:
                del self.kept[next(iter(self.kept))]
            task = make()
        self.kept[key] = task
        return task

    def _bytes(self) -> int:
        return sum({id(task.train.x): getattr(task.train.x, "nbytes", 0) for task in self.kept.values()}.values())
