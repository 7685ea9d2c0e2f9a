"""Invariant causal mechanisms through distribution matching (Chevalley and others, arXiv 2206.11646)."""

import torch
from torch import Tensor

from fastdg import Batch, Method, Outputs, coral, mmd, setting


class CausIRLCORAL(Method, flag="causirl-coral"):
    """Cuts each domain's samples at random, and aligns the two mixtures of domains that result, by CORAL."""

    penalty: float = setting(
        1.0, "weight of the distance between the two mixtures", search=(0.1, 10), log=True, at_least=0
    )

    objectives = ("classification", "regression", "multilabel")
    balances_domains = True

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        cut = batch.from_host(_cut)
        distance = self.distance(batch.joined(outputs.features.flatten(1))[cut["order"]], cut["sides"])
        return super().losses(batch, outputs) | {"distance": self.penalty * distance * cut["counts"]}

    def distance(self, features: Tensor, sides: Tensor) -> Tensor:
        return coral(features, sides, num_domains=2, convention="domainbed")

    def ops(self) -> tuple[str, ...]:
        return ("coral",)


class CausIRLMMD(CausIRLCORAL, flag="causirl-mmd"):
    """The same, by the maximum mean discrepancy."""

    def distance(self, features: Tensor, sides: Tensor) -> Tensor:
        return mmd(features, sides, num_domains=2)

    def ops(self) -> tuple[str, ...]:
        return ("mmd",)


def _cut(batch: Batch) -> dict[str, Tensor]:
    """The joined samples in the order of the two mixtures, each one's side, and whether both sides have two."""
    domains = batch.joined_domains
    parts = domains.argsort(stable=True).split(domains.unique(return_counts=True)[1].tolist())
    cuts = [(part, int(torch.randint(len(part), (), generator=batch.generator))) for part in parts]
    order = torch.cat([part[:cut] for part, cut in cuts] + [part[cut:] for part, cut in cuts])
    first = sum(cut for _, cut in cuts)
    sides = (torch.arange(len(order)) >= first).long()
    return {"order": order, "sides": sides, "counts": torch.tensor(min(first, len(order) - first) > 1)}
