"""Searching a block of the features at a time: as many whole classes as fit, or else pieces of one search.

Every rank fetches each block, and searches its own share of the block's queries.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate, groupby

import torch
from torch import Tensor

from fastdg.matching._groups import Groups
from fastdg.matching._settle import distances_between
from fastdg.matching._source import Source

Fill = Callable[[Tensor, Groups], None]
Segment = list[int]  # a row of Groups.segments

BYTES_PER_VALUE = 16  # A block is held as fetched, as sent between ranks, and in the back end's own form.


def block_rows(memory_gib: float, width: int) -> int:
    return max(2, int(memory_gib * 2**30) // (BYTES_PER_VALUE * width))


def fill_in_blocks(source: Source, groups: Groups, fill: Fill, memory_gib: float) -> None:
    limit = block_rows(memory_gib, source.features.shape[1])
    for segments in _whole_classes(groups.segments.tolist(), limit):
        if _rows(segments) <= limit:
            for segment, (rows, matches, _) in zip(segments, _search(source, groups, segments, fill), strict=True):
                groups.table[rows, segment[5]] = matches
        else:
            for segment in segments:
                _search_in_pieces(source, groups, segment, fill, limit // 2)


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
) -> list[tuple[slice, Tensor, Tensor | None]]:
    """For each segment: this rank's rows of the table, their matches and, if asked, how far away those are."""
    ranges = _ranges(segments)
    index = torch.cat([groups.order[start : start + length] for start, length in ranges.items()])
    place, features = dict(zip(ranges, accumulate(ranges.values(), initial=0), strict=False)), source.fetch(index)

    own, rows = [], []
    for start, height, other, count, row, column in segments:
        begin, end = (height * rank // source.world for rank in (source.rank, source.rank + 1))
        own.append([place[start] + begin, end - begin, place[other], count, row + begin - segments[0][4], column])
        rows.append(slice(row + begin, row + end))
    table = index.new_full((own[-1][4] + own[-1][1], groups.table.shape[1]), -1)
    if wanted := [segment for segment in own if segment[1]]:
        keys = torch.repeat_interleave(index.new_tensor(list(ranges.values())))
        fill(features, Groups(keys, torch.arange(len(index), device=index.device), index.new_tensor(wanted), table))

    results = []
    for where, (start, height, _, _, row, column) in zip(rows, own, strict=True):
        found = table[row : row + height, column]
        gaps = (
            distances_between(features, torch.arange(start, start + height, device=found.device), found)
            if measure
            else None
        )
        results.append((where, index[found], gaps))
    return results


def _search_in_pieces(source: Source, groups: Groups, segment: Segment, fill: Fill, size: int) -> None:
    start, height, other, count, row, column = segment
    for q in range(0, height, size):
        best: Tensor | float = torch.inf
        for c in range(0, count, size):
            piece = [start + q, min(size, height - q), other + c, min(size, count - c), row + q, column]
            ((rows, matches, gaps),) = _search(source, groups, [piece], fill, measure=True)
            assert gaps is not None
            nearer = (gaps < best) | (c == 0)  # Strictly, so that the lowest index of equals stays.
            groups.table[rows, column] = torch.where(nearer.to(matches.device), matches, groups.table[rows, column])
            best = torch.where(nearer, gaps, best)
