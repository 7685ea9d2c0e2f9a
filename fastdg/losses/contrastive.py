"""The InfoNCE losses: their checks, the choice of back end, and the exchange between ranks.

A back end is `f(features, labels, domains, mask, tau, mean, need_grad, own, exchange) -> (loss, gradient)`.
With `features` `[B, K, D]` the positives are the entries of one row; with `[N, D]`, the rows of one label (and, with
`domains`, of different domains). It computes the first `own` rows against all. With other ranks it then calls
`exchange(stats, totals)`: `stats` `[2, entries]` holds each entry's log-sum-exp over its negatives and the summed
loss's derivative in that, `totals` the summed loss and the number of pairs, and both come back completed in place.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from fastdg import _backends, _checks, _ranks
from fastdg.losses import _contrastive_torch
from fastdg.losses._fused import fused_loss


def match_infonce(
    features: Tensor,
    labels: Tensor,
    *,
    tau: float = 0.05,
    mask: Tensor | None = None,
    reduction: str = "mean",
    group: "_ranks.Group | None" = None,
    backend: str = "auto",
) -> Tensor:
    """MatchDG's contrastive loss over `features` `[B, K, D]`: B matched rows across K domains, with `labels` `[B]`.

    With `s` the cosine similarity over `tau`, each ordered pair (j, k) within a row costs
    `-log(exp s(j,k) / (exp s(j,k) + sum of exp s(j,i)))`, the sum running over the entries of other labels.
    Entries where `mask` `[B, K]` is False take no part.

    >>> features = torch.tensor([[[1.0, 0.0], [1.0, 0.0]], [[0.0, 1.0], [0.0, 1.0]]])
    >>> match_infonce(features, torch.tensor([0, 1]), tau=1.0)  # log(1 + 2 / e)
    tensor(0.5514)
    """
    features = _checks.floats("features", features, "BKD")
    labels = _checks.ids("labels", labels, features)
    mask = _checks.mask(mask, features)
    tau = check_options("match_infonce", tau, reduction, backend)
    name, sizes = _ranks.name_of(group), _ranks.sizes_of(group, features)
    return _infonce(features, labels, None, mask, tau, reduction == "mean", name, backend, sizes)


def infonce(
    features: Tensor,
    labels: Tensor,
    *,
    domains: Tensor | None = None,
    tau: float = 0.05,
    reduction: str = "mean",
    group: "_ranks.Group | None" = None,
    backend: str = "auto",
) -> Tensor:
    """The loss of `match_infonce` on an ordinary batch `features` `[N, D]`, in memory linear in N.

    The positives are all pairs with one label and, if `domains` is given, from different domains. Without `domains` it
    equals pytorch-metric-learning's `NTXentLoss`.

    >>> features = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0], [0.0, 1.0]])
    >>> infonce(features, torch.tensor([0, 1, 0, 1]), tau=1.0)  # log(1 + 2 / e)
    tensor(0.5514)
    """
    features = _checks.floats("features", features, "ND")
    labels = _checks.ids("labels", labels, features)
    domains = None if domains is None else _checks.ids("domains", domains, features)
    tau = check_options("infonce", tau, reduction, backend)
    name, sizes = _ranks.name_of(group), _ranks.sizes_of(group, features)
    return _infonce(features, labels, domains, None, tau, reduction == "mean", name, backend, sizes)


def check_options(op: str, tau: float, reduction: str, backend: str) -> float:
    _checks.one_of("reduction", reduction, ("mean", "sum"))
    _backends.check_name(op, backend)
    return _checks.positive("tau", tau)


@cache
def _implementation(backend: str) -> Callable[..., tuple[Tensor, Tensor]]:
    if backend == "triton":
        from fastdg.kernels.infonce import infonce

        return infonce
    if backend == "native":
        from fastdg.losses import _contrastive_native

        return _contrastive_native.infonce
    return _contrastive_torch.infonce


def _compute(
    features: Tensor,
    need_grad: bool,
    labels: Tensor,
    domains: Tensor | None,
    mask: Tensor | None,
    tau: float,
    mean: bool,
    group: str | None,
    backend: str,
    sizes: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    op = "match_infonce" if features.dim() == 3 else "infonce"
    run = _implementation(_backends.choose_for_loss(op, backend, features))
    if group is None:
        return run(features, labels, domains, mask, tau, mean, need_grad, features.shape[0], None)

    shares = _ranks.Shares(features, _ranks.named(group), sizes)
    own, width = len(features), features.shape[1:-1].numel()
    if features.dim() == 3:  # One rank may have a mask where another has none.
        mask = shares.own_first(features.new_ones(own, width, dtype=torch.bool) if mask is None else mask)

    def exchange(stats: Tensor, totals: Tensor) -> None:
        stats.copy_(shares.own_first(stats[:, : own * width].T.reshape(own, width, 2)).flatten(0, 1).T)
        totals.copy_(_ranks.summed(totals, shares.group))

    features, labels = shares.own_first(features), shares.own_first(labels)
    domains = None if domains is None else shares.own_first(domains)
    loss, grad = run(features, labels, domains, mask, tau, mean, need_grad, own, exchange)
    return loss, grad.mul_(shares.world)


_infonce = fused_loss("infonce", _compute)
