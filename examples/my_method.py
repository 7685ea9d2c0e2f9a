"""A method of your own: `fastdg train --method examples/my_method.py:Mine --focus 2`.

It tilts the loss towards the domains that are doing worst (tilted ERM: Li and others, arXiv 2007.01162).
"""

import math

import torch

import fastdg


class Mine(fastdg.Method):
    """A soft maximum of the domains' mean losses."""

    focus: float = fastdg.setting(1.0, "near 0 the mean, and large the worst", search=(0.1, 10), log=True, above=0)

    balances_domains = True

    def losses(self, batch: fastdg.Batch, outputs: fastdg.Outputs) -> dict[str, torch.Tensor]:
        risks = batch.domain_means(batch.sample_losses(outputs.logits))
        soft_maximum = ((self.focus * risks).logsumexp(0) - math.log(len(risks))) / self.focus
        return {"tilted_loss": soft_maximum}
