"""Additive disentanglement of domain features with a remix loss (Demirel, Aptoula and Ozkan, arXiv 2308.06624)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import Batch, Method, Outputs, grad_reverse, setting, supcon
from fastdg.methods.parts import domain_outputs, within_classes
from fastdg.models.layers import trainable_copy

HIDDEN, TEMPERATURE = 256, 0.07


class ADRMX(Method, flag="adrmx"):
    """A second featurizer learns the domain. The features less its own must hold the class, and not the domain."""

    penalty: float = setting(1.0, "weight of all the further terms", search=(0.01, 1), log=True, at_least=0)
    adversary: float = setting(0.75, "scale of the domain classifier's reversed gradient", search=(0.1, 1), at_least=0)

    objectives = ("classification",)
    balances_domains = True

    def setup(self) -> None:
        features, (self.columns, domains) = self.context.first_output(self.model.featurizer), domain_outputs(self)
        width, dtype = features.shape[1], features.dtype
        # Without the new layer the two featurizers would start equal, and their difference at zero.
        self.second = nn.Sequential(trainable_copy(self.model.featurizer), nn.Linear(width, width, dtype=dtype))
        self.domain_head = nn.Linear(width, domains, dtype=dtype)
        self.class_head = nn.Linear(width, len(self.data.classes), dtype=dtype)
        self.discriminator = nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, domains)).to(dtype)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        of_domain = batch.joined(batch.through(self.second, self.second, batch.x)[: batch.count])
        features, labels, domains = map(batch.joined, (outputs.features, batch.labels, self.columns[batch.domains]))
        invariant = features - of_domain
        remixed = invariant + of_domain[within_classes(labels, batch.random(len(labels)))]
        terms = {
            "invariant": F.cross_entropy(self.class_head(invariant), labels),
            "remixed": F.cross_entropy(self.model.head(remixed), labels),
            "contrastive": supcon(features, labels, tau=TEMPERATURE) + supcon(invariant, labels, tau=TEMPERATURE),
            "domain": F.cross_entropy(self.domain_head(of_domain), domains),
            "adversary": F.cross_entropy(self.discriminator(grad_reverse(invariant, self.adversary)), domains),
        }
        return super().losses(batch, outputs) | {name: self.penalty * term for name, term in terms.items()}

    def ops(self) -> tuple[str, ...]:
        return ("supcon",)
