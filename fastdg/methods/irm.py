"""IRM (Arjovsky and others, arXiv 1907.02893) and IB-IRM (Ahuja and others, 2106.06607)."""

from torch import Tensor

from fastdg import irm_penalty, setting
from fastdg.models import Outputs
from fastdg.train import Batch, Method


class IRM(Method, flag="irm"):
    """After a warm-up, adds `penalty * irm_penalty`."""

    penalty: float = setting(1.0, "weight of the penalty", search=(0.1, 1e4), log=True, at_least=0)
    warm_up: float = setting(0.2, "the share of training that has no penalty", search=(0, 0.5), at_least=0, at_most=1)

    objectives = ("classification",)
    balances_domains = True

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        terms = super().losses(batch, outputs)
        if batch.progress > self.warm_up:
            count = len(self.data.domain_names)
            value = irm_penalty(outputs.logits, batch.labels, batch.domains, num_domains=count, group=batch.group)
            terms["irm"] = self.penalty * value
        return terms


class IBIRM(IRM, flag="ib-irm"):
    """IRM plus `bottleneck` times the features' mean variance."""

    bottleneck: float = setting(0.1, "weight of the features' variance", search=(0.01, 10), log=True, at_least=0)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        terms = super().losses(batch, outputs)
        if batch.progress > self.warm_up:
            features = outputs.features.flatten(1)
            centred = features - batch.whole_mean(features.detach())  # The gradient through the mean is zero.
            terms["variance"] = self.bottleneck * batch.mean(centred.square().mean(1))
        return terms
