"""Features that may be spread over ranks, or kept off the device that searches them."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from fastdg._shared import _checks, _ranks
from fastdg._shared._numeric import strip_rows
from fastdg._shared._tensors import readable
from fastdg.matching._bundles import bundled, seed_from

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def ids_for(rows: Tensor, name: str, ids: Tensor) -> Tensor:
    """One int64 for each of `rows`, on their device. A matching waits for the device anyway, so a copy costs little."""
    ids = readable(name, _checks.tensor(name, ids, _checks.INTEGERS, "an integer"))
    return _checks.ids(name, ids.to(rows.device), rows)


class Source:
    """The arguments of a matching. `labels`, `domains` and indices are those of all ranks, on `device`."""

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        domains: Tensor,
        group: "ProcessGroup | None",
        device: torch.device | str | None,
    ) -> None:
        features = readable("features", _checks.floats("features", features, "ND"))
        labels = ids_for(features, "labels", labels)
        domains = ids_for(features, "domains", domains)
        _ranks.sizes_of(group, features)
        group = None if group is None else _ranks.process_group(group)
        self.features, self.group, self.rank, self.world = features, group, 0, 1
        self.device = features.device if device is None else torch.empty(0, device=device).device
        self.labels, self.domains = labels.to(self.device), domains.to(self.device)
        if group is not None:
            self.rank, self.world = group.rank(), group.size()
            _ranks.Shares(features[:0].to(self.device), group)  # It checks that the widths agree.
            self.shares = _ranks.Shares(self.labels, group)
            self.labels, self.domains = (torch.cat(self.shares.parts(ids)) for ids in (self.labels, self.domains))
            self.ends = self.labels.new_tensor(self.shares.sizes).cumsum(0)

    def require_finite(self) -> None:
        """Every rank raises, or none."""
        finite = _finite_rows(self.features)
        if self.group is not None:
            finite = torch.cat(self.shares.parts(finite.to(self.device)))
        if len(rows := (~finite).nonzero()[:, 0]):
            raise ValueError(
                f"features has NaN or infinite values in {len(rows)} rows, starting with {rows[:5].tolist()}"
            )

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


def _finite_rows(features: Tensor) -> Tensor:
    """Found without ever copying all of `features`."""
    finite = features.new_ones(len(features), dtype=torch.bool)
    if len(features) and not (features.is_contiguous() and torch.stack(features.aminmax()).isfinite().all()):
        step = strip_rows(features.shape[1], features.device)
        for block, verdicts in zip(features.split(step), finite.split(step), strict=True):
            verdicts.copy_(block.isfinite().all(1))
    return finite
