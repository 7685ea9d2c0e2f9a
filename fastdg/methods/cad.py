"""The contrastive adversarial domain bottleneck (Ruan, Dubois and Maddison, arXiv 2201.00057)."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from fastdg import Batch, Method, Outputs, setting

BASE_TEMPERATURE = 0.07


class CAD(Method, flag="cad"):
    """Makes each sample as like those of other domains as it is like those of its own."""

    penalty: float = setting(0.1, "weight of the bottleneck", search=(1e-4, 100), log=True, at_least=0)
    temperature: float = setting(0.1, "divides the features' products", search=[0.05, 0.1], above=0)

    objectives: ClassVar[tuple[str, ...]] = ("classification", "regression", "multilabel")
    balances_domains = True

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        z, domains = batch.joined(outputs.features.flatten(1)), batch.joined(batch.domains)
        rivals = self.compared(batch, ~torch.eye(len(z), dtype=torch.bool, device=z.device))
        foreign = rivals & (domains[:, None] != domains)
        with torch.autocast(z.device.type, enabled=False):
            products, counted = z @ z.T / self.temperature, foreign.any(1)
        whole, part = (
            products.masked_fill(~mask & counted[:, None], -math.inf).logsumexp(1) for mask in (rivals, foreign)
        )
        bottleneck = (whole - part).sum() / counted.sum().clamp(min=1) * (self.temperature / BASE_TEMPERATURE)
        return super().losses(batch, outputs) | {"bottleneck": self.penalty * bottleneck}

    def compared(self, batch: Batch, others: Tensor) -> Tensor:
        return others


class CondCAD(CAD, flag="condcad"):
    """CAD among the samples of each class."""

    objectives = ("classification",)

    def compared(self, batch: Batch, others: Tensor) -> Tensor:
        labels = batch.joined(batch.labels)
        return others & (labels[:, None] == labels)
