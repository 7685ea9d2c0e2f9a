"""Attacks on the search's error bound, with inputs whose nearest keys differ by about what a back end rounds away."""

import pytest
import torch
from helpers import need, randint, randn
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdg
from fastdg import reference
from fastdg._shared import _backends
from fastdg.matching import _dense, _search, _searches

each_backend = pytest.mark.parametrize("backend", _backends.SERVES["neighbours"])


def shells(step):
    """Each query has a shell of keys, whose radii differ by about `step`."""

    def make(n, d, seed):
        queries, ways = 3 * randn(7, d, seed=seed).double(), randn(n, d, seed=seed + 1).double()
        radii = 1 + step * randn(n, 1, seed=seed + 2).double()
        return queries, queries[torch.arange(n) * 7 // n] + radii * ways / ways.norm(dim=1, keepdim=True)

    return make


def near_copies(step):
    def make(n, d, seed):
        keys = randn(9, d, seed=seed)[randint(9, n, seed=seed)] * (1 + step * randint(3, n, d, seed=seed + 1))
        return keys[:7] + 0.01 * randn(7, d, seed=seed + 2), keys

    return make


def sorted_clusters(n, d, seed):
    keys = 30 * randn(4, d, seed=seed)[torch.arange(n) * 4 // n] + 0.05 * randn(n, d, seed=seed + 1)
    return keys[:: n // 7] + 0.05, keys


def an_outlier(n, d, seed):
    keys = randn(n, d, seed=seed)
    keys[seed % n] *= 1e7
    return randn(7, d, seed=seed + 1), keys


def distant_queries(n, d, seed):
    return 1e4 + randn(7, d, seed=seed), randn(n, d, seed=seed + 1)


ATTACKS = {
    "shells at float16's last bit": shells(2**-11),
    "shells at float32's last bit": shells(2**-24),
    "copies at float16's last bit": near_copies(2**-11),
    "copies at float32's last bit": near_copies(2**-23),
    "sorted clusters": sorted_clusters,
    "an outlier": an_outlier,
    "distant queries": distant_queries,
}


@each_backend
@pytest.mark.parametrize("attack", ATTACKS)
def test_the_answer_is_float64s(backend, device, attack):
    device = need(backend, device)

    @settings(max_examples=3 if backend == "triton" and device.type == "cpu" else 12)
    @given(
        st.integers(130, 420), st.sampled_from([2, 19, 130]), st.sampled_from([1, 2, 12]),
        st.sampled_from([1, 1e-30, 1e30]), st.sampled_from([0, 0, 300]), st.sampled_from(["sqeuclidean", "cosine"]),
        st.integers(0, 999),
    )  # fmt: skip
    def run(n, d, k, scale, offset, metric, seed):
        queries, keys = ((x + offset) * scale for x in ATTACKS[attack](n, d, seed))
        found = fastdg.neighbours(queries.to(device), keys.to(device), k, metric=metric, backend=backend)[1].cpu()
        if metric == "cosine" and not torch.equal(found, reference.neighbours(queries, keys, k, metric=metric)[1]):
            # Nearly parallel rows differ by little more than their scaling rounds, so only the distances must agree.
            q, c = (torch.nn.functional.normalize(x.double() / scale) for x in (queries, keys))
            apart = (q[:, None] - c).norm(dim=2)
            torch.testing.assert_close(apart.gather(1, found), apart.topk(k, largest=False)[0], rtol=1e-10, atol=1e-14)
        else:
            assert torch.equal(found, reference.neighbours(queries, keys, k, metric=metric)[1])

    run()


@pytest.mark.parametrize(("backend", "step"), [("triton", 2**-13), ("torch", 2**-26)])
def test_those_attacks_break_a_search_with_no_bound(backend, device, step, monkeypatch):
    queries, keys = shells(step)(400, 19, 0)
    there = queries.to(need(backend, device)), keys.to(device)
    want = reference.neighbours(queries, keys, 2, metric="euclidean")[1]
    assert torch.equal(fastdg.neighbours(*there, 2, metric="euclidean", backend=backend)[1].cpu(), want)
    monkeypatch.setattr(_search, "least_score", lambda searches, lists, kth: kth)
    assert not torch.equal(fastdg.neighbours(*there, 2, metric="euclidean", backend=backend)[1].cpu(), want)


def test_one_query_has_several_tiles_measured_whole(device, monkeypatch):
    pairs, measured = [], _searches.Searches.measured
    keys = 50 + randn(320, 19)
    keys[[3, 23, 8, 48, 11, 71]] = 1e-3 * randn(6, 19, seed=1)  # Dealt out to 20 tiles, these pairs share three.
    there = torch.zeros(1, 19, device=need("triton", device)), keys.to(device)
    fastdg.neighbours(*there, 6, metric="euclidean", backend="triton")  # Any trial comes first.
    monkeypatch.setattr(_searches.Searches, "measured", lambda *a, **k: pairs.append(len(a[1])) or measured(*a, **k))
    monkeypatch.delattr(_dense, "shortlister")
    found = fastdg.neighbours(*there, 6, metric="euclidean", backend="triton")[1]
    assert torch.equal(found.cpu(), reference.neighbours(torch.zeros(1, 19), keys, 6, metric="euclidean")[1])
    assert pairs == [3 * (16 + 1)]


def test_few_queries_against_many_keys_fill_the_card(device, monkeypatch):
    need("triton", device)
    from fastdg.kernels import _launch

    class Launched(Exception):
        pass

    def launch(kernel, grid, *args, **options):
        if kernel.__name__ == "shortlist_kernel":
            raise Launched(grid)

    fastdg.neighbours(*[randn(9, 1).to(device)] * 2, 1, backend="triton")  # Any trial comes first.
    monkeypatch.setattr(_launch, "launch", launch)
    with pytest.raises(Launched) as caught:
        fastdg.neighbours(randn(5, 1).to(device), randn(200_000, 1).to(device), 1, backend="triton")
    assert caught.value.args[0][1] >= 132  # An H100's multiprocessors.
