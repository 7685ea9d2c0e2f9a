"""MMD: its checks, the choice of back end, and the exchange between ranks.

With K domains, and `u` one over the size of a sample's domain, the mean over pairs of domains is one sum over samples:

    2 / (K - 1) * sum of w k(d),    w = ([same domain] - 1 / K) u u',    d = |x - x'|^2

A sample's gradient is `8 / (K - 1) * sum of W (x' - x)`, with `W = -w k'(d)`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from fastdg._shared import _backends, _checks, _ranks
from fastdg.losses import _domains
from fastdg.losses._fused import Gradients, fused_loss, own_share

GAMMAS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)  # DomainBed's


def mmd(
    features: Tensor,
    domains: Tensor,
    *,
    gammas: Sequence[float] | None = None,
    num_domains: int | None = None,
    group: "_ranks.Group | None" = None,
    backend: str = "auto",
) -> Tensor:
    """The mean, over pairs of the domains in `features` `[N, D]`, of the biased squared maximum mean discrepancy.

    The kernel is the sum over `gammas` of `exp(-gamma |a - b|^2)`, by default for 0.001, 0.01, ... 1,000. Memory is
    linear in N. `num_domains` promises ids in `range(num_domains)`, and saves a wait for a GPU.

    >>> mmd(torch.tensor([[0.0], [1.0]]), torch.tensor([0, 1]), gammas=[1.0])  # 2 - 2 / e
    tensor(1.2642)
    """
    features = _checks.floats("features", features, "ND")
    domains = _checks.ids("domains", domains, features)
    checked = check_options(gammas, num_domains, backend)
    return _mmd(
        features, domains, checked, num_domains, _ranks.name_of(group), backend, _ranks.sizes_of(group, features)
    )


def check_options(gammas: Sequence[float] | None, num_domains: int | None, backend: str) -> list[float]:
    _checks.optional_count("num_domains", num_domains)
    _backends.check_name("mmd", backend)
    if gammas is None:
        return list(GAMMAS)
    if not isinstance(gammas, list | tuple) or not gammas:
        raise ValueError(f"gammas must be a list of at least one number, got {gammas!r}")
    return [_checks.positive("each of gammas", gamma) for gamma in gammas]


@cache
def _implementation(backend: str) -> Callable[..., tuple[Tensor, Gradients]]:
    package = "fastdg.kernels" if backend == "triton" else f"fastdg.losses._{backend}"
    return import_module(f"{package}.mmd").mmd


def _compute(
    features: Tensor,
    need_grad: bool,
    domains: Tensor,
    gammas: Sequence[float],
    num_domains: int | None,
    group: str | None,
    backend: str,
    sizes: list[int] | None = None,
) -> tuple[Tensor, Gradients]:
    if group is not None:  # Every rank computes the whole, and keeps its own rows' gradient.
        ranks = _ranks.Shares(features, _ranks.named(group), sizes)
        whole, domains = torch.cat(ranks.parts(features)), torch.cat(ranks.parts(domains))
        loss, gradients = _compute(whole, need_grad, domains, gammas, num_domains, None, backend)
        return loss, own_share(gradients, ranks, of_whole=True) if need_grad else gradients
    switches = () if len(gammas) == len(GAMMAS) else (f"{len(gammas)} gammas",)
    backend = _backends.choose_for_loss("mmd", backend, features, switches)
    ids, count = _domains.positions(domains, num_domains, checked_later=backend == "triton")
    return _implementation(backend)(features, ids, count, tuple(gammas), need_grad)


_mmd = fused_loss(
    "mmd",
    _compute,
    "Tensor domains, float[] gammas, SymInt? num_domains, str? group, str backend, SymInt[]? sizes=None",
)
