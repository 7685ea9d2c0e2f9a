"""The one problem that `match_nearest`, `neighbours` and balanced matching all pose.

For each query `q` of a segment: the k keys `c` of that segment with the least measure, `|q - c|^2 + extra[c]` in float64,
and the lowest row among equals. Rows may first be scaled, which gives the cosine.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

COSINE_FLOOR = 1e-28  # Scaling leaves parallel rows this far apart at most, so a lower measure counts as 0.

Found = tuple[Tensor, Tensor]  # `[queries, k]`: float64 measures, ascending, and their keys' rows


@dataclass(frozen=True)
class Points:
    values: Tensor
    longest: float  # No row is longer, once it is scaled.
    scales: Tensor | None = None  # float64, one for each row
    extra: Tensor | None = None  # float64, from 0 to about `longest ** 2`; it counts for keys alone

    def __len__(self) -> int:
        return len(self.values)

    def only(self, rows: Tensor) -> "Points":
        scales, extra = (None if column is None else column[rows] for column in (self.scales, self.extra))
        return replace(self, values=self.values[rows], scales=scales, extra=extra)

    def exact(self, rows: Tensor) -> Tensor:
        """These rows in a new float64 tensor."""
        values = self.values[rows].double()
        return values if self.scales is None else values.mul_(self.scales[rows][..., None])


@dataclass(frozen=True)
class Searches:
    """A row of `segments` is one search: the start and length in `query_order` of its queries, the same of its keys in
    `key_order`, where they ascend, and then its first row and its column in `places`. Two stretches of an order are
    the same or apart, and none is empty. The segments that share their queries stand together.
    """

    queries: Points
    keys: Points
    query_order: Tensor
    key_order: Tensor
    segments: Tensor
    places: Tensor  # `[rows, columns, k]`, contiguous. It gets keys' rows, and is left as it is where there are fewer.
    measures: Tensor | None = None  # The same in float64, for the measures.
    dropped_bits: int = 0  # Of each measure, rounded away so that the order of a sum does not break a tie.

    @property
    def k(self) -> int:
        return self.places.shape[2]

    @property
    def gain(self) -> float:
        """A factor that keeps scores from overflowing or vanishing."""
        return 1 / min(max(self.queries.longest, self.keys.longest, 1e-300), 1e300)

    @staticmethod
    def between(queries: Points, keys: Points, k: int, dropped_bits: int = 0) -> "Searches":
        """One search, of every query among every key."""
        order = torch.arange(max(len(queries), len(keys)), device=keys.values.device)
        segments = order.new_tensor([[0, len(queries), 0, len(keys), 0, 0]])[: min(len(queries), 1)]
        places = order.new_full((len(queries), 1, k), -1)
        measures = torch.full_like(places, torch.inf, dtype=torch.float64)
        return Searches(queries, keys, order, order, segments, places, measures, dropped_bits)
