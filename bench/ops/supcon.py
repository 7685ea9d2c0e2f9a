"""`supcon`, forward plus backward, beside pytorch-metric-learning's SupConLoss and the dense formula."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fastdg
from bench.timing.rows import Problem, Row, forms, peer, same_loss, with_backward

TAU = 0.1


def dense(features: Tensor, labels: Tensor) -> Tensor:
    z, own = F.normalize(features, dim=-1), torch.eye(len(features), dtype=torch.bool, device=features.device)
    similarity, positive = ((z / TAU) @ z.T).float(), (labels[:, None] == labels) & ~own
    counts = positive.sum(1)
    each = similarity.masked_fill(own, -torch.inf).logsumexp(1) - (similarity * positive).sum(1) / counts.clamp(min=1)
    return (each * (counts > 0)).sum() / (counts > 0).sum()


def supcon_loss(features: Tensor, labels: Tensor) -> Tensor:
    loss: Tensor = peer("pytorch_metric_learning.losses").SupConLoss(TAU)(features, labels)
    return loss


def problem(rows: int, width: int, classes: int, dtype: torch.dtype, device: str, tiny: bool) -> Problem:
    if tiny:
        rows, width = 24, 16
    inputs = torch.randn(rows, width, device=device, dtype=dtype), torch.randint(classes, (rows,), device=device)
    return Problem(
        shape=f"{rows:,} x {width:,}, {classes} classes, {str(dtype).removeprefix('torch.')}",
        ours=with_backward(partial(fastdg.supcon, tau=TAU), *inputs),
        baselines={
            "SupConLoss": with_backward(supcon_loss, *inputs),
            **forms("dense", dense, *inputs),
        },
        verify=same_loss,
        work=(2 * inputs[0].nbytes, 3 * rows**2 * width),
    )


def row(
    device: str,
    shape: tuple[int, int],
    classes: int,
    dtype: torch.dtype = torch.float32,
    memory: str | None = None,
    **goals: float | None,
) -> Row:
    return Row("supcon", device, "x".join(map(str, shape)), partial(problem, *shape, classes, dtype), goals, memory)


ROWS = [
    row("cpu", (128, 128), 10, SupConLoss=3, dense=None),
    row("cpu", (8192, 128), 10, dense=3),
    row("cpu", (32768, 128), 10, memory="under 256 MiB"),
    row("cuda", (512, 128), 10, dense=2),
    row("cuda", (32768, 128), 10, torch.bfloat16, memory="1/20 of dense", dense=3.5),
    row("cuda", (8192, 1024), 100, torch.bfloat16, dense=1.2),
]
