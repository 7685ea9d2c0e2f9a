import pytest
import torch
from helpers import assert_like_reference, need, randint, randn, value_and_grad
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdg import match_distance, reference

each_metric = pytest.mark.parametrize("metric", ["sqeuclidean", "l1", "cosine"])


@pytest.fixture(params=["native", "triton", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def check(backend, device):
    device = need(backend, device)
    return lambda x, **k: assert_like_reference(
        match_distance, reference.match_distance, x.to(device), backend=backend, **k
    )


@pytest.mark.parametrize(("metric", "want"), [("sqeuclidean", 50 / 3), ("l1", 14 / 3), ("cosine", (1 + 0.4 + 0.2) / 3)])
def test_known_values(metric, want):
    x = torch.tensor([[[3.0, 0.0], [0.0, 4.0], [3.0, 4.0]]])
    assert match_distance(x, metric=metric).item() == pytest.approx(want)


@each_metric
def test_any_batch(check, backend, device, metric):
    @settings(max_examples=6 if backend == "triton" else 60)
    @given(st.integers(0, 9), st.integers(1, 6), st.integers(2, 40), st.integers(0, 99))
    def run(b, k, d, seed):
        mask = randint(4, b, k, seed=seed) > 0
        x = randn(b, k, d, seed=seed).relu()  # Ties and rows of zeros, as real features have.
        check(x.masked_fill(~mask[..., None], torch.nan).to(device), metric=metric, mask=mask)

    run()


@pytest.mark.parametrize("metric", ["sqeuclidean", "l1"])
def test_far_from_the_origin(check, device, metric):
    check((randn(8, 3, 16) * 0.01 + 1e4).to(device), metric=metric)


@each_metric
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(check, device, metric, dtype):
    with torch.autocast(device.type, dtype):
        check((randn(8, 3, 64) * 50).to(device, dtype), metric=metric, widen=5)


@each_metric
def test_row_of_zeros_and_nan(check, backend, device, metric):
    x = randn(4, 3, 8).to(need(backend, device))
    x[1, 1] = 0
    check(x, metric=metric)
    x[2, 0, 3] = torch.nan
    assert all(match_distance(part, metric=metric, backend=backend).isnan() for part in (x, x[:, :1]))


@each_metric
def test_wide_rows_with_strides_repeat_bit_for_bit(check, backend, device, metric):
    device = need(backend, device)
    x, mask = randn(2100, 3, 2).to(device).permute(2, 1, 0), torch.tensor([[1, 1], [0, 1], [1, 1]]).bool().to(device).T
    first, second = (check(x, metric=metric, mask=mask) for _ in range(2))
    assert torch.equal(first[0], second[0]) and torch.equal(first[1], second[1])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_cosine_of_any_length(check, scale):
    check(scale * randn(3, 3, 8), metric="cosine", floors=(0, 0))


@each_metric
@pytest.mark.parametrize("shape", [(0, 3), (2, 1), (2, 3)], ids=["empty", "alone", "equal"])
def test_no_distance(backend, device, metric, shape):
    x = randn(8).to(need(backend, device)).expand(*shape, 8)
    value, grad = value_and_grad(match_distance, x, metric=metric, backend=backend)
    assert value.abs() < 1e-12 and grad.norm() < 1e-6


@each_metric
def test_upstream_gradient_scales_each_backward_pass(check, backend, device, metric):
    x = randn(2, 3, 8).to(need(backend, device)).requires_grad_()
    loss, want = match_distance(x, metric=metric, backend=backend), check(x, metric=metric)[1]
    for factor in 3, -2:
        torch.testing.assert_close(torch.autograd.grad(factor * loss, x, retain_graph=True)[0], factor * want)


@each_metric
def test_second_derivatives(metric):
    x, mask = randn(3, 3, 4).double().requires_grad_(), randint(5, 3, 3) > 0
    assert torch.autograd.gradgradcheck(lambda x: match_distance(x, metric=metric, mask=mask), x)


def test_unknown_metric():
    with pytest.raises(ValueError, match=r"metric .*'l2'"):
        match_distance(torch.ones(2, 2, 2), metric="l2")


@each_metric
def test_each_vector_width_with_strides(vector_width, threads, metric):
    x = randn(131, 5, 200).permute(2, 1, 0)
    assert_like_reference(match_distance, reference.match_distance, x, metric=metric, backend="native")
