"""CORAL: its checks, the choice of form and back end, and the exchange between ranks.

Let Y be the rows, centred within their domain and divided by sqrt(n - 1), and K the number of usable domains. The mean
over pairs of `|Ca - Cb|^2` is `2 / (K - 1)` times a spread that needs no pairs, in either of two forms:

    covariance form   the sum over domains of |Ca - mean C|^2, with Ca = Ya^T Ya      gradient 4 Ya (Ca - mean C)
    Gram form         the sum of w G^2, with G = Y Y^T and w = [same domain] - 1 / K   gradient 4 (w G) Y

The second cancels as domains converge, so it is added up in float64 and its value, not its gradient, is clamped at 0.

A back end is `f(features, ids, domains, gram, weight, mean_weight, need_grad, pool, mask) -> (loss, gradient)`. `ids`
are in `range(domains)`, the weights multiply the covariances' and the means' mean over pairs, and `pool` stands for the
other ranks' rows in the covariance form. Rows where `mask` `[N]` is False are in no domain.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from fastdg._shared import _backends, _checks, _ranks
from fastdg.losses import _domains, _entries
from fastdg.losses._fused import Gradients, fused_loss, own_share
from fastdg.losses._torch import coral as in_torch

_COVARIANCE_COST = 16  # The passes over one domain's covariance cost about as much as this many more rows.


def coral(
    features: Tensor,
    domains: Tensor,
    *,
    mask: Tensor | None = None,
    num_domains: int | None = None,
    convention: str = "paper",
    group: "_ranks.Group | None" = None,
    backend: str = "auto",
) -> Tensor:
    """Deep CORAL (Sun and Saenko, 2016) over all the domains in one unsorted batch `features` `[N, D]`.

    The mean over pairs of domains of `|Ca - Cb|^2 / (4 D^2)`, where C is a domain's covariance. With
    `convention="domainbed"` it is `|Ca - Cb|^2 / D^2 + |mean_a - mean_b|^2 / D`, as in DomainBed and WILDS. Domains
    with under two samples are left out. `num_domains` promises ids in `range(num_domains)`, and saves a wait for a GPU.

    `features` may be `[N, ..., D]`, such as views or tokens, and each entry then counts as a sample of its row's
    domain. Entries where `mask` `[N, ...]` is False take no part.

    >>> coral(torch.tensor([[0.0], [2.0], [0.0], [4.0]]), torch.tensor([0, 0, 1, 1]))  # (2 - 8)^2 / 4
    tensor(9.)
    """
    features, mask = _entries.checked(features, mask)
    domains = _checks.ids("domains", domains, features)
    check_options(num_domains, convention, backend)
    name, sizes = _ranks.name_of(group), _ranks.sizes_of(group, features)
    if features.dim() == 3:
        sizes = sizes and [size * features.shape[1] for size in sizes]
        features, domains, mask = _entries.flattened(features, domains, mask)
    return _coral(features, domains, num_domains, convention == "domainbed", name, backend, sizes, mask)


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


def _of_rows(
    backend: str,
    features: Tensor,
    domains: Tensor,
    mask: Tensor | None,
    num_domains: int | None,
    options: tuple[float, float, bool],
    pool: in_torch.Pool | None = None,
) -> tuple[Tensor, Gradients]:
    """With a `pool`, `domains` are positions in it."""
    backend = _backends.choose_for_loss("coral", backend, features, () if mask is None else ("mask",))
    if backend == "native" and mask is not None:  # The CPU has nothing to wait for, so it leaves those rows out.
        kept = mask.nonzero()[:, 0]
        loss, grad = _of_rows(backend, features.index_select(0, kept), domains[kept], None, num_domains, options, pool)
        assert isinstance(grad, Tensor)
        return loss, grad.new_zeros(features.shape).index_copy_(0, kept, grad) if options[2] else grad
    if pool:
        return _implementation(backend)(features, domains, len(pool.counts), False, *options, pool, mask)
    if backend == "triton" and num_domains is not None and mask is None:  # The kernels check and rename the ids.
        _domains.check_on_host(domains, num_domains)
        ids, count = domains, num_domains
    else:
        ids, count = _domains.positions(domains, num_domains)
    rows, width = features.shape
    gram = gram_is_cheaper(rows, width, min(count, rows))
    return _implementation(backend)(features, ids, count, gram, *options, None, mask)


def _compute(
    features: Tensor,
    need_grad: bool,
    domains: Tensor,
    num_domains: int | None,
    domainbed: bool,
    group: str | None,
    backend: str,
    sizes: list[int] | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Gradients]:
    width = features.shape[1]
    options = (1 / width**2, 1 / width, need_grad) if domainbed else (1 / (4 * width**2), 0.0, need_grad)
    if group is None:
        return _of_rows(backend, features, domains, mask, num_domains, options)

    shares = _ranks.Shares(features, _ranks.named(group), sizes)
    domains, whole_mask = _entries.joined(shares.in_order, features, domains, mask)
    ids, count = _domains.positions(domains, num_domains)
    if len(ids) * features.element_size() <= count * width * max(4, features.element_size()):  # Rows are smaller.
        loss, grad = _of_rows(backend, shares.in_order(features), ids, whole_mask, count, options)
        return loss, own_share(grad, shares, of_whole=True)

    own, member = slice(shares.start, shares.start + len(features)), _domains.members(ids, count)
    if whole_mask is not None:
        member &= whole_mask
    counts = member.sum(1, dtype=torch.int32)  # `bincount` would wait for a GPU.
    sums = in_torch.domain_sums(features if mask is None else features.where(mask[:, None], 0), member[:, own])
    means = _ranks.summed(sums, shares.group) / counts.clamp(min=1)[:, None]
    pool = in_torch.Pool(counts, means, partial(_add_up, width=width, group=shares.group))
    loss, grad = _of_rows(backend, features, ids[own], mask, count, options, pool)
    return loss, own_share(grad, shares, of_whole=False)


_coral = fused_loss(
    "coral",
    _compute,
    "Tensor domains, SymInt? num_domains, bool domainbed, str? group, str backend, SymInt[]? sizes=None, "
    "Tensor? mask=None",
)
