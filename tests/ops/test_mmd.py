import pytest
import torch
from helpers import assert_like_reference, assert_near, need, randint, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdg import MMDLoss, mmd, reference
from fastdg._shared import _backends

each_backend = pytest.mark.parametrize("backend", _backends.SERVES["mmd"])
each_width = pytest.mark.parametrize("d", [19, 130])  # Triton has a path for each.


def check(backend, device, x, domains, **options):
    x = x.to(need(backend, device))
    return assert_like_reference(mmd, reference.mmd, x, domains, backend=backend, **options)


@each_backend
@pytest.mark.parametrize(("n", "d", "count"), [(3, 2, 2), (141, 33, 3), (75, 300, 10)])
@pytest.mark.parametrize("offset", [0, 100])
def test_equals_reference(backend, device, n, d, count, offset):
    check(backend, device, randn(n, d) / d**0.5 + offset, randint(count, n) * 2**40)


@each_backend
def test_any_batch(backend, device):
    @settings(max_examples=6 if backend == "triton" else 40)
    @given(st.integers(0, 90), st.integers(2, 170), st.integers(1, 6), st.floats(0.01, 2), st.integers(0, 99))
    def run(n, d, count, gamma, seed):
        x, domains = randn(d, n, seed=seed).T / d**0.5, randint(count, n, seed=seed)
        check(backend, device, x, domains, gammas=[gamma, 0.5], num_domains=count + seed % 2)

    run()


def test_native_on_every_vector_width(vector_width, threads, device):
    check("native", device, randn(431, 37) / 6, randint(3, 431))


@pytest.fixture
def short_loops(monkeypatch, device):
    """Small batches then take every loop of the kernels at least twice."""
    need("triton", device)
    from fastdg.kernels import _launch, _plan, _wide
    from fastdg.kernels import mmd as kernels

    monkeypatch.setattr(_wide, "SIDE", 256)
    monkeypatch.setattr(_launch, "FULL_CARD", 8)
    monkeypatch.setattr(kernels, "STRETCH", 128)
    _plan.plan_for.cache_clear()
    yield
    _plan.plan_for.cache_clear()


@pytest.mark.parametrize("d", [70, 130])
def test_triton_in_several_spans_and_blocks(short_loops, device, d):
    x, domains = (randn(260, 2 * d) / d**0.5)[:, ::2], (randint(4, 520) ** 2).to(device)[::2]  # of 10, 6 are absent
    check("triton", device, x, domains, num_domains=10)


@each_backend
@each_width
def test_without_a_gradient(backend, device, d):
    x, domains = randn(20, d) / d**0.5, randint(3, 20)
    got = mmd(x.to(need(backend, device)), domains.to(need(backend, device)), backend=backend)
    assert_near(got, reference.mmd(x.double(), domains), 1e-4)


@each_backend
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_any_scale(backend, device, scale):
    check(backend, device, randn(20, 9) * scale, randint(3, 20), gammas=[0.1 / scale**2], floors=(0, 0))


@each_backend
@each_width
def test_a_gradient_far_below_the_largest_gamma(backend, device, d):
    """W is under 1e-12 of what a near pair's would be, which float16 could not hold."""
    check(backend, device, randn(20, d) * (1e4 / d) ** 0.5, randint(3, 20), floors=(0, 0))


@each_backend
@each_width
def test_near_copies(backend, device, d):
    x = randn(10, d) / d**0.5
    x = torch.cat([x, x + 0.03 * randn(10, d, seed=1) / d**0.5])
    check(backend, device, x, torch.arange(20) // 10, gammas=[1.0, 100.0])


def test_triton_scales_a_float16_gradient_before_rounding_it(device):
    x, domains = randn(20, 9).half().to(need("triton", device)).requires_grad_(), randint(3, 20)
    loss = mmd(x, domains.to(x.device), gammas=[1e-8], backend="triton")
    wide = x.detach().cpu().double().requires_grad_()
    (want,) = torch.autograd.grad(reference.mmd(wide, domains, gammas=[1e-8]) * 2**24, wide)
    for _ in range(2):
        assert_near(torch.autograd.grad(loss * 2**24, x, retain_graph=True)[0], want, 1e-2)


@each_backend
def test_copies_in_two_domains_under_the_sharpest_kernel(backend, device):
    """Their distance is zero, however far they lie from the origin."""
    x = 3 * randn(30, 200)
    check(backend, device, torch.cat([x, x[:10]]), torch.arange(40) // 20, floors=(1e-6, 1e-4))


@each_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@each_width
def test_half_precision(backend, device, dtype, d):
    check(
        backend, device, (randn(60, d) / d**0.5).to(dtype), randint(3, 60), widen=10 if dtype == torch.float16 else 50
    )


@each_backend
@pytest.mark.parametrize("domains", [[], [4], [1, 1, 1]])
def test_fewer_than_two_domains(backend, device, domains):
    value, grad = check(backend, device, randn(len(domains), 9), torch.tensor(domains).long())
    assert value == 0 and not grad.any()


@each_backend
def test_nan_reaches_the_loss(backend, device):
    x = randn(9, 4).index_fill(0, torch.tensor(2), torch.nan).to(need(backend, device))
    assert mmd(x, randint(2, 9).to(x.device), backend=backend).isnan()


@pytest.mark.parametrize("gammas", [[], [0], [1, float("inf")], 2.0])
def test_bad_gammas_are_named(gammas):
    with pytest.raises(ValueError, match="gammas"):
        mmd(randn(4, 3), randint(2, 4), gammas=gammas)


def test_module():
    x, domains = randn(9, 4), randint(2, 9)
    assert_near(MMDLoss(gammas=[0.3])(x, domains), reference.mmd(x.double(), domains, gammas=[0.3]), 1e-5)
