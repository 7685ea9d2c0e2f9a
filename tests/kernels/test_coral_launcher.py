"""How CORAL's launcher shares out its work, and that the pieces join to the reference's answer."""

import math

import pytest
import torch
from helpers import assert_like_reference, assert_near, need, randint, randn, value_and_grad
from torch.utils._python_dispatch import TorchDispatchMode

import fastdg
from fastdg import reference

pytest.importorskip("triton")

from fastdg.kernels import _launch, _plan, coral

MULTIPROCESSORS = 132  # An H100's.


@pytest.fixture
def device(device):
    return need("triton", device)


@pytest.fixture(params=[False, True], ids=["ampere", "hopper"])
def each_card(request, monkeypatch, device):
    if request.param and device.type == "cuda" and not _launch.is_hopper(device):
        pytest.skip("Hopper's tiles need its shared memory")
    monkeypatch.setattr(_launch, "is_hopper", lambda device: request.param)
    _plan.plan_for.cache_clear()
    yield
    _plan.plan_for.cache_clear()


@pytest.fixture
def grids(monkeypatch):
    """Each kernel's latest grid. Tensors with no memory are not run."""
    found, run = {}, _plan.Pass.run

    def watched(self, tensors, device, *args):
        found.update({kernel.__name__: grid for kernel, grid, *_ in self.steps})
        if device.type != "meta":
            run(self, tensors, device, *args)

    monkeypatch.setattr(_plan.Pass, "run", watched)
    return found


def check_twice(x, ids, **options):
    options |= {"backend": "triton", "convention": "domainbed"}
    first = assert_like_reference(fastdg.coral, reference.coral, x, ids, floors=(0, 0), **options)
    second = value_and_grad(fastdg.coral, x, ids, **options)
    assert torch.equal(first[0], second[0]) and torch.equal(first[1], second[1])


@pytest.mark.parametrize(
    ("kernel", "example"),
    [
        ("gram_kernel", coral.example((96, 2048), torch.float32, "gram")),
        ("group_kernel", coral.example((65536, 512), torch.bfloat16)),
    ],
)
def test_small_shapes_fill_the_card(grids, each_card, kernel, example):
    example.run()
    assert math.prod(grids[kernel]) >= MULTIPROCESSORS


def test_gram_matrix_in_pieces(device, grids):
    check_twice(9 * randn(37, 601).to(device), randint(3, 37))
    assert grids["gram_kernel"][2] == 5


@pytest.mark.parametrize("n", [4096, 5003])
def test_grouping_in_pieces_is_a_stable_sort(device, grids, n):
    ids, groups = torch.tensor([0, 2, 3])[randint(3, 2 * n)].to(device)[::2], []

    @_plan.planned
    def group(plan, ids):
        buffers = coral.group_by_domain(plan, ids, 5, plan.scratch(dtype=torch.int32))
        plan.call(lambda *tensors: groups.extend(x.tolist() for x in tensors), *buffers)

    group(ids)
    (ascending, places), counts = ids.sort(stable=True), ids.bincount(minlength=5)
    assert groups == [x.tolist() for x in (places, ascending, counts.cumsum(0) - counts, counts)]
    assert grids["group_kernel"][1] > 1


def test_domains_that_start_on_within_and_after_the_gradients_tiles(device, each_card):
    ids = torch.arange(7).repeat_interleave(torch.tensor([128, 0, 3, 1, 200, 52, 0]))
    x = randn(384, 16) * (1 + ids[:, None])
    check_twice(x.to(device), ids.flip(0), num_domains=7)


@pytest.mark.parametrize("d", [1, 40], ids=["covariance", "gram"])
def test_more_domains_than_rows(device, grids, d):
    check_twice(randn(20, d).to(device), randint(4, 40)[::2] * 2**33, num_domains=2**35)
    assert grids["group_kernel"] == (20, 1) and ("gram_kernel" in grids) == (d == 40)


@pytest.mark.parametrize("gram", [True, False])
def test_upstream_scales_the_gradient_before_it_is_rounded(device, gram):
    x, ids = (randn(12, 9) / 200).to(device, torch.float16), randint(2, 12).to(device)
    _, gradients = coral.launcher(x, ids, 2, gram, 1 / 324, 0.0, False)
    (grad,) = gradients.finish(x, gradients.saved, torch.tensor(2.0**24, device=device), torch.float16)
    want = value_and_grad(reference.coral, x.cpu().double(), ids)[1]
    assert grad.dtype == torch.float16 and not want.half().any()
    assert_near(grad, want * 2**24, 5e-3)


@pytest.mark.parametrize("convention", ["paper", "domainbed"])
@pytest.mark.parametrize(("n", "d", "domains"), [(96, 2048, 3), (96, 2048, 345), (4096, 64, 3), (512, 8, 100)])
def test_small_call_is_few_launches_and_three_allocations(device, monkeypatch, convention, n, d, domains):
    x, ids = randn(n, d).to(device).requires_grad_(), randint(domains, n).to(device)
    upstream, steps, operations = torch.ones((), device=device), [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            operations.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    def both_ways():
        loss = fastdg.coral(x, ids, num_domains=domains, convention=convention, backend="triton")
        torch.autograd.grad(loss, x, upstream)

    fastdg.coral(x[:4, :4], ids[:4], backend="triton")  # Any trial of the kernels is then over.
    monkeypatch.setattr(_plan.Pass, "run", lambda self, *_: steps.extend(self.steps))
    monkeypatch.setattr("fastdg.losses._domains.check_on_host", lambda *_: None)  # As with ids on a GPU.
    monkeypatch.setattr("fastdg.losses._fused.is_traced", lambda *_: False)  # The watch would pass for a tracer.
    with Watch():
        both_ways()
    assert len(steps) <= 8 and all(grid for _, grid, *_ in steps)
    assert [name for name in operations if name != "detach"] == ["new_empty"] * 3


def test_traced_op_gives_the_gradient_dtype_that_it_promises(device):
    x, ids = randn(12, 9).to(device, torch.bfloat16), randint(2, 12).to(device)
    arguments = x, True, ids, 2, False, None, "triton"
    torch.library.opcheck(torch.ops.fastdg.coral, arguments, test_utils="test_faketensor")
