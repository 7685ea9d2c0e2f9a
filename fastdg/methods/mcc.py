"""Minimum class confusion (Jin, Wang, Long and Wang, arXiv 1912.03699)."""

import torch
from torch import Tensor

from fastdg import Batch, Method, Outputs, setting
from fastdg._shared._numeric import widened


class MCC(Method, flag="mcc"):
    """Penalises confusion between classes on the new domain's inputs or, without any, on the training batch."""

    penalty: float = setting(1.0, "weight of the confusion between classes", search=(0.1, 3), log=True, at_least=0)
    temperature: float = setting(2.5, "softens the probabilities first", search=(1, 4), above=0)

    objectives = ("classification",)
    aligns = True

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        new = self.unlabelled_outputs(batch)
        shares = ((batch.joined(outputs.logits) if new is None else widened(new.logits)) / self.temperature).softmax(1)
        sureness = 1 + torch.special.xlogy(shares, shares).sum(1).exp().detach()
        with torch.autocast(shares.device.type, enabled=False):
            confusion = (shares * sureness[:, None]).T @ shares
        confusion = confusion / confusion.sum(1, keepdim=True).clamp(min=1e-20)
        return super().losses(batch, outputs) | {"confusion": self.penalty * (1 - confusion.diagonal().mean())}
