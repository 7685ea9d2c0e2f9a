"""How the launchers share out their work, and that the pieces join to the reference's answer."""

import math

import pytest
import torch
from helpers import assert_like_reference, assert_near, need, randint, randn, value_and_grad

import fastdg
from fastdg import reference

pytest.importorskip("triton")

from fastdg.kernels import _launch, coral, infonce

MULTIPROCESSORS = 132  # An H100's.


@pytest.fixture
def device(device):
    return need("triton", device)


@pytest.fixture
def grids(monkeypatch):
    """Each kernel's latest grid. Tensors with no memory are not run."""
    found, launch = {}, _launch.launch

    def watched(kernel, grid, first, /, *args, **options):
        found[kernel.__name__] = grid
        if not first.is_meta:
            launch(kernel, grid, first, *args, **options)

    monkeypatch.setattr(_launch, "launch", watched)
    return found


@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize(
    ("kernel", "example"),
    [
        ("gram_kernel", coral.example((96, 2048), torch.float32, "gram")),
        ("group_kernel", coral.example((65536, 512), torch.bfloat16)),
        ("narrow_kernel", infonce.example((2048, 4, 128), torch.bfloat16)),
        ("positives_kernel", infonce.example((64, 5, 2048), torch.float32)),
        ("positives_kernel", infonce.example((64, 5, 64), torch.float32)),
    ],
)
def test_small_shapes_fill_the_card(grids, monkeypatch, hopper, kernel, example):
    monkeypatch.setattr(_launch, "is_hopper", lambda device: hopper)
    example.run()
    assert math.prod(grids[kernel]) >= MULTIPROCESSORS


def check_twice(op, x, *args, **options):
    function = getattr(fastdg, op)
    first = assert_like_reference(function, getattr(reference, op), x, *args, backend="triton", **options)
    second = value_and_grad(function, x, *args, backend="triton", **options)
    assert torch.equal(first[0], second[0]) and torch.equal(first[1], second[1])


def test_gram_matrix_in_pieces(device, grids):
    check_twice("coral", 9 * randn(37, 601).to(device), randint(3, 37))
    assert grids["gram_kernel"][2] == 5


@pytest.mark.parametrize("n", [4096, 5003])
def test_grouping_in_pieces_is_a_stable_sort(device, grids, n):
    ids = torch.tensor([0, 2, 3])[randint(3, n)].to(device)
    order, owner, starts, sizes = coral.group_by_domain(ids, domains=5, padded=n)
    ascending, places = ids.sort(stable=True)
    counts = ids.bincount(minlength=5)
    assert order.tolist() == places.tolist() and owner.tolist() == ascending.tolist()
    assert sizes[:5].tolist() == counts.tolist() and starts[:5].tolist() == (counts.cumsum(0) - counts).tolist()
    assert grids["group_kernel"][1] > 1


def test_narrow_gradient_in_pieces_from_stored_cosines(device, grids, monkeypatch):
    monkeypatch.setattr(infonce, "PIECE_ENTRIES", 32)
    monkeypatch.setattr(infonce, "FEW_ENTRIES", 0)
    check_twice("match_infonce", randn(27, 5, 19).to(device), randint(4, 27), mask=randint(9, 27, 5) > 0)
    assert grids["narrow_kernel"][1] == 2 and grids["positives_kernel"] == (68,)


@pytest.mark.parametrize(("dtype", "written"), [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)])
def test_gradient_is_written_in_the_narrowest_dtype_that_keeps_its_range(device, dtype, written):
    x, ids = randn(12, 9).to(device, dtype), randint(2, 12).to(device)
    _, contrastive = infonce.infonce(x, ids, None, None, tau=0.1, mean=True, need_grad=True, own=12, exchange=None)
    _, alignment = coral.coral(x, ids, 2, gram=False, weight=1.0, mean_weight=1.0, need_grad=True, pool=None)
    assert contrastive.dtype == alignment.dtype == written


def test_traced_op_gives_the_gradient_dtype_that_it_promises(device):
    x, ids = randn(12, 9).to(device, torch.bfloat16), randint(2, 12).to(device)
    arguments = x, True, ids, 2, False, None, "triton"
    torch.library.opcheck(torch.ops.fastdg.coral, arguments, test_utils="test_faketensor")


def entry_stats(x, labels, domains, tau):
    """What the ranks exchange: each entry's log-sum-exp and slope, and the summed loss and number of pairs."""
    unit = torch.nn.functional.normalize(x.double(), dim=1)
    similarity, same = unit @ unit.T / tau, labels[:, None] == labels
    lse = similarity.masked_fill(same, -torch.inf).logsumexp(1)
    margins, positive = lse[:, None] - similarity, same & (domains[:, None] != domains)
    losses, slopes = torch.nn.functional.softplus(margins) * positive, margins.sigmoid() * positive
    return torch.stack([lse, slopes.sum(1)]), torch.stack([losses.sum(), positive.sum().double()])


@pytest.mark.parametrize(("d", "own"), [(19, 70), (130, 70), (19, 0), (19, 1)])
def test_sorted_batch_with_other_ranks_equals_reference(device, monkeypatch, d, own):
    for name, value in {"SORTED_ENTRIES": 0, "STORED_ENTRIES": 0, "PIECE_ENTRIES": 64}.items():
        monkeypatch.setattr(infonce, name, value)
    x, labels, domains = randn(330, d), randint(9, 330), randint(3, 330, seed=1)
    labels[:own] = labels[:own] // 2 + 5  # The others' first rows hold no positive, and label 9 is only ours.
    all_stats, all_totals = entry_stats(x, labels, domains, tau=0.1)

    def exchange(stats, totals):
        assert_near(stats[:, :own], all_stats[:, :own], 1e-5)
        stats.copy_(all_stats)
        totals.copy_(all_totals)

    on_device = x.to(device), labels.to(device), domains.to(device)
    loss, grad = infonce.infonce(*on_device, None, tau=0.1, mean=True, need_grad=True, own=own, exchange=exchange)
    want, want_grad = value_and_grad(reference.infonce, x.double(), labels, domains=domains, tau=0.1)
    assert_near(loss, want, 1e-4)
    assert_near(grad, want_grad[:own], 1e-3)


def test_sorted_batch_with_other_ranks_visits_few_tiles_for_its_positives(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("only the interpreter can count products")
    from triton.runtime.interpreter import InterpreterBuilder

    products, dot, launch = [], InterpreterBuilder.create_dot, _launch.launch

    def up_to_positives(kernel, *args, **options):
        if kernel in (infonce.prepare_kernel, infonce.positives_kernel):
            launch(kernel, *args, **options)

    monkeypatch.setattr(_launch, "launch", up_to_positives)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *args: products.append(1) or dot(*args))
    monkeypatch.setattr(infonce, "STORED_ENTRIES", 0)
    labels = torch.arange(1152) % 64
    options = {"tau": 0.1, "mean": True, "need_grad": False, "own": 576, "exchange": lambda stats, totals: None}
    infonce.infonce(randn(1152, 8), labels, None, None, **options)
    tile = infonce.TALL_POSITIVES
    unsorted = (576 // tile.rows) * (1152 // tile.columns) * (64 // tile.depth)
    assert 0 < len(products) < unsorted / 5
