import math

import pytest
import torch
from helpers import assert_like_reference, assert_near, need, randint, randn, value_and_grad
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdg import MatchInfoNCELoss, match_infonce, reference
from fastdg._shared import _backends

BACKENDS = _backends.SERVES["match_infonce"]
each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_form = pytest.mark.parametrize("d", [19, 300], ids=["narrow", "wide"])


def check(backend, device, x, labels, **options):
    x = x.to(need(backend, device))
    return assert_like_reference(match_infonce, reference.match_infonce, x, labels, backend=backend, **options)


def test_reference_is_the_formula():
    x, labels, tau = randn(4, 3, 5).double(), [0, 1, 0, 2], 0.3
    e = lambda a, b: math.exp(torch.cosine_similarity(a, b, dim=0) / tau)  # noqa: E731
    costs = []
    for row, label in zip(x, labels, strict=True):
        for j in range(3):
            negatives = sum(e(row[j], y) for other, c in zip(x, labels, strict=True) if c != label for y in other)
            costs += [-math.log(e(row[j], row[k]) / (e(row[j], row[k]) + negatives)) for k in range(3) if k != j]
    assert reference.match_infonce(x, torch.tensor(labels), tau=tau).item() == pytest.approx(sum(costs) / len(costs))
    assert reference.match_infonce(x, torch.tensor(labels), tau=tau, reduction="sum").item() == pytest.approx(
        sum(costs)
    )


@each_backend
@pytest.mark.parametrize("shape", [(2, 2, 1), (7, 3, 33), (53, 5, 123), (45, 3, 507), (11, 2, 2049), (3, 70, 9)])
@pytest.mark.parametrize("masked", [False, True])
def test_equals_reference(backend, device, shape, masked):
    mask = randint(4, *shape[:2]) > 0 if masked else None
    check(backend, device, randn(*shape), randint(5, shape[0]), mask=mask, reduction="sum" if masked else "mean")


@each_backend
def test_any_batch(backend, device):
    @settings(max_examples=10 if backend == "triton" else 60)
    @given(
        st.integers(0, 40),
        st.integers(1, 6),
        st.integers(2, 140),
        st.integers(1, 9),
        st.floats(0.05, 2),
        st.integers(0, 99),
    )
    def run(b, k, d, classes, tau, seed):
        labels = (randint(classes, b, seed=seed) - 3) * 2**40  # Equal in their low 32 bits.
        check(backend, device, randn(b, k, d, seed=seed), labels, tau=tau, mask=randint(5, b, k, seed=seed + 1) > 0)

    run()


@pytest.mark.parametrize("tau", [0.05, 0.01])
@pytest.mark.parametrize("b", [61, 167, 275])  # the last fills the largest tile
def test_native_on_every_vector_width(vector_width, threads, device, b, tau):
    check("native", device, randn(b, 3, 277), randint(3, b), mask=randint(9, b, 3) > 0, tau=tau)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_batch_too_large_to_keep_its_tiles(backend, device):
    check(backend, device, randn(1101, 3, 20), randint(40, 1101), mask=randint(19, 1101, 3) > 0)


@each_backend
@each_form
@pytest.mark.parametrize("tau", [0.001, 0.019, 0.02, 10])
@pytest.mark.parametrize("spread", [1e-3, 1.0])
def test_any_tau_and_positives_near_one(backend, device, d, tau, spread):
    x = randn(20, 1, d) + spread * randn(20, 3, d, seed=1) + 2
    check(backend, device, x, randint(4, 20), tau=tau, widen=max(1, 0.05 / tau))


@each_backend
def test_negatives_all_opposite_at_small_tau(backend, device):
    x = (randn(6, 2, 8) * 0.01 + 1) * torch.tensor([1, -1] * 3)[:, None, None]
    check(backend, device, x, torch.tensor([0, 1] * 3), tau=0.001, mask=torch.arange(12).view(6, 2) > 0, widen=50)


@each_backend
@each_form
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(backend, device, d, dtype, autocast):
    with torch.autocast(need(backend, device).type, dtype, enabled=autocast):
        check(backend, device, randn(30, 3, d).to(dtype), randint(4, 30), widen=5 if dtype == torch.float16 else 30)


@each_backend
@each_form
def test_autocast_leaves_float32_alone(backend, device, d):
    with torch.autocast(need(backend, device).type, torch.bfloat16):
        check(backend, device, randn(30, 3, d), randint(4, 30))


@each_backend
def test_tiny_float16_loss_keeps_its_scaled_gradient(backend, device):
    x, labels = (randn(30, 1, 60) + 0.1 * randn(30, 3, 60, seed=1)).half(), randint(4, 30)
    _, grad = value_and_grad(
        lambda x, y: match_infonce(x, y, backend=backend) * 2.0**24, x.to(need(backend, device)), labels
    )
    _, want = value_and_grad(reference.match_infonce, x.double(), labels)
    assert want.abs().max() < 1e-5
    assert_near(grad, want * 2.0**24, 1e-2)


@each_backend
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_any_scale(backend, device, size):
    check(backend, device, randn(9, 3, 20) * size, randint(3, 9), floors=(0, 0))


