"""Features `[N, ..., D]` and masks, in `coral`, `infonce` and `supcon`."""

import pytest
import torch
from helpers import assert_like_reference, assert_near, need, randint, randn, value_and_grad
from hypothesis import given
from hypothesis import strategies as st

import fastdg
from fastdg import reference

OPS = ["coral", "infonce", "supcon"]
BACKENDS = ["native", "triton", "torch"]


def batch(shape, seed=0, hidden=3):
    """Features, ids and a mask that hides `hidden` entries in ten. Those are NaN."""
    mask = randint(10, *shape[:-1], seed=seed + 1) >= hidden
    return randn(*shape, seed=seed).masked_fill(~mask[..., None], torch.nan), randint(3, shape[0], seed=seed + 2), mask


def options_of(op, count):
    return {"coral": {"convention": "domainbed"}, "infonce": {"domains": randint(3, count, seed=9)}, "supcon": {}}[op]


def check(op, x, ids, mask, **options):
    _, grad = assert_like_reference(getattr(fastdg, op), getattr(reference, op), x, ids, mask=mask, **options)
    assert mask is None or not grad.cpu()[~mask].any()


@pytest.mark.parametrize("op", OPS)
def test_the_reference_takes_each_unmasked_entry_for_a_sample(op):
    x, ids, mask = batch((9, 2, 3, 4))
    want = getattr(reference, op)(x[mask], ids.repeat_interleave(6)[mask.flatten()])
    assert getattr(reference, op)(x, ids, mask=mask) == want > 0


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("op", OPS)
@given(
    st.integers(0, 12),
    st.lists(st.integers(0, 3), max_size=2),
    st.integers(2, 20),
    st.sampled_from([None, 0, 3, 9, 10]),
    st.integers(0, 99),
)
def test_any_shape_and_mask_equals_the_reference(op, backend, count, middle, width, hidden, seed):
    need(backend, torch.device("cpu"))
    x, ids, mask = batch((count, *middle, width), seed, hidden or 0)
    check(op, x, ids, None if hidden is None else mask, backend=backend, widen=5, **options_of(op, count))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("shape", "hidden"),
    [((70, 2, 2, 9), 3), ((11, 3, 300), 3), ((20, 3, 9), None), ((40, 9), 3), ((5, 2, 9), 10)],
    ids=str,
)
def test_every_back_end(op, backend, shape, hidden, device):
    x, ids, mask = batch(shape, hidden=hidden or 0)
    x = x.transpose(0, -2).contiguous().transpose(0, -2).to(need(backend, device))
    mask = None if hidden is None else torch.stack([mask, ~mask], -1)[..., 0]
    check(op, x, ids, mask, backend=backend, **options_of(op, shape[0]))


@pytest.mark.parametrize("op", ["infonce", "supcon"])
def test_wide_masked_features_whose_exponents_are_not_stored(op, device, monkeypatch):
    device = need("triton", device)
    monkeypatch.setattr("fastdg.kernels.contrast.FEW_ENTRIES", 0)
    x, labels, mask = batch((47, 3, 130))
    check(op, x.to(device), labels, mask, backend="triton", tau=0.01, widen=5, **options_of(op, 47))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("width", [2, 40], ids=["covariance", "gram"])
def test_a_domain_that_the_mask_leaves_too_small_is_left_out(backend, width, device):
    x, domains = randn(8, 3, width), torch.arange(8) % 4
    mask = (domains < 2)[:, None].repeat(1, 3)
    mask[2, 0] = True
    check("coral", x.to(need(backend, device)), domains, mask, backend=backend, convention="domainbed", num_domains=99)


def test_masked_coral_in_pieces(device):
    x, domains, mask = batch((700, 3, 3))
    check("coral", x.to(need("triton", device)), domains, mask, backend="triton", num_domains=3, floors=(0, 0))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_learnt_temperature_under_a_mask(backend, device):
    inputs, slopes = batch((12, 2, 9)), []
    for loss, where, options in (
        (fastdg.supcon, need(backend, device), {"backend": backend}),
        (reference.supcon, "cpu", {}),
    ):
        x, labels, mask, tau = [t.to(where) for t in (*inputs, torch.tensor(0.2))]
        slopes += torch.autograd.grad(loss(x, labels, mask=mask, tau=tau.requires_grad_(), **options), tau)
    assert_near(*slopes, 1e-3)


@pytest.mark.parametrize(
    ("op", "module"),
    [("coral", fastdg.CORALLoss()), ("infonce", fastdg.InfoNCELoss()), ("supcon", fastdg.SupConLoss())],
    ids=OPS,
)
def test_the_modules_take_a_mask(op, module):
    x, ids, mask = batch((9, 2, 4))
    assert module(x, ids, mask=mask) == getattr(fastdg, op)(x, ids, mask=mask)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.cannot_pretend("torch.compile")
def test_they_compile_whole_with_changing_shapes():
    def total(x, ids, mask):
        return sum(loss(x, ids, mask=mask) for loss in (fastdg.coral, fastdg.infonce, fastdg.supcon))

    torch.compiler.reset()
    compiled = torch.compile(total, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in (12, 2, 3, 5), (17, 4, 2, 5):
        torch.testing.assert_close(value_and_grad(compiled, *batch(shape)), value_and_grad(total, *batch(shape)))


@pytest.mark.parametrize("op", OPS)
def test_mistakes_are_named(op):
    (x, ids, mask), loss = batch((4, 3, 2)), getattr(fastdg, op)
    with pytest.raises(ValueError, match=r"mask must have shape \[4, 3\]"):
        loss(x, ids, mask=mask[:, 0])
    with pytest.raises(TypeError, match="mask must be a bool"):
        loss(x, ids, mask=mask.long())
    with pytest.raises(ValueError, match=r"must have shape \[4\]"):
        loss(x, ids.repeat(3))
