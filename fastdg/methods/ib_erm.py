"""ERM with an information bottleneck (Ahuja and others, arXiv 2106.06607)."""

import torch
from torch import Tensor

from fastdg import Batch, Outputs, setting
from fastdg.methods.warming import AfterWarmUp


class IBERM(AfterWarmUp, flag="ib-erm"):
    """Keeps the features' variance within each domain small."""

    penalty: float = setting(0.1, "weight of the features' variance", search=(0.01, 100), log=True, at_least=0)

    objectives = ("classification", "regression", "multilabel")

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        terms, features = super().losses(batch, outputs), outputs.features.flatten(1)
        if batch.progress <= self.warm_up:
            return terms
        means = batch.domain_means(features.detach())
        centred = features - means[torch.searchsorted(batch.present_domains, batch.domains)]
        sizes = batch.domain_sizes
        variances = batch.domain_means(centred.square().mean(1)) * sizes / (sizes - 1).clamp(min=1)
        return terms | {"variance": self.penalty * variances.mean()}

    def resets_optimizer(self) -> bool:
        return self.penalty > 1
