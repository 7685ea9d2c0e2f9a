"""Rows of the match table as a step's data."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdg.data import DomainDataset
from fastdg.data.sampling import Steps, shuffled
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


def narrowed(table: Tensor, generator: torch.Generator) -> Tensor:
    """At most `WIDEST_ROW` columns, holding a random choice of each row's samples. A checkpoint's may have more."""
    if table.shape[1] <= WIDEST_ROW:
        return table
    luck = torch.rand(table.shape, generator=generator).masked_fill_(table < 0, -1)
    return table.gather(1, luck.topk(WIDEST_ROW).indices)


def around_base(candidates: Tensor, base_columns: Tensor) -> Tensor:
    """Leave each row's base sample no alternative, so that an epoch still shows every one of them."""
    candidates[torch.arange(len(candidates)), base_columns[:, 0], 1:] = -1
    return candidates


def one_of_each(candidates: Tensor, generator: torch.Generator) -> Tensor:
    """`[B, K]` from `[B, K, k]`, uniformly among each match's candidates. It is -1 only where a match has none."""
    counts = (candidates >= 0).sum(dim=2, keepdim=True).clamp(min=1)
    return candidates.gather(2, torch.randint(1 << 62, counts.shape, generator=generator) % counts)[..., 0]


def row_order(table: Tensor, batch_size: int, least: int, generator: torch.Generator) -> Sequence[Tensor]:
    """Batches of row numbers, from whole shuffles of the table: one, or as many as have room for `least` entries."""
    steps = -(-len(table) // batch_size)
    rounds = max(1, -(-least // (steps * batch_size * table.shape[1])))
    shuffles = [shuffled(len(table), batch_size, generator) for _ in range(rounds)]
    return Steps(range(rounds * steps), lambda step: shuffles[step // steps][step % steps])


def rows_within(table: Tensor, most_rows: int, most_inputs: int) -> int:
    return min(most_rows, most_inputs // min(table.shape[1], WIDEST_ROW))
