"""Nearest-neighbour matching: its checks and the choice of back end."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from math import inf
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastdg._shared import _backends, _checks
from fastdg._shared._tensors import outside_transforms
from fastdg.matching._arrays import Array
from fastdg.matching._blocks import Fill, fill_in_blocks
from fastdg.matching._groups import Groups
from fastdg.matching._search import declined, search
from fastdg.matching._searches import Points, Searches, without_own
from fastdg.matching._source import Source

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# Neither threshold has been measured. FAISS pays a fixed cost for each search, so it needs this many pairs on average.
FAISS_PAIRS = 8192 * 8192
TRITON_COPY_SHARE = 0.25  # The most of a card's memory that Triton's float16 copy of the features should take.
MEMORY_GIB = 1.0


@outside_transforms
def match_nearest(
    features: Array,
    labels: Array,
    domains: Array,
    *,
    candidates: int | None = None,
    approximate: bool = False,
    group: "ProcessGroup | None" = None,
    backend: str = "auto",
    device: torch.device | str | None = None,
    memory_gib: float | None = None,
    on_recall: Callable[[float], object] | None = None,
    width: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """For each sample of a class's base domain, the sample of that class nearest in L2 from each other domain.

    The table is the one that float64 differences give, with the lowest index among equals.

    Args:
        candidates: give so many for each match, nearest first, as `[rows, K, candidates]`, with -1 where there are
            fewer. The base domain's column has the base sample, and then its nearest in that domain.
        approximate: search large groups on FAISS IVF indexes, where that is quicker. The share of matches that are
            the true nearest is estimated on a sample, logged by the `fastdg` logger, and passed to `on_recall`.
        group: every rank passes its share, and gets the whole table, which indexes the shares joined in rank order.
        device: where to search, if not where `features` is. They are sent there a block at a time.
        memory_gib: about what a block and its search may take. By default 1 with `group` or `device`, else no limit.
        width: the most columns. Where there are more domains, each class's are dealt into random bundles of at most
            this many, from `generator`, and each bundle has rows of its own. A column is then no one domain.

    >>> features = torch.tensor([[0.0], [5.0], [4.0], [1.0]])
    >>> match_nearest(features, torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 1, 1]))
    tensor([[0, 3],
            [1, 2]])
    """
    _backends.check_name("match_nearest", backend)
    _checks.optional_count("candidates", candidates)
    memory_gib = None if memory_gib is None else _checks.positive("memory_gib", memory_gib)
    source, k = Source(features, labels, domains, group, device), int(candidates or 1)
    source.narrow(width, generator)
    groups = Groups.of(source.labels, source.domains, within_base=k > 1)
    table = groups.table[..., None] if k == 1 else groups.table.new_full((*groups.table.shape, k), -1)
    in_blocks = group is not None or memory_gib is not None or source.device != source.features.device
    unfit = declined(k, source.device)
    if approximate:
        check_approximate(backend, source.device, unfit.get("faiss"))
    elif backend == "auto" and not unfit and _triton_is_unfit(source, in_blocks) and _suits_faiss(groups):
        backend = "faiss" if _backends.may_take_faiss("match_nearest", source.device) else "auto"
    backend = _backends.choose("match_nearest", backend, source.device, unfit)
    fill: Fill = partial(search, backend=backend)
    if approximate:
        fill = index = import_module("fastdg.matching._ivf").Approximate(backend, source.world)

    def whole(points: Points) -> Searches:
        return Searches(points, points, groups.order, groups.order, groups.segments, table)

    # The extension checks the rows that it reads, which saves a pass over them.
    unchecked = backend == "native" and not (in_blocks or approximate) and groups.reads_all()
    if not (unchecked and import_module("fastdg.matching._native").search(whole(Points(source.features, inf)), False)):
        points = source.require_finite()
        if in_blocks and len(groups.segments):
            fill_in_blocks(source, replace(groups, table=table), fill, memory_gib or MEMORY_GIB)
        else:
            fill(whole(points))
    if approximate:
        logging.getLogger("fastdg").info("approximate matching: estimated recall %.3f", recall := index.recall(source))
        if on_recall:
            on_recall(recall)
    table = source.merged(table)
    if k > 1:  # A base sample comes first, even before an earlier copy of it.
        bases = groups.table.to(table.device)
        own, others = bases[bases >= 0], table[bases >= 0]
        table[bases >= 0] = torch.cat([own[:, None], without_own(others, others, own)], 1)
    return table if candidates else table[..., 0]


def check_approximate(backend: str, device: torch.device, unfit: str | None = None) -> None:
    if backend not in ("auto", "faiss"):
        raise RuntimeError(f"match_nearest cannot use backend={backend!r}: approximate search runs on FAISS")
    if reason := unfit or _backends.why_not("faiss", device):
        raise RuntimeError(f"approximate search runs on FAISS, but {reason}")


def _triton_is_unfit(source: Source, in_blocks: bool) -> bool:
    """Whether this is a GPU on which Triton cannot run, or has no room. Otherwise it goes before FAISS, whose float32
    products use no tensor cores."""
    if source.device.type != "cuda":
        return False
    if _backends.fastest("match_nearest", source.device) != "triton":
        return True
    room = TRITON_COPY_SHARE * torch.cuda.get_device_properties(source.device).total_memory
    return not in_blocks and 2 * source.features.numel() > room


def _suits_faiss(groups: Groups) -> bool:
    pairs = int((groups.segments[:, 1] * groups.segments[:, 3]).sum())
    return pairs > FAISS_PAIRS * len(groups.segments)
