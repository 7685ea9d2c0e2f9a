"""Group distributionally robust optimisation (Sagawa and others, arXiv 1911.08731)."""

import copy
from typing import Literal

import torch
from torch import Tensor

from fastdg import Batch, Method, Outputs, setting
from fastdg._shared._errors import InputError


class GroupDRO(Method, flag="groupdro"):
    """Gives more weight to the groups that have been doing worst."""

    eta: float = setting(0.01, "the step of the groups' log weights", search=(1e-3, 0.1), log=True, at_least=0)
    groups: Literal["domain", "class-domain"] = setting("domain", "what a group is")

    balances_domains = True

    def setup(self) -> None:
        if self.groups == "class-domain":  # Batches and their means then take each pair for a domain.
            if self.data.strata is None:
                raise InputError(f"groups of class and domain need classes, so {self.data.objective} data needs strata")
            grouped, (names, ids) = copy.copy(self.data), self.data.groups().unique(return_inverse=True)
            grouped.domain_names, grouped.domains = names.tolist(), ids
            if (ids.bincount() >= 2).sum() < 2:
                raise InputError("GroupDRO needs at least two groups with two samples each")
            vars(self)["data"] = grouped
        loader = self.context.runtime.loader
        dtype = torch.promote_types(loader.dtype, torch.float32)
        self.state["log_weights"] = torch.zeros(len(self.data.domain_names), dtype=dtype, device=loader.device)

    def balances_classes(self) -> bool:
        return self.groups == "class-domain"

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        risks, logs = batch.domain_means(batch.sample_losses(outputs.logits)), self.state["log_weights"]
        # Steps are from the batch's mean, which changes no weight, and keeps an absent group's level with the rest.
        steps = (self.eta * (risks - risks.mean()).detach()).nan_to_num(0, 0, 0)
        logs.index_add_(0, batch.present_domains, steps.to(logs.dtype))
        return {"weighted_risk": (logs[batch.present_domains].softmax(0) * risks).sum()}
