"""`supcon`, forward plus backward, beside pytorch-metric-learning's SupConLoss and the dense formula."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fastdg
from bench.rows import Problem, Row, peer, same_loss, with_backward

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


def problem(rows: int, dtype: torch.dtype, device: str, tiny: bool) -> Problem:
    rows, width = (24, 16) if tiny else (rows, 128)
    inputs = torch.randn(rows, width, device=device, dtype=dtype), torch.randint(10, (rows,), device=device)
    return Problem(
        shape=f"{rows:,} x {width:,}, 10 classes, {str(dtype).removeprefix('torch.')}",
        ours=with_backward(partial(fastdg.supcon, tau=TAU), *inputs),
        baselines={
            "SupConLoss": with_backward(supcon_loss, *inputs),
            "dense/eager": with_backward(dense, *inputs),
            "dense/compiled": with_backward(torch.compile(dense, fullgraph=True, dynamic=False), *inputs),
        },
        verify=same_loss,
        work=(2 * inputs[0].nbytes, 3 * rows**2 * width),
    )


ROWS = [
    Row("supcon", "cpu", "128x128", partial(problem, 128, torch.float32), {"SupConLoss": 3, "dense": None}),
    Row("supcon", "cpu", "8192x128", partial(problem, 8192, torch.float32), {"dense": 3}),
    Row("supcon", "cpu", "32768x128", partial(problem, 32768, torch.float32), memory_goal="under 256 MiB"),
    Row("supcon", "cuda", "32768x128", partial(problem, 32768, torch.bfloat16), {"dense": 2}, "1/20 of dense"),
]
