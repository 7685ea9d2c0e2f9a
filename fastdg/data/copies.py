"""Finding the samples that are copies of one another, or nearly so, as one patient's visits are."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset, is_sparse
from fastdg.data.decoded import file_digests
from fastdg.data.images import ImageFiles
from fastdg.data.sampling import linked
from fastdg.data.spans import size_of
from fastdg.matching import neighbours

FEWEST, CYCLE = 20, 64  # groups of near-copies; fewer than the second may be the hours of a day
MOST_COLUMNS, FEW_VALUES, KNOTS = 32, 10, 33
PROBES, DEPTH, LINKS = 400, 128, 8  # rows whose surroundings are counted; the neighbours of each; those that are joined
GAP, GROWTH = 1.5, 1.3  # Around near-copies, a radius so much wider holds at most so many times the rows.
WHOLE, CELL, PASSES = 20_000, 1500, 4  # More rows than the first are searched in cells, which are drawn several times.
SHORTEST, LONGEST = 20, 2000  # characters; shorter texts are alike by chance, and of longer ones the start is compared
SHARED, SKETCH, SKETCHED = 0.7, 64, 0.8  # Texts that share so much of their pieces have sketches seldom further apart.
MIXERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F], np.uint32)  # one for each character of a piece


def content_keys(x: Any, rows: list[int]) -> Tensor | None:
    """For each item of `x`, an id that only its exact copies among `rows` share."""
    contents: Any
    if isinstance(x, ImageFiles):
        sizes = {row: size_of(x.paths[row]) for row in rows}
        counts = Counter(sizes.values())
        alike = [row for row, size in sizes.items() if counts[size] > 1]
        contents = (sizes | dict(zip(alike, file_digests(x.files(alike)), strict=True))).values()
    elif isinstance(x, np.ndarray):
        contents = (hash(x[row].tobytes()) for row in rows)
    elif is_sparse(getattr(x, "array", None)):
        parts = (slice(*x.array.indptr[row : row + 2]) for row in rows)
        contents = (hash((x.array.indices[part].tobytes(), x.array.data[part].tobytes())) for part in parts)
    else:
        return None
    first: dict[object, int] = {}
    keys = torch.arange(len(x))
    keys[rows] = torch.tensor([first.setdefault(content, row) for row, content in zip(rows, contents, strict=True)])
    return keys


def on_one_scale(columns: Iterable[NDArray[Any]], rows: NDArray[np.int64]) -> Iterator[NDArray[np.float32]]:
    """Each column of many values, by the training `rows`. In others, a tie says nothing. Long tails become ranks."""
    for column in columns:
        some = column[rows[:: 1 + len(rows) // 2000]].astype(np.float64)
        if len(np.unique(some := some[np.isfinite(some)])) <= FEW_VALUES:
            continue
        quantiles = np.quantile(some, np.linspace(0, 1, KNOTS))
        if some.std() < 1.2 * (quantiles[3 * KNOTS // 4] - quantiles[KNOTS // 4]):
            scaled = ((column.astype(np.float64) - some.mean()) / some.std()).clip(-100, 100)
        else:
            knots, counts = np.unique(quantiles, return_counts=True)
            scaled = np.interp(column, knots, ((counts.cumsum() - counts / 2) / KNOTS - 0.5) * 12**0.5)
        yield np.nan_to_num(scaled).astype(np.float32)


def near_copies_of_vectors(train: DomainDataset, notes: list[str]) -> Tensor | None:
    """As `near_copies`, if `x` is vectors in memory."""
    if type(x := train.x) is not np.ndarray or x.ndim != 2:
        return None
    scaled = on_one_scale(x.T[:: 1 + x.shape[1] // (4 * MOST_COLUMNS)], train.positions.numpy())
    kinds = train.groups() if train.goal.has_classes else train.domains
    return near_copies([*islice(scaled, MOST_COLUMNS)], train.positions, kinds, notes)


def near_copies_of_texts(texts: list[str], rows: Tensor, notes: list[str]) -> Tensor | None:
    """As `near_copies`. Likeness among texts has no empty shell, so their sketches only propose pairs to compare."""
    is_long = torch.tensor([len(text) >= SHORTEST for text in texts])
    if len(own := rows[is_long[rows]]) < 2 * FEWEST:
        return None
    pieces = lru_cache(1 << 14)(lambda row: _pieces(texts[row]))
    points = torch.from_numpy(np.fromiter((_sketch(pieces(row)) for row in range(len(texts))), (np.float32, SKETCH)))

    def alike(asking: Tensor, most: int) -> Iterator[tuple[int, int]]:
        for queries, found in _pairs(points[asking], points[own], most, SKETCHED):
            for one, other in zip(asking[queries].tolist(), own[found].tolist(), strict=True):
                if one != other and _share_in_common(pieces(one), pieces(other)) >= SHARED:
                    yield one, other

    links = [*alike(own, LINKS)]
    first, second = torch.tensor(links, dtype=torch.int64).view(-1, 2).T
    keys = linked(first, second, len(texts))
    edited = keys[[one for one, other in links if texts[one] != texts[other]]].unique()
    if len(edited) < FEWEST or (sizes := keys[rows].bincount()).max() > len(rows) / 10:  # A template chains its texts.
        return None
    for one, other in alike(is_long.index_fill(0, rows, False).nonzero()[:, 0], 1):
        keys[one] = keys[other]
    notes.append(_note(sizes))
    return keys


def _pieces(text: str) -> NDArray[np.uint32]:
    """A hash of each distinct run of four characters, which serves for scripts without spaces too."""
    codes = np.frombuffer(f"  {text[:LONGEST].casefold()}  ".encode("utf-32-le", "replace"), np.uint32)
    return np.unique(np.convolve(codes, MIXERS, "valid"))


def _sketch(pieces: NDArray[np.uint32]) -> NDArray[np.float64]:
    """Each piece adds 1 or -1 to one of its numbers. Its length is 1."""
    added, taken = np.bincount(pieces // (2**31 // SKETCH), minlength=2 * SKETCH).reshape(2, SKETCH)
    return np.asarray((added - taken) / max(1, float(np.linalg.norm(added - taken))))


def _share_in_common(ours: NDArray[np.uint32], theirs: NDArray[np.uint32]) -> float:
    common = len(np.intersect1d(ours, theirs, assume_unique=True))
    return common / (len(ours) + len(theirs) - common)


def near_copies(scaled: list[NDArray[np.float32]], rows: Tensor, kinds: Tensor, notes: list[str]) -> Tensor | None:
    """For each row of these columns, an id that its near-copies share. None where there are hardly any.

    Only the training `rows` have a say in what is near. Any other takes the id of a training row that it is near to.
    `kinds` has their classes and domains, which are no copies however tight they are.
    """
    if len(rows) < 2 * FEWEST or len(scaled) < 2:
        return None
    points = torch.from_numpy(np.stack(scaled, 1))
    if len(distinct := rows[_distinct(points[rows])[0]]) < FEWEST:
        return None
    points = points[:, (steady := _steady_columns(points[distinct]))]
    firsts, places = _distinct(points[rows])
    if len(own := points[(distinct := rows[firsts])]) < FEWEST:
        return None
    if (radius := _radius(own)) is not None:
        groups = _groups(own, radius)
    else:  # Rows may still agree exactly in all these columns, and differ in others.
        is_precise = len(own) <= len(rows) / 2 and sum(len(one.unique()) > 0.9 * len(own) for one in own.T) >= 4
        groups = torch.arange(len(own)) if is_precise and steady.all() and _is_scattered(own) else None
    if groups is None:
        return None
    sizes = (groups := groups[places]).bincount()
    if (count := int((sizes > 1).sum())) < max(FEWEST, 1.5 * len(kinds.unique())):
        return None
    if count < CYCLE and not _is_scattered(points[rows[np.unique(groups.numpy(), return_index=True)[1]]]):
        return None
    keys = len(points) + torch.arange(len(points))
    keys[rows] = groups
    others = (keys >= len(points)).nonzero()[:, 0]
    for queries, found in _pairs(points[others], own, 1, radius or 1e-6):
        keys[others[queries]] = keys[distinct[found]]
    notes.append(_note(sizes))
    return keys


def _note(sizes: Tensor) -> str:
    rows, groups = int(sizes[sizes > 1].sum()), int((sizes > 1).sum())
    return f"{rows:,} training rows are near-copies, in {groups:,} groups; each group stays on one side of every split"


def _distinct(points: Tensor) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The first of each set of equal rows, and each row's place among those."""
    weights = torch.rand(points.shape[1], generator=generator_for("copies"))
    mixed = torch.cat([some.double().mul_(weights).sum(1) for some in points.split(WHOLE)])
    return np.unique(mixed.numpy(), return_index=True, return_inverse=True)[1:]


