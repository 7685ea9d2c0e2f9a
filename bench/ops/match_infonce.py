"""`match_infonce`, forward plus backward, beside the dense formula and the loops of today's trainers."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fastdg
from bench.rows import OUR_TORCH, Problem, Row, same_loss, with_backward

TAU = 0.05


def dense(features: Tensor, labels: Tensor) -> Tensor:
    """One masked N x N matrix for the negatives, and a K x K block of positives for each row."""
    rows, k, _ = features.shape
    z = F.normalize(features, dim=-1)
    scaled = z / TAU
    each = labels[:, None].expand(rows, k).flatten()
    similarity = (scaled.flatten(0, 1) @ z.flatten(0, 1).T).masked_fill_(each[:, None] == each, -torch.inf)
    negatives = similarity.logsumexp(1).view(rows, k, 1)
    pairs = F.softplus(negatives.float() - (scaled @ z.mT).float())
    return (pairs * (1 - torch.eye(k, device=features.device))).sum() / (rows * k * (k - 1))


def loops(features: Tensor, labels: Tensor) -> Tensor:
    """Over classes and pairs of domains, with one broadcast product for each class and anchor domain."""
    rows, k, _ = features.shape
    z = F.normalize(features, dim=-1)
    total = features.new_zeros(())
    for label in labels.unique():
        own, others = z[labels == label], z[labels != label].flatten(0, 1)
        for a in range(k):
            negatives = ((own[:, a, None] * others).sum(-1) / TAU).logsumexp(1)
            for b in range(k):
                if b != a:
                    total = total + F.softplus(negatives - (own[:, a] * own[:, b]).sum(-1) / TAU).sum()
    return total / (rows * k * (k - 1))


def problem(rows: int, k: int, width: int, classes: int, dtype: torch.dtype, device: str, tiny: bool) -> Problem:
    if tiny:
        rows, width = 12, 16
    features = torch.randn(rows, k, width, device=device) + 0.3 * torch.randn(rows, 1, width, device=device)
    inputs = features.to(dtype), torch.randint(classes, (rows,), device=device)
    return Problem(
        shape=f"{rows:,} x {k} x {width:,}, {classes} classes, {str(dtype).removeprefix('torch.')}",
        ours=with_backward(partial(fastdg.match_infonce, tau=TAU), *inputs),
        baselines={
            "dense/eager": with_backward(dense, *inputs),
            "dense/compiled": with_backward(torch.compile(dense, fullgraph=True, dynamic=False), *inputs),
            "loops": with_backward(loops, *inputs),
            OUR_TORCH: with_backward(partial(fastdg.match_infonce, tau=TAU, backend="torch"), *inputs),
        },
        verify=same_loss,
        work=(2 * inputs[0].nbytes, 3 * (rows * k) ** 2 * width),
    )


def row(
    device: str,
    shape: tuple[int, int, int],
    classes: int,
    dtype: torch.dtype = torch.float32,
    memory: str | None = None,
    **goals: float,
) -> Row:
    build = partial(problem, *shape, classes, dtype)
    return Row(
        "match_infonce", device, "x".join(map(str, shape)), build, {**goals, OUR_TORCH: None} if goals else {}, memory
    )


ROWS = [
    row("cpu", (64, 5, 2048), 65, loops=40, dense=1),
    row("cpu", (64, 3, 512), 7, dense=1.2),
    row("cpu", (2048, 4, 128), 345, dense=3),
    row("cpu", (2048, 4, 512), 345, dense=1.5),
    row("cpu", (8192, 4, 128), 345, memory="under 256 MiB"),
    row("cuda", (64, 5, 2048), 65, loops=50, dense=1.5),
    row("cuda", (8192, 4, 128), 345, torch.bfloat16, memory="1/20 of dense", dense=2),
    row("cuda", (8192, 4, 512), 345, torch.bfloat16, memory="1/10 of dense", dense=1.2),
    row("cuda", (262144, 4, 128), 345, torch.bfloat16, memory="under 2 GiB"),
]
