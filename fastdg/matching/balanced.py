"""Matching under the constraint that candidates are used about equally."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastdg import _backends
from fastdg._numeric import strip_rows, unit_rows, widened
from fastdg._tensors import outside_transforms
from fastdg.matching._assign import SMALL, assign_each, to_device
from fastdg.matching._groups import Groups, Search
from fastdg.matching._source import Source

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

LIKENESS_SAMPLES = 1024


@outside_transforms
def match_balanced(
    features: Tensor,
    labels: Tensor,
    domains: Tensor,
    *,
    group: "ProcessGroup | None" = None,
    backend: str = "auto",
    device: torch.device | str | None = None,
) -> Tensor:
    """The table of `match_nearest`, with each class centred in each domain, by cosine, and with no sample left out.

    Within a class and domain, no sample is used more than once more than another. Memory is linear in a class's size.
    `group` and `device` are as in `match_nearest`.

    >>> features = torch.tensor([[0.0], [5.0], [14.0], [11.0]])  # The nearest to both of the first two is the last.
    >>> match_balanced(features, torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 1, 1]))
    tensor([[0, 3],
            [1, 2]])
    """
    _backends.check_name("match_balanced", backend)
    source = Source(features, labels, domains, group, device)
    source.require_finite()
    backend = _backends.choose("match_balanced", backend, source.device)
    # Grouping reads many sizes, and on a GPU each would be a wait.
    groups = Groups.of(*torch.stack([source.labels, source.domains]).cpu())
    groups = replace(groups, order=to_device(groups.order, source.device), table=to_device(groups.table, source.device))
    for batch in _batches(groups, source):
        own: list[list[Search]] = []
        points: list[list[Tensor]] = []
        for rank in range(min(source.world, len(batch))):  # All ranks help to fetch a share, and one matches it.
            share = batch[rank :: source.world]
            members = [group for searches in share for group in _members(searches)]
            fetched = source.fetch(torch.cat(members)).split([len(group) for group in members])
            if rank == source.rank:
                directions = map(_directions, fetched)
                own, points = share, [list(islice(directions, len(searches) + 1)) for searches in share]
        with torch.autocast(source.device.type, enabled=False):
            _match_classes(own, points, backend)
    return source.merged(groups.table)


def _members(searches: list[Search]) -> list[Tensor]:
    """A class's samples in each domain, the base first."""
    return [searches[0].queries, *(search.candidates for search in searches)]


def _batches(groups: Groups, source: Source) -> Iterator[list[list[Search]]]:
    """Classes to match side by side: one for each rank, and more while their features and costs fit in a strip."""
    limit = source.world * strip_rows(1, source.device)
    batch, total = list[list[Search]](), 0
    starts = groups.segments[:, 0].tolist()  # The searches of one class have the same queries.
    for _, run in groupby(zip(starts, groups.searches(), strict=True), lambda pair: pair[0]):
        searches = [search for _, search in run]
        costs = min(2 * len(searches[0].queries) ** 2, SMALL)
        size = sum(map(len, _members(searches))) * source.features.shape[1] + costs
        if len(batch) >= source.world and total + size > limit:
            yield batch
            batch, total = [], 0
        batch.append(searches)
        total += size
    if batch:
        yield batch


def _directions(points: Tensor) -> Tensor:
    points = widened(points) - widened(points[:1])  # First, so that the mean's rounding does not grow with an offset.
    return unit_rows(points - points.mean(0))[0].float().contiguous()


def _match_classes(classes: list[list[Search]], points: list[list[Tensor]], backend: str) -> None:
    """Fill in each class's searches from its `points`: those of the base, and then of each search's candidates.

    The domains most like the base go first, and each is matched to the mean of its row so far. So a far domain is
    reached by way of the near ones. All classes take each turn together, and so share its wait for the device.
    """
    rows, others = [own[0].clone() for own in points], [own[1:] for own in points]
    orders = _most_alike_first(points)
    for turn in range(max(map(len, orders), default=0)):
        due = [(c, order[turn]) for c, order in enumerate(orders) if turn < len(order)]
        found = assign_each([(unit_rows(rows[c])[0], others[c][k]) for c, k in due], backend)
        for (c, k), places in zip(due, found, strict=True):
            rows[c] += others[c][k][places]
            classes[c][k].matches.copy_(classes[c][k].candidates[places])


def _most_alike_first(points: list[list[Tensor]]) -> list[list[int]]:
    """For each class, the order in which to match its domains after the base."""
    sums = [_likeness(base, candidates) for base, *others in points if len(others) > 1 for candidates in others]
    values = iter(torch.stack(sums).tolist() if sums else [])
    orders = []
    for _, *others in points:
        likeness = list(islice(values, len(others))) if len(others) > 1 else [0.0]
        orders.append(sorted(range(len(others)), key=likeness.__getitem__, reverse=True))
    return orders


def _likeness(base: Tensor, candidates: Tensor) -> Tensor:
    """The sum, over some of the base's samples, of the cosine to the most similar candidate."""
    some = base[:: -(-len(base) // LIKENESS_SAMPLES)]
    peaks = [(some @ block.T).amax(1) for block in candidates.split(strip_rows(len(some), base.device))]
    return torch.stack(peaks).amax(0).sum()
