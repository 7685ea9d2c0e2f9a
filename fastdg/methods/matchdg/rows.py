"""Rows of the match table as a step's data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastdg.data import DomainDataset
from fastdg.train import Batch, Draw

WIDEST_ROW = 16  # A row of a wider table gives a step this many of its samples, drawn afresh in each epoch.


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
    """At most `WIDEST_ROW` columns, holding a random choice of each row's samples."""
    if table.shape[1] <= WIDEST_ROW:
        return table
    luck = torch.rand(table.shape, generator=generator).masked_fill_(table < 0, -1)
    return table.gather(1, luck.topk(WIDEST_ROW).indices)


def rows_within(table: Tensor, most_rows: int, most_inputs: int) -> int:
    return min(most_rows, most_inputs // min(table.shape[1], WIDEST_ROW))
