"""AND-mask (Parascandolo and others, arXiv 2009.00329), with DomainBed's rescaling."""

import math

from fastdg import Batch, Method, Step, setting
from fastdg._shared import _private


class ANDMask(Method, flag="andmask"):
    """Follows the domains' mean gradient only in the weights where their gradients agree in sign."""

    agreement: float = setting(1.0, "the least size of the signs' mean", search=(0.5, 1), at_least=0, at_most=1)

    balances_domains = True

    def take_step(self, step: Step, batch: Batch) -> None:
        # Running sums, so that memory does not grow with the domains.
        each = step.domain_gradients(batch)
        sums, count = next(each), 1
        signs = _private.foreach_sign(sums)
        for gradients in each:
            sums, count = list(_private.foreach_add(sums, gradients)), count + 1
            _private.foreach_add_(signs, _private.foreach_sign(gradients))
        # Signs are counted and not averaged: a GPU divides by a rounded reciprocal, so all of them could be under 1.
        needed, masked = math.ceil(round(self.agreement * count, 6)), []
        for total, sign in zip(sums, signs, strict=True):
            mask = sign.abs_().ge_(needed)
            masked.append(total * mask.div_(count * (1e-10 + mask.mean())))  # The fewer agree, the more each counts.
        step.apply(masked)
