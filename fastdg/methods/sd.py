"""Spectral decoupling (Pezeshki and others, arXiv 2011.09468)."""

from torch import Tensor

from fastdg import Batch, Method, Outputs, setting


class SD(Method, flag="sd"):
    """Keeps the logits small, so that an easy feature cannot starve the others of gradient."""

    penalty: float = setting(0.1, "weight of the logits' mean square", search=(1e-5, 0.1), log=True, at_least=0)

    objectives = ("classification", "multilabel")

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        size = batch.whole_mean(outputs.logits.square()).mean()
        return super().losses(batch, outputs) | {"logit_size": self.penalty * size}
