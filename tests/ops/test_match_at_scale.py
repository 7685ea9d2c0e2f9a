import logging

import pytest
import torch
from helpers import need, randint, randn

import fastdg
from fastdg import reference
from fastdg._shared import _backends
from fastdg.matching import _source


@pytest.mark.parametrize(
    ("backend", "rows"), [(b, r) for b in ("native", "faiss", "torch") for r in (2, 17, 90)] + [("triton", 40)]
)
@pytest.mark.not_repeated
def test_blocks_stay_within_the_budget_and_give_the_same_table(backend, rows, device, monkeypatch):
    features = (randn(40, 8) + 100).half()[randint(40, 120)]  # Many are equal, and in different blocks.
    labels, domains, sizes, fetch = (
        randint(7, 120, seed=1).clamp(max=3),
        randint(3, 120, seed=2),
        [],
        _source.Source.fetch,
    )
    monkeypatch.setattr(_source.Source, "fetch", lambda self, index: sizes.append(len(index)) or fetch(self, index))
    options = {"device": need(backend, device), "backend": backend, "memory_gib": rows * 8 * 16 / 2**30}
    table = fastdg.match_nearest(features, labels, domains, **options)
    assert torch.equal(table, reference.match_nearest(features.double(), labels, domains))
    assert len(sizes) > 1 and max(sizes) <= rows


@pytest.fixture
def faiss_device(device, monkeypatch):
    need("faiss", device)
    for name in ("SMALLEST", "SMALLEST_BESIDE_TRITON"):
        monkeypatch.setattr(f"fastdg.matching._ivf.{name}", 500)
    return device


@pytest.mark.parametrize("kind", ["clusters", "no structure", "offset", "all equal", "far apart"])
def test_approximate_search_reaches_its_recall_says_so_and_leaves_no_gap(kind, faiss_device, caplog):
    count = 6000
    domains, labels = torch.arange(count) % 2, (torch.arange(count) < 100).long()  # Class 1 is searched exactly.
    clusters = 4 * randn(50, 16)[randint(50, count)] + randn(count, 16, seed=1)
    features = {
        "clusters": clusters,
        "no structure": randn(count, 16),
        "offset": clusters + 1000,
        "all equal": torch.ones(count, 16),
        "far apart": clusters + 50 * domains[:, None],
    }[kind]
    inputs, said = [x.to(faiss_device) for x in (features, labels, domains)], []
    with caplog.at_level(logging.INFO, "fastdg"):
        table = fastdg.match_nearest(*inputs, approximate=True, on_recall=said.append).cpu()
    exact = fastdg.match_nearest(features, labels, domains)
    assert (
        (table >= 0).all() and torch.equal(labels[table], labels[exact]) and torch.equal(domains[table], domains[exact])
    )
    recall = (features[table[:, 1]] == features[exact[:, 1]]).all(1).float().mean()
    assert recall > 0.94 and abs(said[0] - recall) < 0.03 and f"recall {said[0]:.3f}" in caplog.text


def test_queries_whose_cells_are_empty_are_searched_exactly(faiss_device, monkeypatch):
    monkeypatch.setattr("fastdg.matching._ivf.Index.look_up", lambda index, q, *_: q.new_full((len(q), 1), -1).long())
    inputs = [x.to(faiss_device) for x in (randn(1200, 4), torch.zeros(1200).long(), torch.arange(1200) % 2)]
    assert torch.equal(fastdg.match_nearest(*inputs, approximate=True), fastdg.match_nearest(*inputs))


def test_approximate_search_never_falls_back():
    with pytest.raises(RuntimeError, match="runs on FAISS"):
        fastdg.match_nearest(randn(4, 2), randint(2, 4), randint(2, 4), approximate=True, backend="torch")


@pytest.mark.parametrize("lonely_class", [False, True])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_bad_value_is_found_in_any_row_though_the_search_does_the_checking(lonely_class, value):
    labels, domains = torch.arange(900) % 2, (torch.arange(900) % 3).clamp(max=1)
    labels[-1] += 2 * lonely_class
    for row in (0, 1, 2, 450, 897, 898, 899):
        features = randn(900, 5)
        features[row, 4] = value
        with pytest.raises(ValueError, match=rf"in 1 rows, starting with \[{row}\]"):
            fastdg.match_nearest(features, labels, domains)


def test_approximate_search_is_exact_where_an_index_would_not_be_quicker(faiss_device, monkeypatch):
    from fastdg.matching._ivf import Index

    built, init, said = [], Index.__init__, []
    monkeypatch.setattr(Index, "__init__", lambda *args: built.append(init(*args)))
    inputs = [x.to(faiss_device) for x in (randn(4800, 48), torch.arange(4800) // 1200, torch.arange(4800) % 2)]
    assert torch.equal(
        fastdg.match_nearest(*inputs, approximate=True, on_recall=said.append), fastdg.match_nearest(*inputs)
    )
    assert said == [1] and len(built) == 2


@pytest.mark.parametrize("name", ["random", "nearest", "balanced", "objects"])
def test_a_narrow_table_has_bounded_rows_of_one_class_and_gives_every_sample_its_chance(name):
    features, labels, domains = randn(600, 4), randint(5, 600, seed=1), randint(40, 600, seed=2)
    inputs = (labels, domains) if name in ("random", "objects") else (features, labels, domains)
    match, seen = getattr(fastdg, f"match_{name}"), []
    for seed in (0, 0, 1, 2, 3, 4):
        seen.append(table := match(*inputs, width=6, generator=torch.Generator().manual_seed(seed)))
        assert table.shape[1] == 6 and (table >= 0).sum(1).min() >= 5
        for row in table:
            assert len(labels[row[row >= 0]].unique()) == 1 and len(domains[row[row >= 0]].unique()) == (row >= 0).sum()
    assert torch.equal(seen[0], seen[1]) and not torch.equal(seen[0], seen[2])
    groups = len((labels * 40 + domains).unique())
    assert len(torch.cat(seen).unique()) > 0.97 * (groups if name == "objects" else 600)
    if name == "nearest":
        for row in (row[row >= 0] for row in table):
            own = [((labels == labels[i]) & (domains == domains[i])).nonzero()[:, 0] for i in row]
            assert any(
                all(
                    some[(features[some] - features[base]).norm(dim=1).argmin()] == i
                    for some, i in zip(own, row, strict=True)
                )
                for base in row
            )
    if name != "random":
        assert torch.equal(match(*inputs, width=40), match(*inputs))


@pytest.mark.parametrize("memory_gib", [None, 1300 * 16 * 16 / 2**30])
def test_approximate_candidates_are_mostly_the_true_ones(faiss_device, memory_gib):
    features = 4 * randn(20, 16)[randint(20, 2400)] + randn(2400, 16, seed=1)
    inputs = [x.to(faiss_device) for x in (features, torch.zeros(2400).long(), torch.arange(2400) % 2)]
    table = fastdg.match_nearest(*inputs, candidates=3, approximate=True, memory_gib=memory_gib)
    assert _backends.used["match_nearest"] == "faiss" and (table >= 0).all()
    assert (table == fastdg.match_nearest(*inputs, candidates=3))[:, 1].float().mean() > 0.85
