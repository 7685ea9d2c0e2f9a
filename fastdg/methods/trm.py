"""Transfer risk minimisation (Xu and Jaakkola, arXiv 2110.09940)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg import Batch, Outputs, setting
from fastdg._shared._numeric import widened
from fastdg.methods.parts import domain_outputs, errors_of, head_matrix, members_of, with_ones
from fastdg.methods.warming import AfterWarmUp

FITTING_STEPS, FITTING_RATE, SERIES_TERMS, LARGEST = 30, 0.1, 10, 10
MOST_REMEMBERED = 16  # domains; of more, each pair is seen too seldom to learn its weight


class TRM(AfterWarmUp, flag="trm"):
    """Seeks features on which the best head for one domain also does well in the others."""

    penalty: float = setting(
        1.0, "weight of each domain's head's loss in the others", search=(0.1, 3), log=True, at_least=0
    )
    alignment: float = setting(
        1e-4, "weight of the term for how those heads would move", search=(1e-5, 1), log=True, at_least=0
    )
    eta: float = setting(0.01, "the step of the other domains' log weights", search=(1e-3, 0.1), log=True, at_least=0)

    objectives = ("classification",)

    def setup(self) -> None:
        head, (self.rows, count) = widened(head_matrix(self)), domain_outputs(self)
        if count <= MOST_REMEMBERED:
            self.state["log_weights"] = head.new_zeros(count, count)

    def resets_optimizer(self) -> bool:
        return False

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        terms, count = super().losses(batch, outputs), len(batch.present_domains)
        if batch.progress <= self.warm_up or count < 2:
            return terms
        with torch.autocast(batch.labels.device.type, enabled=False):
            x, labels = with_ones(batch.joined(outputs.features)), batch.joined(batch.labels)
            members, fixed = members_of(batch, x), x.detach()
            heads = head_matrix(self).to(x.dtype).repeat(count, 1, 1)  # [k, C, D + 1]
            for _ in range(FITTING_STEPS):
                heads -= FITTING_RATE * _slopes(errors_of(fixed @ heads.mT, labels), members, fixed)
            logits = x @ heads.mT
            risks = F.cross_entropy(logits.mT, labels.expand(count, -1), reduction="none") @ members.T  # [head, domain]
            weights, errors = self._weights(batch, risks.detach()), errors_of(logits, labels)
            away = _slopes(errors.detach(), weights @ members, fixed[:, :-1])
            moved = _inverse_hessian_times(away, logits.detach().softmax(2), members, fixed[:, :-1])
            risk = (weights * risks).sum() - self.alignment * (moved * _slopes(errors, members, x[:, :-1])).sum()
        return terms | {"transfer": self.penalty * risk / count}

    def _weights(self, batch: Batch, risks: Tensor) -> Tensor:
        """Of the other domains, for each head. Those where it does worse gain."""
        rows, own = self.rows[batch.present_domains], torch.eye(len(risks), dtype=torch.bool, device=risks.device)
        logs = self.state.get("log_weights")
        weights = (risks * 0 if logs is None else logs[rows[:, None], rows]).masked_fill(own, -math.inf).softmax(1)
        if logs is not None:
            logs[rows[:, None], rows] += (self.eta * weights * risks).nan_to_num(0, 0, 0)
        return weights


def _slopes(errors: Tensor, sample_weights: Tensor, x: Tensor) -> Tensor:
    return (errors * sample_weights[:, :, None]).mT @ x


def _inverse_hessian_times(term: Tensor, shares: Tensor, members: Tensor, x: Tensor) -> Tensor:
    """Neumann's series for each head, which ends where it begins to diverge."""
    total = term
    for _ in range(SERIES_TERMS):
        changes = shares * (x @ term.mT)
        term = term - _slopes(changes - shares * changes.sum(2, keepdim=True), members, x)
        total = total + term
        term = term * (total.abs().amax((1, 2), keepdim=True) <= LARGEST)
    return total
