"""IRM's and V-REx's penalties. Each is a function of the domains' means of one value a sample."""

import torch
from torch import Tensor

from fastdg._shared import _checks, _ranks
from fastdg._shared._numeric import widened
from fastdg.losses import _domains
from fastdg.losses._fused import fused_loss
from fastdg.losses._torch.coral import domain_sums


def irm_penalty(
    logits: Tensor,
    labels: Tensor,
    domains: Tensor,
    *,
    num_domains: int | None = None,
    group: "_ranks.Group | None" = None,
) -> Tensor:
    """IRMv1: the mean over domains of the squared slope of the domain's mean cross-entropy in a scale on the logits.

    At scale 1 a sample's slope is `softmax(z) . z - z[label]`, so no second backward pass is needed. `logits` is
    `[N, C]` and `labels` are in `range(C)`.

    >>> irm_penalty(torch.tensor([[2.0, 0.0]]), torch.tensor([0]), torch.tensor([0]))  # (2 sigmoid(-2))^2
    tensor(0.0568)
    """
    logits = _checks.floats("logits", logits, "NC")
    labels, domains = _checks.ids("labels", labels, logits), _checks.ids("domains", domains, logits)
    _checks.optional_count("num_domains", num_domains)
    if not labels.is_cuda:  # There, `gather` makes the assertion.
        classes = logits.shape[1]
        stray = _checks.first_stray(labels, lambda y: (y < 0) | (y >= classes), "irm_penalty: a label is out of range")
        if stray is not None:
            raise ValueError(f"labels must be in range({classes}), as logits has that many, got {stray}")
    z = widened(logits)
    gaps = z - z.gather(1, labels[:, None])  # Taken first, so that a confident sample's slope does not cancel.
    slopes = (z.softmax(1) * torch.where(gaps.isneginf(), 0, gaps)).sum(1)
    return _penalty(slopes, domains, num_domains, False, _ranks.name_of(group), _ranks.sizes_of(group, logits))


def vrex_penalty(
    losses: Tensor, domains: Tensor, *, num_domains: int | None = None, group: "_ranks.Group | None" = None
) -> Tensor:
    """The population variance of the domains' means of `losses` `[N]`, over the domains that are in the batch.

    >>> vrex_penalty(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 0, 1]))
    tensor(4.)
    """
    losses = _checks.floats("losses", losses, "N")
    domains = _checks.ids("domains", domains, losses)
    _checks.optional_count("num_domains", num_domains)
    return _penalty(losses, domains, num_domains, True, _ranks.name_of(group), _ranks.sizes_of(group, losses))


def _compute(
    values: Tensor,
    need_grad: bool,
    domains: Tensor,
    num_domains: int | None,
    centred: bool,
    group: str | None,
    rank_sizes: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean over domains of their squared means, taken from the mean of those if `centred`."""
    dtype, own, world = torch.promote_types(values.dtype, torch.float32), slice(None), 1
    if group is not None:
        shares = _ranks.Shares(values, _ranks.named(group), rank_sizes)
        own, world = slice(start := sum(shares.sizes[: shares.rank]), start + len(values)), shares.world
        values, domains = torch.cat(shares.parts(values)), torch.cat(shares.parts(domains))
    ids, count = _domains.positions(domains, num_domains)
    sizes = ids.new_zeros(count).index_add_(0, ids, torch.ones_like(ids))  # `bincount` would wait for a GPU.
    with torch.autocast(values.device.type, enabled=False):
        if count <= _domains.FEW:
            sums = domain_sums(values[:, None], _domains.members(ids, count))[:, 0]
        else:
            ordered = values[ids.argsort(stable=True)].double()
            sums = torch.segment_reduce(ordered, "sum", lengths=sizes, unsafe=True, initial=0)
    present, sizes = sizes > 0, sizes.clamp(min=1)
    means = sums / sizes
    total = present.sum().clamp(min=1)
    gaps = (means - means.sum() / total) * present if centred else means
    loss = (gaps.square().sum() / total).to(dtype)
    return loss, (2 * world * gaps / (total * sizes)).to(dtype)[ids[own]] if need_grad else loss.new_empty(0)


_penalty = fused_loss(
    "risk_penalty", _compute, "Tensor domains, SymInt? num_domains, bool centred, str? group, SymInt[]? rank_sizes=None"
)
