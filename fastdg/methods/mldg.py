"""Meta-learning for domain generalization (Li and others, arXiv 1710.03463), to first order."""

from itertools import cycle

import torch

from fastdg import Batch, Method, Step, setting
from fastdg._shared import _private


class MLDG(Method, flag="mldg"):
    """Asks that a step on one domain also help another."""

    penalty: float = setting(1.0, "weight of the loss in the other domain", search=(0.1, 10), log=True, at_least=0)
    meta_test: int = setting(2, "how many of a step's domains only judge the others' steps", search=[1, 2], at_least=1)

    balances_domains = True

    def take_step(self, step: Step, batch: Batch) -> None:
        parts = list(batch.by_domain(shuffled=True))
        learners = max(1, len(parts) - self.meta_test)
        weights = [weight.detach() for weight in step.parameters()]
        before, totals = [weight.clone() for weight in weights], [torch.zeros_like(weight) for weight in weights]
        for learner, judge in zip(parts[:learners], cycle(parts[learners:] or parts)):
            gradients = step.gradients(step.losses(learner))
            _private.foreach_add_(totals, gradients, alpha=1 / len(parts))
            # The first step of a new Adam, which needs neither an optimiser nor a copy of the model.
            sizes = _private.foreach_add(_private.foreach_abs(gradients), 1e-8)
            _private.foreach_addcdiv_(weights, gradients, sizes, value=-self.context.settings.lr)
            if self.context.runtime.precision == torch.float16:  # An overflow stays in `totals`, and skips the update.
                for weight, start in zip(weights, before, strict=True):
                    torch.where(weight.isnan(), start, weight, out=weight)
            judged = {f"meta_{name}": self.penalty * term for name, term in step.losses(judge).items()}
            _private.foreach_add_(totals, step.gradients(judged), alpha=1 / len(parts))
            _private.foreach_copy_(weights, before)
        step.apply(totals)
