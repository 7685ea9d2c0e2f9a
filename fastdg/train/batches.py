"""What a step trains on: first as sample indices (`Draw`), then as tensors on the device (`Batch`)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from fastdg._random import seed_for
from fastdg._ranks import SizedGroup
from fastdg.data import DomainDataset
from fastdg.data.loading import Pick
from fastdg.data.workers import Inputs
from fastdg.train.runtime import Runtime


class Mixing(NamedTuple):
    partners: Tensor  # [n], -1 for a sample that stays unmixed
    lam: Tensor  # [n], 1 for such a sample
    on_inputs: bool  # If not, the partners' inputs are loaded as they are, for the stage to mix later.


@dataclass(frozen=True)
class Draw:
    """One step's sample indices, on the CPU. A draw has rows or mixing, not both."""

    samples: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))  # [n]
    rows: Tensor = field(default_factory=lambda: torch.empty(0, 0, dtype=torch.int64))  # [B, K], -1 where absent
    mixing: Mixing | None = None

    def indices(self) -> Tensor:
        """The samples, then the rows' present entries."""
        return torch.cat([self.samples, self.rows[self.rows >= 0]]) if len(self.rows) else self.samples

    def slots(self) -> Tensor:
        """`[B, K]`: where each entry of `rows` is in `indices()`. An absent entry points at its row's first."""
        if not len(self.rows):
            return self.rows
        present = self.rows >= 0
        ends = present.flatten().cumsum(0).view_as(present) + len(self.samples)
        starts = ends[:, -1:] - present.sum(dim=1, keepdim=True)
        return torch.where(present, ends - 1, starts)

    def share(self, rank: int, world: int) -> Draw:
        own, mixing = slice(rank, None, world), self.mixing
        mixing = mixing and Mixing(mixing.partners[own], mixing.lam[own], mixing.on_inputs)
        return Draw(self.samples[own], self.rows[own], mixing)


class Partners(NamedTuple):
    labels: Tensor
    lam: Tensor
    x: Inputs | None  # None where they are already mixed into the batch's inputs


@dataclass(frozen=True)
class Batch:
    """This rank's part of one step's data, flat, as `Draw.indices` orders it.

    A rank with no sample must still take the step. It gets a stand-in, which passes through the network and which
    `real()` then drops.
    """

    x: Inputs  # [n, ...]
    labels: Tensor  # [n], as positions among the model's outputs
    domains: Tensor  # [n], as positions in the data set's domain_names
    slots: Tensor  # [B, K]
    mask: Tensor  # [B, K], False where a row has no sample
    partners: Partners | None
    step: int  # from 0 at the start of the stage
    progress: float  # the share of the stage that is done once this step is
    count: int  # n, or 0 with a stand-in
    weight: float  # of one sample, so that the ranks' sums average to the mean over all their samples
    group: SizedGroup | None  # for the losses that compare samples
    row_group: SizedGroup | None  # for those that compare rows

    def by_row(self, values: Tensor) -> Tensor:
        """Arrange per-sample `values` `[n, ...]` as matched rows `[B, K, ...]`, to be used with `mask`."""
        return values.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)

    def real(self) -> Batch:
        if self.count:
            return self
        partners = self.partners and Partners(self.partners.labels[:0], self.partners.lam[:0], None)
        return replace(self, labels=self.labels[:0], domains=self.domains[:0], partners=partners)

    def mean(self, values: Tensor) -> Tensor:
        """Of per-sample `values`, over all ranks once they are averaged."""
        return values.sum() * self.weight

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="sum") * self.weight


def load_batches(
    data: DomainDataset, draws: Sequence[Draw], steps: range, total: int, runtime: Runtime, seed: int = 0
) -> Iterator[Batch]:
    """Load this rank's share of the draws, which are these `steps` of a stage that has `total`.

    Masks and counts are worked out on the CPU, so no step waits for a GPU.
    """
    ranks = runtime.ranks
    shares = [[draw.share(rank, ranks.world) for rank in range(ranks.world)] for draw in draws]

    def pick(i: int) -> Pick:
        draw = shares[i][ranks.rank]
        index, mixing = draw.indices(), draw.mixing
        if not len(index):
            index, whole = draws[i].indices()[:1], draws[i].mixing
            mixing = whole and Mixing(whole.partners[:1], whole.lam[:1], whole.on_inputs)
        columns = {"labels": data.labels[index], "domains": data.domains[index]}
        columns |= {"slots": draw.slots(), "mask": draw.rows >= 0}
        if mixing:
            columns |= {"partner_labels": data.labels[_or_own(index, mixing)], "lam": mixing.lam}
        return _pick(index, mixing, seed_for(seed, ranks.rank, steps[i]))._replace(columns=columns)

    for i, (x, columns) in enumerate(runtime.loader.load_with_columns(data, map(pick, range(len(draws))))):
        partners = None
        if mixing := draws[i].mixing:
            x, theirs = (x, None) if mixing.on_inputs else _halves(x)
            partners = Partners(columns.pop("partner_labels"), columns.pop("lam"), theirs)
        counts = [len(share.indices()) for share in shares[i]]
        yield Batch(
            x=x,
            partners=partners,
            step=steps[i],
            progress=(steps[i] + 1) / total,
            count=counts[ranks.rank],
            weight=ranks.world / sum(counts),
            group=None if ranks.group is None else SizedGroup(ranks.group, counts),
            row_group=None
            if ranks.group is None
            else SizedGroup(ranks.group, [len(share.rows) for share in shares[i]]),
            **columns,
        )


def _or_own(samples: Tensor, mixing: Mixing) -> Tensor:
    return torch.where(mixing.partners < 0, samples, mixing.partners)


def _pick(samples: Tensor, mixing: Mixing | None, seed: int) -> Pick:
    if mixing is None:
        return Pick(samples, seed=seed)
    if mixing.on_inputs:
        return Pick(samples, mixing.partners, mixing.lam, seed)
    return Pick(torch.cat([samples, _or_own(samples, mixing)]), seed=seed)


def _halves(x: Inputs) -> tuple[Inputs, Inputs]:
    return tree_map(lambda both: both.chunk(2)[0].clone(), x), tree_map(lambda both: both.chunk(2)[1], x)
