"""`coral`, forward plus backward, beside the pairwise form, the dense formula and the Gram form in plain PyTorch.

The baselines get the batch sorted into equal domains, as DomainBed has it. Ours is not told so.
"""

from functools import partial
from itertools import combinations

import torch
from torch import Tensor

import fastdg
from bench.timing.rows import OUR_TORCH, Problem, Row, forms, same_loss, with_backward


def loops(features: Tensor, k: int) -> Tensor:
    """Two covariances for each pair of domains."""

    def covariance(x: Tensor) -> Tensor:
        centred = x - x.mean(0)
        return centred.T @ centred / (len(x) - 1)

    pairs = list(combinations(features.chunk(k), 2))
    gaps = [(covariance(a) - covariance(b)).square().mean() + (a.mean(0) - b.mean(0)).square().mean() for a, b in pairs]
    return torch.stack(gaps).mean()


def _centred(features: Tensor, k: int) -> tuple[Tensor, Tensor]:
    x = features.unflatten(0, (k, -1))
    means = x.mean(1, keepdim=True)
    return (x - means) * (x.shape[1] - 1) ** -0.5, 2 * means.float().var(0).mean()


def dense(features: Tensor, k: int) -> Tensor:
    """Batched covariances against their mean."""
    y, means_term = _centred(features, k)
    covariances = (y.mT @ y).float()
    return (covariances - covariances.mean(0)).square().mean() * (2 * k / (k - 1)) + means_term


def gram(features: Tensor, k: int) -> Tensor:
    y, means_term = _centred(features, k)
    _, n, width = y.shape
    y = y.flatten(0, 1)
    blocks = (y @ y.T).square().view(k, n, k, n).sum((1, 3), dtype=torch.float64)
    return ((blocks.trace() - blocks.sum() / k) * (2 / (k - 1) / width**2)).float() + means_term


def problem(k: int, n: int, width: int, dtype: torch.dtype, device: str, tiny: bool) -> Problem:
    if tiny:
        n, width = 6, 16
    domains = torch.arange(k * n, device=device) // n
    features = (torch.randn(k * n, width, device=device) * (1 + domains[:, None] / 4)).to(dtype)
    ours = partial(fastdg.coral, num_domains=k, convention="domainbed")
    return Problem(
        shape=f"{k} domains x {n:,} x {width:,}, {str(dtype).removeprefix('torch.')}",
        ours=with_backward(ours, features, domains),
        baselines={
            "loops": with_backward(loops, features, k),
            **forms("dense", dense, features, k),
            **forms("Gram form", gram, features, k),
            OUR_TORCH: with_backward(partial(ours, backend="torch"), features, domains),
        },
        verify=same_loss,
        work=(2 * features.nbytes, 3 * features.numel() * min(k * n, width)),
    )


def row(device: str, shape: tuple[int, int, int], goals: dict[str, float], dtype: torch.dtype = torch.float32) -> Row:
    return Row("coral", device, "x".join(map(str, shape)), partial(problem, *shape, dtype), {**goals, OUR_TORCH: None})


ROWS = [
    row("cpu", (3, 32, 2048), {"loops": 50, "dense": 20, "Gram form": 1}),
    row("cpu", (4, 4096, 256), {"dense": 1.5}),
    row("cuda", (3, 32, 2048), {"loops": 5, "dense": 2, "Gram form": 2}),
    row("cuda", (4, 16384, 512), {"dense": 2}, torch.bfloat16),
]
