"""Each rule's division of a task into what a model trains on and what scores it."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset, unlabelled
from fastdg.data.sampling import hold_out
from fastdg.encoding.kinds import Encoded

HELD_OUT, FORWARD, IN_DOMAIN, ORACLE = "held-out-domain", "forward", "in-domain", "oracle"
MOST_FOLDS = 5


def folds_of(
    task: Encoded, rule: str, most_rows: int | None = None, always_held: bool = False
) -> list[tuple[Encoded, DomainDataset | None]]:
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
        pairs = _pairs(data, 1 if rule == IN_DOMAIN else MOST_FOLDS)
    folds: list[tuple[Encoded, DomainDataset | None]] = []
    for train, held in ((data.subset(train), data.subset(held)) for train, held in pairs if train.any() and held.any()):
        val = task.val and task.val.subset(~task.val.in_domains({*data.present_domains()} - {*train.present_domains()}))
        part = task.divided_anew(train=_thinned(train, most_rows), val=val or None, test=held)
        # A method that is to align to a new domain is rehearsed with the held-out one in its place.
        new = (
            None if task.unlabelled is None else unlabelled(part.test.x, part.test.collate).subset(part.test.positions)
        )
        folds.append((replace(part, test=blind.test, unlabelled=new), part.test))
    return folds


def held_out_masks(data: DomainDataset, folds: int) -> list[tuple[Tensor, Tensor]]:
    """Of what trains and what is held out, in a learner's own folds."""
    pairs = ((train, held) for train, held in _pairs(data, folds) if held.any() and train.any())
    return [(train if data.units_bind_inner_folds else ~held, held) for train, held in pairs]


def _pairs(data: DomainDataset, folds: int) -> list[tuple[Tensor, Tensor]]:
    """Masks of what trains and of what is held out: whole domains, unless they make only one group."""
    if len(groups := domain_groups(data, folds)) == 1:
        held = torch.isin(data.positions, hold_out(data, 0.25, generator_for("folds"))[1].positions)
        return [(~held, held)]
    by_domain = torch.stack([data.in_domains(names) for names in groups]).byte().argmax(0)
    by_unit = _home_folds(data, by_domain)
    return [((by_domain != n) & (by_unit != n), (by_domain == n) & (by_unit == n)) for n in range(len(groups))]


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


def _home_folds(data: DomainDataset, by_domain: Tensor) -> Tensor:
    """A unit that lies in several folds' domains is scored in one of them, which then trains on none of its samples."""
    if data.units is None:
        return by_domain
    order = torch.randperm(len(data), generator=generator_for("homes"))
    last = order.new_zeros(int(data.units.max()) + 1).scatter_reduce(
        0, data.units[order], torch.arange(len(data)), "amax"
    )
    return by_domain[order[last[data.units]]]


def domain_groups(data: DomainDataset, folds: int = MOST_FOLDS) -> list[Any]:
    """Domains' names, in groups of about equal size."""
    present, sizes = data.domains.unique(return_counts=True)
    groups: list[set[Any]] = [set() for _ in range(min(folds, len(present)))]
    totals = [0] * len(groups)
    for place in sizes.argsort(descending=True, stable=True).tolist():
        smallest = totals.index(min(totals))
        groups[smallest].add(data.domain_names[present[place]])
        totals[smallest] += int(sizes[place])
    return groups
