import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import HANG, need, randint, randn
from hypothesis import given
from hypothesis import strategies as st

import fastdg
from fastdg import reference
from fastdg.matching import _assign, _prices
from fastdg.matching._source import Source

pytest.importorskip("scipy")
each_backend = pytest.mark.parametrize("backend", ["native", "triton", "torch"])


def assert_balanced(table, labels, domains):
    like = fastdg.match_random(labels, domains)
    assert (
        torch.equal(table < 0, like < 0)
        and torch.equal(labels[table], labels[like])
        and torch.equal(domains[table], domains[like])
    )
    uses, keys = table[table >= 0].bincount(minlength=len(labels)), labels * 100 + domains
    assert all(
        uses[keys == key].max() - uses[keys == key].min() <= 1 and uses[keys == key].min() > 0 for key in keys.unique()
    )


def similarity(features, table):
    a, b = (F.normalize(features[column] - features[column.unique()].mean(0)) for column in table.T)
    return float((a * b).sum(1).mean())


@given(st.integers(0, 60), st.integers(1, 5), st.integers(0, 99), st.sampled_from([1 << 22, 30]))
def test_every_sample_is_used_and_evenly(count, width, seed, small):
    features, labels, domains = (
        randn(count, width, seed=seed),
        10 * randint(3, count, seed=seed + 1),
        randint(7, count, seed=seed + 2).clamp(max=3),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_assign, "SMALL", small)
        assert_balanced(fastdg.match_balanced(features, labels, domains), labels, domains)


def test_two_small_domains_get_the_best_assignment():
    features, labels, domains = randn(200, 9), randint(3, 200, seed=1), randint(4, 200, seed=2).clamp(max=1)
    assert torch.equal(
        fastdg.match_balanced(features, labels, domains), reference.match_balanced(features.double(), labels, domains)
    )


@each_backend
@pytest.mark.parametrize("candidates", [150, 70])
def test_large_groups_come_near_the_best_assignment(backend, candidates, device, monkeypatch):
    monkeypatch.setattr(_assign, "SMALL", 400)
    count = 150 + candidates
    inputs = randn(count, 6) * torch.arange(1, 7), torch.zeros(count).long(), (torch.arange(count) >= 150).long()
    table = fastdg.match_balanced(*(x.to(need(backend, device)) for x in inputs), backend=backend).cpu()
    assert_balanced(table, *inputs[1:])
    assert similarity(inputs[0], table) > similarity(inputs[0], reference.match_balanced(*inputs)) - 0.03


@pytest.mark.parametrize("small", [1 << 22, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_a_shift_and_a_scale_for_each_domain_do_not_hide_the_objects(small, dtype, monkeypatch):
    monkeypatch.setattr(_assign, "SMALL", small)
    objects, order = randn(80, 24), torch.randperm(240, generator=torch.Generator().manual_seed(0))
    features = torch.cat([(objects + 0.2 * randn(80, 24, seed=k + 1)) * (k + 1) + 100 * k for k in range(3)])
    table = fastdg.match_balanced(features[order].to(dtype), order % 2, order // 80)
    assert (order[table] % 80 == order[table[:, :1]] % 80).all()


def test_equal_features_end_in_a_balanced_table(monkeypatch):
    monkeypatch.setattr(_assign, "SMALL", 400)
    labels, domains = torch.zeros(500).long(), (torch.arange(500) < 200).long()
    assert_balanced(fastdg.match_balanced(torch.ones(500, 3), labels, domains), labels, domains)
    with pytest.raises(ValueError, match=r"NaN.*\[0, 1"):
        fastdg.match_balanced(torch.full((500, 3), torch.nan), labels, domains)


@pytest.mark.parametrize("count", [90, 61])
def test_a_class_that_does_not_fit_is_fetched_a_block_at_a_time(count, monkeypatch):
    sizes, fetch = [], Source.fetch
    monkeypatch.setattr(Source, "fetch", lambda source, index: sizes.append(len(index)) or fetch(source, index))
    objects = torch.cat([torch.arange(90), torch.arange(90), torch.arange(count)])
    labels, domains = torch.zeros_like(objects), torch.arange(len(objects)) // 90
    features = randn(90, 24)[objects] + 0.2 * randn(len(objects), 24, seed=1) + 100 * domains[:, None]
    table = fastdg.match_balanced(features, labels, domains, memory_gib=40 * 24 * 16 / 2**30)
    assert_balanced(table, labels, domains)
    assert max(sizes) <= 20 and (objects[table[:count]] == torch.arange(count)[:, None]).float().mean() > 0.97


def test_a_large_group_costs_few_searches(monkeypatch):
    pairs, search = [], _prices.search_blocks

    def counting(queries, blocks, *rest):
        blocks = list(blocks)
        pairs.extend(len(queries) * len(keys) for _, keys in blocks)
        return search(queries, iter(blocks), *rest)

    monkeypatch.setattr(_prices, "search_blocks", counting)
    labels, domains = torch.zeros(5000).long(), torch.arange(5000) % 2
    assert_balanced(fastdg.match_balanced(randn(5000, 16), labels, domains), labels, domains)
    assert 0 < sum(pairs) < 3.5 * 2500**2


@given(st.integers(8, 60), st.integers(1, 3), st.integers(0, 16), st.integers(2, 6), st.integers(0, 99))
def test_few_left_over_still_get_the_best_assignment(candidates, each, over, width, seed):
    count = candidates * (each + 1) + over
    features, labels, domains = (
        randn(count, width, seed=seed),
        torch.zeros(count).long(),
        torch.arange(count) < candidates,
    )
    table = fastdg.match_balanced(features, labels, domains.long())
    assert_balanced(table, labels, domains.long())
    best = reference.match_balanced(features.double(), labels, domains.long())
    assert similarity(features, table) == pytest.approx(similarity(features, best), abs=1e-6)


@pytest.mark.parametrize("memory_gib", [None, 1e-5])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 2.0**126), (torch.float64, 2.0**1022)])
def test_the_largest_features_are_matched_as_small_ones_are(dtype, scale, memory_gib):
    features, ids = randn(300, 6).clamp(-3, 3).to(dtype), (randint(2, 300, seed=1), randint(3, 300, seed=2))
    huge, small = (fastdg.match_balanced(x, *ids, memory_gib=memory_gib) for x in (features * scale, features))
    assert torch.equal(huge, small)


@pytest.mark.parametrize("threads", [1, 3])
def test_small_classes_are_solved_on_as_many_threads_as_torch_has(threads, monkeypatch):
    seen, together, best = set(), threading.Barrier(threads, timeout=HANG), _assign._best

    def meeting(cosines):
        seen.add(threading.get_ident())
        together.wait()
        return best(cosines)

    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(_assign, "_best", meeting)
    fastdg.match_balanced(randn(120, 4), torch.arange(120) % 6, torch.arange(120) // 60)
    assert len(seen) == threads


def test_prices_do_not_depend_on_the_order_of_a_sum():
    values, groups, order = randn(5000), randint(7, 5000, seed=1), randn(5000, seed=2).argsort()
    sums = _prices._logsumexp(values, groups, 7)
    assert torch.equal(sums, _prices._logsumexp(values[order], groups[order], 7))
    torch.testing.assert_close(sums, torch.stack([values[groups == group].logsumexp(0) for group in range(7)]))
