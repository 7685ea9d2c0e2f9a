"""`irm_penalty(unbiased=True)`, forward plus backward, beside a loop over domains that differentiates twice.

The loop gets the batch sorted into equal domains. Where labels have gaps, a sample's loss is the mean over the rest.
"""

from functools import partial

import torch
from torch import Tensor

import fastdg
from bench.timing.rows import Problem, Row, same_loss, with_backward
from fastdg.objectives import NO_LABEL, OBJECTIVES

DOMAINS = 4


def loops(outputs: Tensor, labels: Tensor, objective: str) -> Tensor:
    scale, products = outputs.new_ones((), requires_grad=True), []
    for own, targets in zip(outputs.chunk(DOMAINS), labels.chunk(DOMAINS), strict=True):
        halves = [OBJECTIVES[objective].losses(own[first::2] * scale, targets[first::2]).mean() for first in (0, 1)]
        even, odd = [torch.autograd.grad(half, scale, create_graph=True)[0] for half in halves]
        products.append(even * odd)
    return torch.stack(products).mean()


def labels_for(objective: str, outputs: Tensor) -> Tensor:
    if objective == "regression":
        return torch.randn_like(outputs)
    if objective == "multilabel":
        return torch.rand_like(outputs).round().masked_fill(torch.rand_like(outputs) < 0.3, torch.nan)
    labels = torch.randint(outputs.shape[-1], outputs.shape[:-1], device=outputs.device)
    if objective == "tokens":
        labels[torch.rand(labels.shape, device=labels.device) < 0.3] = NO_LABEL
    return labels


def problem(objective: str, shape: tuple[int, ...], device: str, tiny: bool) -> Problem:
    if tiny:
        shape = (16, *[3] * (len(shape) - 1))
    outputs = torch.randn(shape, device=device)
    labels, domains = labels_for(objective, outputs), torch.arange(shape[0], device=device) // (shape[0] // DOMAINS)
    ours = partial(fastdg.irm_penalty, unbiased=True, objective=objective, num_domains=DOMAINS)
    return Problem(
        shape=f"{objective}, {' x '.join(f'{size:,}' for size in shape)}, {DOMAINS} domains, float32",
        ours=with_backward(ours, outputs, labels, domains),
        baselines={"loops": with_backward(loops, outputs, labels, objective)},
        verify=same_loss,
    )


SHAPES: dict[str, list[tuple[int, ...]]] = {
    "classification": [(128, 10), (4096, 1000)],
    "regression": [(128, 1), (65536, 8)],
    "multilabel": [(32, 128), (8192, 128)],
    "tokens": [(16, 16, 20), (16, 128, 5000)],
}
ROWS = [
    Row("irm_penalty", "cpu", f"{name} {'x'.join(map(str, shape))}", partial(problem, name, shape), {"loops": 1})
    for name, shapes in SHAPES.items()
    for shape in shapes
]
