"""MMD: its checks, the choice of back end, and the exchange between ranks.

With K domains, and `u` one over the size of a sample's domain, the mean over pairs of domains is one sum over samples:

    2 / (K - 1) * sum of w k(d),    w = ([same domain] - 1 / K) u u',    d = |x - x'|^2

A sample's gradient is `8 / (K - 1) * sum of W (x' - x)`, with `W = -w k'(d)`.
Unbiased, a sample's `w` with itself is 0, and that with the rest of its domain is divided by `1 - u`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module

from torch import Tensor

from fastdg._shared import _backends, _checks, _private, _ranks
from fastdg.losses import _domains, _entries
from fastdg.losses._fused import Gradients, fused_loss, own_share

GAMMAS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)  # DomainBed's


def mmd(
    features: Tensor,
    domains: Tensor,
    *,
    gammas: Sequence[float] | Tensor | None = None,
    relative: bool = False,
    unbiased: bool = False,
    mask: Tensor | None = None,
    num_domains: int | None = None,
    group: "_ranks.Group | None" = None,
    backend: str = "auto",
) -> Tensor:
    """The mean, over pairs of the domains in `features` `[N, ..., D]`, of the squared maximum mean discrepancy.

    The kernel is the sum over `gammas` of `exp(-gamma |a - b|^2)`, by default for 0.001, 0.01, ... 1,000. They may be a
    1-d tensor, which gets no gradient. `relative` divides them by the mean squared distance over all pairs, taken as a
    constant. `unbiased` leaves out each entry's pair with itself, and any domain of one entry; the loss may then be
    negative. Entries where `mask` `[N, ...]` is False take no part. Memory is linear in the entries. `num_domains`
    promises ids in `range(num_domains)`, and saves a wait for a GPU.

    >>> mmd(torch.tensor([[0.0], [1.0]]), torch.tensor([0, 1]), gammas=[1.0])  # 2 - 2 / e
    tensor(1.2642)
    """
    features, mask = _entries.checked(features, mask)
    domains = _checks.ids("domains", domains, features)
    checked, sizes = check_options(gammas, num_domains, backend), _ranks.sizes_of(group, features)
    if features.ndim > 2:
        sizes = sizes and [size * features.shape[1] for size in sizes]
        features, domains, mask = _entries.flattened(features, domains, mask)
    table = None
    if not isinstance(checked, list):
        _checks.same_device("gammas", checked, features)
        checked, table = [], checked
    is_plain = table is None and mask is None and not relative and not unbiased  # Each argument costs the host time.
    options = () if is_plain else (table, mask, bool(relative), bool(unbiased))
    return _mmd(features, domains, checked, num_domains, _ranks.name_of(group), backend, sizes, *options)


def check_options(
    gammas: Sequence[float] | Tensor | None, num_domains: int | None, backend: str
) -> list[float] | Tensor:
    _checks.optional_count("num_domains", num_domains)
    _backends.check_name("mmd", backend)
    if gammas is None:
        return list(GAMMAS)
    if isinstance(gammas, Tensor):
        gammas = _checks.floats("gammas", gammas, "G")
        if gammas.requires_grad:
            raise ValueError("gammas get no gradient, so pass gammas.detach()")
        if gammas.shape[0] == 0:
            raise ValueError("gammas must hold at least one number, got an empty tensor")
        return gammas
    if not isinstance(gammas, list | tuple) or not gammas:
        raise ValueError(f"gammas must be a list of at least one number, or a tensor, got {gammas!r}")
    return [_checks.positive("each of gammas", gamma) for gamma in gammas]


def _from_table(table: Tensor, backend: str) -> Tensor | tuple[float, ...]:
    """A tensor of gammas as the back end takes it. On a GPU, Triton's first kernel checks the values."""
    if not table.is_cuda:
        values = tuple(table.tolist())
        if not all(0 < gamma < math.inf for gamma in values):
            raise ValueError(f"each of gammas must be positive and finite, got {list(values)}")
        return table.contiguous() if backend == "triton" else values
    if backend != "triton":
        _private.assert_async(((table > 0) & table.isfinite()).all(), "each of gammas must be positive and finite")
    return table.contiguous()


@cache
def _implementation(backend: str) -> Callable[..., tuple[Tensor, Gradients]]:
    package = "fastdg.kernels" if backend == "triton" else f"fastdg.losses._{backend}"
    return import_module(f"{package}.mmd").mmd


@cache
def _switches(count: int, line: bool, table: bool, mask: bool, relative: bool, unbiased: bool) -> tuple[str, ...]:
    chosen = {
        f"{count} gammas": table or count != len(GAMMAS),
        "gammas in a tensor": table,
        "one column": line,
        "mask": mask,
        "relative": relative,
        "unbiased": unbiased,
    }
    return tuple(name for name, is_on in chosen.items() if is_on)


def _compute(
    features: Tensor,
    need_grad: bool,
    domains: Tensor,
    gammas: Sequence[float],
    num_domains: int | None,
    group: str | None,
    backend: str,
    sizes: list[int] | None = None,
    table: Tensor | None = None,
    mask: Tensor | None = None,
    relative: bool = False,
    unbiased: bool = False,
) -> tuple[Tensor, Gradients]:
    """`table`, if given, holds the gammas."""
    if group is not None:  # Every rank computes the whole, and keeps its own rows' gradient.
        ranks = _ranks.Shares(features, _ranks.named(group), sizes)
        domains, mask = _entries.joined(ranks.in_order, features, domains, mask)
        whole, options = ranks.in_order(features), (table, mask, relative, unbiased)
        loss, gradients = _compute(whole, need_grad, domains, gammas, num_domains, None, backend, None, *options)
        return loss, own_share(gradients, ranks, of_whole=True) if need_grad else gradients
    length = len(gammas if table is None else table)
    switches = _switches(length, features.shape[1] == 1, table is not None, mask is not None, relative, unbiased)
    backend = _backends.choose_for_loss("mmd", backend, features, switches)
    ids, count = _domains.positions(domains, num_domains, checked_later=backend == "triton")
    rates = tuple(gammas) if table is None else _from_table(table, backend)
    mask = None if mask is None else mask.contiguous()
    return _implementation(backend)(features, ids, mask, count, rates, relative, unbiased, need_grad)


_mmd = fused_loss(
    "mmd",
    _compute,
    "Tensor domains, float[] gammas, SymInt? num_domains, str? group, str backend, SymInt[]? sizes=None, "
    "Tensor? table=None, Tensor? mask=None, bool relative=False, bool unbiased=False",
)
