"""`match_infonce`, forward plus backward, beside the dense formula, FlexAttention and the loops of today's trainers."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

import fastdg
from bench.timing.rows import OUR_TORCH, Problem, Row, cannot_run, forms, same_loss, with_backward

TAU = 0.05
MOST_DENSE = 1 << 17  # feature vectors; the matrix of more fits on no card


def _mean_cost(negatives: Tensor, positives: Tensor) -> Tensor:
    """From each anchor's log-sum-exp over its negatives, `[B, K, 1]`, and each row's logits, `[B, K, K]`."""
    rows, k, _ = positives.shape
    pairs = F.softplus(negatives.float() - positives.float())
    return (pairs * (1 - torch.eye(k, device=pairs.device))).sum() / (rows * k * (k - 1))


def dense(features: Tensor, labels: Tensor) -> Tensor:
    """One masked N x N matrix for the negatives, and a K x K block of positives for each row."""
    rows, k, _ = features.shape
    z = F.normalize(features, dim=-1)
    scaled = z / TAU
    each = labels[:, None].expand(rows, k).flatten()
    similarity = (scaled.flatten(0, 1) @ z.flatten(0, 1).T).masked_fill_(each[:, None] == each, -torch.inf)
    return _mean_cost(similarity.logsumexp(1).view(rows, k, 1), scaled @ z.mT)


def flex(features: Tensor, labels: Tensor) -> Tensor:
    """Attention's own log-sum-exp is the one over the negatives, and it takes linear memory."""
    rows, k, width = features.shape
    z, each = F.normalize(features, dim=-1), labels[:, None].expand(rows, k).flatten().int()

    def only_negatives(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.where(each[query] == each[key], -torch.inf, score)

    entries = z.view(1, 1, rows * k, width)
    values = entries.detach()[..., :16].contiguous()  # Unused, and as narrow as the kernel allows.
    attended, extras = flex_attention(
        entries, entries, values, only_negatives, scale=1 / TAU, return_aux=AuxRequest(lse=True)
    )
    assert extras.lse is not None
    negatives = extras.lse + 0 * attended[..., 0]  # The backward kernel wants a gradient for each output.
    return _mean_cost(negatives.view(rows, k, 1), (z @ z.mT).float() / TAU)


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
    fits = rows * k <= MOST_DENSE
    return Problem(
        shape=f"{rows:,} x {k} x {width:,}, {classes} classes, {str(dtype).removeprefix('torch.')}",
        ours=with_backward(partial(fastdg.match_infonce, tau=TAU), *inputs),
        baselines={
            **(forms("dense", dense, *inputs) if fits else {"dense": cannot_run("its matrix does not fit in memory")}),
            "FlexAttention": with_backward(torch.compile(flex, fullgraph=True, dynamic=False), *inputs)
            if features.is_cuda
            else cannot_run("it has no backward pass on a CPU"),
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
    goals: dict[str, float | None],
    dtype: torch.dtype = torch.float32,
    memory: str | None = None,
    variant: str = "",
) -> Row:
    name = "x".join(map(str, shape)) + variant
    return Row("match_infonce", device, name, partial(problem, *shape, classes, dtype), goals, memory)


HALF = torch.bfloat16
ROWS = [
    row("cpu", (64, 5, 2048), 65, {"loops": 40, "dense": 1, OUR_TORCH: None}),
    row("cpu", (64, 3, 512), 7, {"dense": 1.2, OUR_TORCH: None}),
    row("cpu", (2048, 4, 128), 345, {"dense": 3, OUR_TORCH: None}),
    row("cpu", (2048, 4, 512), 345, {"dense": 1.5, OUR_TORCH: None}),
    row("cpu", (8192, 4, 128), 345, {}, memory="under 256 MiB"),
    row("cuda", (64, 5, 2048), 65, {"loops": 50, "dense": 2, OUR_TORCH: None}),
    row("cuda", (8192, 4, 128), 345, {"dense": 4, "FlexAttention": 2.8, OUR_TORCH: None}, HALF, "1/50 of dense"),
    row("cuda", (8192, 4, 128), 345, {"dense": 6}, variant="-float32"),
    row("cuda", (8192, 4, 128), 2, {"dense": 4}, HALF, variant="-two_classes"),
    row("cuda", (8192, 4, 512), 345, {"dense": 1.7}, HALF, "1/5 of dense"),
    row("cuda", (8192, 4, 512), 345, {"dense": 5.5}, memory="1/5 of dense", variant="-float32"),
    row("cuda", (2048, 4, 2048), 345, {"dense": 1.5}, HALF),
    replace(row("cuda", (262144, 4, 128), 345, {"dense": None}, HALF, "under 1.1 GiB"), min_rounds=1),
]
