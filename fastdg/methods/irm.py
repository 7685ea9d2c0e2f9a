"""IRM (Arjovsky and others, arXiv 1907.02893) and IB-IRM (Ahuja and others, 2106.06607)."""

from torch import Tensor

from fastdg import Batch, Outputs, irm_penalty, setting
from fastdg.methods.warming import RiskPenalty


class IRM(RiskPenalty, flag="irm"):
    """Seeks features on which one head is best in every domain."""

    unbiased: bool = setting(
        False, "leave out each sample's product with itself, as suits small batches", search=[True]
    )

    objectives = ("classification",)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        terms = super().losses(batch, outputs)
        return self.rescaled(terms | self.penalties(batch, outputs)) if batch.progress > self.warm_up else terms

    def penalties(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        value = irm_penalty(
            outputs.logits,
            batch.labels,
            batch.domains,
            unbiased="pairs" if self.unbiased else False,
            num_domains=len(self.data.domain_names),
            group=batch.group,
        )
        return {"irm": self.penalty * value}


class IBIRM(IRM, flag="ib-irm"):
    """IRM, with features that vary as little as they can."""

    bottleneck: float = setting(0.1, "weight of the features' variance", search=(0.01, 10), log=True, at_least=0)

    def penalties(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        features = outputs.features.flatten(1)
        centred = features - batch.whole_mean(features.detach())  # The gradient through the mean is zero.
        return super().penalties(batch, outputs) | {"variance": self.bottleneck * batch.mean(centred.square().mean(1))}
