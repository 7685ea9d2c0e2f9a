"""A network, trained by a `Method`."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastdg import identity
from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset
from fastdg.data.runtime import Runtime
from fastdg.encoding.encoder import with_given
from fastdg.encoding.kinds import Encoded
from fastdg.encoding.statistics import normalised_sample
from fastdg.learners.pooling import centre_of, class_offsets, errors_of, outputs_of
from fastdg.models import Classifier
from fastdg.models.blueprint import Blueprint
from fastdg.models.lora import add_lora
from fastdg.models.table import knots_of
from fastdg.train.evaluation import Observed, observe
from fastdg.train.method import Method
from fastdg.train.run import Run
from fastdg.train.settings import Settings


class Network(Run):
    """`model` has an experiment's resolved settings of that name. `sources` digests the Python that they name."""

    job = "run"
    takes_methods, title = True, "network"

    def __init__(
        self,
        task: Encoded,
        model: Any,
        method: Method,
        settings: Settings,
        runtime: Runtime,
        *,
        hduva: dict[str, Any] | None,
        sources: identity.Identity,
        val_share: float,
        **rest: Any,
    ) -> None:
        encoder, train = task.encoder, task.train
        self.blueprint = Blueprint.of(
            train.classes,
            encoder.shape,
            plain=task.context.request.plain_preprocessing,
            hduva=hduva,
            objective=train.objective,
            **self._blueprint_parts(task, model),
        )
        self.task, self.sources, self.calibration = task, sources, model.calibration
        self.held_out: Observed | None = None  # a search's answers for its rows, from models that had not seen them
        self.learnt: dict[str, Any] = {}  # settings of the model that training found
        self.watch: Callable[[], object] = lambda: None  # It is called now and then, and may raise to stop the work.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            classifier = self.blueprint.build(pretrained=model.pretrained is not False)
            self.merge = add_lora(classifier, model.lora, model.backbone) if model.lora else lambda: None
        if model.threshold is not None and (train.objective, len(train.classes)) != ("classification", 2):
            raise InputError("--threshold is for two classes")
        if model.calibration != 1 and not isinstance(classifier.head, torch.nn.Linear):
            raise InputError("--calibration needs a linear head")
        offsets = class_offsets(train, settings.select, model.threshold)
        is_wanted = model.threshold is not None or not method.balances_classes()
        if offsets is not None and is_wanted and task.context.request.tailor_defaults:
            classifier.set_threshold(offsets)
        super().__init__(
            classifier, train, method, task.val or val_share, settings, runtime, unlabelled=task.unlabelled, **rest
        )
        self.defaults |= {"lora": None, "with_unlabelled": False}

    def _blueprint_parts(self, task: Encoded, model: Any) -> dict[str, Any]:
        encoder, train, name = task.encoder, task.train, model.adapter if model.freeze_backbone else model.backbone
        mean, std = (None, None) if model.freeze_backbone else (model.mean, model.std)  # They are the backbone's.
        plain = task.context.request.plain_preprocessing
        normalisation = with_given(encoder.normalisation(name, train, not (mean or std), plain), encoder, mean, std)
        knots = knots_of(normalised_sample(train, normalisation)) if name == "table" else None
        return {"backbone": name, "normalisation": normalisation, "knots": knots}

    def train(self) -> None:
        try:
            super().train()
        finally:  # A run that is stopped saves its model too.
            self.merge()
        if self.calibration != 1:
            head, (mean, deviation) = self.model.head, self.scaling_of(self.model)
            assert isinstance(head, torch.nn.Linear)
            centre = ((centre_of(self.task.train) - mean) / deviation).to(head.bias)
            head.load_state_dict(
                {"weight": self.calibration * head.weight, "bias": centre.lerp(head.bias, self.calibration)}
            )
        seen = self.held_out
        if seen is None and self.path and self.task.context.request.val_domains and self.data.objective != "tokens":
            seen = self.observe(self.val)
        if seen is not None and (outputs := outputs_of(seen)).shape[1]:
            self.model.register_buffer("held_out_errors", errors_of(outputs, seen.data.labels, seen.data.objective))

    @staticmethod
    def scaling_of(model: Classifier) -> Tensor:
        """The mean and the deviation that turn its head's outputs into its own."""
        if hasattr(model, "label_scaling"):
            return model.get_buffer("label_scaling").cpu().double()
        return torch.tensor([[0.0], [1.0]]).double().expand(2, len(model.classes or ()))

    @classmethod
    def rehearsed(cls, folds: Iterable["Fold"]) -> Generator["Fold", None, None]:
        """Each fold in turn, once it is trained."""
        for run, scored in folds:
            with closing(run):
                run.train()
                yield run, scored
            del run

    def observe(self, data: DomainDataset | None) -> Observed:
        """With every class's score. None stands for its validation data."""
        data = data or self.val
        assert data is not None
        with self.runtime.seeded(self.settings.seed, "evaluation"):
            return observe(self.model, data, self.selection.runtime, detail=False)

    @classmethod
    def model_for(cls, model: Any) -> dict[str, Any]:
        """Those of an experiment's settings for its model that follow from this learner."""
        return {}

    @cached_property
    def digests(self) -> identity.Identity:
        return identity.of_layers(self.model) | self.task.digests | self.sources


Fold = tuple[Network, DomainDataset | None]  # a run, and the data that scores it
