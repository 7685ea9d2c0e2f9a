"""`match_distance`, forward plus backward, beside the dense formula."""

from functools import partial

import torch
from torch import Tensor

import fastdg
from bench.timing.rows import Problem, Row, forms, same_loss, with_backward


def dense(features: Tensor) -> Tensor:
    """The mean over pairs is twice the summed variance."""
    rows, k, _ = features.shape
    return (features - features.mean(1, keepdim=True)).square().sum() * (2 / (rows * (k - 1)))


def problem(rows: int, k: int, width: int, device: str, tiny: bool) -> Problem:
    features = torch.randn((4, k, 16) if tiny else (rows, k, width), device=device)
    return Problem(
        shape=f"{' x '.join(f'{size:,}' for size in features.shape)}, float32",
        ours=with_backward(fastdg.match_distance, features),
        baselines=forms("dense", dense, features),
        verify=same_loss,
        work=(2 * features.nbytes, 0),
    )


ROWS = [
    Row("match_distance", device, "64x5x2048", partial(problem, 64, 5, 2048), {"dense": goal})
    for device, goal in (("cpu", None), ("cuda", 1))
]
