"""The pretend GPU's own rules. On a real GPU the same tests show whether they are CUDA's rules."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from steps import recorded_waits

WAITING = {
    "item": lambda x, ids: x.sum().item(),
    "tolist": lambda x, ids: x.tolist(),
    "bool": lambda x, ids: bool(x.any()),
    "nonzero": lambda x, ids: ids.nonzero(),
    "where": lambda x, ids: torch.where(x > 0),
    "mask": lambda x, ids: x[x > 0],
    "unique": lambda x, ids: ids.unique(),
    "bincount": lambda x, ids: ids.bincount(minlength=4),
    "repeat_interleave": lambda x, ids: x.repeat_interleave(ids),
    "one_hot": lambda x, ids: F.one_hot(ids),
    "size from a tensor": lambda x, ids: torch.arange(ids.max(), device=x.device),
    "slice by a tensor": lambda x, ids: x[: ids.max()],
    "list index": lambda x, ids: x[[0, 2]],
    "host index": lambda x, ids: x[torch.arange(2)],
    "to the host": lambda x, ids: x.cpu(),
    "to the device": lambda x, ids: torch.ones(2).to(x),
    "copy_": lambda x, ids: x.copy_(torch.ones(4)),
    "tensor": lambda x, ids: torch.tensor([1.0], device=x.device),
    "new_tensor": lambda x, ids: x.new_tensor([1.0]),
}
NOT_WAITING = {
    "arithmetic": lambda x, ids: x * torch.tensor(2.0) + 1,
    "device index": lambda x, ids: x[ids][1:, None],
    "masked number": lambda x, ids: x.__setitem__(x > 0, 0),
    "where": lambda x, ids: torch.where(x > 0, x, 0),
    "one_hot": lambda x, ids: F.one_hot(ids, 4),
    "repeat_interleave": lambda x, ids: x.repeat_interleave(ids, output_size=6),
    "pinned copy": lambda x, ids: torch.ones(2).pin_memory().to(x.device, non_blocking=True),
}
REFUSED = {
    "sum": (lambda x: x + torch.ones(4), "same device"),
    "cat": (lambda x: torch.cat([x, torch.ones(4)]), "same device"),
    "layer": (lambda x: torch.nn.Linear(4, 2)(x), "same device"),
    "device index": (lambda x: torch.ones(4)[x.long()], "indices should be"),
    "numpy": (lambda x: x.numpy(), "to numpy"),
    "pin": (lambda x: x.pin_memory(), "cannot pin"),
    "host generator": (lambda x: x.normal_(generator=torch.Generator()), "device type for generator"),
    "cuda generator": (lambda x: torch.rand(2, generator=torch.Generator("cuda")), "device type for generator"),
}


def waits_of(call, device):
    x, ids = torch.ones(4, device=device), torch.arange(4, device=device)
    with recorded_waits() as waits:
        call(x, ids)
    return waits()


@pytest.mark.parametrize("name", WAITING)
def test_waits(name, device):
    assert waits_of(WAITING[name], device)


@pytest.mark.parametrize("name", NOT_WAITING)
def test_does_not_wait(name, device):
    assert not waits_of(NOT_WAITING[name], device)


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused(name, device):
    call, message = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        call(torch.ones(4, device=device))


def test_results_gradients_copies_and_saved_tensors_stay_on_the_device(device):
    seen = []

    class Watched(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            seen.append(gradient.device)
            return 2 * gradient

    on_host = torch.ones(2, 2, requires_grad=True)
    x = on_host.to(device)
    (gradient,) = torch.autograd.grad(Watched.apply(x).exp().sum(), x)
    x.exp().sum().backward()
    torch.save(gradient, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert {tensor.device for tensor in (x.T, gradient, copy.deepcopy(gradient), loaded)} == {*seen} == {device}
    assert on_host.is_cpu and on_host.grad.is_cpu and torch.load(io.BytesIO(file.getvalue()), "cpu").is_cpu


def test_random_state_and_autocast_are_apart_from_the_hosts(device):
    host, card = torch.get_rng_state(), torch.cuda.get_rng_state(device)
    x = torch.rand(4, 4, device=device)
    assert torch.equal(host, torch.get_rng_state()) and not torch.equal(card, torch.cuda.get_rng_state(device))
    with torch.autocast("cuda", torch.float16), torch.autocast("cpu", enabled=False):
        dtypes = (x @ x).dtype, (x @ x).softmax(0).dtype, (x.cpu() @ x.cpu()).dtype
    assert dtypes == (torch.float16, torch.float32, torch.float32)


def test_launches_copies_and_waits_are_counted_with_their_source(counted, device):
    from fastdg.kernels.probe import probe_kernel

    with counted() as counts:
        x = torch.ones(3).pin_memory().to(device, non_blocking=True)
        probe_kernel[(2, 3)](x)
        x.tolist()
    assert (counts.launches, counts.programs) == ({"probe_kernel": 1}, {"probe_kernel": 6})
    assert [(copy.nbytes, copy.pinned) for copy in counts.copies] == [(12, True)]
    assert [(wait.what, "test_pretend_rules.py" in wait.where) for wait in counts.waits] == [("tolist", True)]


def test_compiled_code_is_kept_from_memory_that_it_could_not_reach(counted, device):
    from fastdg.kernels.probe import probe_kernel

    extension = pytest.importorskip("fastdg._C")
    with pytest.raises(ValueError, match="launched on cuda:0, with tensors on cuda:1"):
        probe_kernel[(1,)](torch.ones(1, device="cuda:1"))
    with pytest.raises(RuntimeError, match="would crash on an address on cuda:0"):
        extension.prefer_huge_pages(torch.ones(1, device=device).data_ptr(), 4)
