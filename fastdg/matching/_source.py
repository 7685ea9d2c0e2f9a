"""Features that may be spread over ranks, or kept off the device that searches them."""

import math
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from fastdg._shared import _checks, _ranks
from fastdg._shared._numeric import strip_rows
from fastdg._shared._tensors import readable
from fastdg.matching._arrays import Array, as_tensor
from fastdg.matching._bundles import bundled, seed_from
from fastdg.matching._searches import Points

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def ids_for(rows: Tensor, name: str, ids: Array) -> Tensor:
    """One int64 for each of `rows`, on their device. A matching waits for the device anyway, so a copy costs little."""
    ids = readable(name, _checks.tensor(name, as_tensor(name, ids), _checks.INTEGERS, "an integer"))
    return _checks.ids(name, ids.to(rows.device), rows)


class Source:
    """The arguments of a matching. `labels`, `domains` and indices are those of all ranks, on `device`."""

    def __init__(
        self,
        features: Array,
        labels: Array,
        domains: Array,
        group: "ProcessGroup | None",
        device: torch.device | str | None,
    ) -> None:
        features = readable("features", _checks.floats("features", as_tensor("features", features), "ND"))
        labels = ids_for(features, "labels", labels)
        domains = ids_for(features, "domains", domains)
        _ranks.sizes_of(group, features)
        group = None if group is None else _ranks.process_group(group)
        self.features, self.group, self.rank, self.world = features, group, 0, 1
        self.device = features.device if device is None else torch.empty(0, device=device).device
        if self.device.type not in ("cpu", "cuda"):  # Others may have no float64.
            self.device = torch.device("cpu")
        self.labels, self.domains = labels.to(self.device), domains.to(self.device)
        if group is not None:
            self.rank, self.world = group.rank(), group.size()
            _ranks.Shares(features[:0].to(self.device), group)  # It checks that the widths agree.
            self.shares = _ranks.Shares(self.labels, group)
            self.labels, self.domains = (torch.cat(self.shares.parts(ids)) for ids in (self.labels, self.domains))
            self.ends = self.labels.new_tensor(self.shares.sizes).cumsum(0)

    def require_finite(self) -> Points:
        """This rank's features. Every rank raises, or none."""
        points, step = points_of(self.features), strip_rows(self.features.shape[1], self.features.device)
        if points.longest < math.inf and self.group is None:
            return points
        finite = self.features.new_ones(len(points), dtype=torch.bool)
        if points.longest == math.inf:
            finite = torch.cat([block.isfinite().all(1) for block in self.features.split(step)])
        if self.group is not None:
            finite = torch.cat(self.shares.parts(finite.to(self.device)))
        if len(rows := (~finite).nonzero()[:, 0]):
            raise ValueError(
                f"features has NaN or infinite values in {len(rows)} rows, starting with {rows[:5].tolist()}"
            )
        return points

    def narrow(self, width: int | None, generator: torch.Generator | None) -> None:
        """Make the labels and domains those of a table of this width. The first rank's draw holds for all."""
        seed = None if width is None else seed_from(generator)
        if seed is not None and self.group is not None:
            dist.broadcast(seed := seed.to(self.device), group=self.group, group_src=0)
        self.labels, self.domains = bundled(self.labels, self.domains, width, seed)

    def fetch(self, index: Tensor) -> Tensor:
        """These samples' features. Every rank must ask for the same ones."""
        if self.group is None:
            return self.features.index_select(0, index.to(self.features.device)).to(self.device)
        owner = torch.bucketize(index, self.ends, right=True)
        own = index[owner == self.rank] - (self.ends[self.rank] - len(self.features))
        share = self.features.index_select(0, own.to(self.features.device)).to(self.device)
        rows = share.new_empty(len(index), share.shape[1])
        for rank, part in enumerate(_ranks.Shares(share, self.group).parts(share)):
            rows[owner == rank] = part
        return rows

    def merged(self, table: Tensor) -> Tensor:
        """The table, of which each rank has filled a part, on the features' device."""
        if self.group is not None and table.numel():
            dist.all_reduce(table, dist.ReduceOp.MAX, self.group)
        return table.to(self.features.device)


def points_of(features: Tensor) -> Points:
    """With a bound on their length, which is not finite unless they all are. It never copies all of `features`."""
    step = len(features) if features.is_contiguous() else strip_rows(features.shape[1], features.device)
    ends = [end for block in features.split(step or 1) if len(block) for end in block.aminmax()]
    peak = float(torch.stack(ends).abs().max()) if ends else 0.0
    return Points(features, min(peak * features.shape[1] ** 0.5, 1e308) if math.isfinite(peak) else math.inf)
