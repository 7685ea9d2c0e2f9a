"""CORAL: its checks, the choice of form and back end, and the exchange between ranks.

Let Y be the rows, centred within their domain and divided by sqrt(n - 1), and K the number of usable domains. The mean
over pairs of `|Ca - Cb|^2` is `2 / (K - 1)` times a spread that needs no pairs, in either of two forms:

    covariance form   the sum over domains of |Ca - mean C|^2, with Ca = Ya^T Ya      gradient 4 Ya (Ca - mean C)
    Gram form         the sum of w G^2, with G = Y Y^T and w = [same domain] - 1 / K   gradient 4 (w G) Y

The second cancels as domains converge, so it is added up in float64 and its value, not its gradient, is clamped at 0.

A back end is `f(features, ids, domains, gram, weight, mean_weight, need_grad, pool) -> (loss, gradient)`. `ids` are in
`range(domains)`, the weights multiply the covariances' and the means' mean over pairs, and `pool` stands for the other
ranks' rows in the covariance form.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from fastdg._shared import _backends, _checks, _ranks
from fastdg.losses import _domains
from fastdg.losses._fused import Gradients, fused_loss, own_share
from fastdg.losses._torch import coral as in_torch

_COVARIANCE_COST = 16  # The passes over one domain's covariance cost about as much as this many more rows.


def coral(
    features: Tensor,
    domains: Tensor,
    *,
    num_domains: int | None = None,
    convention: str = "paper",
    group: "_ranks.Group | None" = None,
    backend: str = "auto",
) -> Tensor:
    """Deep CORAL (Sun and Saenko, 2016) over all the domains in one unsorted batch `features` `[N, D]`.

    The mean over pairs of domains of `|Ca - Cb|^2 / (4 D^2)`, where C is a domain's covariance. With
    `convention="domainbed"` it is `|Ca - Cb|^2 / D^2 + |mean_a - mean_b|^2 / D`, as in DomainBed and WILDS. Domains
    with under two samples are left out. `num_domains` promises ids in `range(num_domains)`, and saves a wait for a GPU.

    >>> coral(torch.tensor([[0.0], [2.0], [0.0], [4.0]]), torch.tensor([0, 0, 1, 1]))  # (2 - 8)^2 / 4
    tensor(9.)
    """
    features = _checks.floats("features", features, "ND")
    domains = _checks.ids("domains", domains, features)
    check_options(num_domains, convention, backend)
    name, sizes = _ranks.name_of(group), _ranks.sizes_of(group, features)
    return _coral(features, domains, num_domains, convention == "domainbed", name, backend, sizes)


def check_options(num_domains: int | None, convention: str, backend: str) -> None:
    _checks.optional_count("num_domains", num_domains)
    _checks.one_of("convention", convention, ("paper", "domainbed"))
    _backends.check_name("coral", backend)


def gram_is_cheaper(rows: int, width: int, domains: int) -> bool:
    return rows * rows <= (rows + _COVARIANCE_COST * domains) * width


@cache
def _implementation(backend: str) -> Callable[..., tuple[Tensor, Gradients]]:
    if backend == "triton":
        from fastdg.kernels.coral import coral

        return coral
    if backend == "native":
        from fastdg.losses._native.coral import coral as natively

        return natively
    return in_torch.coral


def _add_up(covariances: Tensor, width: int, group: "dist.ProcessGroup") -> None:
    """Triton's padding is left out, since a rank whose kernel failed its trial sends PyTorch's matrices."""
    unpadded = covariances[:, :width, :width] if covariances.dim() == 3 else covariances
    total = unpadded.contiguous()
    dist.all_reduce(total, group=group)
    unpadded.copy_(total)


def _compute(
    features: Tensor,
    need_grad: bool,
    domains: Tensor,
    num_domains: int | None,
    domainbed: bool,
    group: str | None,
    backend: str,
    sizes: list[int] | None = None,
) -> tuple[Tensor, Gradients]:
    backend = _backends.choose_for_loss("coral", backend, features)
    run, (own, width) = _implementation(backend), features.shape
    options = (1 / width**2, 1 / width, need_grad) if domainbed else (1 / (4 * width**2), 0.0, need_grad)
    if group is None:
        if backend == "triton" and num_domains is not None:  # The kernels check ids, and drop absent domains.
            _domains.check_on_host(domains, num_domains)
            ids, count = domains, num_domains
        else:
            ids, count = _domains.positions(domains, num_domains)
        return run(features, ids, count, gram_is_cheaper(own, width, min(count, own)), *options, None)

    shares = _ranks.Shares(features, _ranks.named(group), sizes)
    ids, count = _domains.positions(torch.cat(shares.parts(domains)), num_domains)
    start = shares.start
    if len(ids) * features.element_size() <= count * width * max(4, features.element_size()):  # Rows are smaller.
        joined = torch.cat(shares.parts(features))
        loss, grad = run(joined, ids, count, gram_is_cheaper(len(ids), width, count), *options, None)
        return loss, own_share(grad, shares, of_whole=True)

    member, ids = _domains.members(ids, count), ids[start : start + own]
    counts = member.sum(1, dtype=torch.int32)  # `bincount` would wait for a GPU.
    sums = _ranks.summed(in_torch.domain_sums(features, member[:, start : start + own]), shares.group)
    means = sums / counts.clamp(min=1)[:, None]
    pool = in_torch.Pool(counts, means, partial(_add_up, width=width, group=shares.group))
    loss, grad = run(features, ids, count, False, *options, pool)
    return loss, own_share(grad, shares, of_whole=False)


_coral = fused_loss(
    "coral",
    _compute,
    "Tensor domains, SymInt? num_domains, bool domainbed, str? group, str backend, SymInt[]? sizes=None",
)
