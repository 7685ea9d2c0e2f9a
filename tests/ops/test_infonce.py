"""What is particular to flat batches. The arithmetic is that of test_match_infonce.py."""

import pytest
import torch
from helpers import assert_like_reference, need, randint, randn, value_and_grad
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdg import InfoNCELoss, infonce, reference
from fastdg._shared import _backends

each_backend = pytest.mark.parametrize("backend", _backends.SERVES["infonce"])


def check(backend, device, x, labels, **options):
    x = x.to(need(backend, device))
    return assert_like_reference(infonce, reference.infonce, x, labels, backend=backend, **options)


def test_reference_is_the_match_loss_when_each_row_is_a_class():
    x, labels = randn(5, 3, 7).double(), torch.arange(5)
    flat = reference.infonce(x.flatten(0, 1), labels.repeat_interleave(3), domains=torch.arange(15) % 3)
    assert flat.item() == pytest.approx(reference.match_infonce(x, labels).item())


@each_backend
@pytest.mark.parametrize(("n", "d", "classes"), [(3, 2, 2), (141, 33, 2), (75, 300, 10)])
@pytest.mark.parametrize("across", [False, True])
def test_equals_reference(backend, device, n, d, classes, across):
    domains = randint(3, n, seed=1) * 2**40 if across else None
    check(backend, device, randn(n, d), randint(classes, n), domains=domains, reduction="sum" if across else "mean")


@each_backend
def test_any_batch(backend, device):
    @settings(max_examples=6 if backend == "triton" else 60)
    @given(st.integers(0, 120), st.integers(2, 70), st.integers(1, 30), st.floats(0.05, 2), st.integers(0, 99))
    def run(n, d, classes, tau, seed):
        domains = randint(3, n, seed=seed + 1) if seed % 2 else None
        check(backend, device, randn(d, n, seed=seed).T, randint(classes, n, seed=seed) - 3, domains=domains, tau=tau)

    run()


def test_native_on_every_vector_width(vector_width, threads, device):
    check("native", device, randn(431, 37), randint(2, 431), domains=randint(3, 431, seed=1))


@each_backend
@pytest.mark.parametrize("tau", [0.001, 10])
def test_any_tau_with_a_row_of_zeros(backend, device, tau):
    labels = randint(4, 40)
    x = (randn(4, 19)[labels] + 1e-3 * randn(40, 19) + 2).index_fill(0, torch.tensor(7), 0)
    _, grad = check(backend, device, x, labels, tau=tau, widen=max(1, 0.05 / tau))
    assert not grad[7].any()


@each_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(backend, device, dtype):
    check(backend, device, randn(60, 19).to(dtype), randint(4, 60), widen=5 if dtype == torch.float16 else 30)


@each_backend
@pytest.mark.parametrize(("labels", "domains"), [([], []), ([1, 1], [0, 1]), ([0, 1], [0, 1]), ([0, 0, 1], [5, 5, 6])])
def test_nothing_to_contrast(backend, device, labels, domains):
    labels, domains = torch.tensor(labels).long(), torch.tensor(domains).long()
    value, grad = check(backend, device, randn(len(labels), 9), labels, domains=domains)
    assert value == 0 and not grad.any()


@each_backend
def test_nan_reaches_the_loss(backend, device):
    x = randn(9, 5).index_fill(0, torch.tensor(3), torch.nan).to(need(backend, device))
    assert value_and_grad(infonce, x, randint(3, 9), backend=backend)[0].isnan()


def test_module(device):
    x, labels, domains = (t.to(device) for t in (randn(20, 9), randint(3, 20), randint(2, 20, seed=1)))
    assert InfoNCELoss(0.2)(x, labels, domains) == infonce(x, labels, domains=domains, tau=0.2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": torch.ones(4)}, ValueError, r"features .*\[N, ..., D\]"),
        ({"labels": torch.eye(4)}, TypeError, "labels .*float32"),
        ({"domains": torch.arange(5)}, ValueError, r"domains .*got \[5\]"),
        ({"tau": -1}, ValueError, "tau .*-1"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        infonce(**{"features": torch.ones(4, 5), "labels": torch.arange(4), **change})
