"""Ways to cut an epoch into batches of sample indices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset

T = TypeVar("T")
FEWEST_PER_DOMAIN = 8  # Where all domains would get fewer samples than this, each batch takes only some domains.


@dataclass(frozen=True)
class Steps(Sequence[T]):
    """An epoch whose batches are made only as they are asked for."""

    numbers: range
    make: Callable[[int], T]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, place: Any) -> Any:
        return Steps(self.numbers[place], self.make) if isinstance(place, slice) else self.make(self.numbers[place])


def in_batches(order: Tensor, batch_size: int) -> Steps[Tensor]:
    return Steps(range(0, len(order), batch_size), lambda start: order[start : start + batch_size])


def shuffled(count: int, batch_size: int, generator: torch.Generator) -> Sequence[Tensor]:
    """`range(count)` in random order."""
    return in_batches(torch.randperm(count, generator=generator), batch_size)


def by_domain(data: DomainDataset, batch_size: int, generator: torch.Generator) -> Sequence[Tensor]:
    """Batches that take equally, and at least two samples, from each of several domains."""
    sizes, steps = data.domains.bincount(), -(-len(data) // batch_size)
    usable = (sizes >= 2).nonzero()[:, 0]
    several = min(len(usable), max(2, batch_size // FEWEST_PER_DOMAIN))
    each = max(2, batch_size // several)
    picked = usable[_distinct(sizes[usable].double(), steps, several, generator)].sort(1).values

    # Each domain deals from its own shuffled deck, and goes round again when that runs out.
    decks = torch.randperm(len(data), generator=generator)
    decks = decks[data.domains[decks].argsort(stable=True)]
    starts, hands = sizes.cumsum(0) - sizes, sizes.clamp(max=each)
    ordered, order = picked.flatten().sort(stable=True)
    turns = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)) - torch.searchsorted(ordered, ordered))
    first, cards = (turns.view_as(picked) * hands[picked])[:, :, None], torch.arange(each)
    dealt = decks[starts[picked][:, :, None] + (first + cards) % sizes[picked][:, :, None]]
    dealt.masked_fill_(cards >= hands[picked][:, :, None], -1)

    # A domain's only sample cannot be compared with its fellows, but still counts in the objective's loss.
    alone = decks[starts[sizes == 1]]
    alone = alone[torch.randperm(len(alone), generator=generator)]
    if not len(alone) and (hands[usable] == each).all():
        return Steps(range(steps), dealt.flatten(1).__getitem__)
    return Steps(range(steps), lambda step: torch.cat([alone[step::steps], dealt[step][dealt[step] >= 0]]))


def _distinct(weights: Tensor, steps: int, count: int, generator: torch.Generator) -> Tensor:
    """`[steps, count]`: different places in each row, each with a chance in proportion to its weight, or else 1.

    This is systematic sampling. The chances lie end to end in a random order, and a row takes every whole step from a
    random start. No chance is longer than a step, so none is hit twice.
    """
    ordered, order = weights.sort(descending=True, stable=True)
    beyond = ordered.flip(0).cumsum(0).flip(0)[:count]  # the weight of each place and all after it
    sure = int((ordered[:count] * torch.arange(count, 0, -1) >= beyond * (1 - 1e-6)).cumprod(0).sum())
    rows = [order[:sure].expand(steps, -1)]
    if sure < count:
        others = order[sure:][torch.randperm(len(order) - sure, generator=generator)]
        ends = weights[others].cumsum(0) * ((count - sure) / beyond[sure])
        marks = torch.rand(steps, 1, generator=generator, dtype=torch.float64) + torch.arange(count - sure)
        rows.append(others[torch.searchsorted(ends, marks, right=True).clamp(max=len(others) - 1)])
    return torch.cat(rows, 1)


def hold_out(data: DomainDataset, share: float, generator: torch.Generator) -> tuple[DomainDataset, DomainDataset]:
    """Return `(train, val)`, with about `share` of each class in each domain in `val`.

    A known object goes to one side with all its samples, as does each of `data.units`: otherwise validation would score
    the model on things that it was trained on.
    """
    unit_of = torch.arange(len(data))
    if data.objects is not None:
        unit_of = torch.where(data.objects >= 0, data.objects, -1 - unit_of).unique(return_inverse=True)[1]
    if data.units is not None:
        unit_of = joined_units([data.units, unit_of])
    count = int(unit_of.max()) + 1 if len(data) else 0
    group_of = data.groups()
    groups = group_of.new_zeros(count).scatter_reduce(0, unit_of, group_of, "amin", include_self=False)

    # Line the units up by group, shuffled within it, and pick at even spacing. Each group's first stays in training.
    order = torch.randperm(count, generator=generator)
    order = order[groups[order].argsort(stable=True)]
    spare = order[1:][groups[order].diff() == 0]
    if not len(spare) and (data.units is not None or data.goal.has_units):
        spare = order[1:]
    if not len(spare):
        raise InputError("too few samples to hold out validation data: no class has two in any domain")
    wanted = min(max(1, round(share * count)), len(spare))
    picked = spare[(2 * torch.arange(wanted) + 1) * len(spare) // (2 * wanted)]
    held = torch.zeros(count, dtype=torch.bool).index_fill_(0, picked, True)[unit_of]
    return data.subset(~held), data.subset(held)


def linked(first: Tensor, second: Tensor, count: int) -> Tensor:
    """For each of `count` things, an id that is shared by all that a chain of these pairs joins."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((torch.ones(len(first)).numpy(), (first.numpy(), second.numpy())), (count, count))
    return torch.from_numpy(connected_components(links, directed=False)[1]).long()


def joined_units(keys: Sequence[Tensor]) -> Tensor:
    """Ids that are equal for samples that share any of these keys. A negative key is shared with none.

    A key that would chain most samples into one unit, as doctors do their patients, is passed over.
    """
    samples = units = torch.arange(count := len(keys[0]))
    for key in keys:
        own = torch.where(key >= 0, key, -1 - samples).unique(return_inverse=True)[1]
        merged = linked(units, count + own, 2 * count)[units]
        if units is samples or merged.bincount().max() <= count / 4:
            units = merged.unique(return_inverse=True)[1]
    return units
