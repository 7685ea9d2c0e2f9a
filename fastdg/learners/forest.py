"""Boosted trees, whose number is chosen on held-out domains."""

from collections.abc import Generator, Iterable

import torch
from torch import nn

from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset
from fastdg.learners.boosting import Arrays, Boosters, ForestParts, best_rounds
from fastdg.learners.calibration import centre_of
from fastdg.learners.learner import Assignment, Fold, Learner, inputs_of
from fastdg.models.blueprint import Blueprint
from fastdg.models.trees import Trees
from fastdg.train.held_out import held_out_masks

MOST_OUTPUTS, MOST_VALUES = 100, 1 << 30
MOST_HELD = 5000  # rows of a fold that say when to stop
FEW_ROUNDS = 30  # where no rows can be held out
OWN_FOLDS, OWN_ROWS = 3, 50_000  # by which a forest that trains alone chooses its number of trees


class Forest(Learner):
    name, title = "forest", "forest"
    Settings = ForestParts

    def __init__(self, given: Assignment) -> None:
        task = given.task
        if (outputs := len(task.train.classes)) > MOST_OUTPUTS:
            raise InputError(f"a forest has a tree for each class or output; it takes {MOST_OUTPUTS}, not {outputs:,}")
        super().__init__(given)
        if len(task.train) * torch.Size(task.encoder.shape).numel() > MOST_VALUES:
            raise InputError(f"a forest needs its inputs in memory, and these are over {MOST_VALUES:,} numbers")
        self.grown: tuple[Boosters, int] | None = None  # with its number of rounds

    @staticmethod
    def module(blueprint: Blueprint) -> Trees:
        return Trees(len(blueprint.classes))

    def fit(self, rows: DomainDataset) -> nn.Module:
        boosters, rounds = self.grown or self._grow(rows)
        (trees := self.module(self.blueprint)).plant(*boosters.tensors(rounds))
        self.grown, self.learnt = None, {"trees": rounds}
        return trees

    @classmethod
    def fit_folds(cls, folds: Iterable[Fold]) -> Generator[Fold, None, None]:
        """The folds share one number of trees, which their held-out rows choose together."""
        forests = [(one, scored) for one, scored in folds if isinstance(one, Forest)]
        first = forests[0][0]
        if first.settings.trees is None and all(scored is not None for _, scored in forests):
            grown = [one._boosters(one.run.rows, scored and one._in_its_units(scored)) for one, scored in forests]
            rounds, _ = best_rounds(grown, centre_of(first.run.rows), first.watch)
            for (one, _), boosters in zip(forests, grown, strict=True):
                one.grown = boosters, rounds
        return super().fit_folds(forests)

    def _grow(self, data: DomainDataset) -> tuple[Boosters, int]:
        if (rounds := self.settings.trees) is None:
            some = data.subset(torch.arange(0, len(data), 1 + len(data) // OWN_ROWS))
            folds = [self._boosters(some.subset(a), some.subset(b)) for a, b in held_out_masks(some, OWN_FOLDS)]
            rounds, scale = best_rounds(folds, centre_of(data), self.watch) if folds else (FEW_ROUNDS, 1.0)
            self.calibration = self.calibration if self.calibration != 1 else scale
        boosters = self._boosters(data, None)
        for _ in range(rounds):
            self.watch()
            boosters.grow(1)
        return boosters, rounds

    def _in_its_units(self, data: DomainDataset) -> DomainDataset:
        if data.goal.has_units:
            data, (mean, deviation) = data.with_inputs_of(data), self.run.model.output_scaling()
            data.labels = (data.labels - mean) / deviation
        return data

    def _boosters(self, train: DomainDataset, held_out: DomainDataset | None) -> Boosters:
        def rows(data: DomainDataset) -> Arrays:
            return Arrays(inputs_of(data).numpy(), data.labels.numpy())

        held_out = held_out and held_out.subset(torch.arange(0, len(held_out), 1 + len(held_out) // MOST_HELD))
        about = train.objective, len(train.classes), self.settings, self.seed
        return Boosters(rows(train), rows(held_out) if held_out else None, *about)
