"""Averages of the weights over part of a run."""

import copy
from collections.abc import Callable, Iterable
from itertools import compress
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fastdg._shared import _private
from fastdg.models.classifier import Classifier


class TailAverage:
    """The mean over the last three quarters of the steps. Earlier weights are still far from where they settle."""

    finished = False  # whether further training can no longer change it

    def __init__(self, model: Classifier) -> None:
        self.live, self.mean, self.count = model, copy.deepcopy(model), 0
        # The others take their latest value: batch norm's counters, or an attention mask of -inf, whose mean is NaN.
        self.averaged = [tensor.is_floating_point() and bool(tensor.isfinite().all()) for tensor in _tensors(model)]
        self.slots = _slots(self.mean), _slots(model)

    def after_step(self, done: int, total: int) -> None:
        if self.count or done / total > 0.25:  # A run that is given more epochs leaves no gap in its mean.
            self._add()

    def model(self) -> Classifier:
        return self.mean if self.count else self.live

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.mean.state_dict(), "count": self.count}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.mean.load_state_dict(saved["weights"])
        self.count = saved["count"]

    def _add(self) -> None:
        self.count += 1
        means, others = ([owner[name] for owner, name in slots] for slots in self.slots)
        with torch.no_grad():
            self._blend(means, others, 1 / self.count)

    def _blend(self, means: list[Tensor], others: list[Tensor], share: float) -> None:
        _private.foreach_lerp_(list(compress(means, self.averaged)), list(compress(others, self.averaged)), share)
        for mean, other, averaged in zip(means, others, self.averaged, strict=True):
            if not averaged:
                mean.copy_(other)


class SWAD(TailAverage):
    """The mean over every step in the valley of the validation loss (Cha and others, arXiv 2102.08604).

    The loss is looked at `LOOKS` times, and a segment is the steps between two looks. The valley starts at the first
    look that the next `START - 1` do not better, and ends before `END` looks in a row that are all above `TOLERANCE`
    times the mean of those first ones.
    """

    LOOKS, START, END, TOLERANCE = 50, 3, 6, 1.3

    def __init__(self, model: Classifier, validation_loss: Callable[[], float]) -> None:
        super().__init__(model)  # `mean` is the open segment's.
        self.validation_loss = validation_loss
        self.threshold: float | None = None
        self.settled: dict[str, Any] | None = None  # the valley so far, as one segment
        self.recent: list[dict[str, Any]] = []  # the segments that may yet be left out

    def after_step(self, done: int, total: int) -> None:
        if self.finished:
            return
        self._add()
        if done % max(1, total // self.LOOKS) == 0 or done == total:
            weights = [tensor.to("cpu", copy=True) for tensor in _tensors(self.mean)]
            self.recent.append({"weights": weights, "count": self.count, "loss": self.validation_loss()})
            self.count = 0
            self._follow_valley()

    def _follow_valley(self) -> None:
        if self.threshold is None:
            self.recent = self.recent[-self.START :]
            losses = [segment["loss"] for segment in self.recent]
            if len(losses) == self.START and losses[0] == min(losses):
                self.threshold = self.TOLERANCE * fmean(losses)
        elif len(self.recent) == self.END:
            if min(segment["loss"] for segment in self.recent) > self.threshold:
                self.recent, self.finished = [], True
            else:
                self.settled = self._joined([self.settled, self.recent.pop(0)])

    def _joined(self, segments: Iterable[dict[str, Any] | None]) -> dict[str, Any]:
        first, *others = filter(None, segments)
        weights, count = [tensor.clone() for tensor in first["weights"]], first["count"]
        for segment in others:
            count += segment["count"]
            self._blend(weights, segment["weights"], segment["count"] / count)
        return {"weights": weights, "count": count}

    def model(self) -> Classifier:
        """Until the valley starts, the latest segment."""
        if not (self.settled or self.recent):
            return self.live
        segments = self.recent[-1:] if self.threshold is None else [self.settled, *self.recent]
        model = copy.deepcopy(self.mean)
        for tensor, mean in zip(_tensors(model), self._joined(segments)["weights"], strict=True):
            tensor.copy_(mean)
        return model

    def state_dict(self) -> dict[str, Any]:
        valley = {name: getattr(self, name) for name in ("threshold", "settled", "recent", "finished")}
        return super().state_dict() | {"valley": valley}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        vars(self).update(saved["valley"])


def _slots(model: Classifier) -> list[tuple[dict[str, Any], str]]:
    """Where each of `_tensors` is kept. Walking the modules at every step would cost as much as a small model's."""
    slots = []
    for kind, named in ((_private.PARAMETERS, model.named_parameters()), (_private.BUFFERS, model.named_buffers())):
        paths = (path.rpartition(".") for path, _ in named)
        slots += [(getattr(model.get_submodule(owner), kind), name) for owner, _, name in paths]
    return slots


def _tensors(model: Classifier) -> list[Tensor]:
    return [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
