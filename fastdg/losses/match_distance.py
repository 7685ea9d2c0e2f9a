"""The penalty of MatchDG's second phase."""

from collections.abc import Callable
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from fastdg._shared import _backends, _checks, _ranks
from fastdg._shared._tensors import is_traced
from fastdg.losses._fused import Gradients, fused_loss
from fastdg.losses._torch.match_distance import total_and_pairs

METRICS = ("sqeuclidean", "l1", "cosine")


def match_distance(
    features: Tensor,
    *,
    metric: str = "sqeuclidean",
    mask: Tensor | None = None,
    group: "_ranks.Group | None" = None,
    backend: str = "auto",
) -> Tensor:
    """The mean distance over all pairs that share a row of `features` `[B, K, D]`.

    `metric` is `"sqeuclidean"` or `"l1"`, summed over D, or `"cosine"` (1 - cos). Entries where `mask` `[B, K]` is
    False take no part.

    >>> match_distance(torch.tensor([[[0.0, 0.0], [3.0, 4.0]]]))
    tensor(25.)
    """
    features = _checks.floats("features", features, "BKD")
    _checks.one_of("metric", metric, METRICS)
    mask = _checks.mask(mask, features)
    _backends.check_name("match_distance", backend)
    _ranks.sizes_of(group, features)  # Only sums are exchanged, but wrong sizes are a mistake in any loss.
    if not is_traced(features):  # A compiler fuses the PyTorch path for itself.
        backend = _backends.choose_for_loss("match_distance", backend, features, _switches(metric, mask))
    if backend in ("auto", "torch"):
        total, pairs = total_and_pairs(features, metric, mask)
    elif group is None:
        return _fused(features, mask, metric, backend)
    else:
        count = (features.new_ones(features.shape[:2], dtype=torch.bool) if mask is None else mask).sum(1)
        pairs = (count * (count - 1)).sum().float() / 2
        total = _fused(features, mask, metric, backend) * pairs.clamp(min=1)
    total, pairs = _ranks.shared_sum(torch.stack([total, pairs]), group).unbind()
    return total / pairs.detach().clamp(min=1)


def _switches(metric: str, mask: Tensor | None) -> tuple[str, ...]:
    return (metric,) if mask is None else (metric, "mask")


@cache
def _implementation(backend: str) -> Callable[..., tuple[Tensor, Gradients]]:
    package = "fastdg.kernels" if backend == "triton" else "fastdg.losses._native"
    return import_module(f"{package}.match_distance").match_distance


def _compute(
    features: Tensor, need_grad: bool, mask: Tensor | None, metric: str, backend: str = "native"
) -> tuple[Tensor, Gradients]:
    run = _implementation(_backends.choose_for_loss("match_distance", backend, features, _switches(metric, mask)))
    if backend == "triton":
        return run(features, mask, metric)
    return run(features, mask, METRICS.index(metric), need_grad)


_fused = fused_loss("match_distance", _compute, 'Tensor? mask, str metric, str backend="native"')
