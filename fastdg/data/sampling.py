"""Ways to cut an epoch into batches of sample indices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdg.data.dataset import DomainDataset

FEWEST_PER_DOMAIN = 8  # Where all domains would get fewer samples than this, each batch takes only some domains.


def shuffled(count: int, batch_size: int, generator: torch.Generator) -> Sequence[Tensor]:
    """`range(count)` in random order."""
    return torch.randperm(count, generator=generator).split(batch_size)


def by_domain(data: DomainDataset, batch_size: int, generator: torch.Generator) -> Sequence[Tensor]:
    """Batches that take equally, and at least two samples, from each of several domains."""
    sizes, steps = data.domains.bincount(), -(-len(data) // batch_size)
    usable = (sizes >= 2).nonzero()[:, 0]
    several = min(len(usable), max(2, batch_size // FEWEST_PER_DOMAIN))
    each = max(2, batch_size // several)
    picked = usable[torch.multinomial(sizes[usable].double().expand(steps, -1), several, generator=generator)]
    # A domain's only sample cannot be compared with its fellows, but still counts in the cross-entropy.
    alone = (sizes[data.domains] == 1).nonzero()[:, 0]
    parts = [[some] for some in alone.tensor_split(steps)]
    for domain in usable:
        members, turns = (data.domains == domain).nonzero()[:, 0], (picked == domain).nonzero()[:, 0].tolist()
        for step, hand in zip(turns, _dealt(len(members), len(turns), each, generator), strict=True):
            parts[step].append(members[hand])
    return [torch.cat(some) for some in parts]


def _dealt(count: int, hands: int, size: int, generator: torch.Generator) -> list[Tensor]:
    """`hands` draws of `size` distinct indices below `count` (or of all), from a deck that is reshuffled when low."""
    size, drawn = min(size, count), list[Tensor]()
    while len(drawn) < hands:
        drawn += shuffled(count, size, generator)[: count // size]
    return drawn[:hands]
