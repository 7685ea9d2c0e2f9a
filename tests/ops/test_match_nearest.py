import pytest
import torch
from helpers import need, randint, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdg import match_nearest, reference
from fastdg._shared import _backends
from fastdg.matching import _dense, _duplicates, _search, _searches

each_backend = pytest.mark.parametrize("backend", _backends.SERVES["match_nearest"])


def check(backend, device, x, labels=None, domains=None):
    labels = randint(2, len(x), seed=1) if labels is None else labels
    domains = randint(3, len(x), seed=2) if domains is None else domains
    device = need(backend, device)
    table = match_nearest(x.to(device), labels.to(device), domains.to(device), backend=backend)
    assert table.dtype == torch.int64 and table.device == device
    assert torch.equal(table.cpu(), reference.match_nearest(x.cpu().double(), labels, domains))
    return table.cpu()


@each_backend
def test_layout(backend, device):
    x = torch.tensor([0.0, 9, 1, 8, 5, 4, 7, 3])[:, None]
    labels, domains = torch.tensor([20, 20, 20, 20, 0, 0, 0, 10]), torch.tensor([7, 7, -2, -2, 30, -2, 30, 7])
    assert check(backend, device, x, labels, domains).tolist() == [
        [5, -1, 4], [5, -1, 6],  # Class 0: domain 30 has the most, and domain 7 has none.
        [-1, 7, -1],
        [2, 0, -1], [3, 1, -1],  # Class 20: a tie, so the lowest domain is the base.
    ]  # fmt: skip


@each_backend
def test_any_data(backend, device):
    @settings(max_examples=12 if backend == "triton" else 50)
    @given(
        st.integers(0, 300), st.integers(1, 70), st.integers(1, 4), st.integers(1, 4), st.booleans(), st.integers(0, 99)
    )
    def run(n, d, classes, domains, ties, seed):
        x = randint(3, n, d, seed=seed).float() if ties else randn(n, d, seed=seed)
        check(backend, device, x, randint(classes, n, seed=seed + 1) * 10, randint(domains, n, seed=seed + 2) - 1)

    run()


def awkward(case, n=700, d=37):
    x = randn(n, d)
    return {
        "plain": x,
        "offset": x + 1000,
        "two clusters": x + 1e4 * (randint(2, n, 1, seed=3) * 2 - 1),
        "distant domains": x + 1000 * randint(3, n, seed=2)[:, None],
        "duplicates": x[randint(25, n, seed=3)],
        "near duplicates": x[randint(40, n, seed=3)] * (1 + 2e-7 * randn(n, d, seed=4)),
        "all equal": torch.ones(n, d),
        "outlier": x.index_fill(0, torch.tensor([5, 6, 7]), 1e9),
        "huge": x * 1e25,
        "nearly overflowing": x * 2e18,
        "tiny": x * 1e-22,
        "float16": (x * 50).half(),
        "float16 subnormals": (x * 1e-6).half(),
        "bfloat16": x.bfloat16(),
        "float64": x.double() * 1e-6 + 1e4,
        "strided": randn(2 * d, n).T[:, ::2],
    }[case]


CASES = [
    "plain", "offset", "two clusters", "distant domains", "duplicates", "near duplicates", "all equal", "outlier",
    "huge",
    "nearly overflowing", "tiny", "float16", "float16 subnormals", "bfloat16", "float64", "strided",
]  # fmt: skip


@each_backend
@pytest.mark.parametrize("case", CASES)
def test_awkward_features(backend, device, case):
    check(backend, device, awkward(case))


@pytest.mark.parametrize("backend", ["torch", "faiss", "triton"])
@pytest.mark.parametrize("scale", [4e153, 1e-162, 1e307])
def test_float64_distances_that_overflow_or_vanish_tie(backend, device, scale):
    check(backend, device, randn(120, 1).double() * scale)


def test_different_rows_with_one_fingerprint_stay_apart(monkeypatch):
    monkeypatch.setattr(_duplicates, "_fingerprints", lambda rows, weights: torch.zeros(len(rows)).long())
    x = torch.tensor([[1.0, 2], [1, 3], [1, 2], [2, 1]])
    assert _duplicates.first_of_equals(x, torch.arange(4)).tolist() == [0, 1, 0, 3]


@pytest.mark.parametrize("backend", ["torch", "faiss", "triton"])
@pytest.mark.parametrize("case", ["all equal", "most equal", "a few points", "nearly equal"])
def test_collapsed_features_take_few_differences(backend, case, device, monkeypatch):
    pairs, measured = [], _searches.Searches.measured
    monkeypatch.setattr(_searches.Searches, "measured", lambda *a, **k: pairs.append(len(a[1])) or measured(*a, **k))
    x, samples = randn(800, 32), torch.arange(800)
    x = {
        "all equal": x[samples * 0],
        "most equal": torch.where(samples[:, None] % 5 == 0, x, 0),
        "a few points": x[samples % 5],
        "nearly equal": torch.where(samples[:, None] < 4, x, 1 + 1e-4 * x),
    }[case]
    inputs = x, samples * 0, samples % 2
    table = match_nearest(*(v.to(need(backend, device)) for v in inputs), backend=backend)
    assert sum(pairs) < 10 * 400  # of 400 x 400 pairs
    assert torch.equal(table.cpu(), reference.match_nearest(x.double(), *inputs[1:]))


