"""The extension's search, called directly, against plain differences in float64."""

import math
from dataclasses import replace

import pytest
import torch

pytest.importorskip("fastdg._C")

from fastdg.matching._native import search
from fastdg.matching._searches import COSINE_FLOOR, Points, Searches


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def points(values, scales=None, extra=None):
    longest = 1.0 if scales is not None else float(values.abs().max()) * values.shape[1] ** 0.5
    return Points(values, longest, scales, extra)


def segmented(x, k, measures=True, dropped_bits=0):
    """Two groups of queries, each against several groups of keys: its own, a long one and one of two rows."""
    sizes = [70, 33, len(x) - 105, 2]
    order = torch.cat([part.sort().values for part in torch.randperm(len(x)).split(sizes)])
    starts = [0, 70, 103, len(x) - 2]
    pairs = [(0, 0), (0, 2), (0, 3), (1, 2), (1, 0)]
    segments = torch.tensor([[starts[q], sizes[q], starts[c], sizes[c], starts[q], c] for q, c in pairs])
    places = torch.full((103, 4, k), -1)
    found = torch.full(places.shape, torch.inf, dtype=torch.float64) if measures else None
    return Searches(x, x, order, order, segments, places, found, dropped_bits)


def check(s, checked=True):
    places, measures = s.places.clone(), torch.full(s.places.shape, torch.inf, dtype=torch.float64)
    for query_start, count, key_start, total, row, column in s.segments.tolist():
        keys = s.key_order[key_start : key_start + total]
        q, c = s.queries.exact(s.query_order[query_start : query_start + count]), s.keys.exact(keys)
        exact = (q[:, None] - c).square_().sum(2) + (0 if s.keys.extra is None else s.keys.extra[keys])
        if s.keys.scales is not None:
            exact[exact < COSINE_FLOOR] = 0
        exact.view(torch.int64).add_((1 << s.dropped_bits) // 2).bitwise_and_(-1 << s.dropped_bits)
        best, at = (part[:, : s.k] for part in exact.sort(dim=1, stable=True))
        places[row : row + count, column, :total], measures[row : row + count, column, :total] = keys[at], best
    assert search(s, checked)
    assert torch.equal(s.places, places)
    if s.measures is not None:
        torch.testing.assert_close(s.measures, measures, rtol=1e-10, atol=0)


def features(kind, n=520, d=19):
    x = torch.randn(n, d)
    if kind == "ties":
        return torch.randint(2, (n, 6)).float()
    if kind == "clusters":  # Far tighter than int16 resolves.
        return torch.randn(3, d)[torch.randint(3, (n,))] + 1e-5 * x
    if kind == "equal":
        return x[:1].repeat(n, 1)
    return x * torch.randn(n, 1).mul(3).exp() if kind == "lengths" else x


@pytest.mark.parametrize("k", [1, 5, 150])
@pytest.mark.parametrize("kind", ["normal", "ties", "clusters", "equal", "lengths"])
def test_segments_one_search_and_mirrored_tiles(vector_width, threads, kind, k):
    x = points(features(kind))
    check(segmented(x, k, measures=False))
    check(Searches.between(x.only(torch.arange(300, 400)), x, k, 16))
    check(Searches.between(x, x, k, 16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_dtypes_and_strides(dtype):
    check(segmented(points(torch.randn(37, 800).to(dtype).T[::2]), 3, dropped_bits=16))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, scale) for scale in (1e-41, 1e-25, 1e25, 1e37)]
    + [(torch.float64, scale) for scale in (1e-200, 1e-140, 1e140, 1e200)],
)
def test_huge_and_tiny_rows(dtype, scale):
    check(segmented(points(features("normal").to(dtype) * scale), 2))


@pytest.mark.parametrize("shift", [1e3, 1e9])
def test_queries_far_from_keys(shift):
    x = features("normal").double() + shift
    check(Searches.between(points(-x[:40]), points(x), 3, 16))


@pytest.mark.parametrize("kind", ["normal", "ties", "parallel"])
def test_scales_and_extra(kind):
    x = (torch.rand(400, 1) * torch.tensor([1.0, 2.0]) if kind == "parallel" else features(kind) + 1).double()
    scaled, with_extra = points(x, scales=1 / x.norm(dim=1)), points(x, extra=torch.randint(4, (len(x),)).double())
    for both in (scaled, with_extra):
        check(segmented(both, 4, dropped_bits=16))
        check(Searches.between(both, both, 4, 16))


def test_equally_long_rows_are_not_taken_for_copies():
    x = torch.cat([torch.eye(8), -torch.eye(8)])  # Their centre is 0, so all have one score.
    check(Searches.between(points(x.flip(0)), points(x), 1))


def test_no_queries():
    x = points(features("normal"))
    assert search(Searches.between(x.only(torch.arange(0)), x, 2))


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("row", [0, 301])
def test_unchecked_rows(threads, bad, row):
    x = Points(features("normal"), math.inf)
    check(segmented(x, 1, measures=False), checked=False)
    x.values[row, 3] = bad
    assert not search(segmented(x, 1), checked=False)
    assert not search(Searches.between(x, x, 2), checked=False)
    wrong = replace(x, longest=1.0)
    with pytest.raises(RuntimeError, match="not finite"):
        search(Searches.between(wrong, wrong, 2))
