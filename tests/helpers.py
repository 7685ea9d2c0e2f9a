"""What the op tests share."""

import os
from pathlib import Path

import pytest
import torch

from fastdg._shared import _backends

HANG = 900  # Seconds. A limit is only there to end a hang, so no busy machine may reach it.


def need(backend, device):
    """The device to try `backend` on. The extension's tile passes are for the CPU, even where there is a GPU."""
    device = torch.device("cpu") if backend == "native" else device
    if reason := _backends.why_not(backend, device):
        pytest.skip(reason)
    return device


def child_environment(**variables):
    """For a process that runs on one thread and may import the tests' own modules."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def randint(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def moved(value, device):
    return value.to(device) if isinstance(value, torch.Tensor) else value


def value_and_grad(loss, x, *args, **options):
    x = x.detach().requires_grad_()
    args, options = [moved(a, x.device) for a in args], {k: moved(v, x.device) for k, v in options.items()}
    value = loss(x, *args, **options)
    value.backward()
    return value.detach(), x.grad


def assert_near(got, want, tolerance, floor=0.0):
    error, size = (got.cpu().double() - want.cpu()).norm().item(), want.norm().item()
    assert error <= max(tolerance * size, floor), f"off by {error:.3g} of {size:.3g}"


def assert_like_reference(loss, reference, x, *args, backend=None, widen=1.0, floors=(1e-6, 1e-6), **options):
    """Value within 1e-4 and gradient within 1e-3, by norm, of the float64 reference on the same inputs."""
    value, grad = value_and_grad(loss, x, *args, **options, **({"backend": backend} if backend else {}))
    want, want_grad = value_and_grad(reference, x.cpu().double(), *args, **options)
    assert value.dtype == torch.promote_types(x.dtype, torch.float32) and value.shape == ()
    assert grad.dtype == x.dtype and grad.shape == x.shape
    assert_near(value, want, 1e-4 * widen, floors[0] * widen)
    assert_near(grad, want_grad, 1e-3 * widen, floors[1] * widen)
    return value, grad


def listed(task):
    """Each image of a task as (split, domain, class, file name)."""
    return sorted(
        (split, part.domain_names[d], part.classes[y], part.x.images.paths[i].rpartition("/")[2])
        for split, part in task.parts().items()
        for i, y, d in zip(part.positions.tolist(), part.labels.tolist(), part.domains.tolist(), strict=True)
    )
