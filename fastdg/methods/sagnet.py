"""Style-agnostic networks (Nam and others, arXiv 1910.11645), on the last features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import Batch, Method, Outputs, setting
from fastdg._shared._errors import InputError

EPSILON = 1e-5


class SagNet(Method, flag="sagnet"):
    """Classifies by content whatever the style, and makes the style useless. A style is a mean and a variance."""

    penalty: float = setting(0.1, "weight of the style head's confusion", search=(0.01, 10), log=True, at_least=0)

    objectives = ("classification",)

    def setup(self) -> None:
        features = self.context.first_output(self.model.featurizer)
        if features.dim() != 2 or features.shape[1] < 2:
            raise InputError("SagNet needs a vector of at least two features for each sample")
        self.style_head = nn.Linear(features.shape[1], len(self.data.classes)).to(features.dtype)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        features, labels = batch.joined(outputs.features), batch.joined(batch.labels)
        variance, mean = torch.var_mean(features, 1, keepdim=True)
        content = (features - mean) / (variance + EPSILON).sqrt()
        own = batch.random(len(features), 1)
        styles, contents = (batch.random(len(features)).argsort() for _ in range(2))
        own = own.to(features.dtype)
        restyled = content * (variance[styles].lerp(variance, own) + EPSILON).sqrt() + mean[styles].lerp(mean, own)
        refilled = content[contents].detach() * (variance + EPSILON).sqrt() + mean
        by_style = F.linear(refilled, self.style_head.weight.detach(), self.style_head.bias.detach())
        return {
            "cross_entropy": F.cross_entropy(self.model.head(restyled), labels),
            "style": F.cross_entropy(self.style_head(refilled.detach()), labels),
            "confusion": -self.penalty * by_style.log_softmax(1).mean(),
        }
