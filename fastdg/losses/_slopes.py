"""For each objective, every sample's slope: its loss's derivative in a scale on its outputs, at 1.

The losses are those of fastdg/objectives.py. Each function checks its arguments, and returns `[N]`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastdg._shared import _checks
from fastdg._shared._numeric import widened

NO_LABEL = -100
PIECE = 2**20  # Logits whose temporaries a CPU's allocator uses again. Larger ones get fresh pages, at thrice the time.


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """`softmax(z) . z - z[label]`, along the last dimension."""
    if not labels.is_cuda:  # There, `gather` makes the assertion.
        classes = logits.shape[-1]
        stray = _checks.first_stray(labels, lambda y: (y < 0) | (y >= classes), "irm_penalty: a label is out of range")
        if stray is not None:
            raise ValueError(f"labels must be in range({classes}), as outputs has that many, got {stray}")
    z = widened(logits)
    gaps = z - z.gather(-1, labels[..., None])  # Taken first, so that a confident sample's slope does not cancel.
    return (z.softmax(-1) * gaps.masked_fill_(gaps.isneginf(), 0)).sum(-1)


def _columns(outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Both as `[N, K]` floats, from that or from `[N]`."""
    outputs = widened(_checks.floats("outputs", outputs))
    labels = _checks.tensor("labels", labels, (*_checks.FLOATS, *_checks.INTEGERS, torch.bool), "a real")
    _checks.same_device("labels", labels, outputs)
    z, y = [x[:, None] if x.dim() == 1 else x for x in (outputs, labels)]
    if z.dim() != 2 or z.shape != y.shape:
        shapes = f"{list(outputs.shape)} and {list(labels.shape)}"
        raise ValueError(f"outputs and labels must have one shape, [N] or [N, K], got {shapes}")
    return z, y.to(z.dtype)


def classification(outputs: Tensor, labels: Tensor) -> Tensor:
    outputs = _checks.floats("outputs", outputs, "NC")
    return _cross_entropy(outputs, _checks.ids("labels", labels, outputs))


def regression(outputs: Tensor, labels: Tensor) -> Tensor:
    z, y = _columns(outputs, labels)
    return 2 * (z * (z - y)).mean(1)


def multilabel(outputs: Tensor, labels: Tensor) -> Tensor:
    z, y = _columns(outputs, labels)
    known = ~y.isnan()
    # For a label near 1, `sigmoid(z) - y` would cancel. Negating z and taking `1 - y` gives the same slope.
    y = y.nan_to_num()
    z, y = z.where(known, 0) * torch.where(y > 0.5, -1, 1), torch.minimum(y, 1 - y)
    return (z * (z.sigmoid() - y)).sum(1) / known.sum(1).clamp(min=1)


def _mean_over_tokens(outputs: Tensor, labels: Tensor) -> Tensor:
    known = labels != NO_LABEL
    logits = outputs[:, : labels.shape[1]].where(known[..., None], 0)  # Logits of zeros have slope 0.
    return _cross_entropy(logits, labels * known).sum(1) / known.sum(1).clamp(min=1)


def tokens(outputs: Tensor, labels: Tensor) -> Tensor:
    outputs = _checks.floats("outputs", outputs, "NTC")
    labels = _checks.tensor("labels", labels, _checks.INTEGERS, "an integer").long()
    _checks.same_device("labels", labels, outputs)
    if labels.dim() != 2 or labels.shape[0] != outputs.shape[0] or labels.shape[1] > outputs.shape[1]:
        raise ValueError(
            f"labels must have shape {list(outputs.shape[:2])}, or fewer positions, got {list(labels.shape)}"
        )
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not outputs.is_cpu or outputs.numel() <= PIECE:
        return _mean_over_tokens(outputs, labels)
    rows = max(1, PIECE // outputs[0].numel())
    return torch.cat([_mean_over_tokens(*piece) for piece in zip(outputs.split(rows), labels.split(rows), strict=True)])


SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    slopes.__name__: slopes for slopes in (classification, regression, multilabel, tokens)
}
