"""What every learner is given, and what is done with the module that it returns."""

import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset
from fastdg.data.loading import Loader
from fastdg.data.runtime import Runtime
from fastdg.encoding.encoder import with_given
from fastdg.encoding.kinds import Encoded
from fastdg.encoding.statistics import normalised_sample
from fastdg.learners.calibration import centre_of, class_offsets
from fastdg.models.backbones import has_weights
from fastdg.models.blueprint import LEARNERS_MODULES, Blueprint
from fastdg.models.classifier import BoundedLinear, Classifier
from fastdg.models.small import BUILT_IN
from fastdg.models.table import knots_of
from fastdg.train.method import Method
from fastdg.train.run import Run
from fastdg.train.settings import Settings as Training
from fastdg.train.trainer import Trainer

MOST_INPUTS = 1 << 15  # Above this, as for the pixels of a photograph, only a network is of any use.

Fold = tuple["Learner", DomainDataset | None]  # with the data that scores it; None stands for its validation data


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """An experiment, resolved for one task."""

    task: Encoded
    model: Any  # its settings of that name
    method: Method
    training: Training
    val_share: float
    runtime: Runtime
    hduva: dict[str, Any] | None
    described: dict[str, Any]  # more for the run's `config`
    member: Callable[
        [str, Encoded, dict[str, Any]], "Learner"
    ]  # from a blend's text for it, its rows and more settings


@dataclass(frozen=True)
class NoSettings:
    pass


class Learner:
    """`fit` turns encoded rows into a module. Making one raises for any mistake, and fits nothing."""

    name: ClassVar[str]  # as `--learner` takes it
    title: ClassVar[str]  # after "a"
    takes_methods: ClassVar[bool] = False  # and with them epochs, rates and all that else steers a loop
    Settings: ClassVar[Any] = NoSettings  # a dataclass; each field is a flag, and a key of an experiment's `model`
    module: ClassVar[Any] = None  # a function of a blueprint, which builds what `fit` returns, but untrained

    def __init_subclass__(cls) -> None:
        if cls.module is not None:
            LEARNERS_MODULES[cls.name] = cls.module

    def __init__(self, given: Assignment) -> None:
        task, model, train = given.task, given.model, given.task.train
        if not self.takes_methods and (width := math.prod(task.encoder.shape)) > MOST_INPUTS:
            raise InputError(f"each input has {width:,} numbers, which is too many for a {self.title}")
        if model.threshold is not None and not (train.goal.has_classes and len(train.classes) == 2):
            raise InputError("--threshold is for two classes")
        self.given, self.task, self.seed, self.calibration = given, task, given.training.seed, model.calibration
        self.settings: Any = self.Settings(**{one.name: model[one.name] for one in fields(self.Settings)})
        self.learnt: dict[str, Any] = {}  # those of its settings that fitting found
        self.watch: Callable[[], object] = lambda: None  # It is called now and then, and may raise to stop the work.
        self.trainer: Trainer | None = None  # only of a network
        self.blueprint = self.describe()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            classifier = self.build()
        if model.calibration != 1 and not isinstance(classifier.head, nn.Linear):
            raise InputError("--calibration needs a linear head")
        offsets = class_offsets(train, given.training.select, model.threshold)
        is_wanted = model.threshold is not None or not given.method.balances_classes()
        if offsets is not None and is_wanted and task.context.request.tailor_defaults:
            classifier.set_threshold(offsets)
        about = given.training, given.runtime, given.described, task.unlabelled
        self.run = Run(classifier, train, given.method, task.val or given.val_share, *about)

    def fit(self, rows: DomainDataset) -> nn.Module:
        """A regression's targets are standardised. Returns what `module` builds, or else the whole classifier."""
        raise NotImplementedError

    @classmethod
    def fit_folds(cls, folds: Iterable[Fold]) -> Generator[Fold, None, None]:
        """Each fold in turn, once it is fitted."""
        for learner, scored in folds:
            with closing(learner):
                learner.train()
                yield learner, scored
            del learner

    @classmethod
    def model_for(cls, model: Any) -> dict[str, Any]:
        """The settings that give it a pretrained backbone's frozen features, or else the inputs."""
        if has_features(model):
            return {"freeze_backbone": True, "adapter": "linear"}
        if model.backbone not in (None, "linear"):
            raise InputError(f"a {cls.title} needs pretrained features, and {model.backbone} has none to freeze")
        return {"backbone": "linear"}

    def describe(self) -> Blueprint:
        """A module of its own takes the encoded inputs as they are."""
        model, encoder, train = self.given.model, self.task.encoder, self.task.train
        if type(self).module is not None:
            unchanged = {"mean": [0.0], "std": [1.0]}
            return Blueprint(
                train.classes, encoder.shape, "linear", unchanged, objective=train.objective, learner=self.name
            )
        name = model.adapter if model.freeze_backbone else model.backbone
        mean, std = (None, None) if model.freeze_backbone else (model.mean, model.std)  # They are the backbone's.
        plain = self.task.context.request.plain_preprocessing
        normalisation = with_given(encoder.normalisation(name, train, not (mean or std), plain), encoder, mean, std)
        knots = knots_of(normalised_sample(train, normalisation)) if name == "table" else None
        parts = {"hduva": self.given.hduva, "objective": train.objective, "knots": knots}
        return Blueprint.of(train.classes, encoder.shape, name, normalisation, plain, **parts)

    def build(self) -> Classifier:
        return self.blueprint.build(pretrained=self.given.model.pretrained is not False)

    def train(self) -> None:
        """Leaves the run's model fitted and calibrated."""
        model = self.run.model
        if self.trainer is None:
            self.run.prepare_device()
        if (module := self.fit(self.run.rows)) is not model:
            outputs = len(self.run.data.classes)
            model.featurizer.add_module("backbone", module.to(self.run.runtime.device))
            model.head.load_state_dict({"weight": torch.eye(outputs), "bias": torch.zeros(outputs)})
        if self.calibration != 1:
            _calibrate(model, centre_of(self.task.train), self.calibration)

    def close(self) -> None:
        self.run.runtime.loader.close()


def inputs_of(rows: DomainDataset) -> Tensor:
    """`[rows, numbers]`, on the CPU."""
    return torch.cat([*Loader().in_order(rows, 1 << 14)]).flatten(1)


def has_features(model: Any) -> bool:
    if model.freeze_backbone:
        return True
    is_pretrained = model.backbone not in (None, *BUILT_IN) and model.pretrained is not False
    return is_pretrained and bool(model.pretrained or has_weights(model.backbone))


def _calibrate(model: Classifier, centre: Tensor, factor: float) -> None:
    head, (mean, deviation) = model.head, model.output_scaling()
    assert isinstance(head, nn.Linear)
    centre = ((centre - mean) / deviation).to(head.bias)
    head.weight.data, head.bias.data = factor * head.weight.data, centre.lerp(head.bias.data, factor)
    if isinstance(head, BoundedLinear):
        head.bounds = centre.lerp(head.bounds, min(factor, 1.0))
