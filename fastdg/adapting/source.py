"""A run's training data, read again, and what adapting needs to know of a model that was trained on it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import identity
from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for, seeded
from fastdg.adapting.finding import found_from_here
from fastdg.data.dataset import DomainDataset, unlabelled
from fastdg.data.runtime import Runtime
from fastdg.encoding.encoder import Encoder, state_of
from fastdg.encoding.kinds import Encoded
from fastdg.encoding.statistics import vector_statistics
from fastdg.experiment import Experiment
from fastdg.experiment.config import python_files, stored_config
from fastdg.experiment.job import encode, runtime_for
from fastdg.models import Classifier
from fastdg.models.adapted import halves
from fastdg.models.blueprint import Normalize
from fastdg.outputs import RESULTS, read_json
from fastdg.reading.sources import read
from fastdg.reading.task import Request
from fastdg.train.inference import infer

MOST_ROWS, MOST_AXES = 6000, 512


def training_of(run: Path, data: Any, inputs: Any, trust_code: bool, **reading: Any) -> tuple[Experiment, Encoded]:
    """`data` is where the training data now is, if it has moved. `inputs` are the new domain's."""
    config, results = found_from_here(stored_config(run), run), read_json(run / RESULTS)
    if not results or "source" not in config.get("data", {}):
        raise InputError(f"{run} does not say what it was trained on; adapt takes a finished run of train or search")
    if (files := python_files(config)) and not trust_code:
        raise InputError(
            f"rehearsing would execute {files[0]}; if you trust that file, give --trust-code (trust_code=True)"
        )
    if config["data"].get("unlabelled") and isinstance(inputs, str | Path):  # Rehearsals have their own anyway.
        reading["unlabelled"] = str(inputs)
    experiment = Experiment(**config).updated(
        data=reading | ({} if data is None else {"source": data}),
        model=results.get("learnt", {}),
        training={"tensorboard": False, "device": None},
    )
    try:
        raw = read(Request(**experiment.data))
    except (InputError, OSError) as error:
        raise InputError(
            f"adapt needs the run's training data: {error}; if that has moved, give it with --data"
        ) from error
    task = encode(experiment, replace(raw, test=raw.test.subset(torch.arange(0))), runtime_for(experiment.training))
    then = {name: value for name, value in (results.get("digests") or {}).items() if "training data" in name}
    try:
        identity.require_same(then, task.digests, "it")
    except InputError as error:
        changed = str(error).partition(" in ")[2]
        raise InputError(f"the training data has changed since {run} was trained, in {changed}; train again") from error
    return experiment, task


def as_the_model_saw(task: Encoded, own: Encoder) -> Encoded:
    """Encoded by the model's own encoder, which another release may have fitted otherwise."""
    if state_of(own := own.in_place_of(task.encoder)) == state_of(task.encoder):
        return task
    prepared = own.prepare(task.prepared.with_inputs_of(task.raw.train), replace(task.context, notes=[], skipped={}))
    return replace(task, encoder=own, prepared=prepared, **task.parts_with_inputs_of(own.embed(prepared, task.context)))


@dataclass
class Source:
    """A model, with a sample of what it was trained on. Regression outputs and labels are standardised here."""

    model: Classifier
    train: DomainDataset
    takes_vectors: bool
    runtime: Runtime

    def __post_init__(self) -> None:
        self.goal, self.scaling = self.train.goal, self.model.output_scaling()
        self.front, self.back = halves(self.model.eval(), self.takes_vectors)
        self.sample = self.train.subset(torch.randperm(len(self.train), generator=generator_for("source"))[:MOST_ROWS])
        self.vectors, self.labels = self.vectors_of(self.sample), self.standardised(self.sample.labels)
        looks_like_counts = self.goal.has_classes and self.vectors.shape[1] >= 100
        self.normalisation = steps = vector_statistics(unlabelled(self.vectors), roots=looks_like_counts)
        self.normalize: nn.Module = Normalize(steps["mean"], steps["std"], 1, steps.get("hellinger", False))
        self.axes = None
        if self.vectors.shape[1] > MOST_AXES:
            with seeded("axes"):
                self.axes = torch.svd_lowrank(self.normalize(self.vectors), min(MOST_AXES // 2, len(self.vectors)))[2]
        self.points = self.points_of(self.vectors)

    def vectors_of(self, data: DomainDataset) -> Tensor:
        front = nn.Identity() if self.takes_vectors else nn.Sequential(self.front, nn.Flatten())
        return torch.cat([batch.float().cpu() for batch in infer(front, data, self.runtime)])

    def points_of(self, vectors: Tensor) -> Tensor:
        """Normalised, and of many dimensions only the main ones. Distances and corrections are in these."""
        points: Tensor = self.normalize(vectors)
        return points if self.axes is None else points @ self.axes

    def outputs_of(self, vectors: Tensor) -> Tensor:
        if not len(vectors):
            return self.outputs_of(self.vectors[:1])[:0]
        batches = infer(self.back, unlabelled(vectors), Runtime(self.runtime.loader))
        return torch.cat([batch.float().cpu() for batch in batches])

    def standardised(self, labels: Tensor) -> Tensor:
        if self.goal.has_classes:
            return labels
        return ((labels.reshape(len(labels), -1) - self.scaling[0]) / self.scaling[1]).float()

    @cached_property
    def shares(self) -> Tensor:
        counts = self.train.labels.bincount(minlength=len(self.train.classes)) + 1e-3
        return counts / counts.sum()

    @cached_property
    def classes(self) -> tuple[Tensor, Tensor]:
        """Each class's mean, and the covariance within them."""
        members = F.one_hot(self.labels, len(self.train.classes)).float()
        means = members.T @ self.points / members.sum(0).clamp(min=1)[:, None]
        within = self.points - means[self.labels]
        return means, within.T @ within / len(within)
