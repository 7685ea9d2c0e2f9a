"""Replaying a launcher's plan. Without a GPU, the "compiled" kernels turn addresses back into tensors."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Lock
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_like_reference, need, randint, randn, value_and_grad
from torch.profiler import ProfilerActivity, profile

import fastdg
from fastdg import reference

pytest.importorskip("triton")

import triton

from fastdg.kernels import _launch, _plan

STREAM = 77
IDS = {"domains": randint(3, 24), "num_domains": 3}
LOSSES = {
    "match_infonce": ((24, 3, 130), {"labels": randint(4, 24), "mask": randint(9, 24, 3) > 0}),
    "infonce": ((24, 19), {"labels": randint(4, 24), "domains": randint(3, 24, seed=1)}),
    "supcon": ((24, 19), {"labels": randint(4, 24), "tau": torch.tensor(0.2)}),
    "coral": ((24, 130), IDS),
    "mmd": ((24, 19), IDS),
    "match_distance": ((24, 3, 19), {}),
}
each_loss = pytest.mark.parametrize("op", LOSSES)


def tensor_at(address, like):
    memory = (ctypes.c_char * like.itemsize).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype)


@pytest.fixture
def launches(device, monkeypatch):
    """Counts ordinary launches. With `stubbed`, a replayed one is only counted."""
    found, launch, interpreter = SimpleNamespace(ordinary=0, replayed=0, stubbed=False), _launch.launch, Lock()
    need("triton", device)

    def interpret(kernel, grid, *args, **options):
        with interpreter:
            launch(kernel, grid, *args, **options)

    def replayed(kernel, given, x, y, z, stream, function, metadata, *rest):
        assert (stream, function, metadata, rest[:3]) == (STREAM, "function", "metadata", (None,) * 3)
        assert len(rest[3:]) == len(kernel.arg_names)
        found.replayed += 1
        if not found.stubbed:
            values = [
                tensor_at(new, old) if torch.is_tensor(old) else new for new, old in zip(rest[3:], given, strict=False)
            ]
            interpret(kernel, (x, y, z), *values, *rest[3 + len(given) :])

    def ordinary(kernel, grid, *args, **options):
        found.ordinary += 1
        if device.type == "cuda":
            return launch(kernel, grid, *args, **options)
        interpret(kernel, grid, *args, **options)
        return SimpleNamespace(run=partial(replayed, kernel, args), function="function", packed_metadata="metadata")

    monkeypatch.setattr(_launch, "launch", ordinary)
    if device.type == "cpu":
        monkeypatch.setattr(_plan, "why_not_replayed", lambda device: None)
        monkeypatch.setattr(_plan, "current_stream", lambda device: STREAM)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    monkeypatch.setattr(_plan, "compiled_kernels", {})
    _plan.plan_for.cache_clear()
    yield found
    _plan.plan_for.cache_clear()


def check(op, x, **more):
    options = LOSSES[op][1] | more
    return assert_like_reference(getattr(fastdg, op), getattr(reference, op), x, backend="triton", **options)


@each_loss
def test_second_call_is_replayed_on_its_own_tensors(device, launches, op):
    first = randn(*LOSSES[op][0]).to(device)
    answer = check(op, first)
    launches.ordinary = 0
    check(op, randn(*LOSSES[op][0], seed=1).to(device))
    again = check(op, first)
    assert launches.ordinary == 0
    assert torch.equal(answer[0], again[0]) and torch.equal(answer[1], again[1])


@each_loss
def test_repeated_small_call_is_few_launches_and_three_allocations(device, launches, op):
    if device.type == "cuda":
        pytest.skip("the count is of the stand-ins for compiled kernels")
    x, upstream = randn(*LOSSES[op][0]).requires_grad_(), torch.ones(())
    loss = partial(getattr(fastdg, op), x, **LOSSES[op][1], backend="triton")
    loss().backward()
    launches.stubbed = True
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        torch.autograd.grad(loss(), x, upstream)
    operations = [event.name for event in recorded.events() if event.name.startswith("aten::")]
    # Host tensors' ids and tau are checked by reading them. tests/gpu/test_cuda_semantics.py counts on a device.
    checks = {"aten::aminmax", "aten::fill_", "aten::item", "aten::_local_scalar_dense"}
    assert 0 < launches.replayed <= 8
    assert set(operations) - checks == {"aten::new_empty", "aten::empty"}
    assert operations.count("aten::empty") <= 3 + (op == "supcon")  # A learnt tau has a gradient of its own.


def test_what_triton_specialises_on_is_not_replayed_for_another(device, launches):
    room = randn(24 * 19 * 2 + 1).to(device)
    check("infonce", room[: 24 * 19].view(24, 19))
    for other in (room[1 : 24 * 19 + 1].view(24, 19), room[: 24 * 38].view(24, 38)[:, ::2]):
        launches.ordinary = 0
        check("infonce", other)
        assert launches.ordinary


def test_a_new_batch_size_is_replayed_unless_triton_would_compile_anew(device, launches):
    def ordinary_launches(n, d):
        launches.ordinary = 0
        assert_like_reference(
            fastdg.infonce, reference.infonce, randn(n, d).to(device), randint(3, n), backend="triton"
        )
        return launches.ordinary

    assert ordinary_launches(21, 19) and not ordinary_launches(22, 19) and not ordinary_launches(130, 21)
    assert ordinary_launches(21, 16) and ordinary_launches(21, 70)


def test_threads_share_plans_while_the_batch_size_changes(device, launches):
    def run(seed):
        x, labels = randn(10 + seed % 3, 19, seed=seed).to(device), randint(3, 10 + seed % 3, seed=seed)
        assert_like_reference(fastdg.infonce, reference.infonce, x, labels, backend="triton")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(9)))
    assert _plan.plan_for.cache_info().currsize == 3 < _plan.plan_for.cache_info().maxsize


def test_backward_reads_features_that_a_hook_has_laid_out_anew(device, launches):
    x = randn(19, 3, 24).to(device).permute(2, 1, 0)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved):
        check("match_distance", x)


def test_backward_folds_in_each_upstream_gradient(device, launches):
    x, labels = randn(24, 19).to(device).requires_grad_(), randint(4, 24).to(device)
    loss, factors = fastdg.infonce(x, labels, backend="triton"), torch.tensor([1.0, -4.0], device=device)
    once, scaled = (torch.autograd.grad(loss, x, factor, retain_graph=True)[0] for factor in factors)
    assert torch.equal(-4 * once, scaled)
    assert torch.equal(once, value_and_grad(fastdg.infonce, x, labels, backend="triton")[1])


@pytest.mark.parametrize(("version", "reason"), [("4.0.0", "this is 4.0.0"), ("3.6.0", "does not know")])
def test_unknown_triton_is_not_replayed(monkeypatch, version, reason):
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(_plan.probe, "launch_one", lambda device: SimpleNamespace(start=print))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        assert reason in _plan.why_not_replayed.__wrapped__(torch.device("cuda", 0))
