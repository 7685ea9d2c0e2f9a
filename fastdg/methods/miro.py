"""Mutual information regularisation with an oracle (Cha and others, arXiv 2203.10789), on the last features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import Batch, Method, Outputs, setting
from fastdg.models.layers import mode, trainable_copy

FIRST_VARIANCE, EPSILON = 0.1, 1e-5


class MIRO(Method, flag="miro"):
    """Keeps the features close to those that the pretrained featurizer gave."""

    penalty: float = setting(
        0.1, "weight of the distance from the first features", search=(1e-3, 1), log=True, at_least=0
    )

    def setup(self) -> None:
        features = self.context.first_output(self.model.featurizer)
        self.oracle = trainable_copy(self.model.featurizer).requires_grad_(False)
        width = features.shape[-1 if self.data.goal.has_positions else 1]
        self.spread = nn.Parameter(features.new_full((width,), math.log(math.expm1(FIRST_VARIANCE - EPSILON))))

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        with torch.no_grad(), mode(self.oracle, training=False):
            first = batch.through(self.oracle, self.oracle, batch.x)[: batch.count]
        variance = F.softplus(self.spread) + EPSILON
        gaps = (outputs.features - first).to(variance.dtype).square()
        if self.data.goal.has_positions:  # Padding must not count.
            labelled = (batch.labels >= 0)[:, :, None]
            gaps = (gaps[:, : labelled.shape[1]] * labelled).sum(1) / labelled.sum(1).clamp(min=1)
        elif gaps.dim() > 2:
            gaps = gaps.flatten(2).mean(2)
        surprise = batch.mean((gaps / variance + variance.log()).mean(1))
        return super().losses(batch, outputs) | {"miro": self.penalty * surprise / 2}
