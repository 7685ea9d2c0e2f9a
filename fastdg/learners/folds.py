"""Each rule's division of a task into what a model trains on and what scores it."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset, unlabelled
from fastdg.encoding.kinds import Encoded
from fastdg.train.held_out import MOST_FOLDS, fold_masks

HELD_OUT, FORWARD, IN_DOMAIN, ORACLE = "held-out-domain", "forward", "in-domain", "oracle"

Folds = list[tuple[Encoded, DomainDataset | None]]


def usual_rule(task: Encoded) -> str:
    return HELD_OUT if len(task.train.domains.unique()) > 1 else IN_DOMAIN


def folds_of(task: Encoded, rule: str, most_rows: int | None = None, always_held: bool = False) -> Folds:
    """A task with no test set, and the data that scores it. None stands for the run's own validation data.

    The domains that score a fold have no say in its encoder, its training or its epoch. It trains on `most_rows`.
    """
    blind, data = replace(task, test=task.test.subset(torch.arange(0))), task.train
    if rule == ORACLE or (rule == IN_DOMAIN and not always_held):
        thinned = replace(blind, train=_thinned(data, most_rows)) if most_rows else blind
        return [(thinned, task.test if rule == ORACLE else None)]
    if rule == FORWARD:
        periods = _periods(data)
        pairs = [(periods < period, periods == period) for period in range(1, int(periods.max()) + 1)]
        if data.units is not None:
            pairs = [(before, now & ~torch.isin(data.units, data.units[before])) for before, now in pairs]
    else:
        pairs = fold_masks(data, 1 if rule == IN_DOMAIN else MOST_FOLDS)
    folds: Folds = []
    for train, held in ((data.subset(train), data.subset(held)) for train, held in pairs if train.any() and held.any()):
        val = task.val and task.val.subset(~task.val.in_domains({*data.present_domains()} - {*train.present_domains()}))
        part = task.divided_anew(train=_thinned(train, most_rows), val=val or None, test=held)
        # A method that is to align to a new domain is rehearsed with the held-out one in its place.
        new = (
            None if task.unlabelled is None else unlabelled(part.test.x, part.test.collate).subset(part.test.positions)
        )
        folds.append((replace(part, test=blind.test, unlabelled=new), part.test))
    return folds


def _thinned(data: DomainDataset, most_rows: int | None) -> DomainDataset:
    if most_rows is None or len(data) <= most_rows:
        return data
    return data.subset(torch.randperm(len(data), generator=generator_for("thinned"))[:most_rows].sort().values)


def _periods(data: DomainDataset) -> Tensor:
    """Each sample's: 0 for the first two fifths of the domains, which only train, and then 1, 2 and so on."""

    def natural(place: int) -> list[Any]:
        name = data.domain_names[place]
        if isinstance(name, int) or re.fullmatch(r"-?\d+(\.\d+)?", name):
            return ["", float(name)]
        return [int(part) if part.isdecimal() else part.casefold() for part in re.split(r"(\d+)", name)]

    ordered = torch.tensor(sorted(data.domains.unique().tolist(), key=natural))
    later, periods = ordered[max(1, 2 * len(ordered) // 5) :], torch.zeros(len(data.domain_names), dtype=torch.int64)
    for period, domains in enumerate(later.tensor_split(min(MOST_FOLDS, len(later))), 1):
        periods[domains] = period
    return periods[data.domains]