@each_backend
def test_any_strides(backend, device):
    device = need(backend, device)
    labels, mask = randint(3, 18).to(device)[::2], (randint(5, 3, 9) > 0).to(device).T
    check(backend, device, randn(41, 3, 9).to(device).permute(2, 1, 0)[..., 1::2], labels, mask=mask)
    check(backend, device, randn(9, 1, 20).to(device).expand(9, 3, 20), labels.to(torch.uint8), tau=0.5)


@each_backend
@each_form
def test_row_of_zeros(backend, device, d):
    x = randn(9, 3, d)
    x[2, 1] = 0
    _, grad = check(backend, device, x, randint(3, 9))
    assert not grad[2, 1].any()


@each_backend
@each_form
@pytest.mark.parametrize("case", ["one class", "no pair", "empty", "no domains", "all masked"])
def test_nothing_to_contrast(backend, device, d, case):
    b, k = {"no pair": (5, 1), "empty": (0, 3), "no domains": (5, 0)}.get(case, (5, 3))
    labels = torch.arange(b) * (case != "one class")
    mask = torch.zeros(b, k, dtype=torch.bool) if case == "all masked" else None
    value, grad = check(backend, device, randn(b, k, d), labels, mask=mask)
    assert value == 0 and not grad.any()


@each_backend
@each_form
def test_masked_nan_reaches_nothing(backend, device, d):
    mask = randint(3, 9, 3) > 0
    _, grad = check(backend, device, randn(9, 3, d).masked_fill(~mask[..., None], torch.nan), randint(3, 9), mask=mask)
    assert not grad.cpu()[~mask].any()


@each_backend
@each_form
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(("k", "classes"), [(3, 3), (3, 1), (1, 3)])
def test_unmasked_nan_reaches_loss_and_gradient(backend, device, d, bad, k, classes):
    x = randn(9, k, d)
    x[4, 0, 7] = bad
    value, grad = value_and_grad(match_infonce, x.to(need(backend, device)), randint(classes, 9), backend=backend)
    assert value.isnan() and grad.isnan().any()


@each_backend
def test_repeats_bit_for_bit_and_leaves_inputs_alone(backend, device):
    x, labels = randn(70, 3, 40).to(need(backend, device)), randint(5, 70)
    before = x.clone()
    first, second = (value_and_grad(match_infonce, x, labels, backend=backend) for _ in range(2))
    assert torch.equal(first[0], second[0]) and torch.equal(first[1], second[1]) and torch.equal(x, before)


def test_float64(device):
    check("torch", device, randn(9, 3, 20).double(), randint(3, 9), widen=1e-8)
    match_infonce(randn(9, 3, 20).double().to(device), randint(3, 9).to(device))
    assert _backends.used["match_infonce"] == "torch"


def test_module(device):
    x, labels, mask = randn(9, 3, 20).to(device), randint(3, 9).to(device), (randint(4, 9, 3) > 0).to(device)
    loss = MatchInfoNCELoss(0.2, reduction="sum")
    assert loss(x, labels, mask) == match_infonce(x, labels, tau=0.2, mask=mask, reduction="sum")
    with pytest.raises(ValueError, match="tau"):
        MatchInfoNCELoss(0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": torch.ones(4, 5)}, ValueError, r"features .*\[B, K, D\], got \[4, 5\]"),
        ({"features": torch.ones(4, 3, 0)}, ValueError, "features must be at least 1 wide"),
        ({"features": torch.ones(4, 3, 5).long()}, TypeError, "features .*torch.int64"),
        ({"labels": torch.ones(5).long()}, ValueError, r"labels .*\[4\].*got \[5\]"),
        ({"labels": torch.ones(4)}, TypeError, "labels .*torch.float32"),
        ({"labels": torch.eye(4).long()}, ValueError, r"labels .*one-hot.*\[4, 4\]"),
        ({"labels": [0, 1, 0, 1]}, TypeError, "labels .*list"),
        ({"labels": torch.ones(4, device="meta").long()}, ValueError, "labels .*cpu, got meta"),
        ({"mask": torch.ones(4, 3)}, TypeError, "mask .*float32"),
        ({"mask": torch.ones(4, 2).bool()}, ValueError, r"mask .*\[4, 3\], got \[4, 2\]"),
        ({"mask": torch.ones(4, 3, device="meta").bool()}, ValueError, "mask .*meta"),
        ({"tau": 0}, ValueError, "tau .*0"),
        ({"tau": math.nan}, ValueError, "tau .*nan"),
        ({"tau": torch.ones(1)}, ValueError, "tau .*0-d"),
        ({"reduction": "none"}, ValueError, "reduction .*'none'"),
        ({"group": "world"}, TypeError, "group .*str"),
        ({"backend": "faiss"}, ValueError, "backend .*'faiss'"),
        ({"backend": "native", "features": torch.ones(4, 3, 5).double()}, RuntimeError, "native.*float64"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        match_infonce(**{"features": torch.ones(4, 3, 5), "labels": torch.arange(4), **change})
