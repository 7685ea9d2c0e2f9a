"""Validation: the data for it, its scores, which epoch it keeps and when it stops a run."""

from dataclasses import replace
from typing import Any

import torch

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset, with_classes
from fastdg.data.runtime import Runtime
from fastdg.data.sampling import hold_out
from fastdg.models import Classifier
from fastdg.objectives import merit, metric_behind, selections
from fastdg.train.evaluation import Observed, observe
from fastdg.train.settings import Settings

Record = dict[str, Any]


class Selection:
    """`data` is what is left to train on, and `val` what validates, if anything does."""

    def __init__(self, data: DomainDataset, val: float | DomainDataset | None, settings: Settings, runtime: Runtime):
        self.settings, self.runtime, objective = settings, runtime.for_evaluation(), data.goal
        self.usual, self.select = objective.metrics[0], settings.select or objective.metrics[0]
        if self.select not in selections(objective):
            raise InputError(f"select must be one of {', '.join(selections(objective))}, got {self.select!r}")
        self.data, self.val = _split(data, val, settings.seed)
        if self.val is None and (settings.patience or settings.average_weights == "swad"):
            raise InputError(f"{'patience' if settings.patience else 'swad'} needs validation data")

    def check_support(self, model: Classifier) -> None:
        """Raise now if the validation labels can never give the score, as one class cannot give an AUROC."""
        metric = metric_behind(self.select)
        if self.val is not None and metric in ("auroc", "average_precision", "r2", "pearson"):
            seen = self.observe(model, self.val)
            if replace(seen, predictions=torch.rand_like(seen.predictions)).scores([metric])[self.select] is None:
                raise InputError(f"the validation data cannot support {self.select}; give more, or select another")

    def observe(self, model: Classifier, data: DomainDataset, detail: bool = False) -> Observed:
        with self.runtime.seeded(self.settings.seed, "evaluation"):
            return observe(model, data, self.runtime, detail, scores=detail or "auroc" in self.select)

    def scores(self, model: Classifier) -> Record:
        """For an epoch's record."""
        if self.val is None:
            return {}
        scores = self.observe(model, self.val).scores(list(dict.fromkeys([self.usual, metric_behind(self.select)])))
        domains = {str(name): own for name, own in scores["domains"].items()}
        return {f"val_{key}": scores[key] for key in (self.usual, self.select)} | {"val_domains": domains}

    def prefers(self, record: Record, best: Record | None) -> bool:
        """A tie goes to the later epoch, which has more of any penalty. SWAD chooses its own steps."""
        if self.val is None or best is None or self.settings.average_weights == "swad" or self.settings.keep == "last":
            return True
        return self._merit(record) >= self._merit(best)

    def out_of_patience(self, history: list[Record]) -> bool:
        merits = [self._merit(record) for record in history if f"val_{self.select}" in record]
        if self.settings.patience is None or not merits:
            return False
        return len(merits) - 1 - merits.index(max(merits)) >= self.settings.patience

    def _merit(self, record: Record) -> float:
        return merit(self.select, record[f"val_{self.select}"])


def _split(
    data: DomainDataset, val: float | DomainDataset | None, seed: int
) -> tuple[DomainDataset, DomainDataset | None]:
    if isinstance(val, DomainDataset):
        if not len(val):
            raise InputError("val has no samples")
        if val.objective != data.objective:
            raise InputError(f"val has the objective {val.objective}, but the data has {data.objective}")
        return data, with_classes(val, data.classes)
    if val is not None and not (isinstance(val, int | float) and 0 <= val < 1):
        raise InputError(f"val must be a share in [0, 1) or a DomainDataset, got {val!r}")
    return hold_out(data, val, generator_for(seed, "hold-out")) if val else (data, None)
