"""A classifier described by plain values, so that a saved one can be built again."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg._shared._numeric import hellinger
from fastdg.models.adapted import corrected
from fastdg.models.backbones import build_backbone
from fastdg.models.classifier import Classifier
from fastdg.models.hduva import HDUVA
from fastdg.models.huggingface import Files, describe, is_hugging_face
from fastdg.models.layers import mode
from fastdg.models.table import Knots, TableNetwork
from fastdg.objectives import OBJECTIVES, Objective

# By a learner's name, what builds the module that it fits. Importing `fastdg.learners` fills it.
LEARNERS_MODULES: dict[str, Callable[["Blueprint"], nn.Module]] = {}


class Normalize(nn.Module):
    """`(x - mean) / std` along dimension 1. It is a layer, so that images reach the device as bytes."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], rank: int, roots: bool = False) -> None:
        super().__init__()
        self.roots = roots  # whether `hellinger` comes first
        shape = (-1,) + (1,) * (rank - 1)
        self.register_buffer("mean", torch.tensor(mean).view(shape), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(shape), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x.to(self.mean.dtype)
        return ((hellinger(x) if self.roots else x) - self.mean) / self.std


class Frozen(nn.Sequential):
    """Layers that never learn, and stay in eval mode."""

    def train(self, mode: bool = True) -> "Frozen":
        return super().train(False)


@dataclass(frozen=True)
class Blueprint:
    """All that a model is, apart from its weights. For a user's own modules only the first two fields are known."""

    classes: list[int | str]
    input_shape: list[int]  # empty for text, and for whatever else a `collate` makes
    backbone: str | None = None
    normalisation: dict[str, Any] = field(default_factory=dict)  # of its first layer: `mean`, `std` and `hellinger`
    hduva: dict[str, Any] | None = None  # its settings, `topic_backbone` and `domain_backbone`; None for a linear head
    objective: str = "classification"
    hugging_face: dict[str, Files] | None = field(default=None, repr=False)  # for each such backbone, by its name
    knots: Knots | None = field(default=None, repr=False)  # of the table network
    learner: str | None = None  # whose own module takes the inputs, if it is no network
    members: list[dict[str, Any]] | None = field(default=None, repr=False)  # of a blend, each one's blueprint
    correction: dict[str, Any] | None = field(default=None, repr=False)  # of an adapted model, its own normalisation

    @property
    def goal(self) -> Objective:
        return OBJECTIVES[self.objective]

    @staticmethod
    def of(
        classes: list[int | str],
        shape: list[int],
        backbone: str,
        normalisation: dict[str, Any],
        plain: bool = False,
        **rest: Any,
    ) -> "Blueprint":
        """With the config of each Hugging Face backbone looked up. `plain` is the setting `plain_preprocessing`."""
        names = [backbone, *(name for key, name in (rest.get("hduva") or {}).items() if key.endswith("_backbone"))]
        files = {name: describe(name, not shape, plain) for name in names if is_hugging_face(name)}
        return Blueprint(classes, shape, backbone, normalisation, hugging_face=files or None, **rest)

    def build(self, pretrained: bool) -> Classifier:
        """A new classifier: normalisation, the backbone, and a linear head or HDUVA's parts."""
        if self.backbone is None:
            raise InputError("this model was made of your own modules: build them again and pass them to fastdg.load")
        if self.hduva is not None and not self.input_shape:
            raise InputError("HDUVA reconstructs its inputs, so it takes text only with --freeze-backbone")
        if (steps := self.correction) is not None:
            normalize = Normalize(steps["mean"], steps["std"], 1, steps.get("hellinger", False))
            original, sizes = replace(self, correction=None).build(pretrained), (len(steps["mean"]), len(self.classes))
            model = corrected(original, len(self.input_shape) == 1, normalize, *sizes)
            model.classes = list(self.classes)
            return model
        example = torch.zeros(1, *self.input_shape)
        featurizer, width = self._featurizer(self.backbone, example, pretrained)
        if self.hduva is None:
            own_head = None if self.input_shape else getattr(featurizer[0], "head", None)  # as a language model has
            model = Classifier(featurizer, own_head or nn.Linear(width, len(self.classes)))
        else:
            settings = dict(self.hduva)
            topic, domain = (
                self._featurizer(settings.pop(f"{part}_backbone"), example, pretrained)[0]
                for part in ("topic", "domain")
            )
            model = HDUVA(featurizer, topic, domain, example, len(self.classes), target=featurizer[0], **settings)
        model.classes = list(self.classes)
        return model

    def build_frozen(self, pretrained: bool) -> tuple[Frozen, int]:
        """The normalisation and the backbone alone, and the number of their features."""
        assert self.backbone is not None
        featurizer, width = self._featurizer(self.backbone, torch.zeros(1, *self.input_shape), pretrained)
        return Frozen(OrderedDict(featurizer.named_children())).requires_grad_(False).eval(), width

    def _featurizer(self, name: str, example: Tensor, pretrained: bool) -> tuple[nn.Sequential, int]:
        files = (self.hugging_face or {}).get(name)
        if self.learner:
            backbone = LEARNERS_MODULES[self.learner](self)
        elif name == "table":
            backbone = TableNetwork(self.input_shape, self.knots)
        else:
            backbone = build_backbone(name, self.input_shape, len(self.classes), pretrained, files)
        if not self.input_shape:  # There is no example to find its width with.
            if not isinstance(width := getattr(backbone, "width", None), int):
                raise InputError(f"the network in {name} must say how many features it gives, in an attribute `width`")
            return nn.Sequential(OrderedDict(backbone=backbone)), width
        steps = self.normalisation
        normalize = Normalize(steps["mean"], steps["std"], len(self.input_shape), steps.get("hellinger", False))
        featurizer = nn.Sequential(OrderedDict(normalize=normalize, backbone=backbone, flatten=nn.Flatten()))
        try:
            with mode(featurizer, training=False), torch.no_grad():
                return featurizer, featurizer(example).shape[1]
        except (RuntimeError, AssertionError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{name} cannot take inputs of shape {self.input_shape}: {reason}") from error
