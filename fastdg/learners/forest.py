"""Boosted trees, whose number is chosen on held-out domains."""

from collections.abc import Generator, Iterable
from typing import Any

import torch

from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset
from fastdg.data.loading import Loader
from fastdg.encoding.kinds import Encoded
from fastdg.learners.boosting import Boosters, Rows, best_rounds
from fastdg.learners.folds import held_out_masks
from fastdg.learners.linear import Linear
from fastdg.learners.network import Fold, Network
from fastdg.learners.pooling import centre_of
from fastdg.models.blueprint import FOREST

MOST_OUTPUTS, MOST_VALUES = 100, 1 << 30
MOST_HELD = 5000  # rows of a fold that say when to stop
FEW_ROUNDS = 30  # where no rows can be held out
OWN_FOLDS, OWN_ROWS = 3, 50_000  # by which a forest that trains alone chooses its number of trees


class Forest(Linear):
    title = "forest"

    def __init__(self, task: Encoded, model: Any, *rest: Any, **named: Any) -> None:
        if (outputs := len(task.train.classes)) > MOST_OUTPUTS:
            raise InputError(f"a forest has a tree for each class or output; it takes {MOST_OUTPUTS}, not {outputs:,}")
        super().__init__(task, model, *rest, **named)
        if len(task.train) * torch.Size(task.encoder.shape).numel() > MOST_VALUES:
            raise InputError(f"a forest needs its inputs in memory, and these are over {MOST_VALUES:,} numbers")
        self.parts, self.is_grown = model, False

    def _blueprint_parts(self, task: Encoded, model: Any) -> dict[str, Any]:
        return {"backbone": FOREST, "normalisation": {"mean": [0.0], "std": [1.0]}}

    @classmethod
    def rehearsed(cls, folds: Iterable[Fold]) -> Generator[Fold, None, None]:
        """The folds share one number of trees, which their held-out rows choose together."""
        forests = [(run, scored) for run, scored in folds if isinstance(run, Forest)]
        if forests[0][0].parts.trees is None and all(scored is not None for _, scored in forests):
            grown = [run._boosters(run.method.data, scored and run._in_its_units(scored)) for run, scored in forests]
            rounds, _ = best_rounds(grown, forests[0][0]._centre(), forests[0][0].watch)
            for (run, _), boosters in zip(forests, grown, strict=True):
                run._plant(boosters, rounds)
        return Network.rehearsed(forests)

    def _fit(self) -> None:
        if self.is_grown:
            return
        data, rounds = self.method.data, self.parts.trees
        if rounds is None:
            some = data.subset(torch.arange(0, len(data), 1 + len(data) // OWN_ROWS))
            folds = [self._boosters(some.subset(a), some.subset(b)) for a, b in held_out_masks(some, OWN_FOLDS)]
            rounds, scale = best_rounds(folds, self._centre(), self.watch) if folds else (FEW_ROUNDS, 1.0)
            self.calibration = self.calibration if self.calibration != 1 else scale
        boosters = self._boosters(data, None)
        for _ in range(rounds):
            self.watch()
            boosters.grow(1)
        self._plant(boosters, rounds)

    def _centre(self) -> torch.Tensor:
        return centre_of(self.method.data)

    def _in_its_units(self, data: DomainDataset) -> DomainDataset:
        if data.objective == "regression":
            data, (mean, deviation) = data.with_inputs_of(data), self.model.get_buffer("label_scaling").cpu()
            data.labels = (data.labels - mean) / deviation
        return data

    def _boosters(self, train: DomainDataset, held_out: DomainDataset | None) -> Boosters:
        def rows(data: DomainDataset) -> Rows:
            return Rows(torch.cat([*Loader().in_order(data, 1 << 14)]).flatten(1).numpy(), data.labels.numpy())

        held_out = held_out and held_out.subset(torch.arange(0, len(held_out), 1 + len(held_out) // MOST_HELD))
        about = train.objective, len(train.classes), self.parts, self.settings.seed
        return Boosters(rows(train), rows(held_out) if held_out else None, *about)

    def _plant(self, boosters: Boosters, rounds: int) -> None:
        self.model.get_submodule("featurizer.backbone").plant(*boosters.tensors(rounds))  # type: ignore[operator]
        outputs = len(self.data.classes)
        self.model.head.load_state_dict({"weight": torch.eye(outputs), "bias": torch.zeros(outputs)})
        self.is_grown, self.learnt = True, {"trees": rounds}
