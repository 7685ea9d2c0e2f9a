"""What many categories or words say of the label, as a few numbers for each."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset

FOLDS, MOST_OUTPUTS = 5, 32
SMALL_DOMAIN = 50  # samples; the mean label of a smaller one is mostly noise


class Lookup(nn.Module):
    """A row of `table` for each item. Its last row, of zeros, is for a gap or an unknown item."""

    table: Tensor

    def __init__(self, items: int, width: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(items + 1, width))
        self.held_out: tuple[Tensor, Tensor] | None = None  # the training rows, and their last columns

    def forward(self, places: Tensor) -> Tensor:
        return F.embedding(places, self.table)


def label_weights(x: Any, train: DomainDataset, penalty: float) -> tuple[Tensor, Tensor]:
    """A ridge regression of the labels on sparse `x`, `[len(train), items]`.

    Gives its weights `[items, outputs]`, and each row's outputs from a fit that had not seen its domain.
    """
    from sklearn.linear_model import ridge_regression

    targets = _targets(train)

    def fitted(rows: NDArray[np.bool_]) -> NDArray[np.float64]:
        weights = ridge_regression(x[rows], targets[rows], penalty, solver="sparse_cg", tol=1e-3)
        return np.asarray(weights).reshape(-1, x.shape[1]).T

    parts = train.domains
    if len(parts.unique()) < 3:
        parts = torch.arange(len(train)) if train.units is None else train.units
    present, places = parts.unique(return_inverse=True)
    folds = (torch.randperm(len(present), generator=generator_for("lookup"))[places] % FOLDS).numpy()
    held_out = np.zeros_like(targets)
    for fold in np.unique(folds) if len(present) > 1 else ():
        held_out[folds == fold] = x[folds == fold] @ fitted(folds != fold)
    scale = np.maximum(held_out.std(0), 0.05)
    return torch.tensor(fitted(folds >= 0) / scale).float(), torch.tensor(held_out / scale).float()


def _targets(train: DomainDataset) -> NDArray[np.float64]:
    """Each is taken relative to its domain's mean, so that an item gets no credit for the domains that it is in."""
    if train.goal.has_classes:
        commonest = train.labels.bincount().argsort(descending=True, stable=True)[:MOST_OUTPUTS]
        targets = (train.labels[:, None] == (commonest[:1] if len(commonest) == 2 else commonest)).double()
    else:
        targets = train.labels.reshape(len(train), -1)[:, :MOST_OUTPUTS].double()
    targets = (targets - targets.nanmean(0)).nan_to_num()
    targets = (targets / targets.std(0, correction=0).clamp(min=1e-12)).clamp(-5, 5)
    sums = targets.new_zeros(len(train.domain_names), targets.shape[1]).index_add_(0, train.domains, targets)
    return (targets - sums[train.domains] / (train.domains.bincount()[train.domains, None] + SMALL_DOMAIN)).numpy()
