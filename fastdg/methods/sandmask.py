"""SAND-mask (Shahtalebi and others, arXiv 2106.02266)."""

import torch

from fastdg import Batch, Method, Step, setting
from fastdg._shared import _private


class SANDMask(Method, flag="sandmask"):
    """Follows the domains' mean gradient in each weight, as far as their gradients agree in sign and in size."""

    agreement: float = setting(
        0.5, "the size that the signs' mean must pass", search=(0, 0.95), at_least=0, at_most=0.999
    )
    sharpness: float = setting(10.0, "of the mask's rise above that", search=(1e-3, 1e5), log=True, above=0)

    balances_domains = True

    def take_step(self, step: Step, batch: Batch) -> None:
        # Welford's running moments, so that memory does not grow with the domains.
        means, squares, signs = ([torch.zeros_like(weight) for weight in step.parameters()] for _ in range(3))
        for count, gradients in enumerate(step.domain_gradients(batch), 1):
            gaps = _private.foreach_sub(gradients, means)
            _private.foreach_add_(means, gaps, alpha=1 / count)
            _private.foreach_addcmul_(squares, gaps, gaps, value=1 - 1 / count)
            _private.foreach_add_(signs, _private.foreach_sign(gradients))
        for mean, square, sign in zip(means, squares, signs, strict=True):
            margin = (sign.abs_() - round(self.agreement * count, 6)) * (self.sharpness * max(1, count - 1) / count)
            mask = margin.div_(square).tanh_().nan_to_num_(0).clamp_(min=0)
            mean.mul_(mask.div_(1e-10 + mask.mean()))
        step.apply(means)