def _shuffled(points: Tensor) -> Tensor:
    """Each column in an order of its own, so that rows are near only by chance."""
    generator = generator_for("chance")
    return torch.stack([column[torch.randperm(len(points), generator=generator)] for column in points.T], 1)


def _is_scattered(points: Tensor) -> bool:
    """Whether the columns are not all functions of one, such as the hour."""
    return bool(_probed(points, 1)[1].median() > 0.6 * _probed(_shuffled(points), 1)[1].median())


def _probed(points: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor]:
    """Some rows, and the distances and places of their nearest others."""
    probes = torch.randperm(len(points), generator=generator_for("probes"))[:PROBES]
    distances, places = neighbours(points[probes], points, depth + 1, metric="euclidean")
    return probes, distances[:, 1:], places[:, 1:]


def _steady_columns(points: Tensor) -> Tensor:
    """Not the few in which the nearest rows differ far more than in the rest, such as the day of a visit."""
    probes, distances, places = _probed(points, 1)
    closest = distances[:, 0].argsort()[: max(FEWEST, len(probes) // 10)]
    steps = (points[probes[closest]] - points[places[closest, 0]]).abs().mean(0)
    return steps <= 3 * steps.quantile(0.75, interpolation="lower")


def _radius(points: Tensor) -> float | None:
    """The middle of an empty shell around the rows. In ordinary data, even along a curve, a wider ball holds more."""
    distances = _probed(points, min(DEPTH, len(points) // 5))[1]
    radii = distances[:, -1].quantile(0.1) * GAP ** -(1 + torch.arange(120) / 4)
    ordered = distances.flatten().sort().values
    inner, outer = (torch.searchsorted(ordered, some, right=True) for some in (radii, GAP * radii))
    growth = torch.where(inner >= max(2 * FEWEST, len(distances) / 10), (outer + 1.5 * inner.sqrt()) / inner, torch.inf)
    if growth.min() > GROWTH:
        return None
    radius = GAP * float(radii[growth <= growth.min() + 0.002].min())
    # Rounded values leave empty shells too: within a few of their steps, or also when each column is shuffled.
    gaps = [gap for column in points[:4000].T if len(gap := column.unique().diff())]
    if radius < 3 * min(gap.quantile(0.1) for gap in gaps):
        return None
    by_chance = (_probed(_shuffled(points), distances.shape[1])[1] <= radius).sum()
    return radius if by_chance < (distances <= radius).sum() / 4 else None


def _groups(points: Tensor, radius: float) -> Tensor | None:
    """None if the rows form chains, as the even steps of a series do."""
    first, second = map(torch.cat, zip(*_pairs(points, points, LINKS, radius), strict=True))
    groups = linked(first, second, len(points))
    probes, distances, _ = _probed(points, min(DEPTH, len(points) // 5))
    fellows = (groups.bincount()[groups[probes]] - 1).clamp(max=8 * DEPTH)
    return groups if fellows.sum() <= 2 * (distances <= radius).sum() else None


def _pairs(queries: Tensor, keys: Tensor, k: int, radius: float) -> Iterator[tuple[Tensor, Tensor]]:
    """The places of queries, and of up to `k` keys within `radius` of each."""
    is_small = len(queries) * len(keys) <= WHOLE**2
    for turn in range((1 if is_small else PASSES) if len(queries) else 0):
        order = torch.randperm(len(keys), generator=generator_for("cells", turn))
        centres = keys[order[: 1 if is_small else 1 + len(keys) // CELL]]
        ours, theirs = (neighbours(some, centres, 1, metric="euclidean")[1][:, 0] for some in (queries, keys))
        for cell in ours.unique():
            asking, among = (ours == cell).nonzero()[:, 0], (theirs == cell).nonzero()[:, 0]
            distances, found = neighbours(queries[asking], keys[among], min(k, len(among)), metric="euclidean")
            yield asking[:, None].expand_as(found)[distances <= radius], among[found[distances <= radius]]
