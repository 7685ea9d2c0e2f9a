"""Mixup (Zhang and others, arXiv 1710.09412) and Manifold Mixup (Verma and others, 1806.05236)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastdg import Batch, DomainDataset, Draw, Method, Outputs, setting
from fastdg._shared._errors import InputError
from fastdg.data.loading import first_input, is_mixable
from fastdg.data.transfer import tensors_in
from fastdg.mixing.weights import draw_lam
from fastdg.models.layers import find_layer, mixed_at, mode, output_of


@dataclass(frozen=True)
class MixedDraw(Draw):
    partners: Tensor  # [n], -1 for a sample that stays unmixed
    lam: Tensor  # [n], 1 for such a sample
    on_inputs: bool  # If not, the partners' inputs are loaded as they are, to be mixed at a layer.

    def blend(self) -> tuple[Tensor, Tensor] | None:
        return (self.partners, self.lam) if self.on_inputs else None

    def companions(self) -> Tensor | None:
        return None if self.on_inputs else self._partner_or_self()

    def extras(self, data: DomainDataset) -> dict[str, Tensor]:
        return {"labels": data.goal.targets(data.labels[self._partner_or_self()]), "lam": self.lam}

    def _partner_or_self(self) -> Tensor:
        return torch.where(self.partners < 0, self.samples, self.partners)


class MixupMethod(Method, flag="mixup"):
    """Trains on samples mixed with random others from the whole training set, by `lam ~ Beta(alpha, beta or alpha)`."""

    alpha: float = setting(0.2, "lam is drawn from Beta(alpha, beta)", search=(0.1, 10), log=True, at_least=0)
    beta: float | None = setting(None, "(default: alpha)", at_least=0)
    layer: str | None = setting(None, "mix this module's output (default: the inputs)")
    balance_groups: bool = setting(False, "draw each pair of class and domain equally often", search=[False, True])

    objectives: ClassVar[tuple[str, ...]] = ("classification", "regression", "multilabel")

    def setup(self) -> None:
        self._layer: nn.Module | None = None
        if self.layer is not None:
            self._layer, batch = find_layer(self.model, self.layer), self.context.first_batch()
            with mode(self.model, training=False), torch.no_grad():  # One that cannot be mixed is named now.
                output_of(self._layer, lambda: self.model.training_outputs(batch.x, batch.labels, 1.0))
        elif self.data.collate or not all(map(is_mixable, tensors_in(first_input(self.data)))):
            raise InputError("tokens, other integers and collated inputs cannot be mixed; name a layer to mix at")

    def balances_classes(self) -> bool:
        return self.balance_groups

    def partners(self, samples: Tensor, generator: torch.Generator) -> Tensor:
        """Whom each sample is mixed with, or -1."""
        return torch.randint(len(self.data), samples.shape, generator=generator)

    def draws(self, batch_size: int, generator: torch.Generator) -> Sequence[Draw | Tensor]:
        count = len(self.data)
        order = _by_group(self.data, generator) if self.balance_groups else torch.randperm(count, generator=generator)
        if not self.alpha:
            return order.split(batch_size)
        draws = []
        for samples in order.split(batch_size):
            partners, lam = self.partners(samples, generator), draw_lam(len(samples), self.alpha, self.beta, generator)
            draws.append(MixedDraw(samples, partners, lam.masked_fill_(partners < 0, 1), self.layer is None))
        return draws

    def forward(self, batch: Batch) -> Outputs:
        if not self.alpha:
            return super().forward(batch)
        their_labels, lam = batch.extras["labels"], batch.extras["lam"]
        # A model's own terms get the label of whichever sample is the larger part.
        labels = torch.where(lam.view(-1, *[1] * (their_labels.dim() - 1)) >= 0.5, batch.labels, their_labels)
        if (layer := self._layer) is None:
            return batch.through(self.model, self.model.training_outputs, batch.x, labels, batch.progress)

        def mixed(x: Any, labels: Tensor, companions: Any, their_labels: Tensor, lam: Tensor) -> Outputs:
            theirs = output_of(layer, lambda: self.model.training_outputs(companions, their_labels, batch.progress))
            with mixed_at(layer, theirs, lam):
                return self.model.training_outputs(x, labels, batch.progress)

        return batch.through(self.model, mixed, batch.x, labels, batch.companions, their_labels, lam)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        if not self.alpha:
            return super().losses(batch, outputs)
        own, theirs = batch.sample_losses(outputs.logits), batch.sample_losses(outputs.logits, batch.extras["labels"])
        return {self.data.goal.term: batch.mean(theirs.lerp(own, batch.extras["lam"].to(own.dtype)))}


def _by_group(data: DomainDataset, generator: torch.Generator) -> Tensor:
    """As many draws as there are samples, with each pair of class and domain equally likely."""
    _, group, sizes = data.groups().unique(return_inverse=True, return_counts=True)
    picked = torch.randint(len(sizes), (len(data),), generator=generator)
    place = torch.randint(1 << 62, (len(data),), generator=generator) % sizes[picked]
    return group.argsort(stable=True)[(sizes.cumsum(0) - sizes)[picked] + place]
