"""InfoNCE on a flat batch."""

from torch import Tensor

from fastdg._shared import _checks, _ranks
from fastdg.losses import _entries
from fastdg.losses._contrast import contrast


def infonce(
    features: Tensor,
    labels: Tensor,
    *,
    domains: Tensor | None = None,
    tau: float | Tensor = 0.05,
    mask: Tensor | None = None,
    reduction: str = "mean",
    group: "_ranks.Group | None" = None,
    backend: str = "auto",
) -> Tensor:
    """The loss of `match_infonce` on an ordinary batch `features` `[N, D]`, in memory linear in N.

    The positives are all pairs with one label and, if `domains` is given, from different domains. Without `domains` it
    equals pytorch-metric-learning's `NTXentLoss`.

    `features` may be `[N, ..., D]`, such as views or tokens, and each entry then counts as a sample of its row's
    label and domain. Entries where `mask` `[N, ...]` is False take no part.

    >>> features = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0], [0.0, 1.0]])
    >>> infonce(features, torch.tensor([0, 1, 0, 1]), tau=1.0)  # log(1 + 2 / e)
    tensor(0.5514)
    """
    features, mask = _entries.checked(features, mask)
    labels = _checks.ids("labels", labels, features)
    domains = None if domains is None else _checks.ids("domains", domains, features)
    return contrast("infonce", features, labels, domains, mask, tau, reduction, group, backend)
