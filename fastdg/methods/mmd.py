"""Maximum mean discrepancy between all pairs of training domains (Li, Pan, Wang and Kot, CVPR 2018)."""

from torch import Tensor

from fastdg import Batch, Method, Outputs, mmd, setting
from fastdg.methods.parts import two_sides


class MMD(Method, flag="mmd"):
    """Aligns the domains' feature distributions, under Gaussian kernels."""

    penalty: float = setting(
        1.0, "weight of the discrepancy between the domains", search=(0.1, 10), log=True, at_least=0
    )

    objectives = ("classification", "regression", "multilabel")
    balances_domains = aligns = True

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        count = len(self.data.domain_names)
        distance = mmd(outputs.features.flatten(1), batch.domains, num_domains=count, group=batch.group)
        terms = super().losses(batch, outputs) | {"mmd": self.penalty * distance}
        if new := self.unlabelled_outputs(batch):
            terms["mmd_to_new"] = self.penalty * mmd(**two_sides(batch, outputs.features, new.features))
        return terms

    def ops(self) -> tuple[str, ...]:
        return ("mmd",)
