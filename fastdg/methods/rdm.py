"""Risk distribution matching (Nguyen and others, arXiv 2310.18598)."""

import torch
from torch import Tensor

from fastdg import Batch, Outputs, mmd, setting
from fastdg.methods.parts import members_of
from fastdg.methods.warming import AfterWarmUp

GAMMAS = [10.0**power for power in range(-4, 4)]


class RDM(AfterWarmUp, flag="rdm"):
    """Makes the samples' losses in the worst domain be spread as they are in all."""

    penalty: float = setting(1.0, "weight of the discrepancy between the two", search=(0.1, 10), log=True, at_least=0)
    variance: float = setting(0.004, "weight of the losses' variances", search=(0, 0.007), at_least=0)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        terms = super().losses(batch, outputs)
        if batch.progress <= self.warm_up:
            return terms
        losses = batch.joined(batch.sample_losses(outputs.logits))
        members = members_of(batch, losses)
        worst = members[(members * losses).sum(1).argmax(0, keepdim=True)][0]
        everyone = torch.full_like(worst, 1 / len(worst))
        # Which domain is worst is known only on the device, so its side has every loss, and a mask.
        sides, mask = torch.arange(2, device=losses.device), torch.stack([worst, everyone]) > 0
        discrepancy = mmd(losses[:, None].expand(2, -1, 1), sides, gammas=GAMMAS, mask=mask, num_domains=2)
        spread = _variance(losses, worst) + _variance(losses, everyone)
        return terms | {"discrepancy": self.penalty * discrepancy, "variance": self.variance * spread}

    def ops(self) -> tuple[str, ...]:
        return ("mmd",)


def _variance(values: Tensor, weights: Tensor) -> Tensor:
    """Unbiased, of the values whose weight is not 0."""
    return (weights * (values - (weights * values).sum()).square()).sum() / (1 - weights.amax()).clamp(min=1e-6)
