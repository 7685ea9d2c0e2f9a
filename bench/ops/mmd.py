"""`mmd`, forward plus backward, beside a loop over pairs of domains and one dense kernel matrix."""

from collections.abc import Callable
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

import fastdg
from bench.timing.rows import Problem, Row, forms, same_loss, with_backward
from fastdg.losses.mmd import GAMMAS


def _kernel(some: Tensor, others: Tensor) -> Tensor:
    distances = torch.addmm(some.square().sum(1)[:, None] + others.square().sum(1), some, others.T, alpha=-2)
    if some is others:
        distances = distances * (1 - torch.eye(len(some), device=some.device))
    total = (distances * -GAMMAS[0]).exp()
    for gamma in GAMMAS[1:]:
        total = total + (distances * -gamma).exp()
    return total


def loops(features: Tensor, domains: Tensor, count: int) -> Tensor:
    """The domains lie one after another, as DomainBed has them."""
    pairs = list(combinations(features.chunk(count), 2))
    return torch.stack(
        [_kernel(a, a).mean() + _kernel(b, b).mean() - 2 * _kernel(a, b).mean() for a, b in pairs]
    ).mean()


def dense(features: Tensor, domains: Tensor, count: int) -> Tensor:
    weights = ((domains[:, None] == domains).float() - 1 / count) * (count / len(domains)) ** 2
    return (_kernel(features, features) * weights).sum() * 2 / (count - 1)


def problem(count: int, each: int, width: int, dtype: torch.dtype, device: str, tiny: bool) -> Problem:
    if tiny:
        each, width = 6, 16
    domains = torch.arange(count, device=device).repeat_interleave(each)
    features = (torch.randn(len(domains), width, device=device) * (1 + domains[:, None]) / width**0.5).to(dtype)
    return Problem(
        shape=f"{count} x {each:,} x {width:,}, {str(dtype).removeprefix('torch.')}",
        ours=with_backward(partial(fastdg.mmd, num_domains=count), features, domains),
        baselines={
            "loops": with_backward(loops, features, domains, count),
            **forms("dense", dense, features, domains, count),
        },
        verify=same_loss,
        work=(2 * features.nbytes, 3 * len(domains) ** 2 * width),
    )


DAN_GAMMAS = (4.0, 2.0, 1.0, 0.5, 0.25)


def dense_dan(features: Tensor, domains: Tensor, mask: Tensor) -> Tensor:
    norms, each = features.square().sum(1), len(features) // 2
    distances = torch.addmm(norms[:, None] + norms, features, features.T, alpha=-2)
    distances = distances / distances.detach().mean()
    weights = torch.where(domains[:, None] == domains, 1 / (each * (each - 1)), -1 / each**2).fill_diagonal_(0)
    return (torch.stack([(distances * -gamma).exp() for gamma in DAN_GAMMAS]).sum(0) * weights).sum()


def fused_dan(features: Tensor, domains: Tensor, mask: Tensor) -> Tensor:
    return fastdg.mmd(features, domains, gammas=DAN_GAMMAS, relative=True, unbiased=True, num_domains=2)


def indexed(features: Tensor, domains: Tensor, mask: Tensor) -> Tensor:
    return fastdg.mmd(features[mask], domains[:, None].expand_as(mask)[mask], num_domains=2)


def masked(features: Tensor, domains: Tensor, mask: Tensor) -> Tensor:
    return fastdg.mmd(features, domains, mask=mask, num_domains=2)


def option(
    ours: Callable[..., Tensor], by_hand: Callable[..., Tensor], shape: tuple[int, ...], device: str, tiny: bool
) -> Problem:
    """Two domains of equal size. The mask leaves out a quarter of the entries."""
    shape = (12, *shape[1:-1], 16) if tiny else shape
    domains = torch.arange(2, device=device).repeat_interleave(shape[0] // 2)
    features = torch.randn(shape, device=device) / shape[-1] ** 0.5
    features[shape[0] // 2 :] *= 2
    arguments = features, domains, torch.rand(shape[:-1], device=device) > 0.25
    return Problem(
        shape=" x ".join(f"{size:,}" for size in shape) + f", float32, {'masked' if ours is masked else 'as in DAN'}",
        ours=with_backward(ours, *arguments),
        baselines={"by hand": with_backward(by_hand, *arguments)},
        verify=same_loss,
    )


ROWS = [
    Row("mmd", "cpu", "3x32x2048", partial(problem, 3, 32, 2048, torch.float32), {"loops": 8, "dense": None}),
    Row("mmd", "cpu", "4x2048x256", partial(problem, 4, 2048, 256, torch.float32), {"dense": 2}),
    Row("mmd", "cpu", "4x8192x256", partial(problem, 4, 8192, 256, torch.float32), memory_goal="under 256 MiB"),
    Row("mmd", "cuda", "4x8192x128", partial(problem, 4, 8192, 128, torch.bfloat16), {"dense": 4.4}, "1/20 of dense"),
    Row("mmd", "cpu", "DAN 64x256", partial(option, fused_dan, dense_dan, (64, 256)), {"by hand": 1}),
    Row("mmd", "cpu", "DAN 2048x256", partial(option, fused_dan, dense_dan, (2048, 256)), {"by hand": 1}),
    Row("mmd", "cpu", "masked 16x8x256", partial(option, masked, indexed, (16, 8, 256)), {"by hand": 1}),
    Row("mmd", "cpu", "masked 64x48x256", partial(option, masked, indexed, (64, 48, 256)), {"by hand": 1}),
]
