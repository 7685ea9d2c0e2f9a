"""Samples grouped by class and domain, and the layout of the match table that follows from the groups."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Groups:
    """A table, and the searches that complete it.

    `order` lists the samples by class, then domain, then index. `segments` are as
    in `Searches`, with `order` for both of its orders.
    """

    order: Tensor
    segments: Tensor
    table: Tensor

    @staticmethod
    def of(labels: Tensor, domains: Tensor, within_base: bool = False) -> "Groups":
        """The match table's searches, with its base samples filled in. The base domain is searched if asked."""
        (classes, label), (names, domain) = _dense(labels), _dense(domains)
        keys = torch.add(domain, label, alpha=names)
        # A radix sort takes a pass for each byte.
        keys, order = (keys.short() if classes * names < 1 << 15 else keys).sort(stable=True)
        if not len(labels):
            return Groups(order, labels.new_empty(0, 6), labels.new_empty(0, 0))
        counts = keys.bincount(minlength=classes * names)
        starts = (counts.cumsum(0) - counts).view(classes, names)
        counts = counts.view_as(starts)

        base = counts.argmax(1, keepdim=True)  # The first of equals, so the lowest domain.
        base_start, height = starts.gather(1, base)[:, 0], counts.gather(1, base)[:, 0]
        first_row = height.cumsum(0) - height
        rows = torch.repeat_interleave(height)
        anchors = order[torch.arange(len(rows), device=rows.device) + (base_start - first_row)[rows]]
        table = labels.new_full((len(anchors), names), -1).scatter_(1, base[rows], anchors[:, None])
        c, k = (counts if within_base else counts.scatter(1, base, 0)).nonzero(as_tuple=True)
        segments = torch.stack([base_start[c], height[c], starts[c, k], counts[c, k], first_row[c], k], 1)
        return Groups(order, segments, table)

    def reads_all(self) -> bool:
        """Whether every sample is in a search, as it is unless its class is in one domain alone."""
        searched = dict(self.segments[:, :4].reshape(-1, 2).tolist())
        return 0 < sum(searched.values()) == len(self.order)


def _dense(values: Tensor) -> tuple[int, Tensor]:
    """How many distinct values there are, and each one's rank among them. Small ones are counted, not sorted."""
    low, high = map(int, values.aminmax()) if len(values) else (-1, -1)
    if low < 0 or high > len(values):
        distinct, ranks = values.unique(return_inverse=True)
        return len(distinct), ranks
    present = values.bincount() > 0
    count = int(present.sum())
    return count, values if count == len(present) else (present.cumsum(0) - 1)[values]


def expand(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these lengths laid end to end: each position's run, and its place within the run."""
    run = torch.repeat_interleave(lengths)
    return run, torch.arange(len(run), device=run.device) - (lengths.cumsum(0) - lengths)[run]
