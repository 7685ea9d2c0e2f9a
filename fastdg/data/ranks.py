"""The processes that train together. Alone, every method here does the plain thing."""

from __future__ import annotations

import atexit
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastdg._shared import _ranks

T = TypeVar("T")


def launched() -> bool:
    """Whether this process is one of several, by torchrun's variables or a group that is already there."""
    if not dist.is_available():
        return False
    if dist.is_initialized():
        return dist.get_world_size() > 1
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


class _Closer:
    """Closes a group that was started here, at exit and only after work that went well. After a failure, closing
    could wait for ranks that are waiting for this one."""

    ours = healthy = False

    @classmethod
    def close(cls) -> None:
        if cls.ours and cls.healthy and dist.is_initialized():
            dist.destroy_process_group()


atexit.register(_Closer.close)


def _start_group(device: torch.device) -> None:
    """NCCL refuses two ranks on one GPU, and gloo does not. A scheduler may call each rank's own GPU `cuda:0`, so
    the ranks compare the cards themselves."""
    if device.type != "cuda":
        dist.init_process_group("gloo")
        return
    store, rank, world = next(dist.rendezvous("env://"))
    cards = dist.PrefixStore("fastdg/cards", store)
    cards.set(str(rank), str(torch.cuda.get_device_properties(device).uuid))
    count = len({cards.get(str(other)) for other in range(world)})
    if count < world and rank == 0:
        logging.getLogger("fastdg").warning(
            "fastdg: %d processes share %d GPU(s), which is slow; start one process for each GPU", world, count
        )
    backend = "nccl" if count == world else "gloo"
    dist.init_process_group(backend, store=dist.PrefixStore("default_pg", store), rank=rank, world_size=world)


@dataclass(frozen=True)
class Ranks:
    group: dist.ProcessGroup | None = None
    rank: int = 0
    world: int = 1

    @staticmethod
    def of(group: dist.ProcessGroup | None) -> Ranks:
        return Ranks() if _ranks.name_of(group) is None or group is None else Ranks(group, group.rank(), group.size())

    @staticmethod
    def join(device: torch.device) -> Ranks:
        """All the processes of the job. Their group is started, on NCCL or gloo, if the caller has not done so."""
        _Closer.healthy = False
        if not launched():
            return Ranks()
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Collectives on objects go through the current device.
        if not dist.is_initialized():
            _start_group(device)
            _Closer.ours = True
        return Ranks.of(dist.group.WORLD)

    @staticmethod
    def finished() -> None:
        """Every rank has come through."""
        _Closer.healthy = True

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or its error if that is about files or values."""
        if self.group is None:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (OSError, ValueError, FloatingPointError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world
        if self.group is not None:
            dist.all_gather_object(values, value, self.group)
        return values

    def span(self, count: int) -> slice:
        """This rank's run of `range(count)`."""
        return slice(count * self.rank // self.world, count * (self.rank + 1) // self.world)

    def share(self, count: int) -> Tensor:
        """Its `span`, as indices."""
        span = self.span(count)
        return torch.arange(span.start, span.stop)

    def joined(self, share: Tensor) -> Tensor:
        return share if self.group is None else torch.cat(_ranks.Shares(share, self.group).parts(share))

    def mean(self, x: Tensor) -> Tensor:
        return x if self.group is None else _ranks.summed(x, self.group) / self.world

    def copy_first(self, module: nn.Module, buffers_only: bool = False) -> None:
        """Give every rank the first one's weights."""
        if self.group is None:
            return
        for tensor in chain(() if buffers_only else module.parameters(), module.buffers()):
            dist.broadcast(dense := tensor.detach().contiguous(), group=self.group, group_src=0)
            tensor.detach().copy_(dense)
