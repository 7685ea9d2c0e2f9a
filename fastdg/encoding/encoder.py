"""`Encoder`: what every kind of input must say of itself."""

import math
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset, unlabelled
from fastdg.data.loading import Loader
from fastdg.data.runtime import Runtime
from fastdg.encoding.graph import Check, Exportable, Inputs
from fastdg.encoding.statistics import channel_statistics, vector_statistics
from fastdg.models.backbones import about
from fastdg.models.blueprint import Blueprint
from fastdg.models.classifier import Classifier
from fastdg.models.small import DIRECTLY_FITTED, WIDE
from fastdg.reading.new_inputs import NewInputs
from fastdg.reading.task import Request, Task

# For an export. Each is a batch size and, for text, a number of tokens.
TRACED, CHECKED = (2, 8), ((1, 512), (3, 1), (7, 13))


@dataclass
class Context:
    """How one pass of an encoder runs, and what it has to tell the user."""

    request: Request = field(default_factory=lambda: Request(cache=False, augment=False))
    runtime: Runtime = field(default_factory=lambda: Runtime(Loader()))
    later: bool = False  # The samples are not from the file that the encoder was fitted on.
    exact: bool = False  # A frozen backbone must keep to float32.
    opens_images: bool = False  # to check them, even if none is to be skipped
    notes: list[str] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=dict)


class Encoder:
    """A dataclass of plain values, which are all that was decided in `fit`. Nothing is decided afterwards."""

    kind: ClassVar[str]
    searched_backbones: ClassVar[tuple[str, ...]] = ()  # that a search tries frozen; the first, the cheapest, is usual
    depends_on_rows: ClassVar[bool] = False  # If so, each fold of a search fits it again.
    __dataclass_fields__: ClassVar[dict[str, Any]]

    shape: list[int]  # of one encoded sample; empty where a `collate` makes the batches
    pixel_max: float | None = None  # the value of a full channel, if the samples are images of a known range

    @classmethod
    def usual_data(cls, backbone: str) -> dict[str, Any]:
        """The settings of the data that follow from the backbone."""
        return {}

    @classmethod
    def fit(cls, task: Task, backbone: str | None, context: Context) -> "Encoder":
        """From the task's training part alone."""
        raise NotImplementedError

    def unaugmented(self) -> "Encoder":
        """For a frozen backbone, whose inputs are never augmented."""
        return self

    def read(self, inputs: Any, context: Context) -> NewInputs:
        """A later file, or its like from Python, as `prepare` takes it."""
        raise NotImplementedError

    def prepare(self, samples: DomainDataset, context: Context) -> DomainDataset:
        """The samples as tensors, without any that the request says to skip."""
        raise NotImplementedError

    def embed(self, prepared: DomainDataset, context: Context) -> DomainDataset:
        """The part of the work that is a torch module's, and so goes into an exported graph."""
        return prepared

    def unembedded(self, samples: DomainDataset, context: Context) -> int:
        """How many of these raw samples a frozen backbone would have to compute, since the cache lacks them."""
        return 0

    def networks(self) -> list[nn.Module]:
        """Those whose weights are saved with it."""
        return []

    def in_place_of(self, fresh: "Encoder") -> "Encoder":
        """For a stored model's own training rows, to which `fresh` has just been fitted: the one to encode them by."""
        return self

    def of_inputs(self) -> "Encoder":
        """The one that `prepare`s the raw inputs."""
        return self

    def first_network(self, blueprint: Blueprint) -> Blueprint:
        """That the prepared inputs reach, in a model with this blueprint."""
        return blueprint

    def before(self, model: Classifier) -> Classifier:
        """`model`, with what `embed` does in front of it."""
        return model

    def preprocess(self, inputs: Any, context: Context) -> Any:
        """For a loaded model's `preprocess`."""
        prepared = self.prepare(unlabelled(self.read(inputs, context).x), context)
        return next(Loader().in_order(prepared, len(prepared)))

    def usual_backbone(self) -> str:
        return {1: "adapter", 3: "cnn"}.get(len(self.shape), "mlp")

    def normalisation(self, backbone: str, train: DomainDataset, roots: bool, plain: bool) -> dict[str, Any]:
        """For the first layer of a network: the backbone's own, for RGB of a known range, or else `train`'s."""
        if not self.shape:
            return {}
        own, scale = about(backbone, plain), self.pixel_max
        if own.mean and own.std and scale and self.shape[0] == len(own.mean):
            return {"mean": [scale * m for m in own.mean], "std": [scale * s for s in own.std]}
        if backbone not in DIRECTLY_FITTED or len(self.shape) != 1:
            return channel_statistics(train)
        # A linear model stays linear in its inputs, and a regression may need their sizes.
        roots = roots and backbone == "adapter" and train.goal.has_classes and self.shape[0] >= WIDE
        return vector_statistics(train, roots)

    def in_words(self) -> dict[str, str]:
        """By header, how each column of a table is understood."""
        return {}

    def column_encoders(self) -> list[Any]:
        """Each `ColumnEncoder` of a table, in the order of their features. Other inputs have none."""
        return []

    def possible_inputs(self) -> float:
        """How many different samples there could be. Where they are few, equal ones are no copies."""
        return math.inf

    def for_export(self) -> dict[str, Any]:
        """What a program must know to make an exported graph's inputs."""
        return {"preprocessing": state_of(self)}

    def graph(self, model: nn.Module, normalisation: dict[str, Any], source: Any) -> Exportable:
        """For export, of a `model` that takes what `prepare` gives. `source` has real rows, if it can still be read."""
        traced, *batches = (self.made_up(*sizes, normalisation) for sizes in (TRACED, *CHECKED))
        return Exportable(model, traced, {name: {0: "batch"} for name in traced}, [*map(Check, batches)])

    def sums_in_float32(self) -> bool:
        """If so, another runtime may round its features otherwise."""
        return False

    def made_up(self, size: int, tokens: int, normalisation: dict[str, Any]) -> Inputs:
        """A random batch for an exported graph, on the scale of the training data."""
        along_channels = (-1,) + (1,) * (len(self.shape) - 1)
        mean, std = (torch.tensor(normalisation[name]).view(along_channels) for name in ("mean", "std"))
        return {"x": mean + std * torch.randn(size, *self.shape, generator=generator_for("export", size))}


def state_of(value: Any) -> Any:
    """An encoder as JSON's values."""
    if isinstance(value, Encoder):
        return {"kind": value.kind} | {one.name: state_of(getattr(value, one.name)) for one in fields(value)}
    if isinstance(value, list) and value and isinstance(value[0], Encoder):
        return list(map(state_of, value))
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


def with_given(normalisation: dict[str, Any], encoder: Encoder, mean: Any, std: Any) -> dict[str, Any]:
    """With the user's `--mean` and `--std`, which for images are of pixels in [0, 1]."""
    if (mean or std) and not encoder.shape:
        raise InputError("--mean and --std do not apply to text or graphs")
    for name, given in (("mean", mean), ("std", std)):
        if given and len(given) not in (1, channels := encoder.shape[0]):
            raise InputError(f"--{name} takes 1 or {channels} numbers for these inputs, got {len(given)}")
        if given:
            values = [(encoder.pixel_max or 1) * value for value in given]
            normalisation = normalisation | {name: values * (channels // len(given))}
    return normalisation
