"""Domain-adversarial training (Ganin and others, arXiv 1505.07818), with the training domains as the classes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import Batch, Method, Outputs, grad_reverse, setting
from fastdg._shared._errors import InputError
from fastdg.methods.parts import MOST_OUTPUTS, held_still

HIDDEN = 256


class DANN(Method, flag="dann"):
    """Adds a domain classifier on the features, which the featurizer learns to defeat."""

    penalty: float = setting(0.1, "final scale of the reversed gradient", search=(0.01, 10), log=True, at_least=0)
    alternate: bool = setting(False, "train the two sides in alternating steps")

    objectives = ("classification", "regression", "multilabel")
    aligns = True

    def setup(self) -> None:
        has_new = self.context.unlabelled is not None  # It gets the last output.
        if len(domains := self.data.present_domains()) + has_new < 2:
            raise InputError(f"DANN needs at least two training domains, got only {domains[0]!r}")
        features = self.context.first_output(self.model.featurizer)
        self.columns = ((self.data.domains.bincount() > 0).cumsum(0) - 1).to(features.device)  # of training domains
        # The norm leaves the featurizer nothing to gain by growing its features, which is how DANN diverges.
        self.discriminator = nn.Sequential(
            nn.Flatten(),
            nn.LayerNorm(features.numel(), elementwise_affine=False),
            nn.Linear(features.numel(), HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, min(len(domains), MOST_OUTPUTS) + has_new),
        ).to(features.dtype)
        self.is_bounded = len(domains) > MOST_OUTPUTS
        self.discriminator[-1].register_load_state_dict_pre_hook(_take_the_stored_size)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        new = self.unlabelled_outputs(batch)
        features = outputs.features if new is None else torch.cat([outputs.features, new.features])

        def error(guesses: Tensor) -> Tensor:
            own, others = guesses[: batch.count], guesses[batch.count :]
            columns = self.columns[batch.domains] % (guesses.shape[1] - (new is not None))
            known = batch.mean(F.cross_entropy(own, columns, reduction="none"))
            return known if new is None else (known - others.float().log_softmax(1)[:, -1].mean()) / 2

        scale = batch.ramp(lambda p: self.penalty * math.tanh(5 * p))  # The paper's, 2 / (1 + exp(-10 p)) - 1.
        if not self.alternate:
            guesses = self.discriminator(grad_reverse(features, scale))
            return super().losses(batch, outputs) | {"domain": error(guesses)}
        if batch.step % 2:
            return {"domain": error(self.discriminator(features.detach()))}
        guesses = held_still(self.discriminator, features)
        return super().losses(batch, outputs) | {"confusion": -scale * error(guesses)}

    def skips_modules(self) -> bool:
        return self.alternate or self.is_bounded  # DDP's wrapper could not follow a change of size.


def _take_the_stored_size(layer: nn.Module, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A checkpoint may have an output for every domain, and its run goes on that way."""
    for name, weight in layer.named_parameters():
        if len(weights[prefix + name]) > MOST_OUTPUTS:
            weight.data = weight.new_empty(weights[prefix + name].shape)
