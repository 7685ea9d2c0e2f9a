"""C-Mixup (Yao and others, arXiv 2210.05775)."""

import torch
from torch import Tensor

from fastdg import setting
from fastdg.methods.mixup import MixupMethod

CANDIDATES, REACH = 64, 3.5  # for each sample; in bandwidths, beyond which the kernel has under 0.1% of its mass


class CMixup(MixupMethod, flag="c-mixup"):
    """Mixup for regression, with a partner whose target is near."""

    alpha: float = setting(2.0, "lam is drawn from Beta(alpha, beta)", search=(0.1, 10), log=True, at_least=0)
    bandwidth: float = setting(
        0.2, "of the Gaussian kernel, in deviations of the target", search=(0.01, 2), log=True, above=0
    )

    objectives = ("regression",)

    def setup(self) -> None:
        super().setup()
        targets = self.data.labels.reshape(len(self.data), -1).double()
        self.targets = targets / targets.std(0, correction=0).clamp(min=1e-12) / self.bandwidth
        self.first, self.order = self.targets[:, 0].sort(stable=True)

    def partners(self, samples: Tensor, generator: torch.Generator) -> Tensor:
        """The kernel chooses among some random samples whose first target is in reach, so no N x N matrix is made."""
        own = self.targets[samples]
        low = torch.searchsorted(self.first, own[:, :1] - REACH)
        high = torch.searchsorted(self.first, own[:, :1] + REACH, right=True)
        luck = torch.randint(1 << 62, (len(own), CANDIDATES), generator=generator)
        candidates = self.order[low + luck % (high - low)]
        nearness = (self.targets[candidates] - own[:, None]).square().sum(2).div(-2).softmax(1)
        return candidates.gather(1, torch.multinomial(nearness, 1, generator=generator))[:, 0]
