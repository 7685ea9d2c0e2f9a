"""Adversarial training as DomainLab has it, after DIAL (Levi, Attias and Kontorovich, arXiv 2104.00322)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg import Batch, Method, Outputs, setting
from fastdg._shared._numeric import widened
from fastdg.methods.parts import input_sample
from fastdg.models.layers import mode


class DIAL(Method, flag="dial"):
    """Also trains on inputs that are nudged to mislead the model. Sizes are shares of each channel's range."""

    penalty: float = setting(1.0, "weight of the loss on nudged inputs", search=(0.1, 3), log=True, at_least=0)
    nudges: int = setting(3, "steps that make such an input", search=[1, 3], at_least=1)
    nudge: float = setting(0.003, "the size of each", search=(1e-3, 0.03), log=True, above=0)
    epsilon: float = setting(0.031, "the most that they may change a value by", above=0)

    objectives = ("classification",)

    def setup(self) -> None:
        x = input_sample(self)
        others = [axis for axis in range(x.dim()) if axis != 1]
        self.state["range"] = x.amax(others, keepdim=True) - x.amin(others, keepdim=True)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        span, change = self.state["range"], torch.zeros_like(batch.x, dtype=self.state["range"].dtype)

        def logits_of(change: Tensor) -> Tensor:
            return batch.through(self.model, self.model, batch.x + span * change)[: batch.count]

        with mode(self.model, training=False):
            natural = None
            for _ in range(self.nudges):
                logs = widened(logits_of(change.requires_grad_())).log_softmax(1)
                natural = logs.detach() if natural is None else natural
                harm = F.nll_loss(logs, batch.labels, reduction="sum") + (natural.exp() * (natural - logs)).sum()
                (slope,) = torch.autograd.grad(harm, change)
                change = (change.detach() + self.nudge * slope.sign()).clamp(-self.epsilon, self.epsilon)
        return super().losses(batch, outputs) | {"nudged": self.penalty * batch.loss(logits_of(change))}
