"""Deep CORAL (Sun and Saenko, arXiv 1607.01719), across all pairs of training domains."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fastdg.data import DomainDataset
from fastdg.losses import coral
from fastdg.models.classifier import Classifier, Outputs
from fastdg.train.batches import Batch, Draw
from fastdg.train.checks import check_choices, check_number
from fastdg.train.sampling import by_domain, require_domains
from fastdg.train.stage import ClassifierStage, Stage


@dataclass(frozen=True, kw_only=True)
class CORAL:
    """Cross-entropy plus `penalty * coral` on the features, in batches that take equally from several domains."""

    penalty: float = field(default=1.0, metadata={"help": "weight of the distance between the domains' covariances"})
    convention: Literal["domainbed", "paper"] = field(
        default="domainbed", metadata={"help": "domainbed also aligns the means"}
    )

    ops = ("coral",)

    def __post_init__(self) -> None:
        check_choices(self)
        check_number("penalty", self.penalty, allow_zero=True)

    def stages(self, model: Classifier, data: DomainDataset, epochs: int) -> list[Stage]:
        require_domains("CORAL", data)
        return [AlignedStage(self, model, data, epochs)]


class AlignedStage(ClassifierStage):
    def __init__(self, method: CORAL, model: Classifier, data: DomainDataset, epochs: int) -> None:
        super().__init__(model, data, epochs)
        self.method = method

    def draws(self, batch_size: int, generator: torch.Generator) -> list[Draw]:
        return [Draw(samples) for samples in by_domain(self.data, batch_size, generator)]

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        features, count = outputs.features.flatten(1), len(self.data.domain_names)
        distance = coral(
            features, batch.domains, num_domains=count, convention=self.method.convention, group=batch.group
        )
        return super().losses(batch, outputs) | {"coral": self.method.penalty * distance}
