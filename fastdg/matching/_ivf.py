"""Approximate search on a FAISS IVF index: candidates are filed into cells, and a query looks in its nearest few.

How many is found anew for each search, as the fewest that reach the wanted recall on a sample of its queries.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fastdg._shared import _backends, _ranks
from fastdg._shared._numeric import strip_rows, widened
from fastdg.matching._faiss import ivf_index, most_ivf_queries, pointer, searched
from fastdg.matching._search import search
from fastdg.matching._searches import Points, Searches
from fastdg.matching._source import Source

# Of queries and of keys, by the exact back end. In a smaller search, building an index costs more than it saves.
SMALLEST, SMALLEST_BESIDE_TRITON = 10_000, 1_000_000
MOST_USELESS = 2  # After this many indexes in a row have not been quicker, no more are built.
RECALL = 0.968  # Aimed at on the sample, which leaves two standard errors above 0.95.
SAMPLE = 512  # Queries that choose the number of cells to look in; as many others then estimate the recall.
POINTS_PER_CELL, SEEDINGS, ROUNDS = 16, 8, 3  # Of k-means.
PAIR_COST = 16  # On a CPU, a pair in a cell takes about as long as this many in our exact search's tiles.
MOST_PROBES = 2048  # FAISS's limit on a GPU.


class Approximate:
    """Sends large searches to an IVF index and the others to the exact `backend`, and keeps count."""

    def __init__(self, backend: str, world: int) -> None:
        self.backend, self.world, self.missed, self.searched = backend, world, 0.0, 0
        self.useless = 0  # indexes in a row

    def __call__(self, searches: Searches) -> None:
        segments, smallest = searches.segments, SMALLEST_BESIDE_TRITON if self.backend == "triton" else SMALLEST
        exact = (segments[:, 1] < smallest // self.world) | (segments[:, 3] < smallest)
        for at in (~exact).nonzero()[:, 0].tolist():
            if self.useless < MOST_USELESS and self._fill(replace(searches, segments=segments[at : at + 1])):
                self.useless, _backends.used["match_nearest"] = 0, "faiss"
            else:
                self.useless, exact[at] = self.useless + 1, True
        search(replace(searches, segments=segments[exact]), self.backend)
        self.searched += int(segments[:, 1].sum())

    def recall(self, source: Source) -> float:
        counts = torch.tensor([self.missed, self.searched], dtype=torch.float32, device=source.device)
        missed, total = (counts if source.group is None else _ranks.summed(counts, source.group)).tolist()
        return float(1 - missed / max(total, 1))

    def _exactly(self, queries: Points, keys: Points, k: int = 1, key_order: Tensor | None = None) -> Tensor:
        one = Searches.between(queries, keys, k, key_order=key_order)
        search(replace(one, measures=None), self.backend)
        return one.places[:, 0]

    def _fill(self, one: Searches) -> bool:
        """False, with nothing filled in, if exact search is quicker."""
        ((start, height, other, count, row, column),) = one.segments.tolist()
        queries, keys = one.query_order[start : start + height], one.key_order[other : other + count]
        generator = torch.Generator().manual_seed(0)
        index = Index(one.keys, keys, self._exactly, generator)
        sample = torch.randperm(height, generator=generator)[: 2 * SAMPLE].to(keys.device)
        tried = queries[sample]
        truth = one.measured(tried, self._exactly(one.keys.only(tried), one.keys, 1, keys)[:, 0])

        def recall(rows: slice, matches: Tensor) -> float:  # A tie is as good as the first of equals.
            near = one.measured(tried[rows], matches[:, 0]) <= truth[rows]
            return float((near & (matches[:, -1] >= 0)).float().mean())

        choosing, judging = slice(0, None, 2), slice(1, None, 2)
        probes, most = 1, min(len(index.centroids) // PAIR_COST, MOST_PROBES)
        while recall(choosing, index.look_up(tried[choosing], probes, one.k)) < RECALL:
            if (probes := math.ceil(probes * 1.3)) > most:
                return False

        matches = index.look_up(queries, probes, one.k)
        lost = (matches[:, -1] < 0).nonzero()[:, 0]  # Their cells held too few.
        matches[lost] = self._exactly(one.keys.only(queries[lost]), one.keys, one.k, keys)
        one.places[row : row + height, column] = matches
        if one.measures is not None:
            measures = one.measured(queries.repeat_interleave(one.k), matches.flatten()).view_as(matches)
            one.measures[row : row + height, column] = measures.masked_fill_(matches < 0, torch.inf)
        self.missed += (1 - recall(judging, matches[sample[judging]])) * height
        return True


class Index:
    """Samples go in centred, a block at a time. On the CPU our own search finds their cells, as it is the faster."""

    def __init__(self, source: Points, candidates: Tensor, exactly: Callable[..., Tensor], generator: torch.Generator):
        features = source.values
        self.features, self.candidates, self.exactly, self.longest = features, candidates, exactly, 2 * source.longest
        self.centre = widened(features[candidates[:: -(-len(candidates) // 64)]]).mean(0)
        self.block = 2 * strip_rows(features.shape[1], features.device)
        count = min(int(3 * math.sqrt(len(candidates))), len(candidates))
        some = torch.randperm(len(candidates), generator=generator)[: count * POINTS_PER_CELL].to(features.device)
        points = self._points(candidates[some])
        self.centroids = self._seeds(points, count, generator)
        for _ in range(ROUNDS):  # The old centroid counts as a point, so an empty cell stays where it is.
            cells = self._cells(points, self.centroids)
            sums = self.centroids.index_add(0, cells, points)
            self.centroids = sums / (cells.bincount(minlength=count)[:, None] + 1)

        self.faiss = ivf_index(self.centroids)
        for points in map(self._points, candidates.split(self.block)):
            if points.is_cuda:
                self.faiss.add_c(len(points), pointer(points))
            else:
                cells = self._cells(points, self.centroids)
                self.faiss.add_core(len(points), pointer(points), None, pointer(cells))

    def _points(self, samples: Tensor) -> Tensor:
        return widened(self.features.index_select(0, samples)).sub_(self.centre).float().contiguous()

    def _seeds(self, points: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Batches of points, drawn in proportion to the fourth power of their gap to the seeds so far.

        Fewer clusters then get two seeds, which lowers the recall, or none, which makes a few cells large.
        """
        gaps, seeds = torch.ones_like(points[:, 0]), []
        for batch in torch.arange(count).chunk(SEEDINGS):
            luck = torch.empty(len(points)).exponential_(generator=generator).to(points.device)
            seeds.append(points[(gaps / luck**0.25).topk(len(batch)).indices])
            new = seeds[-1][self._cells(points, seeds[-1])].sub_(points).norm(dim=1)
            gaps = new if len(seeds) == 1 else gaps.minimum(new)
        return torch.cat(seeds)

    def _cells(self, points: Tensor, centroids: Tensor) -> Tensor:
        return self.exactly(Points(points, self.longest), Points(centroids, self.longest))[:, 0]

    def look_up(self, queries: Tensor, probes: int, k: int) -> Tensor:
        """Each query's k matches, with -1 where its cells hold fewer."""
        self.faiss.nprobe, places = probes, queries.new_empty(len(queries), k)
        order, cells = torch.arange(len(queries), device=queries.device), None
        step = self.block
        if queries.is_cuda:
            step = min(step, most_ivf_queries(probes, self.features.shape[1]))
        else:  # Queries that share cells go together, so that those cells stay in cache.
            blocks = map(self._points, queries.split(self.block))
            cells, order = torch.cat([self._cells(points, self.centroids) for points in blocks]).sort(stable=True)
        for start in range(0, len(queries), step):
            rows = order[start : start + step]
            points = self._points(queries[rows])
            if cells is not None and probes == k == 1:
                found, (squares, unused) = torch.empty_like(rows), points.new_zeros(2, len(rows))
                given = pointer(points), 1, pointer(cells[start:]), pointer(unused)
                self.faiss.search_preassigned_c(len(rows), *given, pointer(squares), pointer(found), False)
                places[rows, 0] = found
            else:
                places[rows] = searched(self.faiss, points, k)[1]
        return torch.where(places < 0, -1, self.candidates[places])
