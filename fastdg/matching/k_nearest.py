"""Exact k-nearest search: its checks, its blocks and the choice of back end."""

from collections.abc import Iterator
from functools import reduce
from itertools import starmap
from numbers import Integral
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fastdg._shared import _backends, _checks
from fastdg._shared._numeric import strip_rows
from fastdg._shared._tensors import outside_transforms, readable
from fastdg.matching._arrays import Array, as_tensor
from fastdg.matching._search import declined, search
from fastdg.matching._searches import Found, Points, Searches, merged, without_own

METRICS = ("cosine", "euclidean", "sqeuclidean")
BLOCK_VALUES = {"cpu": 1 << 25, "cuda": 1 << 27}  # in a block of queries or of keys, counting room for the results
DROPPED_BITS = 16  # Sums in another order differ in their last bits, and that must not break a tie.
LONGEST = 1e150  # The square of a distance between longer rows could overflow float64.


@outside_transforms
def neighbours(
    queries: Array, keys: Array, k: int, *, metric: str = "cosine", exclude_self: bool = False, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The `k` nearest of `keys` `[M, D]` to each of `queries` `[N, D]`: distances and indices `[N, k]`, nearest first.

    The order is the one that float64 differences give, with the lowest index first among equals. Either matrix may be
    a NumPy array or memory map, and is read a block at a time. The search and its results are on the queries' device.
    Distances are float32, or float64 if either matrix is, and have no gradient.

    Args:
        metric: `"cosine"` (1 - cos, which is 1 for a row of zeros), `"euclidean"`, or its square, `"sqeuclidean"`.
        exclude_self: key i is never a neighbour of query i. Other rows with the same values still are.

    >>> points = torch.tensor([[0.0], [5.0], [4.0], [1.0]])
    >>> distances, indices = neighbours(points, points, 2, metric="euclidean", exclude_self=True)
    >>> distances[0], indices[0]
    (tensor([1., 4.]), tensor([3, 2]))
    """
    _backends.check_name("neighbours", backend)
    _checks.one_of("metric", metric, METRICS)
    same = queries is keys
    queries = _matrix("queries", queries)
    keys = queries if same else _matrix("keys", keys)
    _check_sizes(queries, keys, k, exclude_self)
    home = queries.device if isinstance(queries, Tensor) else torch.device("cpu")
    device = home if home.type in BLOCK_VALUES else torch.device("cpu")  # Others may have no float64.
    k, cosine = int(k), metric == "cosine"
    wanted = k + bool(exclude_self)
    backend = _backends.choose("neighbours", backend, device, declined(k, device, wanted - k))

    dtype = torch.float64 if 8 in (queries.itemsize, keys.itemsize) else torch.float32
    distances = torch.empty(len(queries), k, dtype=dtype, device=home)
    indices = torch.empty_like(distances, dtype=torch.int64)
    width, most = queries.shape[1], BLOCK_VALUES[device.type]
    height = max(1, most // (width + 16 * wanted + 64))
    resident = isinstance(keys, Tensor) and keys.is_cuda and keys.device == device  # A block is then no copy.
    depth = height if len(keys) <= height else max(height, (4 if resident else 1) * most // (width + 64))
    for start in range(0, len(queries), height):
        own = _block("queries", queries, start, height, cosine, device)
        whole = same and len(own) == len(keys)
        blocks = (
            (at, own if whole else _block("keys", keys, at, depth, cosine, device)) for at in range(0, len(keys), depth)
        )
        measures, places = _among_all(own, blocks, wanted, backend)
        if exclude_self:
            selves = torch.arange(start, start + len(own), device=device)
            measures, places = without_own(measures, places, selves), without_own(places, places, selves)
        distances[start : start + height] = (
            measures / 2 if cosine else measures.sqrt() if metric == "euclidean" else measures
        )
        indices[start : start + height] = places
    return distances, indices


def _matrix(name: str, x: Array) -> Array:
    if isinstance(x, Tensor):
        return readable(name, _checks.floats(name, x, "ND"))
    if not isinstance(x, np.ndarray):
        raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(x).__name__}")
    if x.dtype.kind != "f" or x.itemsize > 8:
        raise TypeError(f"{name} must be a float16, float32 or float64 array, got {x.dtype} of shape {list(x.shape)}")
    if x.ndim != 2 or not x.shape[1]:
        raise ValueError(f"{name} must have shape [N, D] and be at least 1 wide, got {list(x.shape)}")
    return x


def _check_sizes(queries: Array, keys: Array, k: object, exclude_self: bool) -> None:
    if isinstance(k, bool) or not isinstance(k, Integral):
        raise TypeError(f"k must be an int, got {type(k).__name__}")
    if queries.shape[1] != keys.shape[1]:
        raise ValueError(f"queries and keys must be equally wide, got {list(queries.shape)} and {list(keys.shape)}")
    if exclude_self and len(queries) != len(keys):
        raise ValueError(f"exclude_self needs a key for each query, got {len(queries)} queries and {len(keys)} keys")
    most = max(0, len(keys) - bool(exclude_self))
    if not 1 <= int(k) <= most:
        raise ValueError(f"k must be from 1 to the number of {'other ' * bool(exclude_self)}keys, {most}, got {k}")


def _block(name: str, x: Array, start: int, count: int, cosine: bool, device: torch.device) -> Points:
    some = x[start : start + count]
    values = as_tensor(name, some if isinstance(some, Tensor) else np.asarray(some)).to(device)
    lengths = values.new_empty(len(values), dtype=torch.float64)
    step = strip_rows(values.shape[1], device)
    for strip, out in zip(values.split(step), lengths.split(step), strict=True):
        out.copy_(torch.linalg.vector_norm(strip.double(), dim=1))
    shortest, longest = torch.stack(lengths.aminmax()).tolist()
    if not longest < LONGEST:
        rows = (~(lengths < LONGEST)).nonzero()[:5, 0]
        what = f"rows longer than {LONGEST:g}" if values[rows].isfinite().all() else "NaN or infinite values"
        raise ValueError(f"{name} has {what}, starting with rows {(rows + start).tolist()}")
    if not cosine:
        return Points(values, longest)
    # A row of zeros lies 1 from a unit row, and 1 more makes its cosine 0.
    return Points(values, 1, torch.where(lengths == 0, 0, 1 / lengths), None if shortest else (lengths == 0).double())


def _among_all(queries: Points, blocks: Iterator[tuple[int, Points]], k: int, backend: str) -> Found:
    if queries.extra is not None:  # All keys tie for a row of zeros, so it needs no search.
        measures = queries.extra.new_full((len(queries), k), 2)
        places = torch.arange(k, device=measures.device).repeat(len(queries), 1)
        rest = (queries.extra == 0).nonzero()[:, 0]
        measures[rest], places[rest] = search_blocks(queries.only(rest), blocks, k, backend)
        return measures, places
    return search_blocks(queries, blocks, k, backend)


def search_blocks(queries: Points, blocks: Iterator[tuple[int, Points]], k: int, backend: str) -> Found:
    """The k nearest among blocks of keys, each with the index of its first."""

    def among(start: int, keys: Points) -> Found:
        search(searches := Searches.between(queries, keys, k, DROPPED_BITS), backend)
        return cast(Tensor, searches.measures)[:, 0], searches.places[:, 0] + start

    return reduce(merged, starmap(among, blocks))
