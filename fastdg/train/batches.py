"""What a step trains on: first as sample indices (`Draw`), then as tensors on the device (`Batch`)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import tee
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastdg._shared._numeric import sent, widened
from fastdg._shared._pieces import in_pieces
from fastdg._shared._random import generator_for, seed_for
from fastdg._shared._ranks import Shares, SizedGroup, shared_sum
from fastdg.data import DomainDataset
from fastdg.data.loading import Pick
from fastdg.data.runtime import Runtime
from fastdg.data.transfer import map_tensors, send_together

T = TypeVar("T")
Places = Sequence[Sequence[Tensor]]  # for each rank, the places in its batch of each part
MOST_TOGETHER, GATHERED_VALUES = 64, 1 << 19  # of steps whose vectors are gathered at once


@dataclass(frozen=True)
class Draw:
    """One step's samples, as indices into the training data, on the CPU.

    A method that needs more subclasses it with further tensors. The ranks share every tensor along dimension 0.
    """

    samples: Tensor

    def indices(self) -> Tensor:
        """The samples that pass through the model, in order."""
        return self.samples

    def extras(self, data: DomainDataset) -> dict[str, Tensor]:
        """Small tensors that go to the device as `batch.extras`."""
        return {}

    def companions(self) -> Tensor | None:
        """Further samples, whose inputs are loaded as `batch.companions`."""
        return None

    def blend(self) -> tuple[Tensor, Tensor] | None:
        """`second` and `lam` as `mix_gather` takes them, to blend each input with another as it is loaded."""
        return None

    def share(self, rank: int, world: int) -> Draw:
        return replace(self, **{k: v[rank::world] for k, v in vars(self).items() if isinstance(v, Tensor)})


@dataclass(frozen=True)
class Batch:
    """This rank's part of one step's data. Its means are over all ranks, once their gradients are averaged.

    A rank with no sample must still take the step. It gets a stand-in, which passes through the model and is then
    dropped, so that a method's `losses` sees an empty batch.
    """

    x: Any
    labels: Tensor  # [n, ...], as the objective takes them; classes are positions among the model's outputs
    domains: Tensor  # [n], as positions in the data set's domain_names
    extras: dict[str, Tensor]
    companions: Any
    step: int  # from 0 at the start of the stage
    progress: float  # the share of the stage that is done once this step is
    shares: Sequence[Any]  # each rank's Draw
    counts: Sequence[int]  # each rank's number of samples
    data: DomainDataset
    runtime: Runtime
    seed: int  # of this rank's augmentation
    epoch_seed: int = 0

    @property
    def count(self) -> int:
        """Of this rank's samples: 0 with a stand-in."""
        return self.counts[self.runtime.ranks.rank]

    @property
    def group(self) -> SizedGroup | None:
        """The `group` for a loss that compares this batch's samples."""
        return self.group_of(self.counts)

    def group_of(self, sizes: Sequence[int]) -> SizedGroup | None:
        """The `group` for a loss that gets `sizes[rank]` rows from each rank."""
        group = self.runtime.ranks.group
        return None if group is None else SizedGroup(group, sizes)

    def loss(self, outputs: Tensor) -> Tensor:
        """The objective's mean loss."""
        return self._averaged(self.data.goal.total(outputs, self.labels))

    def sample_losses(self, outputs: Tensor, labels: Tensor | None = None) -> Tensor:
        """`[n]`: the objective's loss for each sample, against its own label unless others are given."""
        return self.data.goal.losses(outputs, self.labels if labels is None else labels)

    def mean(self, values: Tensor) -> Tensor:
        """A loss term: the mean of per-sample `values`. Across ranks it is exact only if it is used linearly."""
        return self._averaged(values.sum())

    def whole_mean(self, values: Tensor) -> Tensor:
        """The mean of `values` `[n, ...]` along dimension 0, the same on every rank, for any further use."""
        return shared_sum(self._of_each_sample(values).sum(0), self.group) / sum(self.counts)

    def domain_means(self, values: Tensor) -> Tensor:
        """`[k, ...]`: the mean of `values` `[n, ...]` in each of `present_domains`, the same on every rank."""
        sent = self._sorting_on_device
        ordered = self._of_each_sample(values).index_select(0, sent["order"])
        sums = torch.segment_reduce(ordered, "sum", lengths=sent["own"], unsafe=True, initial=0)
        return shared_sum(sums, self.group) / sent["whole"].view(-1, *[1] * (values.dim() - 1))

    @property
    def present_domains(self) -> Tensor:
        """`[k]`: the domains that any rank has in this step, ascending."""
        return self._sorting_on_device["present"]

    @property
    def domain_sizes(self) -> Tensor:
        """`[k]`: how many samples each of those has, over all ranks."""
        return self._sorting_on_device["whole"]

    def joined(self, values: Tensor) -> Tensor:
        """All ranks' `values` `[n, ...]` in the order of the draw, for a term that every rank then computes alike."""
        values = self._of_each_sample(values) if values.is_floating_point() else values
        if (group := self.group) is None:
            return values
        parts = Shares(values, group).parts(values.detach())
        if values.is_floating_point():  # DDP's averaging divides the factor out again.
            parts[group.rank()] = values.detach() + group.size() * (values - values.detach())
        return torch.cat(parts)[sent(self._draw_order, values.device)]

    def own(self, joined: Tensor) -> Tensor:
        """This rank's rows of values that are in the order of `joined`, such as those of `random`."""
        return joined[self.runtime.ranks.rank :: self.runtime.ranks.world]

    def split_by_domain(self, joined: Tensor) -> Sequence[Tensor]:
        """The rows of each of `present_domains`, from values that `joined` gave."""
        order = self.from_host(lambda batch: {"order": batch.joined_domains.argsort(stable=True)})["order"]
        return joined[order.to(joined.device)].split(self._read(lambda batch: batch._sorting[1].sum(0).tolist()))

    @property
    def joined_domains(self) -> Tensor:
        """On the CPU: the domains of all ranks' samples, in the order of `joined`."""
        return self.data.domains[torch.cat([share.indices() for share in self.shares])[self._draw_order]]

    @cached_property
    def _draw_order(self) -> Tensor:
        return torch.cat([torch.arange(count) for count in self.counts]).argsort(stable=True)

    @cached_property
    def generator(self) -> torch.Generator:
        """On the CPU. It depends on the seed and the step alone, so it is the same on every rank."""
        return generator_for(self.epoch_seed, "step", self.step)

    def random(self, *shape: int) -> Tensor:
        """Uniform numbers from `generator`, on the device."""
        return self.from_host(lambda batch: {"drawn": torch.rand(shape, generator=batch.generator)})["drawn"]

    def from_host(self, make: Callable[[Batch], dict[str, Tensor]]) -> dict[str, Tensor]:
        """The CPU tensors that `make` works out from a batch, on the device. A captured step gets them anew each time.

        `make` may use only the batch that it is given, and of that only what is on the host, such as `generator`.
        """
        return send_together(make(self), self.runtime.device)

    def ramp(self, of: Callable[[float], float]) -> float | Tensor:
        """`of(progress)`. In a captured step it is a 0-d tensor, so that one graph serves for all its values."""
        return of(self.progress)

    def _read(self, question: Callable[[Batch], T]) -> T:
        """What a step's course depends on. A captured step is replayed only while the answer is the same."""
        return question(self)

    def same_chance(self, key: int) -> AbstractContextManager[None]:
        """Within a step, forward passes under the same `key` get the same dropout."""
        return self.runtime.seeded(self.epoch_seed, self.step, self.runtime.ranks.rank, key)

    def through(self, model: nn.Module, function: Callable[..., T], *inputs: Any) -> T:
        """`function(*inputs)`, a forward pass of `model` on the samples, in pieces if the run has a `micro_batch`."""
        size = self.runtime.micro_batch
        result: T = function(*inputs) if size is None else in_pieces(function, model, inputs, size)
        return result

    def by_domain(self, shuffled: bool = False) -> Iterator[Batch]:
        """A batch, without extras, for each of `present_domains`: in their order, or in one from `generator`."""
        return self._parts(lambda batch: batch._places_by_domain(shuffled))

    def _places_by_domain(self, shuffled: bool) -> Places:
        present, sizes, orders = self._sorting
        places = [order.split(own) for order, own in zip(orders, sizes.tolist(), strict=True)]
        if not shuffled:
            return places
        turns = torch.randperm(len(present), generator=self.generator).tolist()
        return [[own[turn] for turn in turns] for own in places]

    def pieces(self) -> Iterator[Batch]:
        """Itself or, under a `micro_batch`, batches without extras that are small enough to pass in one piece."""
        count = -(-max(self.counts) // (self.runtime.micro_batch or max(self.counts)))
        if count == 1:
            return iter([self])
        return self._parts(lambda batch: [torch.arange(n).tensor_split(count) for n in batch.counts])

    def _parts(self, places_in: Callable[[Batch], Places]) -> Iterator[Batch]:
        rank, places = self.runtime.ranks.rank, places_in(self)
        indices, loaded = [share.indices() for share in self.shares], _loaded(self.shares, rank).indices()
        for parts in zip(*places, strict=True):
            shares = [Draw(some[part]) for some, part in zip(indices, parts, strict=True)]
            own = parts[rank] if len(parts[rank]) else torch.zeros(1, dtype=torch.int64)
            samples = loaded[own]
            sent = send_together(columns_of(self.data, samples) | {"own": own}, self.runtime.device)
            yield replace(
                self,
                x=self._inputs_of(sent["own"], samples),
                extras={},
                companions=None,
                shares=shares,
                counts=[len(part) for part in parts],
                labels=sent["labels"],
                domains=sent["domains"],
            )

    def without_stand_in(self) -> Batch:
        extras = {name: value[:0] for name, value in self.extras.items()}
        return replace(self, labels=self.labels[:0], domains=self.domains[:0], extras=extras)

    def _rows_of_x(self, places: Tensor) -> Any:
        return map_tensors(lambda x: x.index_select(0, places), self.x)

    def _inputs_of(self, places: Tensor, samples: Tensor) -> Any:
        if self.data.collate is None:
            return self._rows_of_x(places)
        (x,) = self.runtime.loader.load(self.data, [Pick(samples, seed=self.seed)])  # Only it can cut a batch.
        return x

    def _of_each_sample(self, values: Tensor) -> Tensor:
        if values.shape[:1] != (self.count,):
            raise ValueError(f"there must be a value for each of the batch's {self.count} samples, got {values.shape}")
        return widened(values)

    def _averaged(self, total: Tensor) -> Tensor:
        return total * (len(self.counts) / sum(self.counts))

    @cached_property
    def _sorting(self) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The present domains, their sizes `[ranks, k]` and each rank's order by domain, all found on the CPU."""
        domains = self.data.domains[torch.cat([share.indices() for share in self.shares])]
        present, places = domains.unique(return_inverse=True)
        parts = places.split(self.counts)
        sizes = torch.stack([part.bincount(minlength=len(present)) for part in parts])
        return present, sizes, [part.argsort(stable=True) for part in parts]

    @cached_property
    def _sorting_on_device(self) -> dict[str, Tensor]:
        return self.from_host(Batch._own_sorting)

    def _own_sorting(self) -> dict[str, Tensor]:
        rank, (present, sizes, orders) = self.runtime.ranks.rank, self._sorting
        return {"present": present, "order": orders[rank], "own": sizes[rank], "whole": sizes.sum(0)}


def load_batches(
    data: DomainDataset, draws: Sequence[Draw | Tensor], steps: range, total: int, runtime: Runtime, seed: int = 0
) -> Iterator[Batch]:
    """Load this rank's share of the draws, which are these `steps` of a stage that has `total`.

    Counts and orders are worked out on the CPU, so no step waits for a GPU.
    """
    vectors = runtime.loader.vectors_of(data) if runtime.ranks.world == 1 and len(steps) > 1 else None
    if vectors is None:
        yield from _one_by_one(data, draws, steps, total, runtime, seed)
        return
    together = max(1, min(MOST_TOGETHER, GATHERED_VALUES * len(steps) // (len(data) * vectors.shape[1])))
    for start in range(0, len(steps), together):
        some = [Draw(draw) if isinstance(draw, Tensor) else draw for draw in draws[start : start + together]]
        is_plain = all(type(draw).blend is Draw.blend and type(draw).companions is Draw.companions for draw in some)
        load = partial(_together, vectors) if is_plain else _one_by_one
        yield from load(data, some, steps[start : start + together], total, runtime, seed)


def _together(
    vectors: Tensor, data: DomainDataset, draws: Sequence[Draw], steps: range, total: int, runtime: Runtime, seed: int
) -> Iterator[Batch]:
    """Several steps' rows in one gather, since for a small model the calls cost more than the bytes."""
    indices = [draw.indices() for draw in draws]
    samples, counts = torch.cat(indices), [len(some) for some in indices]
    extras = [draw.extras(data) for draw in draws]
    columns = {f"{step} {name}": own[name] for step, own in zip(steps, extras, strict=True) for name in own}
    columns = send_together(columns | columns_of(data, samples) | {"rows": data.positions[samples]}, runtime.device)
    gathered = vectors.index_select(0, columns["rows"]), columns["labels"], columns["domains"]
    parts = zip(*(one.split(counts) for one in gathered), strict=True)
    for draw, step, count, own, (x, labels, domains) in zip(draws, steps, counts, extras, parts, strict=True):
        yield Batch(
            x=x.clone(),  # A product's rounding depends on the alignment, and a resumed run must round alike.
            labels=labels,
            domains=domains,
            extras={name: columns[f"{step} {name}"] for name in own},
            companions=None,
            step=step,
            progress=(step + 1) / total,
            shares=[draw],
            counts=[count],
            data=data,
            runtime=runtime,
            seed=seed,
            epoch_seed=seed,
        )


def _one_by_one(
    data: DomainDataset, draws: Sequence[Draw | Tensor], steps: range, total: int, runtime: Runtime, seed: int
) -> Iterator[Batch]:
    rank, world = runtime.ranks.rank, runtime.ranks.world

    def plan(draw: Draw | Tensor, step: int) -> tuple[list[Draw], list[Pick]]:
        draw = Draw(draw) if isinstance(draw, Tensor) else draw
        shares = [draw] if world == 1 else [draw.share(other, world) for other in range(world)]
        own, own_seed = _loaded(shares, rank), seed_for(seed, rank, step)
        samples, (second, lam), companions = own.indices(), own.blend() or (None, None), own.companions()
        columns = columns_of(data, samples) | {f"extra {name}": value for name, value in own.extras(data).items()}
        picks = [Pick(samples, second, lam, own_seed, columns)]
        return shares, picks if companions is None else [*picks, Pick(companions, seed=own_seed + 1)]

    ahead, behind = tee(map(plan, draws, steps))
    loaded = runtime.loader.load_with_columns(data, (pick for _, picks in ahead for pick in picks))
    for (x, columns), (shares, picks), step in zip(loaded, behind, steps, strict=True):
        yield Batch(
            x=x,
            labels=columns.pop("labels"),
            domains=columns.pop("domains"),
            extras={name.removeprefix("extra "): columns[name] for name in columns},
            companions=next(loaded)[0] if len(picks) > 1 else None,
            step=step,
            progress=(step + 1) / total,
            shares=shares,
            counts=[len(picks[0].samples)] if world == 1 else [len(share.indices()) for share in shares],
            data=data,
            runtime=runtime,
            seed=picks[0].seed or 0,
            epoch_seed=seed,
        )


def _loaded(shares: Sequence[Draw], rank: int) -> Draw:
    """The rank's share or, as a stand-in for an empty one, another's."""
    if len(shares) == 1:
        return shares[0]
    return next(share for share in (shares[rank], *shares) if len(share.indices()))


def columns_of(data: DomainDataset, samples: Tensor) -> dict[str, Any]:
    return {"labels": data.goal.targets(data.labels[samples]), "domains": data.domains[samples]}
