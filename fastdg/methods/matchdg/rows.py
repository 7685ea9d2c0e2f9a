"""The rows of the match table: their base samples, how good they are, and their order as the steps' data."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdg._shared._random import generator_for
from fastdg.data import DomainDataset
from fastdg.data.sampling import Steps, in_batches, shuffled
from fastdg.train import Batch, Draw

WIDEST_ROW = 16  # domains


@dataclass(frozen=True)
class MatchedDraw(Draw):
    """Plain samples, and then the samples of some rows."""

    rows: Tensor  # [B, K], -1 where a row has no sample
    strata: Tensor  # [B]

    def indices(self) -> Tensor:
        return torch.cat([self.samples, self.rows[self.rows >= 0]])

    def extras(self, data: DomainDataset) -> dict[str, Tensor]:
        """`slots` says where each entry of `rows` is in the batch. An absent entry points at its row's first."""
        present = self.rows >= 0
        ends = present.flatten().cumsum(0).view_as(present) + len(self.samples)
        starts = ends[:, -1:] - present.sum(dim=1, keepdim=True)
        return {"slots": torch.where(present, ends - 1, starts), "mask": present, "strata": self.strata}


def by_row(batch: Batch, values: Tensor) -> Tensor:
    """Per-sample `values` `[n, D]` as `[B, K, D]`, to be used with the batch's mask."""
    slots = batch.extras["slots"]
    return values.index_select(0, slots.flatten()).unflatten(0, slots.shape)


def base_columns(table: Tensor, data: DomainDataset, strata: Tensor) -> Tensor:
    """`[rows, 1]`: of a row's domains, the one with most samples of its class."""
    _, groups, sizes = (strata * len(data.domain_names) + data.domains).unique(return_inverse=True, return_counts=True)
    return (sizes[groups[table]] * (table >= 0)).argmax(dim=1, keepdim=True)


def match_measures(table: Tensor, data: DomainDataset, strata: Tensor) -> dict[str, float]:
    """`match_overlap`: the share of matches that show the same object as their row's base sample.

    The base sample is no match of its own, and a pair with an unknown object is left out. Empty if that leaves none.
    """
    if data.objects is None:
        return {}
    base, objects = base_columns(table, data, strata), data.objects[table].masked_fill(table < 0, -1)
    base_objects = objects.gather(1, base)
    judged = ((objects >= 0) & (base_objects >= 0)).scatter(1, base, False)
    return {"match_overlap": float((objects == base_objects)[judged].double().mean())} if judged.any() else {}


def epoch_of_rows(
    state: dict[str, Tensor], batch_size: int, generator: torch.Generator, least: int, count: int | None
) -> Sequence[Tensor]:
    """Each step's rows of the table in `state`: `count` of them in all, or else room for `least` entries."""
    table = _narrowed(state["table"], generator)
    if count is None:
        order = _whole_shuffles(table, batch_size, least, generator)
    else:
        shuffles = [torch.randperm(len(table), generator=generator) for _ in range(-(-count // len(table)))]
        order = in_batches(torch.cat(shuffles)[:count], batch_size)
    if (candidates := state.get("candidates")) is None:  # The first, random table has none either.
        return Steps(range(len(order)), lambda step: table[order[step]])
    # Steps are made as they are asked for, so each has a generator of its own: a resumed run skips some.
    seed = int(torch.randint(1 << 62, (), generator=generator))
    return Steps(range(len(order)), lambda step: _one_of_each(candidates[order[step]], generator_for(seed, step)))


def _narrowed(table: Tensor, generator: torch.Generator) -> Tensor:
    """At most `WIDEST_ROW` columns, holding a random choice of each row's samples. A checkpoint's may have more."""
    if table.shape[1] <= WIDEST_ROW:
        return table
    luck = torch.rand(table.shape, generator=generator).masked_fill_(table < 0, -1)
    return table.gather(1, luck.topk(WIDEST_ROW).indices)


def _one_of_each(candidates: Tensor, generator: torch.Generator) -> Tensor:
    """`[B, K]` from `[B, K, k]`, uniformly among each match's candidates. It is -1 only where a match has none."""
    counts = (candidates >= 0).sum(dim=2, keepdim=True).clamp(min=1)
    return candidates.gather(2, torch.randint(1 << 62, counts.shape, generator=generator) % counts)[..., 0]


def _whole_shuffles(table: Tensor, batch_size: int, least: int, generator: torch.Generator) -> Sequence[Tensor]:
    """Batches of row numbers, from whole shuffles of the table: one, or as many as have room for `least` entries."""
    steps = -(-len(table) // batch_size)
    rounds = max(1, -(-least // (steps * batch_size * table.shape[1])))
    shuffles = [shuffled(len(table), batch_size, generator) for _ in range(rounds)]
    return Steps(range(rounds * steps), lambda step: shuffles[step // steps][step % steps])
