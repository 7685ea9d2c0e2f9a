"""`infonce`, forward plus backward, beside pytorch-metric-learning's NTXentLoss and the dense formula."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fastdg
from bench.timing.rows import Problem, Row, forms, peer, same_loss, with_backward

TAU = 0.05


def dense(features: Tensor, labels: Tensor) -> Tensor:
    z = F.normalize(features, dim=-1)
    similarity, same = (z / TAU) @ z.T, labels[:, None] == labels
    negatives = similarity.masked_fill(same, -torch.inf).logsumexp(1, keepdim=True)
    positive = same & ~torch.eye(len(z), dtype=torch.bool, device=z.device)
    return (F.softplus(negatives - similarity) * positive).sum() / positive.sum()


def ntxent(features: Tensor, labels: Tensor) -> Tensor:
    loss: Tensor = peer("pytorch_metric_learning.losses").NTXentLoss(TAU)(features, labels)
    return loss


def problem(rows: int, width: int, classes: int, dtype: torch.dtype, device: str, tiny: bool) -> Problem:
    if tiny:
        rows, width = 24, 16
    inputs = torch.randn(rows, width, device=device).to(dtype), torch.randint(classes, (rows,), device=device)
    return Problem(
        shape=f"{rows:,} x {width:,}, {classes} classes, {str(dtype).removeprefix('torch.')}",
        ours=with_backward(partial(fastdg.infonce, tau=TAU), *inputs),
        baselines={
            "NTXentLoss": with_backward(ntxent, *inputs),
            **forms("dense", dense, *inputs),
        },
        verify=same_loss,
        work=(2 * inputs[0].nbytes, 3 * rows**2 * width),
    )


SMALL = partial(problem, 128, 128, 10, torch.float32)
ROWS = [
    Row("infonce", "cpu", "128x128", SMALL, {"NTXentLoss": 100, "dense": 1}),
    Row("infonce", "cpu", "32768x128", partial(problem, 32768, 128, 2, torch.float32), memory_goal="under 256 MiB"),
    Row("infonce", "cuda", "128x128", SMALL, {"NTXentLoss": None, "dense": 2}),
    Row("infonce", "cuda", "32768x128", partial(problem, 32768, 128, 10, torch.bfloat16), {"dense": 4.5}),
]
