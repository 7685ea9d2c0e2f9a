"""V-REx (Krueger and others, arXiv 2003.00688)."""

from torch import Tensor

from fastdg import Batch, Outputs, vrex_penalty
from fastdg.methods.warming import RiskPenalty


class VREx(RiskPenalty, flag="vrex"):
    """Makes the domains' mean losses equal."""

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        terms = super().losses(batch, outputs)
        if batch.progress <= self.warm_up:
            return terms
        losses, count = batch.sample_losses(outputs.logits), len(self.data.domain_names)
        variance = vrex_penalty(losses, batch.domains, num_domains=count, group=batch.group)
        return self.rescaled(terms | {"vrex": self.penalty * variance})
