"""What several methods are built from. None of it waits for a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import Batch, Method
from fastdg._shared._errors import InputError

MOST_OUTPUTS = 256  # More domains than that share a domain classifier's outputs, so a step's cost is bounded.
SAMPLED = 128  # inputs, to learn their scale


def domain_outputs(method: Method) -> tuple[Tensor, int]:
    """Each domain's output in a domain classifier, and how many outputs that has."""
    count = min(len(method.data.present_domains()), MOST_OUTPUTS)
    return (((method.data.domains.bincount() > 0).cumsum(0) - 1) % count).to(method.context.runtime.device), count


def members_of(batch: Batch, like: Tensor) -> Tensor:
    """`[k, N]`: its product with joined values gives each present domain's mean."""
    return (batch.present_domains[:, None] == batch.joined(batch.domains)).to(like.dtype) / batch.domain_sizes[:, None]


def within_classes(labels: Tensor, luck: Tensor) -> Tensor:
    """A shuffle that keeps each sample in its class."""
    shuffle = luck.argsort()
    by_class = shuffle[labels[shuffle].argsort(stable=True)]
    return torch.empty_like(shuffle).scatter_(0, labels.argsort(stable=True), by_class)


def two_sides(batch: Batch, features: Tensor, new: Tensor) -> dict[str, Any]:
    """The arguments of `coral` or `mmd`, with all the training samples as one domain and the new ones as another."""
    both = torch.cat([features.flatten(1), new.flatten(1)])
    sides = (torch.arange(len(both), device=both.device) >= len(features)).long()
    group = batch.group_of([count + len(new) for count in batch.counts])
    return {"features": both, "domains": sides, "num_domains": 2, "group": group}


def held_still(module: nn.Module, *inputs: Tensor) -> Tensor:
    """Its output, with a gradient for the inputs and none for its own weights."""
    frozen = {name: weight.detach() for name, weight in module.named_parameters()}
    output: Tensor = torch.func.functional_call(module, frozen, inputs)
    return output


def linear_head(method: Method) -> nn.Linear:
    if not isinstance(head := method.model.head, nn.Linear) or head.bias is None:
        raise InputError(f"{method.flag} needs a head that is one nn.Linear with a bias")
    return head


def head_matrix(method: Method) -> Tensor:
    """`[C, D + 1]`, with the bias last, for features `with_ones`. It has no gradient."""
    head = linear_head(method)
    return torch.column_stack([head.weight, head.bias]).detach()


def with_ones(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=1)


def errors_of(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy's gradient in `logits` `[..., N, C]`."""
    is_true = labels[:, None] == torch.arange(logits.shape[-1], device=labels.device)
    return logits.softmax(-1) - is_true.to(logits.dtype)


def input_sample(method: Method) -> Tensor:
    """Some training inputs as floats, the same on every rank, for a method that changes or rebuilds its inputs."""
    data, runtime = method.data, method.context.runtime
    some = data.subset(torch.arange(0, len(data), 1 + len(data) // SAMPLED))
    x = next(runtime.loader.in_order(some, len(some)))
    if data.collate is not None or not isinstance(x, Tensor) or x.dim() < 2 or x.dtype in (torch.int32, torch.int64):
        raise InputError(f"{method.flag} needs inputs that are images or vectors, and not tokens or graphs")
    return x.to(runtime.loader.dtype)


def keep_scale_of(method: Method, x: Tensor) -> None:
    """By channel or by column, for `standardised`."""
    deviation, method.state["mean"] = torch.std_mean(x, [axis for axis in range(x.dim()) if axis != 1], keepdim=True)
    method.state["deviation"] = deviation.masked_fill(~(deviation > 1e-6), 1)


def standardised(method: Method, x: Tensor) -> Tensor:
    return (x - method.state["mean"]) / method.state["deviation"]
