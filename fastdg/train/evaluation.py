"""Running a model over a data set without training it, and the scores that follow."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastdg._random import generator_for
from fastdg.data.dataset import DomainDataset, Name
from fastdg.data.transfer import send_together
from fastdg.measures import measures
from fastdg.models import Classifier
from fastdg.models.modes import mode
from fastdg.objectives import CLASSIFICATION, OBJECTIVES, merit
from fastdg.train.runtime import Runtime

BATCH_SIZE = 128
MOST_IN_DETAIL = 10_000  # samples whose logits and features are kept
MOST_SCORES = 1 << 25  # samples times classes; beyond it they are not all kept, and a metric that needs them is None


@dataclass(frozen=True)
class Observed:
    """On the CPU, and the same on every rank."""

    data: DomainDataset
    predictions: Tensor  # [N, k], as the objective makes them
    loss: float
    sample: DomainDataset  # empty unless detail was asked for
    logits: Tensor  # of the sample
    features: Tensor  # of the sample; 0 wide if the model's forward pass does not call its featurizer

    def scores(self, metrics: Sequence[str] | None = None) -> dict[str, Any]:
        """Each metric pooled, in its worst domain and in each domain."""
        data, objective = self.data, OBJECTIVES[self.data.objective]
        metrics = metrics or objective.metrics

        def of(samples: Tensor | slice) -> dict[str, Any]:
            return {name: objective.score(name, self.predictions[samples], data.labels[samples]) for name in metrics}

        present, sizes = data.domains.unique(return_counts=True)
        members = zip(present.tolist(), data.domains.argsort(stable=True).split(sizes.tolist()), strict=True)
        domains = {data.domain_names[i]: {"samples": len(samples), **of(samples)} for i, samples in members}
        scores = of(slice(None))
        for name in metrics:
            known = [(merit(name, own[name]), own[name]) for own in domains.values() if own[name] is not None]
            scores[f"worst_domain_{name}"] = min(known)[1] if known else None
        if objective is CLASSIFICATION:
            _, groups, sizes = data.groups().unique(return_inverse=True, return_counts=True)
            right = groups.bincount(CLASSIFICATION.right(self.predictions, data.labels).double())
            scores["worst_group_accuracy"] = float((right / sizes).min())
        return scores | {"domains": domains}

    def measures(self) -> dict[str, float]:
        return measures(self.logits, self.features, self.sample) if self.data.objective == CLASSIFICATION.name else {}


def observe(model: Classifier, data: DomainDataset, runtime: Runtime, detail: bool, scores: bool = True) -> Observed:
    """`scores` keeps every class's score for each sample, which only some metrics need."""
    data, objective = with_classes(data, output_classes(model, data, runtime)), OBJECTIVES[data.objective]
    detail = detail and data.objective != "tokens"  # whose outputs differ in length
    chosen = _sample(data) if detail else torch.zeros(len(data), dtype=torch.bool)
    scores = scores and len(data) * len(data.classes) <= MOST_SCORES
    latest: list[Tensor] = []
    parts: list[tuple[Tensor, ...]] = []
    with model.featurizer.register_forward_hook(lambda *call: latest.append(call[-1]) if detail else None):
        batches = runtime.ranks.share(len(data)).split(BATCH_SIZE)
        for outputs, samples in zip(infer(model, data, runtime), batches, strict=True):
            columns = {"targets": objective.targets(data.labels[samples]), "keep": chosen[samples].nonzero()[:, 0]}
            targets, keep = send_together(columns, outputs.device).values()
            logits = outputs[keep].unsqueeze(-1).flatten(1) if detail else outputs.new_empty(0, 0)
            features = latest[-1][keep].flatten(1) if latest and isinstance(latest[-1], Tensor) else logits[:, :0]
            predictions, losses = objective.predictions(outputs, targets, scores), objective.losses(outputs, targets)
            parts.append((predictions, losses, logits.float(), features.float()))
            latest.clear()
    joined = (runtime.ranks.joined(torch.cat(column)).cpu() for column in zip(*parts, strict=True))
    predictions, losses, logits, features = joined
    return Observed(data, predictions, float(losses.double().mean()), data.subset(chosen), logits, features)


def infer(module: nn.Module, data: DomainDataset, runtime: Runtime) -> Iterator[Tensor]:
    """The outputs for each sample of this rank's share once, in order and in eval mode. The module is left as it was.

    There is always a batch, if only an empty one.
    """
    share = runtime.ranks.share(len(data))
    bar = tqdm(desc="inference", total=len(share), unit="sample", leave=False, disable=runtime.hide_progress, delay=1)
    with mode(module, training=False), bar:
        for x in runtime.loader.in_order(data.subset(share if len(share) else torch.tensor([0])), BATCH_SIZE):
            with torch.no_grad(), runtime.autocast():
                outputs = module(x)
            bar.update(len(outputs))
            yield outputs[: len(share)]


def first_output(
    module: nn.Module, data: DomainDataset, runtime: Runtime, precision: torch.dtype = torch.float32
) -> Tensor:
    """For a batch of the first sample, in this process alone."""
    (outputs,) = infer(module, data.subset(torch.tensor([0])), Runtime(runtime.loader, precision))
    return outputs


def output_classes(model: Classifier, data: DomainDataset, runtime: Runtime) -> list[Name]:
    """The class of each output: `model.classes` if set; else integers as they are, if they fit; else in order."""
    if model.classes is not None and data.objective == CLASSIFICATION.name:
        return model.classes
    shape, wanted = list(first_output(model, data, runtime).shape), len(data.classes)
    if data.objective == "tokens":
        if len(shape) != 3 or shape[2] < wanted:
            raise ValueError(f"the model must return [samples, positions, at least {wanted} classes], got {shape}")
        return list(range(shape[2]))
    if data.objective != CLASSIFICATION.name:
        if (shape[1:] or [1]) != [wanted]:
            raise ValueError(f"the model must return [samples, {wanted}] for these labels, got {shape}")
        return list(data.classes)
    if len(shape) != 2:
        raise ValueError(f"the model must return logits of shape [samples, classes], got {shape}")
    if all(isinstance(name, int) and 0 <= name < shape[1] for name in data.classes):
        return list(range(shape[1]))
    if shape[1] != wanted:
        raise ValueError(
            f"the model has {shape[1]} outputs, but the data has {wanted} classes; "
            "resize the head, or set model.classes to the class of each output"
        )
    return list(data.classes)


def with_classes(data: DomainDataset, classes: list[Name]) -> DomainDataset:
    """`data` with its labels as positions in `classes`, so that data sets built apart agree."""
    result = copy.copy(data)
    result.classes = list(classes)
    if data.objective == CLASSIFICATION.name:
        position = {name: i for i, name in enumerate(classes)}
        result.labels = torch.tensor([position.get(name, -1) for name in data.classes])[data.labels]
        if (result.labels < 0).any():
            unknown = data.classes[int(data.labels[result.labels < 0][0])]
            raise ValueError(f"the data has the class {unknown!r}, for which the model has no output")
    return result


def _sample(data: DomainDataset) -> Tensor:
    """A fixed random choice that keeps each known object's samples together."""
    units = torch.arange(len(data))
    if data.objects is not None:
        units = torch.where(data.objects >= 0, data.objects, -1 - units).unique(return_inverse=True)[1]
    luck = torch.rand(len(data), generator=generator_for("sample"))[units]
    return torch.zeros(len(data), dtype=torch.bool).index_fill(0, luck.argsort(stable=True)[:MOST_IN_DETAIL], True)
