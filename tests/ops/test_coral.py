from importlib import import_module

import pytest
import torch
from helpers import assert_like_reference, assert_near, need, randint, randn, value_and_grad
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdg import CORALLoss, coral, reference
from fastdg._shared import _backends

module = import_module("fastdg.losses.coral")

each_backend = pytest.mark.parametrize("backend", _backends.SERVES["coral"])
each_convention = pytest.mark.parametrize("convention", ["paper", "domainbed"])


@pytest.fixture(params=[True, False], ids=["gram", "covariance"])
def each_form(request, monkeypatch):
    monkeypatch.setattr(module, "gram_is_cheaper", lambda *shape: request.param)


def check(backend, device, x, domains, **options):
    x = x.to(need(backend, device))
    options = {"floors": (0, 0), "convention": "domainbed", **options}
    return assert_like_reference(coral, reference.coral, x, domains, backend=backend, **options)


def test_reference_is_the_formula():
    x, domains = torch.tensor([[0.0, 0], [2, 2], [0, 1], [4, 1], [9, 9]]), torch.tensor([0, 0, 1, 1, 2])
    gap = (2 - 8) ** 2 + 3 * 2**2
    assert reference.coral(x, domains) == gap / (4 * 2**2)
    assert reference.coral(x, domains, convention="domainbed") == gap / 2**2 + (1 - 2) ** 2 / 2


@each_backend
@each_convention
@pytest.mark.parametrize(("n", "d", "k"), [(5, 1, 2), (37, 19, 3), (131, 141, 5)])
def test_equals_reference(backend, device, each_form, convention, n, d, k):
    check(backend, device, randn(n, d), (torch.arange(n) * 7 % k - 1) * 2**40, convention=convention)


@each_backend
@pytest.mark.parametrize(("n", "gram"), [(70, True), (71, False)])
def test_both_sides_of_the_switch(backend, device, n, gram):
    assert module.gram_is_cheaper(n, 42, 3) == gram
    check(backend, device, randn(n, 42), randint(3, n))


@each_backend
def test_any_batch(backend, device, each_form):
    @settings(max_examples=6 if backend == "triton" else 60)
    @given(st.integers(0, 90), st.integers(1, 70), st.integers(1, 9), st.booleans(), st.integers(0, 99))
    def run(n, d, k, promised, seed):
        x, domains = randn(n, d, seed=seed), randint(k, n, seed=seed)
        check(backend, device, x, domains, num_domains=k + 2 if promised else None)

    run()


@pytest.mark.parametrize(("n", "d"), [(700, 77), (150, 277)])
def test_native_on_every_vector_width(vector_width, threads, device, each_form, n, d):
    check("native", device, randn(n, d), randint(4, n))


@each_backend
def test_tall_batch_in_pieces(backend, device):
    check(backend, device, randn(1100, 9) + 100, (randint(9, 1100) > 0).long())


@each_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_of_large_spread(backend, device, each_form, dtype):
    with torch.autocast(need(backend, device).type, dtype):
        check(
            backend, device, (50 * randn(60, 30)).to(dtype), randint(3, 60), widen=5 if dtype == torch.float16 else 30
        )


@each_backend
def test_autocast_leaves_float32_alone(backend, device, each_form):
    with torch.autocast(need(backend, device).type, torch.bfloat16):
        check(backend, device, randn(60, 30), randint(3, 60))


@each_backend
def test_large_offset_changes_nothing(backend, device, each_form):
    x, domains = (randn(60, 30) * 16).round() / 16, randint(3, 60)
    near, far = (check(backend, device, x + offset, domains) for offset in (0, 1e5))
    assert_near(far[0], near[0], 1e-6)


@each_backend
@pytest.mark.parametrize("noise", [0, 1e-5, 1e-3])
@pytest.mark.parametrize(("n", "d"), [(16, 600), (90, 20)], ids=["gram", "covariance"])
def test_nearly_equal_domains(backend, device, noise, n, d):
    one, domains = randn(n, d), torch.arange(3 * n) // n
    alone = value_and_grad(reference.coral, torch.cat([one, 0 * one]).double(), domains[: 2 * n])
    x = torch.cat([one, one.flip(0), one.roll(1, 0)]) + noise * randn(3 * n, d, seed=1)
    value, _ = check(backend, device, x, domains, convention="paper", floors=[1e-6 * v.norm().item() for v in alone])
    assert value >= 0


@each_backend
def test_domain_of_one_sample_is_left_out(backend, device, each_form):
    x, domains = randn(21, 9), torch.cat([torch.tensor([1]), 2 * randint(2, 20)])
    value, grad = check(backend, device, x, domains)
    assert_near(value, reference.coral(x[1:].double(), domains[1:], convention="domainbed"), 1e-5)
    assert not grad[0].any()


@each_backend
@pytest.mark.parametrize("domains", [[], [3], [3, 3, 3], [0, 1, 2], [0, 0, 1]], ids=str)
def test_under_two_usable_domains(backend, device, each_form, domains):
    value, grad = check(backend, device, randn(len(domains), 9), torch.tensor(domains, dtype=torch.int64))
    assert value == 0 and not grad.any()


@each_backend
@pytest.mark.parametrize("domains", [[0, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 2]], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_reaches_loss_and_gradient(backend, device, each_form, domains, bad):
    x = randn(4, 9).to(need(backend, device))
    x[3, 5] = bad
    value, grad = value_and_grad(coral, x, torch.tensor(domains), backend=backend)
    assert value.isnan() and grad.isnan().any()


@each_backend
def test_any_strides_and_repeats_bit_for_bit(backend, device, each_form):
    device = need(backend, device)
    x, domains = randn(41, 50).to(device).T[:, 1::2], randint(3, 100).to(device)[::2]
    before = x.clone()
    first, second = (check(backend, device, x, domains, num_domains=3) for _ in range(2))
    assert torch.equal(first[0], second[0]) and torch.equal(first[1], second[1]) and torch.equal(x, before)


def test_float64(device, each_form):
    check("torch", device, randn(40, 20).double(), randint(3, 40), widen=1e-8)


def test_module(device):
    x, domains = randn(40, 20).to(device), randint(3, 40).to(device)
    assert CORALLoss(3, convention="domainbed")(x, domains) == coral(x, domains, convention="domainbed")
    with pytest.raises(ValueError, match="convention"):
        CORALLoss(convention="wilds")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": torch.ones(4)}, ValueError, r"features .*\[N, ..., D\], got \[4\]"),
        ({"domains": torch.ones(5).long()}, ValueError, r"domains .*\[4\].*got \[5\]"),
        ({"domains": torch.ones(4)}, TypeError, "domains .*float32"),
        ({"domains": torch.eye(4).long()}, ValueError, "domains .*one-hot"),
        ({"domains": torch.ones(4, device="meta").long()}, ValueError, "domains .*meta"),
        ({"num_domains": 3}, ValueError, r"range\(num_domains=3\), got 3"),
        ({"num_domains": 9, "domains": -torch.arange(4)}, ValueError, r"range\(num_domains=9\), got -3"),
        ({"num_domains": 0}, ValueError, "num_domains .*0"),
        ({"num_domains": 4.0}, TypeError, "num_domains .*float"),
        ({"convention": "wilds"}, ValueError, "convention .*'wilds'"),
        ({"backend": "faiss"}, ValueError, "backend .*'faiss'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        coral(**{"features": torch.ones(4, 5), "domains": torch.arange(4), **change})
