"""Quantifying and improving transferability (Zhang and others, arXiv 2106.03632)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg import Batch, Method, Outputs, setting
from fastdg.methods.parts import errors_of, head_matrix, linear_head, members_of, with_ones


class Transfer(Method, flag="transfer"):
    """Seeks features on which no head near the model's own does much better in one domain than in another."""

    penalty: float = setting(
        1.0, "weight of the gap between the worst and the best domain", search=(0.01, 10), log=True, at_least=0
    )
    radius: float = setting(2.0, "how far the adversary's head may be from the model's", search=(0.1, 3), above=0)
    adversary_steps: int = setting(10, "that it takes to widen the gap", search=[1, 2, 5, 10], at_least=0)
    adversary_lr: float = setting(1e-3, "their rate", search=(3e-5, 3e-3), log=True, above=0)

    objectives = ("classification",)
    balances_domains = True

    def setup(self) -> None:
        linear_head(self)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        x, labels = with_ones(batch.joined(outputs.features)), batch.joined(batch.labels)
        members, head, fixed = members_of(batch, x), head_matrix(self).to(x.dtype), x.detach()

        def risks(logits: Tensor) -> Tensor:
            return members @ F.cross_entropy(logits, labels, reduction="none")

        with torch.autocast(x.device.type, enabled=False):
            change = torch.zeros_like(head)
            for _ in range(self.adversary_steps):
                ranked = members[risks(logits := fixed @ (head + change).T).argsort()]
                slope = (errors_of(logits, labels).T * (ranked[-1] - ranked[0])) @ fixed
                change += self.adversary_lr * self.penalty * slope
                change *= (self.radius / change.norm()).clamp(max=1)
            each = risks(x @ (head + change).T)
        return super().losses(batch, outputs) | {"gap": self.penalty * (each.amax() - each.amin())}
