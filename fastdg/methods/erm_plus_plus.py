"""ERM++ (Teterwak and others, arXiv 2304.01973)."""

from dataclasses import replace

import torch
from torch import Tensor

from fastdg import Batch, Method, Stage, setting
from fastdg._shared._errors import InputError
from fastdg.models.layers import mode
from fastdg.train.settings import Settings


class ERMPlusPlus(Method, flag="erm++"):
    """Trains the head alone first, then all of the model, and keeps the mean of the weights."""

    head_epochs: int = setting(1, "in which only the head trains", search=[1, 2], at_least=0)

    def training_settings(self, given: Settings) -> Settings:
        return replace(given, average_weights=given.average_weights or True)

    def earlier_stages(self) -> list[Stage]:
        def losses(batch: Batch) -> dict[str, Tensor]:
            with torch.no_grad(), mode(self.model.featurizer, training=False):
                features = batch.through(self.model, self.model.featurizer, batch.x)
            return {"head": batch.mean(batch.sample_losses(self.model.head(features))[: batch.count])}

        head = self.model.head
        if not any(weight.requires_grad for weight in head.parameters()):
            raise InputError("erm++ needs a head with weights to train")
        return [Stage(name="head", epochs=self.head_epochs, modules={"head": head}, losses=losses, draws=self.draws)]
