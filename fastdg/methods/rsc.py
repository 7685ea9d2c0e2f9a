"""Representation self-challenging (Huang and others, arXiv 2007.02454)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg import Batch, Method, Outputs, setting


class RSC(Method, flag="rsc"):
    """Hides the features that the head leans on most, from the samples that lean on them most."""

    drop_features: float = setting(
        1 / 3, "the share of the features that is hidden", search=(0, 0.5), at_least=0, at_most=1
    )
    drop_samples: float = setting(
        1 / 3, "the share of the samples that lose them", search=(0, 0.5), at_least=0, at_most=1
    )

    objectives = ("classification",)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        features, labels, head = batch.joined(outputs.features), batch.joined(batch.labels)[:, None], self.model.head
        logits = head(probe := features.detach().requires_grad_())
        (slopes,) = torch.autograd.grad(logits.gather(1, labels).sum(), probe)
        with torch.no_grad():
            kept = _below(slopes.flatten(1), 1 - self.drop_features).view_as(features)
            losses = (logits.softmax(1) - head(features * kept).softmax(1)).gather(1, labels)
            spared = _below(losses.T.to(features.dtype), 1 - self.drop_samples).view(-1, *[1] * (features.dim() - 1))
        return {"cross_entropy": F.cross_entropy(head(features * (kept | spared)), labels[:, 0])}


def _below(rows: Tensor, share: float) -> Tensor:
    """Whether each value is below its row's quantile, taken between the two nearest as NumPy does."""
    place, ordered = share * (rows.shape[1] - 1), rows.sort(1).values
    return rows < ordered[:, int(place), None].lerp(ordered[:, min(int(place) + 1, rows.shape[1] - 1), None], place % 1)
