"""An epoch's loss terms, kept on the device so that no step waits to read one."""

import math
from collections import defaultdict
from itertools import groupby

import torch
from torch import Tensor

from fastdg.train.ranks import Ranks


class LossLog:
    """`values` has each term for the steps that have been read back; `first_step` is the epoch's."""

    def __init__(self, first_step: int = 0, values: dict[str, list[float]] | None = None) -> None:
        self.first_step, self.values = first_step, values or {}
        self.pending: defaultdict[str, list[Tensor]] = defaultdict(list)

    def add(self, parts: list[dict[str, Tensor]]) -> None:
        """One step's terms. One that it computed several times, as for each domain, counts as their mean."""
        if len(parts) > 1:
            names = dict.fromkeys(name for terms in parts for name in terms)
            parts = [{name: torch.stack([terms[name] for terms in parts if name in terms]).mean() for name in names}]
        for terms in parts:
            for name in terms:
                self.pending[name].append(terms[name])

    def read(self, ranks: Ranks) -> None:
        """Average over the ranks and wait for the device."""
        for name, values in self.pending.items():
            self.values.setdefault(name, []).extend(ranks.mean(torch.stack(values).float()).tolist())
        self.pending.clear()

    def check(self, stage: str, patience: int) -> None:
        """Raise FloatingPointError if the loss was not finite for `patience` steps in a row."""
        for finite, run in groupby(
            enumerate(self.values.get("loss", ()), self.first_step + 1), lambda s: math.isfinite(s[1])
        ):
            steps = list(run)
            if not finite and len(steps) >= patience:
                raise FloatingPointError(
                    f"the loss became {steps[0][1]} at step {steps[0][0]} of the {stage} stage; "
                    "look for NaN in the inputs, or lower the learning rate"
                )

    def means(self) -> dict[str, float]:
        """Each term's mean over the steps where it was finite."""
        kept = {name: [value for value in values if math.isfinite(value)] for name, values in self.values.items()}
        return {name: sum(values) / len(values) for name, values in kept.items() if values}
