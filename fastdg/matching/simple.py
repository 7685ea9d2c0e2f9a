"""The matchings that need no features."""

import torch
from torch import Tensor

from fastdg._shared import _checks
from fastdg._shared._tensors import outside_transforms, readable
from fastdg.matching._arrays import Array, as_tensor
from fastdg.matching._bundles import bundled, seed_from
from fastdg.matching._groups import Groups, expand
from fastdg.matching._source import ids_for


@outside_transforms
def match_random(
    labels: Array, domains: Array, *, generator: torch.Generator | None = None, width: int | None = None
) -> Tensor:
    """For each sample of a class's base domain, a random sample of that class from each other domain.

    No sample is used twice before all of its class and domain have been used. `width` is as in `match_nearest`.

    >>> match_random(torch.tensor([0, 0, 0, 1]), torch.tensor([5, 5, 9, 9]))
    tensor([[ 0,  2],
            [ 1,  2],
            [-1,  3]])
    """
    labels = readable("labels", _checks.ids("labels", as_tensor("labels", labels)))
    domains = ids_for(labels, "domains", domains)
    groups = Groups.of(*bundled(labels, domains, width, None if width is None else seed_from(generator)))
    _, heights, starts, counts, first_rows, columns = groups.segments.unbind(1)

    def shuffled_within(runs: Tensor) -> Tensor:
        device = runs.device if generator is None else generator.device
        shuffle = torch.randperm(len(runs), generator=generator, device=device).to(runs.device)
        return shuffle[runs[shuffle].argsort(stable=True)]

    # Each search deals its shuffled candidates out in turn, to its rows in a shuffled order.
    search, place = expand(counts)
    deck = groups.order[starts[search] + place][shuffled_within(search)]
    search, place = expand(heights)
    dealt = deck[(counts.cumsum(0) - counts)[search] + place % counts[search]]
    groups.table[first_rows[search] + place[shuffled_within(search)], columns[search]] = dealt
    return groups.table


@outside_transforms
def match_objects(
    objects: Array, domains: Array, *, width: int | None = None, generator: torch.Generator | None = None
) -> Tensor:
    """One row for each object id, ascending, holding its first sample in each domain. A negative id means unknown.

    `width` is as in `match_nearest`: an object that is in more domains than that gets several rows.

    >>> match_objects(torch.tensor([7, 3, 7, -1]), torch.tensor([0, 0, 1, 1]))
    tensor([[ 1, -1],
            [ 0,  2]])
    """
    objects = readable("objects", _checks.ids("objects", as_tensor("objects", objects)))
    domains, known = ids_for(objects, "domains", domains), (objects >= 0).nonzero()[:, 0]
    objects, domains = bundled(objects, domains, width, None if width is None else seed_from(generator))
    names, column = domains.unique(return_inverse=True)
    ids, row = objects[known].unique(return_inverse=True)
    table = objects.new_full((len(ids), len(names)), -1)
    table.view(-1).scatter_reduce_(0, row * len(names) + column[known], known, "amin", include_self=False)
    return table
