"""Each way through the contrastive losses' launcher, on batches that take every loop at least twice."""

import pytest
import torch
from helpers import assert_like_reference, assert_near, need, randint, randn, value_and_grad

import fastdg
from fastdg import reference

pytest.importorskip("triton")

from fastdg.kernels import _launch, _plan, _wide, contrast


@pytest.fixture
def device(device, monkeypatch):
    """Small batches then take the paths of large ones."""
    for name, value in {"FEW_ENTRIES": 0, "FEW_LABELS": 100, "PIECE": 128, "SUMS_SIDE": 256}.items():
        monkeypatch.setattr(contrast, name, value)
    monkeypatch.setattr(_wide, "SIDE", 256)
    if device.type == "cpu":
        monkeypatch.setattr(_launch, "is_hopper", lambda device: True)
    _plan.plan_for.cache_clear()
    yield need("triton", device)
    _plan.plan_for.cache_clear()


def check(op, x, *args, widen=1, **options):
    return assert_like_reference(
        getattr(fastdg, op), getattr(reference, op), x, *args, backend="triton", widen=widen, **options
    )


each_width = pytest.mark.parametrize("d", [19, 130], ids=["narrow", "wide"])


@pytest.mark.parametrize(  # The flat batches are the wide ones with few classes and no mask.
    ("d", "classes", "tau", "masked"),
    [(19, 2, 0.1, False), (19, 9, 0.1, True), (19, 2, 0.01, True), (130, 9, 0.1, True), (130, 2, 0.01, True)],
)
def test_matched_rows(device, d, classes, tau, masked):
    mask = randint(9, 131, 4) > 0 if masked else None
    check("match_infonce", randn(131, 4, d).to(device), randint(classes, 131), tau=tau, mask=mask)


@each_width
@pytest.mark.parametrize(("op", "tau"), [("infonce", 0.1), ("supcon", 0.1), ("supcon", 3.0)])
def test_flat_batch(device, d, op, tau):
    options = {"domains": randint(3, 397, 2)[:, 1]} if op == "infonce" else {}
    check(op, randn(397, d).to(device), randint(3, 397, 2, seed=1)[:, 0], tau=tau, **options)


@pytest.mark.parametrize(("hopper", "split", "width"), [*contrast.NARROW, (False, True, 300), (True, False, 300)])
def test_every_tile(device, monkeypatch, hopper, split, width):
    if device.type == "cuda" and hopper != _launch.is_hopper(device):
        pytest.skip("a GPU runs only its own tiles")
    monkeypatch.setattr(_launch, "is_hopper", lambda device: hopper)
    x = randn(47, 3, width - 3).to(device, torch.float32 if split else torch.float16)
    check("match_infonce", x, randint(5, 47), widen=1 if split else 5)


@each_width
def test_tiles_with_one_label_and_no_positive_are_skipped(device, monkeypatch, d):
    if device.type != "cpu":
        pytest.skip("only the interpreter can count products")
    from triton.runtime.interpreter import InterpreterBuilder

    products, dot = [], InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *args: products.append(1) or dot(*args))
    monkeypatch.setattr(_wide, "multiply", lambda *args: None)

    def count(labels):
        products.clear()
        value_and_grad(fastdg.match_infonce, randn(128, 4, d).half(), labels, backend="triton")
        return len(products)

    assert count(torch.zeros(128, dtype=torch.int64)) < count(torch.arange(128)) / 2


def entry_stats(x, labels, domains, tau):
    """What the ranks exchange: each entry's log-sum-exp and slope, and the summed loss and number of pairs."""
    unit = torch.nn.functional.normalize(x.double(), dim=1)
    similarity, same = unit @ unit.T / tau, labels[:, None] == labels
    lse = similarity.masked_fill(same, -torch.inf).logsumexp(1)
    margins, positive = lse[:, None] - similarity, same & (domains[:, None] != domains)
    losses, slopes = torch.nn.functional.softplus(margins) * positive, margins.sigmoid() * positive
    return torch.stack([lse, slopes.sum(1)]), torch.stack([losses.sum(), positive.sum().double()])


@pytest.mark.parametrize(("d", "own", "few"), [(19, 140, 0), (130, 140, 0), (130, 70, 999), (19, 0, 0), (19, 1, 0)])
def test_own_rows_against_other_ranks(device, monkeypatch, d, own, few):
    monkeypatch.setattr(contrast, "FEW_ENTRIES", few)
    x, labels, domains = randn(330, d), randint(9, 330), randint(3, 330, seed=1)
    labels[:own] = labels[:own] // 2 + 5  # Some labels are only theirs, and 9 is only ours.
    all_stats, all_totals = entry_stats(x, labels, domains, tau=0.1)

    def exchange(stats, totals):
        assert_near(stats[:, :own], all_stats[:, :own], 1e-5)
        stats.copy_(all_stats)
        totals.copy_(all_totals)

    given = x.to(device), labels.to(device), domains.to(device)
    loss, gradients = contrast.contrast(*given, None, 0.1, "infonce", True, True, own, exchange)
    (grad,) = gradients.finish(given[0], gradients.saved, torch.ones_like(loss), torch.float32)
    want, want_grad = value_and_grad(reference.infonce, x.double(), labels, domains=domains, tau=0.1)
    assert_near(loss, want, 1e-4)
    assert_near(grad, want_grad[:own], 1e-3)
