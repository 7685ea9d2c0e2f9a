"""Fishr (Rame and others, arXiv 2109.02934), in closed form."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import Batch, Outputs, setting
from fastdg._shared._errors import InputError
from fastdg._shared._numeric import accumulating
from fastdg.methods.parts import domain_outputs
from fastdg.methods.warming import AfterWarmUp

MOST_REMEMBERED = 16  # domains; of more, each is seen too seldom for a moving average


class Fishr(AfterWarmUp, flag="fishr"):
    """Makes the variance of the samples' gradients in the head the same in every domain."""

    penalty: float = setting(1000.0, "weight of the variances' distance", search=(10, 1e4), log=True, at_least=0)
    ema: float = setting(
        0.95, "the decay of the variances' moving average", search=(0.9, 0.99), at_least=0, at_most=0.999
    )

    objectives = ("classification",)

    def setup(self) -> None:
        if not isinstance(head := self.model.head, nn.Linear):
            raise InputError("Fishr needs a head that is one nn.Linear")
        self.has_bias = head.bias is not None
        self.rows, count = domain_outputs(self)
        if count <= MOST_REMEMBERED:
            shape = count, head.out_features, head.in_features + self.has_bias
            self.state["past"] = head.weight.new_zeros(shape, dtype=accumulating(head.weight.dtype))

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        terms, on = super().losses(batch, outputs), batch.progress > self.warm_up
        with torch.autocast(batch.labels.device.type, enabled=False), torch.set_grad_enabled(on):
            features, logits, labels = map(batch.joined, (outputs.features, outputs.logits, batch.labels))
            errors = logits.softmax(1).scatter_add(1, labels[:, None], logits.new_full((len(labels), 1), -1))
            inputs = F.pad(features, (0, int(self.has_bias)), value=1)
            variances = gradient_variances(batch.split_by_domain(errors), batch.split_by_domain(inputs))
            if "past" in self.state:  # It is kept over 1 - ema, as DomainBed uses it, so the gradient's size is steady.
                rows = self.rows[batch.present_domains]
                variances = variances.add(self.state["past"][rows], alpha=self.ema)
                self.state["past"][rows] = variances.detach().nan_to_num(0, 0, 0)
            return terms | {"fishr": self.penalty * disagreement(variances)} if on else terms


def gradient_variances(errors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """`[domains, C, D]`. A sample's gradient is the outer product of its error and its input, and is never made."""
    pairs = zip(errors, inputs, strict=True)
    return torch.stack(
        [torch.addmm(((r / len(r)).T @ z).square(), (r.square() / len(r)).T, z.square(), beta=-1) for r, z in pairs]
    )


def disagreement(variances: Tensor) -> Tensor:
    """The mean square about the domains' mean. The deviations sum to zero, so no gradient passes through that mean."""
    return F.mse_loss(variances, variances.detach().mean(0).expand_as(variances))
