"""Holding rows out, and joining and calibrating the answers for them. Every choice that a learner makes rests on this.

A blend's outputs are `centre + sum(weight * (member's - centre))`. Calibration is the same, for one member.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset
from fastdg.data.sampling import hold_out
from fastdg.objectives import CLASSIFICATION
from fastdg.train.evaluation import Observed

MOST_FOLDS = 5
MOST_VALUES = 1 << 18  # of each member's outputs, on which weights are fitted
LEAST_TOTAL, MOST_WEIGHT, LEAST_SHARE = 0.05, 4.0, 0.05
EVENNESS = 0.01  # A few domains are a noisy judge, so uneven weights cost this share of the loss.


def held_out_masks(data: DomainDataset, folds: int) -> list[tuple[Tensor, Tensor]]:
    """Of what trains and what is held out, in a learner's own folds."""
    pairs = ((train, held) for train, held in fold_masks(data, folds) if held.any() and train.any())
    return [(train if data.units_bind_inner_folds else ~held, held) for train, held in pairs]


def fold_masks(data: DomainDataset, folds: int) -> list[tuple[Tensor, Tensor]]:
    """Masks of what trains and of what is held out: whole domains, unless they make only one group."""
    if len(groups := domain_groups(data, folds)) == 1:
        held = torch.isin(data.positions, hold_out(data, 0.25, generator_for("folds"))[1].positions)
        return [(~held, held)]
    by_domain = torch.stack([data.in_domains(names) for names in groups]).byte().argmax(0)
    by_unit = _home_folds(data, by_domain)
    return [((by_domain != n) & (by_unit != n), (by_domain == n) & (by_unit == n)) for n in range(len(groups))]


def _home_folds(data: DomainDataset, by_domain: Tensor) -> Tensor:
    """A unit that lies in several folds' domains is scored in one of them, which then trains on none of its samples."""
    if data.units is None:
        return by_domain
    order = torch.randperm(len(data), generator=generator_for("homes"))
    last = order.new_zeros(int(data.units.max()) + 1).scatter_reduce(
        0, data.units[order], torch.arange(len(data)), "amax"
    )
    return by_domain[order[last[data.units]]]


def domain_groups(data: DomainDataset, folds: int = MOST_FOLDS) -> list[Any]:
    """Domains' names, in groups of about equal size."""
    present, sizes = data.domains.unique(return_counts=True)
    groups: list[set[Any]] = [set() for _ in range(min(folds, len(present)))]
    totals = [0] * len(groups)
    for place in sizes.argsort(descending=True, stable=True).tolist():
        smallest = totals.index(min(totals))
        groups[smallest].add(data.domain_names[present[place]])
        totals[smallest] += int(sizes[place])
    return groups


class HeldOut(NamedTuple):
    """Outputs for rows that their models had not seen."""

    outputs: Tensor  # [members, rows, outputs]
    data: DomainDataset  # those rows
    centre: Tensor
    folds: Tensor  # each row's

    @staticmethod
    def of(rows: DomainDataset, folds: Sequence[tuple[DomainDataset, Tensor]], centre: Tensor) -> "HeldOut":
        """From each fold's part of `rows`, with its members' outputs for that part."""
        parts, outputs = zip(*folds, strict=True)
        if not all(one.isfinite().all() for one in outputs):
            raise FloatingPointError("the model's outputs are NaN or infinite")
        numbers = torch.arange(len(parts)).repeat_interleave(torch.tensor([*map(len, parts)]))
        data = rows.at_positions(torch.cat([part.positions for part in parts]))
        return HeldOut(torch.cat(outputs, 1).double(), data, centre, numbers)

    def at(self, rows: Tensor) -> "HeldOut":
        return HeldOut(self.outputs[:, rows], self.data.subset(rows), self.centre, self.folds[rows])

    def calibrated(self) -> Tensor:
        """Each fold's outputs, joined by weights that were fitted on the others, so that more members gain nothing."""
        parts = self.folds if len(self.folds.unique()) > 1 else torch.arange(len(self.folds)) % 2
        outputs = self.outputs.mean(0)
        for part in parts.unique() if len(parts) > 1 else ():
            outputs[parts == part] = self.at(parts == part).joined(self.at(parts != part).weights())
        return outputs

    def joined(self, weights: Tensor) -> Tensor:
        return self.centre + (weights[:, None, None] * (self.outputs - self.centre)).sum(0)

    def losses(self, outputs: Tensor) -> Tensor:
        """Each row's. It is a proper score: the log loss, or the squared error."""
        labels, objective = self.data.labels, self.data.goal
        if objective.has_units and outputs.shape[1] > 1:
            unit = labels.std(0, correction=0).clamp(min=1e-12)
            return objective.losses(outputs / unit, labels / unit)
        return objective.losses(outputs, labels)

    def weights(self) -> Tensor:
        """A member that would get a small share gets none."""
        some = self.at(torch.arange(0, len(self.data), 1 + self.outputs[0].numel() // MOST_VALUES))
        weights = some._fitted()
        if (minor := weights < LEAST_SHARE * weights.sum()).any():
            weights = torch.zeros_like(weights).masked_scatter(
                ~minor, some._replace(outputs=some.outputs[~minor])._fitted()
            )
        return weights.round(decimals=4)

    def _fitted(self) -> Tensor:
        from scipy.optimize import minimize

        even = np.full(len(self.outputs), 1 / len(self.outputs))
        unit = float(self.losses(self.joined(torch.from_numpy(even))).mean()) or 1.0

        @torch.enable_grad()
        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            weights = torch.tensor(values, requires_grad=True)
            total = (
                self.losses(self.joined(weights)).mean() / unit + EVENNESS * (weights - weights.mean()).square().sum()
            )
            return float(total.detach()), torch.autograd.grad(total, weights)[0].numpy()

        found = minimize(loss, even, jac=True, bounds=[(0, MOST_WEIGHT)] * len(even), options={"ftol": 1e-6}).x
        return torch.from_numpy(found if found.sum() >= LEAST_TOTAL else LEAST_TOTAL * even)

    def threshold(self, weights: Tensor, train: DomainDataset) -> float:
        """For the rarer of two classes, by the balanced accuracy. That is smoothed, since the class has few rows."""
        rare = int(train.labels.bincount(minlength=2).argmin())
        outputs, is_rare = self.joined(weights), self.data.labels == rare
        odds = outputs[:, rare] - outputs[:, 1 - rare]
        candidates = (train.labels == rare).double().mean().logit() + torch.tensor(
            [0, -0.25, 0.25, -0.5, 0.5, -0.75, 0.75]
        )
        named = ((odds[:, None] - candidates) / (odds.std() / 4 + 1e-9)).sigmoid()
        merits = (named[is_rare].mean(0) - named[~is_rare].mean(0)).nan_to_num()
        return float(f"{float(candidates[merits.argmax()].sigmoid()):.3g}")

    def observed(self, outputs: Tensor, offsets: Tensor | None) -> Observed:
        data, objective, nothing = self.data, self.data.goal, torch.zeros(0, 0)
        if objective.has_classes:
            chosen = (outputs if offsets is None else outputs + offsets).argmax(1)
            predictions = CLASSIFICATION.predictions(outputs, data.labels, True, chosen)
        else:
            predictions = objective.predictions(outputs, data.labels, True)
        return Observed(
            data, predictions, float(self.losses(outputs).mean()), data.subset(torch.arange(0)), nothing, nothing
        )
