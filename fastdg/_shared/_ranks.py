"""The collectives behind `group=`."""

from collections.abc import Sequence
from operator import index
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from fastdg._shared._numeric import sent

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class SizedGroup:
    """A process group, and how many rows each of its ranks holds. Every rank must give the same `sizes`.

    A loss that is given one does not ask the ranks for their shapes, and so does not wait for the device.
    """

    def __init__(self, group: "ProcessGroup", sizes: Sequence[int]) -> None:
        self.group, self.sizes = process_group(group), [index(size) for size in sizes]
        if len(self.sizes) != self.size() or min(self.sizes) < 0:
            raise ValueError(f"sizes must hold a number of rows for each of {self.size()} ranks, got {self.sizes}")

    def rank(self) -> int:
        return self.group.rank()

    def size(self) -> int:
        return self.group.size()


Group: TypeAlias = "ProcessGroup | SizedGroup"


def process_group(group: Group) -> "ProcessGroup":
    if isinstance(group, SizedGroup):
        return group.group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed process group, got {type(group).__name__}")
    return group


def name_of(group: "Group | None") -> str | None:
    """A group as a registered op can take it."""
    return None if group is None else process_group(group).group_name


def sizes_of(group: "Group | None", share: Tensor) -> list[int] | None:
    """Each rank's number of rows, if `group` knows them. `share` holds this rank's."""
    if not isinstance(group, SizedGroup):
        return None
    if group.sizes[group.rank()] != share.shape[0]:
        raise ValueError(f"group has the sizes {group.sizes}, but rank {group.rank()} was given {share.shape[0]} rows")
    return group.sizes


def named(name: Any) -> "ProcessGroup":
    return dist.distributed_c10d._resolve_process_group(name)


class Shares:
    """How many rows each rank holds, and the joining of tensors that have as many.

    Unless `sizes` or a `SizedGroup` says how many, the ranks exchange their shapes, which waits for the device once.
    """

    def __init__(self, share: Tensor, group: Group, sizes: list[int] | None = None) -> None:
        self.group, self.rank, self.world = process_group(group), group.rank(), group.size()
        self.sizes = sizes or sizes_of(group, share) or self._exchange_sizes(share)

    @property
    def start(self) -> int:
        """Of this rank's rows among all."""
        return sum(self.sizes[: self.rank])

    def _exchange_sizes(self, share: Tensor) -> list[int]:
        shape = sent(torch.tensor(share.shape, device="cpu"), share.device)
        shapes = torch.stack(self._gather(shape)).tolist()
        if any(shape[1:] != shapes[0][1:] for shape in shapes):
            raise ValueError(f"the ranks' batches may differ only in length, got shapes {shapes}")
        return [shape[0] for shape in shapes]

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.world)]
        dist.all_gather(parts, x, group=self.group)
        return parts

    def parts(self, share: Tensor) -> list[Tensor]:
        """Every rank's share, in rank order."""
        padded = share.new_zeros(max(*self.sizes, 1), *share.shape[1:])
        padded[: len(share)] = share
        return [part[:size] for part, size in zip(self._gather(padded), self.sizes, strict=True)]

    def in_order(self, share: Tensor) -> Tensor:
        """The shares joined, in rank order."""
        return torch.cat(self.parts(share))

    def own_first(self, share: Tensor) -> Tensor:
        """The shares joined, starting with this rank's."""
        parts = self.parts(share)
        return torch.cat(parts[self.rank :] + parts[: self.rank])


def summed(x: Tensor, group: Group) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=process_group(group))
    return x


def shared_sum(x: Tensor, group: "Group | None") -> Tensor:
    """The sum of `x` over the ranks, for a loss that all of them go on to compute alike.

    Its derivative in `x` is the number of ranks, which DDP's averaging divides out again.
    """
    if group is None:
        return x
    return summed(x.detach(), group) + group.size() * (x - x.detach())
