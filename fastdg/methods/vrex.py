"""V-REx (Krueger and others, arXiv 2003.00688)."""

from torch import Tensor

from fastdg import setting, vrex_penalty
from fastdg.models import Outputs
from fastdg.train import Batch, Method


class VREx(Method, flag="vrex"):
    """After a warm-up, adds `penalty` times the variance of the domains' mean losses."""

    penalty: float = setting(1.0, "weight of the penalty", search=(0.1, 1e4), log=True, at_least=0)
    warm_up: float = setting(0.2, "the share of training that has no penalty", search=(0, 0.5), at_least=0, at_most=1)

    balances_domains = True

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        terms = super().losses(batch, outputs)
        if batch.progress > self.warm_up:
            losses, count = batch.sample_losses(outputs.logits), len(self.data.domain_names)
            terms["vrex"] = self.penalty * vrex_penalty(losses, batch.domains, num_domains=count, group=batch.group)
        return terms
