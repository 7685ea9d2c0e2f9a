"""Deep CORAL (Sun and Saenko, arXiv 1607.01719), across all pairs of training domains."""

from typing import Literal

from torch import Tensor

from fastdg import Batch, Method, Outputs, coral, setting
from fastdg.methods.parts import two_sides


class CORAL(Method, flag="coral"):
    """Adds `penalty * coral` on the features."""

    penalty: float = setting(
        1.0, "weight of the distance between the domains' covariances", search=(0.1, 10), log=True, at_least=0
    )
    convention: Literal["domainbed", "paper"] = setting("domainbed", "domainbed also aligns the means")

    objectives = ("classification", "regression", "multilabel")
    balances_domains = aligns = True

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        features, count = outputs.features.flatten(1), len(self.data.domain_names)
        distance = coral(features, batch.domains, num_domains=count, convention=self.convention, group=batch.group)
        terms = super().losses(batch, outputs) | {"coral": self.penalty * distance}
        if new := self.unlabelled_outputs(batch):
            sides = two_sides(batch, features, new.features)
            terms["coral_to_new"] = self.penalty * coral(**sides, convention=self.convention)
        return terms

    def ops(self) -> tuple[str, ...]:
        return ("coral",)
