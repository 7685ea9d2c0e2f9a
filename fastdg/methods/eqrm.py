"""Empirical quantile risk minimisation (Eastwood and others, arXiv 2207.09944)."""

from statistics import NormalDist

import torch
from torch import Tensor

from fastdg import Batch, Outputs, setting
from fastdg.methods.warming import AfterWarmUp

ROUNDS, MARKS = 4, 256  # of the search for the quantile, which is as fine as 32 bisections and never waits for a GPU


class EQRM(AfterWarmUp, flag="eqrm"):
    """Lowers a high quantile of the domains' risks, under a kernel estimate of their distribution."""

    quantile: float = setting(0.75, "the share of domains to do well in", search=(0.5, 0.99), above=0, at_most=0.999999)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        risks = batch.domain_means(batch.sample_losses(outputs.logits))
        if batch.progress <= self.warm_up:
            return {"mean_risk": risks.mean()}
        deviation = ((risks - risks.mean()).square().sum() / max(len(risks) - 1, 1) + 1e-24).sqrt()
        bandwidth = 1.06 * deviation * len(risks) ** -0.2
        low, span = risks.amin() + bandwidth * NormalDist().inv_cdf(self.quantile), risks.amax() - risks.amin()
        with torch.no_grad():  # As in DomainBed, the gradient holds the quantile's place between its bounds fixed.
            place, marks = risks.new_zeros(()), torch.arange(1, MARKS, dtype=risks.dtype, device=risks.device)
            for fineness in range(1, ROUNDS + 1):
                tried = low + span * (place + marks / MARKS**fineness)
                below = torch.special.ndtr((tried[:, None] - risks) / bandwidth).mean(1) <= self.quantile
                place += below.sum().to(risks.dtype) / MARKS**fineness
        return {"quantile_risk": low + span * place}
