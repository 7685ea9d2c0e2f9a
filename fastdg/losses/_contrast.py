"""What the contrastive losses share: the choice of back end, a temperature's gradient, and the exchange between ranks.

A back end is `f(features, labels, domains, mask, tau, op, mean, need_grad, own, exchange) -> (loss, gradients)`.
`features` is `[N, D]`, or `[N, E, D]` with perhaps a `mask` `[N, E]`. In "match_infonce" the positives are the entries
of one row, and in the other ops those of one label (and, with `domains`, of different domains).
It computes the first `own` rows against all. With other ranks it then calls
`exchange(stats, totals)`: `stats` `[2, entries]` holds each entry's log-sum-exp over its negatives and the summed
loss's derivative in that, `totals` the summed loss and the number of pairs, and both come back completed in place.

If `tau` is a tensor, the own rows' part of its derivative is a second gradient. The loss depends on `tau` only through
`z . z' / tau`, so that is `-sum(z . dL/dz) / (2 tau)`: sums that the features' gradient takes anyway.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module

import torch
from torch import Tensor

from fastdg._shared import _backends, _checks, _private, _ranks
from fastdg._shared._numeric import accumulating
from fastdg.losses import _entries
from fastdg.losses._fused import Gradients, fused_loss, own_share

USUAL_TAUS = 0.015, 2.0  # Triton's `BOUNDED_TAUS`, which a call on the CPU does not import.


def contrast(
    op: str,
    features: Tensor,
    labels: Tensor,
    domains: Tensor | None,
    mask: Tensor | None,
    tau: float | Tensor,
    reduction: str,
    group: "_ranks.Group | None",
    backend: str,
) -> Tensor:
    """The loss named `op`, of tensors that have been checked."""
    tau = check_options(op, tau, reduction, backend)
    if group is not None and features.dim() == 2:  # As on a rank that has a mask.
        features = features[:, None]
    rest = labels, domains, mask, op, reduction == "mean", _ranks.name_of(group), backend
    if not isinstance(tau, Tensor):
        return _with_number(features, tau, *rest, _ranks.sizes_of(group, features))
    tau, dtype = _checks.floats("tau", tau), accumulating(features.dtype)
    if tau.device != features.device or tau.dtype != dtype:
        tau = tau.to(features.device, dtype, non_blocking=features.is_cuda)
    return _with_tensor(features, tau, *rest, _ranks.sizes_of(group, features))


def check_options(op: str, tau: float | Tensor, reduction: str, backend: str) -> float | Tensor:
    _checks.one_of("reduction", reduction, ("mean", "sum"))
    _backends.check_name(op, backend)
    if not isinstance(tau, Tensor):
        return _checks.positive("tau", tau)
    if tau.dim() or not tau.is_floating_point():
        raise ValueError(f"tau must be a number or a 0-d float tensor, got {tau.dtype} of shape {list(tau.shape)}")
    return tau


@cache
def _implementation(backend: str) -> Callable[..., tuple[Tensor, Gradients]]:
    if backend == "triton":
        return import_module("fastdg.kernels.contrast").contrast
    return partial(_with_slope, import_module(f"fastdg.losses._{backend}.contrast").contrast)


def _chosen(
    op: str, backend: str, features: Tensor, domains: Tensor | None, mask: Tensor | None, tau: float | Tensor
) -> Callable[..., tuple[Tensor, Gradients]]:
    """The back end for these arguments. Each switch takes other kernels, and so has a trial of its own."""
    switches: tuple[str, ...] = () if mask is None else ("mask",)
    if domains is not None:
        switches += ("domains",)
    if type(tau) is not float:
        switches += ("learnt tau",)
    elif not USUAL_TAUS[0] <= tau <= USUAL_TAUS[1]:
        switches += ("extreme tau",)
    return _implementation(_backends.choose_for_loss(op, backend, features, switches))


def _with_slope(
    run: Callable[..., tuple[Tensor, Tensor]],
    features: Tensor,
    labels: Tensor,
    domains: Tensor | None,
    mask: Tensor | None,
    tau: float | Tensor,
    *rest: object,
) -> tuple[Tensor, Gradients]:
    """The other back ends write the derivative in `tau` to a further argument."""
    if not isinstance(tau, Tensor):
        return run(features, labels, domains, mask, tau, *rest, None)
    if tau.is_cuda:
        _private.assert_async((tau > 0) & tau.isfinite(), "tau must be positive and finite")
    slope = torch.zeros_like(tau)
    loss, grad = run(features, labels, domains, mask, tau, *rest, slope)
    return loss, (grad, slope)


def _compute(
    features: Tensor,
    need_grad: bool,
    tau: float | Tensor,
    labels: Tensor,
    domains: Tensor | None,
    mask: Tensor | None,
    op: str,
    mean: bool,
    group: str | None,
    backend: str,
    sizes: list[int] | None,
) -> tuple[Tensor, Gradients]:
    if type(tau) is not float and not tau.is_cuda and not 0 < float(tau) < math.inf:  # type: ignore[union-attr]
        raise ValueError(f"tau must be positive and finite, got {float(tau)}")
    if group is None:
        run = _chosen(op, backend, features, domains, mask, tau)
        return run(features, labels, domains, mask, tau, op, mean, need_grad, features.shape[0], None)

    shares = _ranks.Shares(features, _ranks.named(group), sizes)
    if op == "supcon":  # Every rank computes the whole.
        labels, mask = _entries.joined(shares.in_order, features, labels, mask)
        whole = shares.in_order(features)
        run = _chosen(op, backend, whole, None, mask, tau)
        loss, gradients = run(whole, labels, None, mask, tau, op, mean, need_grad, len(whole), None)
        return loss, own_share(gradients, shares, of_whole=True)

    own, width = len(features), features.shape[1:-1].numel()

    def exchange(stats: Tensor, totals: Tensor) -> None:
        stats.copy_(shares.own_first(stats[:, : own * width].T.reshape(own, width, 2)).flatten(0, 1).T)
        totals.copy_(_ranks.summed(totals, shares.group))

    labels, mask = _entries.joined(shares.own_first, features, labels, mask)
    features = shares.own_first(features)
    domains = None if domains is None else shares.own_first(domains)
    run = _chosen(op, backend, features, domains, mask, tau)
    loss, gradients = run(features, labels, domains, mask, tau, op, mean, need_grad, own, exchange)
    return loss, own_share(gradients, shares, of_whole=False)


_REST = "Tensor labels, Tensor? domains, Tensor? mask, str op, bool mean, str? group, str backend, SymInt[]? sizes"
_with_number = fused_loss("contrast", _compute, f"float tau, {_REST}")
_with_tensor = fused_loss("contrast_with_tau", _compute, f"Tensor tau, {_REST}", inputs=2)
