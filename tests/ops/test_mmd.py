import math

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


def with_holes(x, seed=0):
    """`x` with NaN in a third of its entries, the first among them, and the mask of the others."""
    mask = randint(3, x.shape[:-1].numel(), seed=seed + 1) > 0
    mask[:1] = False
    mask = mask.view(x.shape[:-1])
    return x.masked_fill(~mask[..., None], torch.nan), mask


@each_backend
def test_any_options(backend, device):
    shapes = st.sampled_from([(), (1,), (3,), (2, 2)])

    @settings(max_examples=8 if backend == "triton" else 60)
    @given(st.integers(0, 25), shapes, st.sampled_from([1, 7, 130]), st.integers(0, 99), *[st.booleans()] * 4)
    def run(n, views, d, seed, relative, unbiased, masked, in_tensor):
        x, gammas = randn(n, *views, d, seed=seed) / d**0.5, [2.0, 0.25]
        x, mask = with_holes(x, seed) if masked else (x, None)
        options = {"gammas": torch.tensor(gammas) if in_tensor else gammas, "relative": relative, "unbiased": unbiased}
        check(backend, device, x, randint(4, n, seed=seed), mask=mask, **options)

    run()


@each_backend
@each_width
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_option_at_once(backend, device, d, dtype):
    domains, gammas = randint(3, 45), torch.tensor([4.0, 0.0, 1.0, 0.0, 0.25])[::2]
    x, mask = with_holes((randn(45, 3, d) * (1 + domains[:, None, None]) + 20).to(dtype))
    options = {"gammas": gammas, "relative": True, "unbiased": True, "mask": mask.T.contiguous().T}
    _, grad = check(backend, device, x, domains, widen=1 if dtype == torch.float32 else 50, **options)
    assert not grad.cpu()[~mask].any()


@each_backend
def test_by_hand(backend, device):
    """The mean squared distance is 1 / 2. Each domain has both points, so the unbiased estimate is negative."""
    x, domains = torch.tensor([[0.0], [1.0], [0.0], [1.0]]), torch.tensor([0, 0, 1, 1])
    value, _ = check(backend, device, x, domains, gammas=[1.0], relative=True, unbiased=True)
    assert value.item() == pytest.approx(math.exp(-2) - 1, rel=1e-5)


@each_backend
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_relative_ignores_the_scale(backend, device, scale):
    x, domains = randn(20, 9), randint(3, 20)
    value, _ = check(backend, device, x * scale, domains, relative=True, floors=(0, 0))
    assert_near(value, reference.mmd(x.double(), domains, relative=True), 1e-4)


@each_backend
@pytest.mark.parametrize("unbiased", [False, True])
def test_relative_on_equal_rows(backend, device, unbiased):
    value, grad = check(backend, device, randn(1, 9).repeat(23, 1), randint(3, 23), relative=True, unbiased=unbiased)
    assert abs(value) < 1e-6 and not grad.any()


@each_backend
def test_unbiased_leaves_out_a_domain_of_one(backend, device):
    x, domains = randn(9, 4), torch.tensor([0, 1, 1, 1, 1, 2, 2, 2, 2])
    value, grad = check(backend, device, x, domains, unbiased=True)
    assert_near(value, reference.mmd(x[1:].double(), domains[1:], unbiased=True), 1e-4)
    assert not grad[0].any()


@each_backend
def test_all_masked(backend, device):
    x, mask = torch.full((5, 2, 4), torch.nan), torch.zeros(5, 2, dtype=torch.bool)
    value, grad = check(backend, device, x, randint(2, 5), mask=mask, relative=True)
    assert value == 0 and not grad.any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.cannot_pretend("torch.compile")
def test_options_compile_whole(device):
    compiled = torch.compile(mmd, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (12, 17):
        x, mask = with_holes(randn(n, 2, 5))
        options = {"gammas": torch.tensor([n / 9, 0.5]), "relative": True, "unbiased": True, "mask": mask}
        assert_like_reference(compiled, reference.mmd, x.to(device), randint(3, n), num_domains=3, **options)


def test_native_on_every_vector_width(vector_width, threads, device):
    check("native", device, randn(431, 37) / 6, randint(3, 431))
    x, mask = with_holes(randn(431, 37))
    check("native", device, x, randint(3, 431), mask=mask, relative=True, unbiased=True)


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


def test_triton_with_options_in_several_blocks(short_loops, device):
    x, mask = with_holes(randn(300, 130))
    mask[:140] = False
    check("triton", device, x, randint(3, 300), gammas=[2.0], mask=mask, relative=True, unbiased=True)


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


@each_backend
def test_one_column_under_a_sharp_kernel(backend, device):
    """Every row has near copies there."""
    check(backend, device, 3 * randn(150, 1), randint(2, 150), gammas=[1.0, 1e4])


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


@pytest.mark.parametrize(
    "gammas",
    [
        [],
        [0],
        [1, float("inf")],
        2.0,
        *map(torch.tensor, ([], 2.0, [1.0, -1.0], [math.nan])),
        torch.ones(2).requires_grad_(),
    ],
)
def test_bad_gammas_are_named(gammas):
    with pytest.raises(ValueError, match="gammas"):
        mmd(randn(4, 3), randint(2, 4), gammas=gammas)


def test_module_with_options():
    (x, mask), domains = with_holes(randn(9, 2, 4)), randint(2, 9)
    options = {"gammas": torch.tensor([0.3]), "relative": True, "unbiased": True}
    module = MMDLoss(**options).double()
    assert module.gammas.dtype == torch.float64
    assert_near(module(x, domains, mask), reference.mmd(x.double(), domains, mask=mask, **options), 1e-5)


def test_module():
    x, domains = randn(9, 4), randint(2, 9)
    assert_near(MMDLoss(gammas=[0.3])(x, domains), reference.mmd(x.double(), domains, gammas=[0.3]), 1e-5)
