"""MatchDG's contrastive loss, on matched rows."""

from torch import Tensor

from fastdg._shared import _checks, _ranks
from fastdg.losses._contrast import contrast


def match_infonce(
    features: Tensor,
    labels: Tensor,
    *,
    tau: float | Tensor = 0.05,
    mask: Tensor | None = None,
    reduction: str = "mean",
    group: "_ranks.Group | None" = None,
    backend: str = "auto",
) -> Tensor:
    """MatchDG's contrastive loss over `features` `[B, K, D]`: B matched rows across K domains, with `labels` `[B]`.

    With `s` the cosine similarity over `tau`, each ordered pair (j, k) within a row costs
    `-log(exp s(j,k) / (exp s(j,k) + sum of exp s(j,i)))`, the sum running over the entries of other labels.
    Entries where `mask` `[B, K]` is False take no part. `tau` may be a 0-d tensor, and then gets its gradient.

    >>> features = torch.tensor([[[1.0, 0.0], [1.0, 0.0]], [[0.0, 1.0], [0.0, 1.0]]])
    >>> match_infonce(features, torch.tensor([0, 1]), tau=1.0)  # log(1 + 2 / e)
    tensor(0.5514)
    """
    features = _checks.floats("features", features, "BKD")
    labels = _checks.ids("labels", labels, features)
    mask = _checks.mask(mask, features)
    return contrast("match_infonce", features, labels, None, mask, tau, reduction, group, backend)
