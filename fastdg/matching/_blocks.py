"""Searching a block of the features at a time: as many whole classes as fit, or else pieces of one search.

Every rank fetches each block, and searches its own share of the block's queries.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import accumulate, groupby

import torch
from torch import Tensor

from fastdg.matching._groups import Groups
from fastdg.matching._searches import Searches, merged
from fastdg.matching._source import Source, points_of

Fill = Callable[[Searches], None]
Segment = list[int]  # a row of Groups.segments

BYTES_PER_VALUE = 16  # A block is held as fetched, as sent between ranks, and in the back end's own form.


def block_rows(memory_gib: float, width: int) -> int:
    return max(2, int(memory_gib * 2**30) // (BYTES_PER_VALUE * width))


def fill_in_blocks(source: Source, groups: Groups, fill: Fill, memory_gib: float) -> None:
    """`groups.table` is `[rows, columns, k]`."""
    limit = block_rows(memory_gib, source.features.shape[1])
    size = limit // 2
    for segments in _whole_classes(groups.segments.tolist(), limit):
        if _rows(segments) <= limit:
            for segment, (rows, _, matches) in zip(segments, _search(source, groups, segments, fill), strict=True):
                groups.table[rows, segment[5]] = matches
            continue
        for start, height, other, count, row, column in segments:
            for q in range(0, height, size):
                own = start + q, min(size, height - q)
                pieces = ([*own, other + c, min(size, count - c), row + q, column] for c in range(0, count, size))
                found = (_search(source, groups, [piece], fill, measure=True)[0] for piece in pieces)
                rows, _, matches = reduce(lambda best, new: (new[0], *merged(best[1:], new[1:])), found)
                groups.table[rows, column] = matches


def _rows(segments: list[Segment]) -> int:
    return sum(_ranges(segments).values())


def _ranges(segments: list[Segment]) -> dict[int, int]:
    """The start and length in `order` of each group that takes part."""
    return {start: length for segment in segments for start, length in (segment[0:2], segment[2:4])}


def _whole_classes(segments: list[Segment], limit: int) -> Iterator[list[Segment]]:
    block, size = list[Segment](), 0
    for own in (list(run) for _, run in groupby(segments, lambda segment: segment[0])):
        if block and size + _rows(own) > limit:
            yield block
            block, size = [], 0
        block, size = block + own, size + _rows(own)
    yield block


def _search(
    source: Source, groups: Groups, segments: list[Segment], fill: Fill, measure: bool = False
) -> list[tuple[slice, Tensor, Tensor]]:
    """For each segment: this rank's rows of the table, how far away their matches are if asked, and those matches."""
    ranges = _ranges(segments)
    index = torch.cat([groups.order[start : start + length] for start, length in ranges.items()])
    place, points = (
        dict(zip(ranges, accumulate(ranges.values(), initial=0), strict=False)),
        points_of(source.fetch(index)),
    )

    own, rows = [], []
    for start, height, other, count, row, column in segments:
        begin, end = (height * rank // source.world for rank in (source.rank, source.rank + 1))
        own.append([place[start] + begin, end - begin, place[other], count, row + begin - segments[0][4], column])
        rows.append(slice(row + begin, row + end))
    places = index.new_full((own[-1][4] + own[-1][1], *groups.table.shape[1:]), -1)
    measures = index.new_full((*places.shape[:2], places.shape[2] * measure), torch.inf, dtype=torch.float64)
    if wanted := [segment for segment in own if segment[1]]:
        order = torch.arange(len(index), device=index.device)
        fill(Searches(points, points, order, order, index.new_tensor(wanted), places, measures if measure else None))
    matches, spots = index[places].masked_fill_(places < 0, -1), [(slice(s[4], s[4] + s[1]), s[5]) for s in own]
    return [(where, measures[spot], matches[spot]) for where, spot in zip(rows, spots, strict=True)]
