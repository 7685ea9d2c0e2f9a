"""Inter-environmental gradient alignment (Koyama and Yamaguchi, arXiv 2008.01883)."""

import torch

from fastdg import Batch, Method, Step, setting
from fastdg._shared import _private
from fastdg.models.compiling import uncompiled


class IGA(Method, flag="iga"):
    """Penalises the squared distance of each domain's gradient from their mean."""

    penalty: float = setting(0.1, "weight of the gradients' spread", search=(0.01, 1e4), log=True, at_least=0)

    balances_domains = True

    def take_step(self, step: Step, batch: Batch) -> None:
        parts, each = list(batch.by_domain()), []
        for place, part in enumerate(parts):
            with batch.same_chance(place), uncompiled():  # Compiled, it would not have the Hessian's dropout.
                each.append(step.gradients(step.losses(part)))
        mean = [torch.stack(gradients).mean(0) for gradients in zip(*each, strict=True)]
        # The gaps sum to zero, so the penalty's gradient is twice the sum of each domain's Hessian times its gap.
        total = [gradient.clone() for gradient in mean]
        for place, (part, gradients) in enumerate(zip(parts, each, strict=True)):
            with batch.same_chance(place):
                curved = step.hessian_times(part, _private.foreach_sub(gradients, mean))
            _private.foreach_add_(total, curved, alpha=2 * self.penalty)
        step.apply(total)
