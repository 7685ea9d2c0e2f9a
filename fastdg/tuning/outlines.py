"""What planning needs to know of some experiments, before any is trained."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from fastdg import identity, migrations
from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg.experiment import Experiment
from fastdg.experiment.job import prepare
from fastdg.learners.folds import FORWARD, HELD_OUT, IN_DOMAIN
from fastdg.tuning.answers import has_answers
from fastdg.tuning.spaces import LINEAR
from fastdg.tuning.tasks import Tasks


@dataclass(frozen=True)
class Outline:
    """Of experiments on the same data."""

    resolved: dict[str, Experiment]
    identities: dict[str, str]  # a digest of each one's
    refused: dict[str, str]  # why each of the others cannot run
    domains: list[Any]  # to train on
    objective: str
    data: identity.Identity
    crcs: identity.Identity  # of the data, for a folder that an older release began
    notes: list[str]
    rows: int  # to train on
    width: int  # of an encoded sample; 0 for tokens and graphs
    has_answers: bool  # whether held-out outputs are few enough to keep

    def for_seed(self, seed: int) -> "Outline":
        resolved = {name: one.updated(training={"seed": seed}) for name, one in self.resolved.items()}
        return replace(self, resolved=resolved)

    def rule(self, selection: str | None) -> str:
        if selection in (HELD_OUT, FORWARD) and len(self.domains) < 2:
            raise InputError(f"{selection} selection needs two training domains; use --selection {IN_DOMAIN}")
        return selection or (HELD_OUT if len(self.domains) > 1 else IN_DOMAIN)

    def metric(self) -> str:
        metrics: set[str] = {resolved.training.select for resolved in self.resolved.values()}
        if len(metrics) > 1:
            raise InputError(f"all methods must have the same --select, got {' and '.join(sorted(metrics))}")
        return metrics.pop()


def survey(
    tasks: Tasks, variants: Mapping[str, Experiment], with_test: bool = True, with_crcs: bool = False
) -> Outline:
    """Reads the data, which fills the caches, and trains nothing. A mistake that is not one variant's own raises."""
    resolved, identities, refused, notes = {}, {}, {}, list[str]()
    first = tasks(next(iter(variants.values())), with_test)
    for name, experiment in variants.items():
        task = tasks(experiment, with_test) if name != LINEAR else None  # Only the baseline's encoder may refuse.
        try:
            with closing(prepare(experiment, task or tasks(experiment, with_test))) as job:
                resolved[name] = Experiment(**vars(job.experiment))
                identities[name] = digest(migrations.as_keyed(job.run.chosen), job.run.digests)
                notes += job.notes if name != LINEAR or len(variants) == 1 else []
            del job
        except InputError as error:
            refused[name] = str(error)
    if not resolved:
        raise InputError(next(iter(refused.values())))
    data = {name: value for name, value in first.digests.items() if " data's " in name}
    labels_only = first.model.freeze_backbone or not first.encoder.shape
    crcs = migrations.plan_fingerprint(first, labels_only) if with_crcs else {}
    about = first.train.present_domains(), first.train.objective
    sizes = len(first.train), math.prod(first.encoder.shape or [0])
    return Outline(
        resolved, identities, refused, *about, data, crcs, list(dict.fromkeys(notes)), *sizes, has_answers(first)
    )
