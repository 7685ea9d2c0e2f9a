"""Self-supervised contrastive regularisation (Kim and others, arXiv 2104.09841)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import Batch, Method, Outputs, setting
from fastdg.methods.parts import within_classes

FEATURE_WEIGHT, WIDEST = 0.3, 2048


class SelfReg(Method, flag="selfreg"):
    """Pulls each sample's features and logits towards those of others of its class."""

    penalty: float = setting(1.0, "weight of the distances within classes", search=(0.1, 10), log=True, at_least=0)

    objectives = ("classification",)

    def setup(self) -> None:
        features = self.context.first_output(self.model.featurizer)
        width, hidden = features.numel(), min(2 * features.numel(), WIDEST)
        layers = nn.Linear(width, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, width)
        self.projector = nn.ModuleList(layers).to(features.dtype).requires_grad_(False)  # DomainBed's stays random too.

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        features, logits, labels = map(batch.joined, (outputs.features.flatten(1), outputs.logits, batch.labels))
        lam = torch.sin(batch.random(1)[0] * (math.pi / 2)).square().to(features.dtype)  # Beta(0.5, 0.5)
        first, second = (within_classes(labels, batch.random(len(labels))) for _ in range(2))

        def gap(own: Tensor, others: Tensor) -> Tensor:
            to_one = lam * F.mse_loss(own, others[first])
            return to_one + (1 - lam) * F.mse_loss(own, others[second].lerp(others[first], lam))

        risk = F.cross_entropy(logits, labels)
        gaps = gap(logits, logits) + FEATURE_WEIGHT * gap(features, self._projected(features))
        return {"cross_entropy": risk, "within_class": self.penalty * risk.detach().clamp(max=1) * gaps}

    def _projected(self, x: Tensor) -> Tensor:
        for place, layer in enumerate(self.projector):
            variance, mean = torch.var_mean(y := layer(x.relu() if place else x).to(x.dtype), 0, correction=0)
            x = (y - mean) / (variance + 1e-5).sqrt()
        return x
