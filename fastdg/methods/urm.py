"""Uniform risk minimisation (Krishnamachari, Ng and Foo, TMLR 2024)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import Batch, Method, Outputs, setting
from fastdg.methods.parts import held_still

HIDDEN = 100


class URM(Method, flag="urm"):
    """Makes the features, through a tanh, pass with a discriminator for uniform noise."""

    penalty: float = setting(0.1, "weight of the features' failure to pass", search=(0, 0.2), at_least=0)

    objectives = ("classification", "regression", "multilabel")

    def setup(self) -> None:
        features = self.context.first_output(self.model.featurizer)
        hidden = nn.Linear(features.numel(), HIDDEN), nn.LeakyReLU(), nn.Linear(HIDDEN, HIDDEN), nn.LeakyReLU()
        self.discriminator = nn.Sequential(*hidden, nn.Linear(HIDDEN, 1)).to(features.dtype)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        features = outputs.features.flatten(1).tanh()
        noise = 2 * batch.own(batch.random(sum(batch.counts), features.shape[1])).to(features.dtype) - 1
        passing = held_still(self.discriminator, features)
        on_noise = F.softplus(-self.discriminator(noise))
        telling = on_noise + self.penalty * F.softplus(self.discriminator(features.detach()))
        terms = {"uniformity": self.penalty * batch.mean(F.softplus(-passing)), "discriminator": batch.mean(telling)}
        return super().losses(batch, outputs) | terms
