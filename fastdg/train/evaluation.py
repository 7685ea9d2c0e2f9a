"""Running a model over a data set without training it, and the scores that follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset, Name, with_classes
from fastdg.data.runtime import Runtime
from fastdg.data.transfer import send_together
from fastdg.models import Classifier
from fastdg.objectives import CLASSIFICATION, Objective
from fastdg.train.inference import infer
from fastdg.train.measures import measures

MOST_IN_DETAIL = 10_000  # samples whose logits and features are kept
MOST_LOGITS = 1024  # of each; of more classes, an even selection
MOST_FEATURES = 1 << 28  # of those samples together; beyond it none is kept
MOST_SCORES = 1 << 25  # samples times classes; beyond it they are not all kept, and a metric that needs them is None


@dataclass(frozen=True)
class Observed:
    """On the CPU, and the same on every rank."""

    data: DomainDataset
    predictions: Tensor  # [N, k], as the objective makes them
    loss: float  # as training has it: a regression's targets count alike, whatever their units
    sample: DomainDataset  # empty unless detail was asked for
    logits: Tensor  # of the sample
    features: Tensor  # of the sample; 0 wide if the model's forward pass does not call its featurizer
    answers: Tensor | None = None  # as the data's benchmark takes them

    def scores(self, metrics: Sequence[str] | None = None) -> dict[str, Any]:
        """Each metric pooled, in its worst domain and in each domain."""
        data, objective = self.data, self.data.goal
        scores = objective.scores(
            self.predictions, data.labels, data.domains, data.domain_names, metrics or objective.metrics
        )
        if metrics is None and data.benchmark is not None and self.answers is not None:
            scores[data.benchmark.name] = data.benchmark.scores(self.answers, data.positions)
        return scores

    def measures(self) -> dict[str, float]:
        return measures(self.logits, self.features, self.sample) if self.data.goal.has_classes else {}


def observe(model: Classifier, data: DomainDataset, runtime: Runtime, detail: bool, scores: bool = True) -> Observed:
    """`scores` keeps every class's score for each sample, which only some metrics need."""
    data, objective = with_classes(data, output_classes(model, data, runtime)), data.goal
    detail = detail and not data.goal.has_positions  # whose outputs differ in length
    chosen = fixed_sample(data) if detail else torch.zeros(len(data), dtype=torch.bool)
    scores = scores and len(data) * len(data.classes) <= MOST_SCORES
    unit = model.get_buffer("label_scaling")[1] if hasattr(model, "label_scaling") else None
    latest: list[Tensor] = []
    parts: list[tuple[Tensor, ...]] = []
    with model.featurizer.register_forward_hook(lambda *call: latest.append(call[-1]) if detail else None):
        done = runtime.ranks.span(len(data)).start
        for outputs in infer(model, data, runtime):
            samples = slice(done, done := done + len(outputs))
            labels = objective.targets(data.labels[samples]) if unit is None else data.labels[samples].to(unit.dtype)
            columns = {"targets": labels, "keep": chosen[samples].nonzero()[:, 0]}
            targets, keep = send_together(columns, outputs.device).values()
            logits = features = outputs.new_empty(0, 0)
            if detail:
                logits = _flat(outputs[keep])[:, :: -(-len(data.classes) // MOST_LOGITS)].clone()
                features = _flat(latest[-1][keep]) if latest and _may_be_kept(latest[-1], data) else logits[:, :0]
            answers = logits[:0] if data.benchmark is None else data.benchmark.answers(outputs)
            as_learnt = (outputs, targets) if unit is None else (outputs / unit, targets / unit)
            predictions = _predictions(model, outputs, targets, objective, scores)
            parts.append((predictions, objective.losses(*as_learnt), logits.float(), features.float(), answers))
            latest.clear()
    joined = (runtime.ranks.joined(torch.cat(column)).cpu() for column in zip(*parts, strict=True))
    predictions, losses, logits, features, answers = joined
    return Observed(data, predictions, float(losses.double().mean()), data.subset(chosen), logits, features, answers)


def _flat(values: Tensor) -> Tensor:
    return values.unsqueeze(-1).flatten(1)


def _may_be_kept(features: object, data: DomainDataset) -> bool:
    """Features for each position of a padded batch are as wide as its longest sample, so batches would not join."""
    if not isinstance(features, Tensor) or (data.collate is not None and features.dim() > 2):
        return False
    return features.shape[1:].numel() * min(len(data), MOST_IN_DETAIL) <= MOST_FEATURES


def _predictions(model: Classifier, outputs: Tensor, targets: Tensor, objective: Objective, scores: bool) -> Tensor:
    if objective.has_classes:
        return CLASSIFICATION.predictions(outputs, targets, scores, model.decide(outputs))
    return objective.predictions(outputs, targets, scores)


def constant_guess(train: DomainDataset, scored: DomainDataset) -> dict[str, Any]:
    """The scores of always answering with `train`'s commonest class, or with its mean."""
    if train.goal.has_positions:
        return {}
    objective, scored = train.goal, with_classes(scored, train.classes)
    outputs = objective.constant(train.labels, len(train.classes))[None]
    predictions = objective.predictions(outputs, scored.labels, len(scored) * len(train.classes) <= MOST_SCORES)
    columns = predictions.expand(len(scored), -1).contiguous(), scored.labels, scored.domains
    return objective.scores(*columns, scored.domain_names, objective.metrics)


def first_output(
    module: nn.Module, data: DomainDataset, runtime: Runtime, precision: torch.dtype = torch.float32
) -> Tensor:
    """For a batch of the first sample, in this process alone."""
    (outputs,) = infer(module, data.subset(torch.tensor([0])), Runtime(runtime.loader, precision))
    return outputs


def output_classes(model: Classifier, data: DomainDataset, runtime: Runtime) -> list[Name]:
    """The class of each output: `model.classes` if set; else integers as they are, if they fit; else in order."""
    if model.classes is not None and data.goal.has_classes:
        return model.classes
    shape, wanted = list(first_output(model, data, runtime).shape), len(data.classes)
    if data.goal.has_positions:
        if len(shape) != 3 or shape[2] < wanted:
            raise InputError(f"the model must return [samples, positions, at least {wanted} classes], got {shape}")
        return list(range(shape[2]))
    if not data.goal.has_classes:
        if (shape[1:] or [1]) != [wanted]:
            raise InputError(f"the model must return [samples, {wanted}] for these labels, got {shape}")
        return list(data.classes)
    if len(shape) != 2:
        raise InputError(f"the model must return logits of shape [samples, classes], got {shape}")
    if all(isinstance(name, int) and 0 <= name < shape[1] for name in data.classes):
        return list(range(shape[1]))
    if shape[1] != wanted:
        raise InputError(
            f"the model has {shape[1]} outputs, but the data has {wanted} classes; "
            "resize the head, or set model.classes to the class of each output"
        )
    return list(data.classes)


def fixed_sample(data: DomainDataset) -> Tensor:
    """A fixed random choice that keeps each known object's samples together."""
    units = torch.arange(len(data))
    if data.objects is not None:
        units = torch.where(data.objects >= 0, data.objects, -1 - units).unique(return_inverse=True)[1]
    luck = torch.rand(len(data), generator=generator_for("sample"))[units]
    return torch.zeros(len(data), dtype=torch.bool).index_fill(0, luck.argsort(stable=True)[:MOST_IN_DETAIL], True)
