"""The supervised contrastive loss."""

from torch import Tensor

from fastdg._shared import _checks, _ranks
from fastdg.losses import _entries
from fastdg.losses._contrast import contrast


def supcon(
    features: Tensor,
    labels: Tensor,
    *,
    tau: float | Tensor = 0.1,
    mask: Tensor | None = None,
    reduction: str = "mean",
    group: "_ranks.Group | None" = None,
    backend: str = "auto",
) -> Tensor:
    """The supervised contrastive loss (Khosla and others, arXiv 2004.11362) of `features` `[N, D]`, in linear memory.

    With `s` the cosine similarity over `tau`, an anchor costs the mean over its positives p of
    `-log(exp s(p) / sum of exp s(i))`, the sum running over every other sample. Its positives are the others of its
    label, and an anchor that has none is left out. `tau` may be a 0-d tensor, and then gets its gradient.

    `features` may be `[N, ..., D]`, such as views or tokens, and each entry then counts as a sample of its row's
    label. Entries where `mask` `[N, ...]` is False take no part.

    >>> features = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0], [0.0, 1.0]])
    >>> supcon(features, torch.tensor([0, 1, 0, 1]), tau=1.0)  # log(1 + 2 / e)
    tensor(0.5514)
    """
    features, mask = _entries.checked(features, mask)
    labels = _checks.ids("labels", labels, features)
    return contrast("supcon", features, labels, None, mask, tau, reduction, group, backend)
