"""What is fitted around a model's outputs: where they shrink to, the threshold of a rare class, and their errors."""

import numpy as np
import torch
from torch import Tensor

from fastdg.data.dataset import DomainDataset
from fastdg.objectives import has_rare_classes
from fastdg.train.evaluation import Observed

SUREST = 30.0  # logits; a member's log-probability is floored here


def outputs_of(seen: Observed) -> Tensor:
    return seen.predictions[:, 2:].clamp(min=-SUREST) if seen.data.goal.has_classes else seen.predictions


def centre_of(train: DomainDataset) -> Tensor:
    """Where outputs shrink to. Among common classes that is no preference, so that calibration changes no class."""
    constant = train.goal.constant(train.labels, len(train.classes)).double()
    if train.goal.has_classes:
        return (
            constant.log_softmax(0).clamp(min=-SUREST) if has_rare_classes(train.labels) else torch.zeros_like(constant)
        )
    return train.goal.outputs_for(constant, 1e-4)


def bounds_of(labels: Tensor, overshoot: float) -> Tensor:
    """`[2, targets]`: their range, widened on each side by that share of it."""
    least, most = labels.reshape(len(labels), -1).double().aminmax(dim=0)
    return torch.stack([least - overshoot * (most - least), most + overshoot * (most - least)])


def class_offsets(train: DomainDataset, select: str | None, threshold: float | None = None) -> Tensor | None:
    """A rare class is named once it is likelier than it is in general, unless plain accuracy was asked for."""
    if not train.goal.has_classes:
        return None
    counts = train.labels.bincount(minlength=len(train.classes))
    if threshold is not None:
        return torch.zeros(2).index_fill(0, counts.argmin(), float(np.log((1 - threshold) / threshold)))
    if select in ("accuracy", "worst_domain_accuracy") or not has_rare_classes(train.labels):
        return None
    return (counts.max() / counts.where(counts > 0, counts.max())).log()
