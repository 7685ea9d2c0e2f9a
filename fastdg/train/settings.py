"""The choices that a run makes whatever its method. A field here is an argument of `fit`, a flag and a config key."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from fastdg._shared._errors import InputError
from fastdg._shared._optimizers import AdamW
from fastdg._shared._settings import check_settings, setting

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
MakeSchedule = Callable[[Optimizer, int], LRScheduler]

EPOCHS, USUAL_BATCH = 10, 64
VAL_SHARE = 0.1
WARM_UP_SHARE = 0.05  # of the steps, under the cosine schedule


@dataclass(frozen=True, kw_only=True)
class Settings:
    epochs: int = setting(EPOCHS, "of the model's own stage; a method's earlier stages have their own", at_least=1)
    batch_size: int | None = setting(
        None, "for each rank: 64 samples, unless the method has a default or a unit of its own", at_least=1
    )
    micro_batch: int | None = setting(
        None, "the most inputs in the network at once; the gradient stays the whole batch's", at_least=1
    )
    lr: float = setting(1e-3, "AdamW's learning rate", search=(1e-4, 1e-2), log=True, above=0)
    head_lr: float | None = setting(None, "the same for the model's head, if it differs", above=0)
    weight_decay: float = setting(0.01, "AdamW's weight decay", search=(1e-3, 1.0), log=True, at_least=0)
    optimizer: MakeOptimizer | None = setting(None, "in place of AdamW, a function of the parameters")
    schedule: Literal["constant", "cosine"] | MakeSchedule | None = setting(
        None, "of the rate: cosine warms up first; in Python, also a function of the optimiser and the number of steps"
    )
    max_grad_norm: float | None = setting(None, "scale down any gradient whose norm is larger", above=0)
    select: str | None = setting(
        None, "the validation score that picks the epoch: any metric, worst_domain_METRIC or worst_group_accuracy"
    )
    keep: Literal["best", "last"] = setting("best", "which epoch's weights: the one that validates best, or the last")
    patience: int | None = setting(None, "stop after this many validations without a gain", at_least=1)
    average_weights: bool | Literal["swad"] = setting(
        False, "keep the mean of the weights over the last three quarters of the steps, or over those that SWAD finds"
    )
    freeze_batch_norm: bool = setting(False, "keep batch norm on its running statistics, as suits pretrained layers")
    fit_head: bool = setting(False, "start a linear head from a direct fit to the training samples' features")
    compile: bool | None = setting(
        None, "train the featurizer under torch.compile; by default on a GPU, where the planned steps repay the wait"
    )
    seed: int = setting(0, "fixes the validation split, the batches, augmentation and dropout", at_least=0)
    memory_gib: float | None = setting(None, "what a method may take for the samples' embeddings", above=0)
    checkpoint_minutes: float = setting(10.0, "between checkpoints within an epoch; each epoch ends in one", at_least=0)

    def __post_init__(self) -> None:
        check_settings(self)
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError(f"optimizer must be a function of the parameters, got {type(self.optimizer).__name__}")
        for name in ("lr", "head_lr", "weight_decay"):
            if self.optimizer is not None and getattr(self, name) != getattr(Settings, name):
                raise InputError(f"{name} sets up the default optimiser, so it cannot be given with optimizer")

    def config(self) -> dict[str, Any]:
        """Those that can be written down."""
        written = {name: value for name, value in vars(self).items() if name != "optimizer"}
        if self.optimizer is not None:
            written |= {"optimizer": "given"}
        return written | ({"schedule": "given"} if callable(self.schedule) else {})

    def make_optimizer(self, parameters: Sequence[nn.Parameter], head: nn.Module, scaled: bool = False) -> Optimizer:
        if self.optimizer is not None:
            return self.optimizer(list(parameters))
        apart = set(head.parameters() if self.head_lr else ())
        groups: list[dict[str, Any]] = [{"params": [p for p in parameters if p not in apart]}]
        if own := [p for p in parameters if p in apart]:
            groups.append({"params": own, "lr": self.head_lr})
        # Fused, because a gradient scaler waits for the GPU with any other kind.
        fused = all(p.device.type in ("cpu", "cuda") for p in parameters)
        kind = torch.optim.AdamW if scaled or not all(p.is_cpu for p in parameters) else AdamW
        return kind(groups, lr=self.lr, weight_decay=self.weight_decay, fused=fused)

    @property
    def rate_is_constant(self) -> bool:
        return self.schedule in (None, "constant")

    def make_schedule(self, optimizer: Optimizer, steps: int) -> LRScheduler:
        if callable(self.schedule):
            made = self.schedule(optimizer, steps)
            if not hasattr(made, "step") or isinstance(made, ReduceLROnPlateau):
                raise TypeError(f"schedule must return a scheduler that steps with no score, got {type(made).__name__}")
            return made
        warm = math.ceil(WARM_UP_SHARE * steps)

        def cosine(step: int) -> float:
            if step < warm:
                return (step + 1) / warm
            return (1 + math.cos(math.pi * (step - warm) / max(1, steps - warm))) / 2

        return LambdaLR(optimizer, cosine)
