"""Features `[N, ..., D]`, such as views or tokens. An entry is one of their vectors, and has its sample's ids."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastdg._shared import _checks


def checked(features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Features `[N, D]` with no mask come back as they are, and any others as `[N, E, D]`, with a mask `[N, E]`."""
    features = _checks.floats("features", features)
    shape = features.shape
    if len(shape) < 2:
        raise ValueError(f"features must have shape [N, D] or [N, ..., D], got {list(shape)}")
    if shape[-1] == 0:
        raise ValueError(f"features must be at least 1 wide, got shape {list(shape)}")
    if mask is None and len(shape) <= 3:
        return features, None
    mask = _checks.mask(mask, features)
    if len(shape) == 3:
        return features, mask
    if len(shape) == 2:
        return features[:, None], None if mask is None else mask[:, None]
    return features.flatten(1, -2), None if mask is None else mask.flatten(1)


def repeated(ids: Tensor, features: Tensor) -> Tensor:
    """The samples' `ids`, for each row of `features.flatten(0, -2)`. The features are as `checked` returns them."""
    return ids if features.dim() == 2 else ids[:, None].expand(-1, features.shape[1]).flatten()


def flattened(features: Tensor, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """What `checked` returns, and the samples' `ids`, with one row for each entry."""
    return features.flatten(0, -2), repeated(ids, features), None if mask is None else mask.flatten()


def joined(
    join: Callable[[Tensor], Tensor], features: Tensor, ids: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """All ranks' ids and mask, from one call of `join`. One rank may have a mask where another has none."""
    middle = features.shape[1:-1]
    shape = len(ids), middle.numel()
    both = join(torch.cat([ids[:, None], ids.new_ones(shape) if mask is None else mask.reshape(shape)], 1))
    mask = both[:, 1:].bool().reshape(len(both), *middle)
    return both[:, 0], None if mask.is_cpu and mask.all() else mask
