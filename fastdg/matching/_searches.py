"""The one problem that `match_nearest`, `neighbours` and balanced matching all pose.

For each query `q` of a segment: the k keys `c` of that segment with the least measure, `|q - c|^2 + extra[c]` in
float64, and the lowest row among equals. Rows may first be scaled, which gives the cosine.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastdg._shared._numeric import sent, strip_rows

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
        """A power of two that keeps scores from overflowing or vanishing."""
        return math.ldexp(1, -math.frexp(min(max(self.queries.longest, self.keys.longest, 1e-300), 1e308))[1])

    @property
    def width(self) -> int:
        return self.keys.values.shape[1]

    def centres(self, segments: Tensor) -> Tensor:
        """For each segment a point near its keys, times the gain. A few keys are enough to keep errors small."""
        samples = max(1, min(64, len(self.key_order) // (16 * len(self.segments))))
        picks = segments[:, 2:3] + torch.arange(samples, device=segments.device) * segments[:, 3:4] // samples
        return self.keys.exact(self.key_order[picks]).mul_(self.gain).mean(1)

    def measured(self, queries: Tensor, keys: Tensor, on_triton: bool = False) -> Tensor:
        """The measures of these pairs of rows. Equal rows get equal ones, which a plain sum on a GPU would not give."""
        if on_triton:
            from fastdg.kernels.search import squared_distances

            own, other = self.queries, self.keys
            measures = squared_distances(own.values, own.scales, queries, other.values, other.scales, keys)
        else:
            measures, step = torch.empty_like(keys, dtype=torch.float64), strip_rows(4 * self.width, keys.device)
            for q, c, out in zip(queries.split(step), keys.split(step), measures.split(step), strict=True):
                pairs = self.queries.exact(q[:, None]), self.keys.exact(c[:, None])
                out.copy_(torch.cdist(*pairs, compute_mode="donot_use_mm_for_euclid_dist").flatten().square())
        if self.keys.extra is not None:
            measures += self.keys.extra[keys]
        if self.keys.scales is not None:
            measures.masked_fill_(measures < COSINE_FLOOR, 0)
        if self.dropped_bits:
            measures.view(torch.int64).add_(1 << self.dropped_bits - 1).bitwise_and_(-1 << self.dropped_bits)
        return measures

    @staticmethod
    def between(
        queries: Points, keys: Points, k: int, dropped_bits: int = 0, key_order: Tensor | None = None
    ) -> "Searches":
        """One search, of every query among every key or those of `key_order`."""
        order = torch.arange(len(queries), device=keys.values.device)
        if key_order is None:
            key_order = order if keys is queries else torch.arange(len(keys), device=order.device)
        segments = sent(torch.tensor([[0, len(order), 0, len(key_order), 0, 0]], device="cpu"), order.device)[
            : len(order)
        ]
        places = order.new_full((len(queries), 1, k), -1)
        measures = torch.full_like(places, torch.inf, dtype=torch.float64)
        return Searches(queries, keys, order, key_order, segments, places, measures, dropped_bits)


class Shortlists(NamedTuple):
    """A score is `q . c - (|c|^2 + extra) / 2`, of points that were multiplied by `gain`, centred and rounded."""

    scores: Tensor  # `[queries, length]`, each of another key
    starts: Tensor  # The same shape. A score is no lower than those of the stretch of `keys` that it stands for,
    counts: Tensor  # which starts there and is this long,
    dropped: Tensor  # and no key outside all stretches scores more than this.
    keys: Tensor  # Rows.
    squares: Tensor  # Each query's squared length,
    radius: Tensor  # and the length of its segment's longest key.
    gain: float
    rounding: float | Tensor  # No point moved by more than this share of its length plus `floor`.
    floor: float
    product_error: float  # Relative to `|c| (|q| + |c| / 2)`.
    most_pairs: float = math.inf  # For one query. Beyond that, another search is quicker than measuring them.


Shortlister = tuple[int, Callable[[Tensor, Tensor], Shortlists]]  # A length, and lists from queries' rows and segments.


def merged(earlier: Found, later: Found) -> Found:
    """The nearest of two results. Among equals the earlier stays first."""
    measures, order = torch.cat([earlier[0], later[0]], 1).sort(dim=1, stable=True)
    k = earlier[0].shape[1]
    return measures[:, :k], torch.cat([earlier[1], later[1]], 1).gather(1, order[:, :k])


def without_own(values: Tensor, places: Tensor, own: Tensor) -> Tensor:
    """Each row of `values` less that at its `own` place or, if earlier equals have crowded that out, less its last."""
    return values[:, 1:].where((places == own[:, None]).cumsum(1)[:, :-1] > 0, values[:, :-1])
