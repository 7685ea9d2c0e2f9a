"""Class-conditional domain-adversarial training (Li and others, ECCV 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import Batch, Method, Outputs, setting
from fastdg.methods.dann import HIDDEN
from fastdg.methods.parts import domain_outputs, held_still


class _Adversary(nn.Module):
    def __init__(self, width: int, classes: int, domains: int) -> None:
        super().__init__()
        self.classes = nn.Embedding(classes, width)
        hidden = nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
        self.layers = nn.Sequential(*hidden, nn.Linear(HIDDEN, domains))

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        guesses: Tensor = self.layers(features.flatten(1) + self.classes(labels))
        return guesses


class CDANN(Method, flag="cdann"):
    """Makes each class's features defeat a domain classifier. The two sides take steps in turn."""

    penalty: float = setting(
        1.0, "weight of the domain classifier's confusion", search=(0.01, 100), log=True, at_least=0
    )

    objectives = ("classification",)
    balances_domains = aligns = True

    def setup(self) -> None:
        features, (self.columns, count) = self.context.first_output(self.model.featurizer), domain_outputs(self)
        count += self.context.unlabelled is not None  # It gets the last output.
        self.adversary = _Adversary(features.numel(), len(self.data.classes), count).to(features.dtype)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        labels = batch.joined(batch.labels)
        sizes = labels.new_zeros(len(self.data.classes)).index_add_(0, labels, torch.ones_like(labels))

        features, classes = outputs.features, batch.labels
        if new := self.unlabelled_outputs(batch):  # Their classes are those that the model gives them.
            features, classes = torch.cat([features, new.features]), torch.cat([classes, new.logits.argmax(1)])

        def error(guesses: Tensor) -> Tensor:
            """Each class counts alike."""
            each = F.cross_entropy(guesses[: batch.count], self.columns[batch.domains], reduction="none")
            known = batch.mean(each / sizes[batch.labels]) * (len(labels) / len(sizes))
            return known if new is None else (known - guesses[batch.count :].float().log_softmax(1)[:, -1].mean()) / 2

        if batch.step % 2:
            return {"domain": error(self.adversary(features.detach(), classes))}
        guesses = held_still(self.adversary, features, classes)
        return super().losses(batch, outputs) | {"confusion": -self.penalty * error(guesses)}

    def skips_modules(self) -> bool:
        return True
