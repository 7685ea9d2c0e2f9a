"""A network, trained by a `Method`."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fastdg._shared._errors import InputError
from fastdg._shared._settings import setting
from fastdg.data.dataset import DomainDataset
from fastdg.learners.calibration import bounds_of
from fastdg.learners.learner import Assignment, Learner
from fastdg.models.classifier import BoundedLinear, Classifier
from fastdg.models.lora import add_lora
from fastdg.train.trainer import Trainer


class Network(Learner):
    name, title, takes_methods = "network", "network", True
    trainer: Trainer

    @dataclass(frozen=True, kw_only=True)
    class Settings:
        overshoot: float | None = setting(
            None,
            "of a regression, the share of the labels' range by which a network may pass it; a search finds it",
            at_least=0,
        )

    def __init__(self, given: Assignment) -> None:
        super().__init__(given)
        is_boundable = given.task.train.goal.has_units and isinstance(self.run.model.head, nn.Linear)
        if self.settings.overshoot is not None and not is_boundable:
            raise InputError("--overshoot is for a regression with a linear head")
        self.may_overshoot = is_boundable and self.settings.overshoot is None
        self.run.defaults |= {"lora": None, "with_unlabelled": False, "overshoot": None}
        self.trainer = Trainer(self.run, given.method)

    @classmethod
    def model_for(cls, model: Any) -> dict[str, Any]:
        return {}

    def build(self) -> Classifier:
        classifier, model = super().build(), self.given.model
        self.merge = add_lora(classifier, model.lora, model.backbone) if model.lora else lambda: None
        return classifier

    def fit(self, rows: DomainDataset) -> nn.Module:
        model = self.run.model
        try:
            self.trainer.train()
        finally:  # A run that is stopped saves its model too.
            self.merge()
        if self.settings.overshoot is not None and isinstance(model.head, nn.Linear):
            model.head = BoundedLinear(model.head, bounds_of(rows.labels, self.settings.overshoot))
        return model
