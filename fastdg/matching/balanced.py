"""Matching under the constraint that candidates are used about equally."""

import sys
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import accumulate, chain, groupby, islice, pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastdg._shared import _backends, _checks
from fastdg._shared._numeric import sent, strip_rows, unit_rows, widened
from fastdg._shared._tensors import outside_transforms
from fastdg.matching._arrays import Array
from fastdg.matching._assign import SMALL, assign_each, is_small
from fastdg.matching._blocks import block_rows
from fastdg.matching._groups import Groups, expand
from fastdg.matching._prices import LazyPoints, assign_large
from fastdg.matching._source import Source

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

LIKENESS_SAMPLES = 1024
BATCH_VALUES = {"cpu": 1 << 24, "cuda": 1 << 26}  # of features and cosines, in the classes that are matched together
EDGE_VALUES = 128  # A sample's edges take as much memory as so many of its features.

Class = list[list[int]]  # Its rows of `Groups.segments`.
Take = Callable[[Tensor | slice], Tensor]  # The rows at these places of a batch.


@outside_transforms
def match_balanced(
    features: Array,
    labels: Array,
    domains: Array,
    *,
    group: "ProcessGroup | None" = None,
    backend: str = "auto",
    device: torch.device | str | None = None,
    memory_gib: float | None = None,
    width: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The table of `match_nearest`, with each class centred in each domain, by cosine, and with no sample left out.

    Within a class and domain, no sample is used more than once more than another. The keywords are as in
    `match_nearest`. Beyond `memory_gib`, one search at a time keeps about 1 kB on the host for each of its rows.

    >>> features = torch.tensor([[0.0], [5.0], [14.0], [11.0]])  # The nearest to both of the first two is the last.
    >>> match_balanced(features, torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 1, 1]))
    tensor([[0, 3],
            [1, 2]])
    """
    _backends.check_name("match_balanced", backend)
    source = Source(features, labels, domains, group, device)
    source.require_finite()
    source.narrow(width, generator)
    most = sys.maxsize
    if memory_gib is not None:
        most = block_rows(_checks.positive("memory_gib", memory_gib), source.features.shape[1])
    backend = _backends.choose("match_balanced", backend, source.device)
    groups = Groups.of(*torch.stack([source.labels, source.domains]).cpu())  # On a GPU, each size would be a wait.
    table = sent(groups.table, source.device)
    with torch.autocast(source.device.type, enabled=False):
        for shares, fits in _batches(groups, source, most):
            # All ranks help to fetch each share. One matches it or, if it comes a block at a time, they all do.
            batches = (_Batch(source, groups.order, share, most, fits) for share in shares)
            for batch in [batch for rank, batch in enumerate(batches) if rank == source.rank or not fits]:
                batch.match(table, backend)
    return source.merged(table)


def _batches(groups: Groups, source: Source, most: int) -> Iterator[tuple[list[list[Class]], bool]]:
    """Classes to match side by side, dealt out to the ranks, and whether they fit in `most` rows."""
    width, batch, total = source.features.shape[1], list[Class](), 0
    limit = source.world * min(BATCH_VALUES.get(source.device.type, 1 << 24), most * width)
    classes = [list(run) for _, run in groupby(groups.segments.tolist(), lambda segment: segment[0])]
    for own in sorted(classes, key=len, reverse=True):  # So the classes that have a further turn come first.
        if (rows := own[0][1] + sum(segment[3] for segment in own)) > most:
            yield [[own]], False
            continue
        size = rows * width + min(2 * own[0][1] ** 2, SMALL)
        if len(batch) >= source.world and total + size > limit:
            yield [batch[rank :: source.world] for rank in range(source.world)], True
            batch, total = [], 0
        batch.append(own)
        total += size
    yield [batch[rank :: source.world] for rank in range(min(source.world, len(batch)))], True


class _Batch:
    """Groups laid end to end: each class's base, and then the others. What does not fit is made anew at each use."""

    def __init__(self, source: Source, order: Tensor, classes: list[Class], most: int, fits: bool) -> None:
        layout = [[*own[0][:2], *own[0][4:]] for own in classes] + [segment[2:] for own in classes for segment in own]
        starts, sizes, first_rows, columns = order.new_tensor(layout).T
        owner, place = expand(sizes)
        ids = torch.stack([order[starts[owner] + place], owner, first_rows[owner] + place, columns[owner]])
        samples, self.owner, self.rows, self.columns = sent(ids, source.device)
        spans = (range(*ends) for ends in pairwise(accumulate(sizes.tolist(), initial=0)))
        self.bases, self.others = list(islice(spans, len(classes))), [list(islice(spans, len(own))) for own in classes]
        width, self.samples, self.fits = source.features.shape[1], samples, fits
        self.block, self.strip = len(owner) if fits else most // 2, min(strip_rows(width, source.device), most // 2)
        self.home = source.device if len(owner) * (width + EDGE_VALUES) <= most * width else "cpu"  # of the edges
        # At a quarter of their size, no difference of features overflows.
        self.features = self._kept(lambda at: widened(source.fetch(samples[at].contiguous())).div_(4), len(owner))

    def match(self, table: Tensor, backend: str) -> None:
        """The domains most like the base go first, and each is matched to the mean of its row so far. So a far domain
        is reached by way of the near ones. All classes take each turn together, and so share its wait for the device.
        """
        points = self._directions()
        del self.features
        orders, terms = self._most_alike_first(points), [points]
        for turn in range(len(orders[0])):
            due = [(base, order[turn]) for base, order in zip(self.bases, orders, strict=True) if turn < len(order)]
            count = due[-1][0].stop
            total = self._kept(_sum_of(terms), count)
            chosen = self._assign(self._kept(_unit(total), count), points, due, backend)
            table[self.rows[:count], self.columns[chosen]] = self.samples[chosen]
            terms = [*([total] if self.fits else terms), _chosen(points, chosen)]

    def _kept(self, take: Take, count: int) -> Take:
        return torch.cat(list(_pieces(take, range(count), self.strip))).__getitem__ if self.fits else take

    def _directions(self) -> Take:
        features, centres = self.features, []
        for span in (*self.bases, *(span for spans in self.others for span in spans)):
            first = features(slice(span.start, span.start + 1))  # So that an offset does not round the mean.
            means = [(some - first).div_(len(span)).sum(0) for some in _pieces(features, span, self.block)]
            centres += [first[0], sum(means[1:], means[0])]
        firsts, mean = torch.stack(centres[::2]), torch.stack(centres[1::2])
        centred = _unit(lambda at: (features(at) - firsts[self.owner[at]]).sub_(mean[self.owner[at]]))
        return self._kept(centred, len(self.owner))

    def _most_alike_first(self, points: Take) -> list[list[range]]:
        """By the sum, over some of the base's samples, of the cosine to the most similar candidate."""
        sums = []
        for base, spans in zip(self.bases, self.others, strict=True):
            if len(spans) > 1:  # The other classes come last.
                some = points(slice(base.start, base.stop, -(-len(base) // min(self.block, LIKENESS_SAMPLES))))
                step = min(self.block, strip_rows(len(some), some.device))
                peaks = ([(some @ c.T).amax(1) for c in _pieces(points, span, step)] for span in spans)
                sums.append(torch.stack([reduce(torch.maximum, own) for own in peaks]).sum(1))
        likeness = dict(zip(chain(*self.others), torch.cat(sums).tolist() if sums else [], strict=False))
        return [sorted(spans, key=lambda span: -likeness.get(span, 0)) for spans in self.others]

    def _assign(self, rows: Take, points: Take, due: list[tuple[range, range]], backend: str) -> Tensor:
        """The place in the batch of each row's match."""

        def lazy(take: Take, span: range) -> LazyPoints:
            places = torch.arange(span.start, span.stop, device=self.home)
            return LazyPoints(places, lambda at: take(sent(at, self.owner.device)), self.block)

        small = [pair for pair in due if self.fits and is_small(*map(len, pair))]
        cosines = [points(slice(span.start, span.stop)) @ rows(slice(base.start, base.stop)).T for base, span in small]
        found = dict(zip(small, assign_each(cosines), strict=True))
        for base, span in due:
            if (base, span) not in found:
                found[base, span] = assign_large(lazy(rows, base), lazy(points, span), backend).cpu()
        return sent(torch.cat([found[base, span] + span.start for base, span in due]), self.owner.device)


def _pieces(take: Take, span: range, step: int) -> Iterator[Tensor]:
    return (take(slice(at, min(at + step, span.stop))) for at in span[::step])


def _unit(take: Take) -> Take:
    return lambda at: unit_rows(take(at))[0].float()


def _chosen(take: Take, places: Tensor) -> Take:
    return lambda at: take(places[at])


def _sum_of(terms: list[Take]) -> Take:
    return lambda at: reduce(torch.add, (term(at) for term in terms))