def test_no_cdist_has_2_to_the_24_outputs(monkeypatch):
    """ROCm's fails from there."""
    outputs, points = [], _searches.Points(torch.zeros(1, 1), 1)
    monkeypatch.setattr(_searches, "strip_rows", lambda columns, device: (1 << 25) // columns)  # as on a GPU
    monkeypatch.setattr(torch, "cdist", lambda a, b, **_: outputs.append(len(a)) or a)
    rows = torch.zeros(1, dtype=torch.int64).expand(1 << 24)
    _searches.Searches.between(points, points, 1).measured(rows, rows)
    assert sum(outputs) == 1 << 24 > max(outputs)


@pytest.mark.parametrize("case", ["plain", "near duplicates", "distant domains"])
def test_native_on_every_vector_width(vector_width, threads, device, case):
    check("native", device, awkward(case, 2500, 530 if case == "plain" else 5))


@pytest.mark.parametrize("backend", ["torch", "faiss", "triton"])
@pytest.mark.parametrize("case", ["plain", "duplicates"])
def test_groups_larger_than_a_block(backend, device, monkeypatch, case):
    need(backend, device)
    monkeypatch.setattr(_dense, "TILE_KEYS", 30)
    for module in (_dense, _search, _searches):
        monkeypatch.setattr(module, "strip_rows", lambda columns, device: 7)
    check(backend, device, awkward(case, 400))


@each_backend
def test_exact_under_autocast_and_reduced_precision(backend, device):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            check(backend, device, awkward("plain", d=200))
    finally:
        torch.set_float32_matmul_precision("highest")


def test_triton_searches_in_one_launch(device, monkeypatch):
    check("triton", device, randn(20, 8))  # Any trial comes first.
    from fastdg.kernels import _launch

    launches, launch = [], _launch.launch
    monkeypatch.setattr(_launch, "launch", lambda *args, **k: launches.append(args[0].__name__) or launch(*args, **k))
    check("triton", device, randn(200, 8), randint(7, 200))
    assert launches.count("shortlist_kernel") == 1


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("step", [1, 2])
def test_non_finite_features_are_named(device, bad, step):
    x = randn(30, 8).to(device)[:, ::step]
    x[[4, 17], 2] = bad
    with pytest.raises(ValueError, match=r"2 rows, starting with \[4, 17\]"):
        match_nearest(x, randint(2, 30).to(device), randint(2, 30).to(device))


def test_named_backend_never_falls_back(monkeypatch):
    monkeypatch.setattr(_backends, "why_not", lambda backend, *_: None if backend == "torch" else "it is missing")
    with pytest.raises(RuntimeError, match="backend='faiss': it is missing"):
        match_nearest(randn(4, 2), randint(2, 4), randint(2, 4), backend="faiss")
    match_nearest(randn(4, 2), randint(2, 4), randint(2, 4))
    assert _backends.used["match_nearest"] == "torch"


def test_faiss_suits_only_large_groups():
    from fastdg.matching._groups import Groups
    from fastdg.matching.nearest import _suits_faiss

    domains = randint(3, 100_000, seed=1)
    assert _suits_faiss(Groups.of(randint(2, 100_000), domains))
    assert not _suits_faiss(Groups.of(randint(345, 100_000), domains))


@each_backend
@pytest.mark.parametrize(("case", "k"), [("plain", 1), ("plain", 4), ("duplicates", 3), ("offset", 40)])
@pytest.mark.parametrize("memory_gib", [None, 50 * 16 * 9 / 2**30])
def test_candidates(backend, device, case, k, memory_gib):
    inputs = awkward(case, 150, 9), randint(5, 150, seed=1).clamp(max=1), randint(3, 150, seed=2)
    inputs[2][inputs[1] == 0] //= 2  # One class lacks a domain.
    there = [x.to(need(backend, device)) for x in inputs]
    table = match_nearest(*there, candidates=k, backend=backend, memory_gib=memory_gib).cpu()
    assert torch.equal(table, reference.match_nearest(inputs[0].double(), *inputs[1:], candidates=k))
    assert table.shape[2] == k and torch.equal(table[..., 0], match_nearest(*inputs))


@pytest.mark.parametrize(("candidates", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_bad_candidates_are_named(candidates, error):
    with pytest.raises(error, match="candidates must be"):
        match_nearest(randn(4, 2), randint(2, 4), randint(2, 4), candidates=candidates)
