"""`Classifier`: a featurizer and a head."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdg._shared._numeric import FAR_FROM_ZERO, widest


class Outputs(NamedTuple):
    """What a model gives a training step."""

    features: Tensor  # [n, ...]
    logits: Tensor  # [n, classes], or whatever else the objective takes
    losses: dict[str, Tensor]  # the model's own terms, already weighted, each a mean over the batch


class BoundedLinear(nn.Linear):
    """A head whose outputs stay within `bounds`, which has each one's least and its most."""

    bounds: Tensor

    def __init__(self, head: nn.Linear, bounds: Tensor) -> None:
        super().__init__(head.in_features, head.out_features, device="meta")
        self.weight, self.bias = head.weight, head.bias
        self.register_buffer("bounds", bounds.to(head.weight, copy=True))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).maximum(self.bounds[0]).minimum(self.bounds[1])


class Classifier(nn.Module):
    """`head(featurizer(x))`, kept in two parts because methods act on the features between them.

    Attributes:
        classes: the class that each output stands for. `fit` sets it, unless it is set already.
        label_scaling: only after regression, the mean and deviation that `forward` puts back into the outputs.
            They and the outputs are float64 for a target that lies far from zero, such as a Unix time.
        class_offsets: only where a class is rare, what is added to the logits before the largest is taken as the class.
        task_weight: multiplies the method's loss terms, for a model that sets them against terms of its own.
    """

    task_weight = 1.0
    preprocess: Callable[[Any], Any]  # of a model from `fastdg.load`

    def __init__(self, featurizer: nn.Module, head: nn.Module) -> None:
        super().__init__()
        for name, part in (("featurizer", featurizer), ("head", head)):
            if not isinstance(part, nn.Module):
                raise TypeError(f"{name} must be an nn.Module, got {type(part).__name__}")
        self.featurizer = featurizer
        self.head = head
        self.classes: list[int | str] | None = None

    def forward(self, x: Any) -> Tensor:
        return self.from_features(self.featurizer(x))

    def from_features(self, features: Any) -> Tensor:
        outputs: Tensor = self.head(features)
        if (scaling := getattr(self, "label_scaling", None)) is not None:
            return outputs.to(scaling.dtype) * scaling[1] + scaling[0]
        return outputs

    def scale_outputs(self, mean: Tensor, deviation: Tensor) -> None:
        """Let the head learn a regression's standardised targets, while `forward` answers in their own units."""
        like = next(self.parameters())
        is_far = mean.dtype == torch.float64 and bool((mean.abs() > FAR_FROM_ZERO * deviation).any())
        dtype = torch.promote_types(like.dtype, widest(like.device) if is_far else torch.float32)
        self.register_buffer("label_scaling", torch.stack([mean, deviation]).to(like.device, dtype))

    def output_scaling(self) -> Tensor:
        # On the CPU and in float64: the mean and the deviation that turn the head's outputs into the model's.
        unscaled = torch.tensor([[0.0], [1.0]]).expand(2, len(self.classes or ()))
        return getattr(self, "label_scaling", unscaled).cpu().double()

    def set_threshold(self, offsets: Tensor) -> None:
        self.register_buffer("class_offsets", offsets.to(next(self.parameters()).device, torch.float32, copy=True))

    def decide(self, logits: Tensor) -> Tensor:
        """Each row's class. The offsets move the threshold, and leave the probabilities as they are."""
        offsets = getattr(self, "class_offsets", None)
        return (logits if offsets is None else logits + offsets.to(logits.device)).argmax(1)

    def _load_from_state_dict(self, weights: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (scaling := weights.get(f"{prefix}label_scaling")) is not None:  # A new model has no place for it yet.
            self.scale_outputs(*scaling)
        if (bounds := weights.get(f"{prefix}head.bounds")) is not None and isinstance(self.head, nn.Linear):
            self.head = BoundedLinear(self.head, bounds)
        if (offsets := weights.get(f"{prefix}class_offsets")) is not None:
            self.set_threshold(offsets)
        for key, tensor in weights.items():  # What sets and intervals are made from.
            if key.startswith((f"{prefix}coverage_", f"{prefix}known_")) and "." not in key.removeprefix(prefix):
                self.register_buffer(key.removeprefix(prefix), tensor.clone())
        super()._load_from_state_dict(weights, prefix, *rest)

    def training_outputs(self, x: Any, labels: Tensor, progress: float) -> Outputs:
        """The forward pass of a training step. Override it to add loss terms, which then apply under any method.

        `progress` rises to 1 over training, for terms that warm up.
        """
        features = self.featurizer(x)
        return Outputs(features, self.head(features), {})
