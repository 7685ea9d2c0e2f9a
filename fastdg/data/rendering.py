"""From stored images to batches."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from fastdg._shared._random import generator_for
from fastdg.augmenting import augment
from fastdg.augmenting.views import Strengths, draw_views, whole_views
from fastdg.data.workers import ahead

AHEAD = 3  # batches that are read before a step asks for them
UNSCALED = 1 / 255  # as `augment`'s std, it leaves the levels at 0 to 255


def random_views(count: int, side: int, seed: int) -> Tensor:
    return draw_views(count, side, side, Strengths(), generator_for("views", seed))


def whole(source: Tensor, index: Tensor, size: int) -> Tensor:
    """Uint8 `[n, C, size, size]`: what everything but augmented training sees of these images."""
    views = whole_views(len(index), source.shape[2], source.shape[3], source.device)
    return augment(source, index, views, size, std=UNSCALED, dtype=torch.uint8)


def rendered(
    source: Tensor,
    size: int,
    dtype: torch.dtype,
    *,
    first: Tensor,
    second: Tensor | None = None,
    lam: Tensor | None = None,
    views: Tensor | None = None,
) -> Tensor:
    """A channels-last batch. `views` has a row for each of `first`, then of `second`. Without, images are whole."""
    if views is not None:
        own, others = views[: len(first)], views[len(first) :]
        return augment(source, first, own, size, second=second, second_views=others, lam=lam, std=UNSCALED, dtype=dtype)
    x = whole(source, first, size).to(dtype)
    if second is None or lam is None:
        return x
    partners = whole(source, torch.where(second < 0, first, second), size).to(dtype)
    return partners.lerp_(x, lam.to(dtype).view(-1, 1, 1, 1))


def read_ahead(rows: Tensor, batches: Iterable[np.ndarray], pin: bool) -> Iterator[Tensor]:
    """Each batch's rows, which threads copy out of the memory map, so that a step does not wait for the disk."""

    def filled(order: tuple[np.ndarray, Tensor]) -> Tensor:
        batch, buffer = order
        rows.numpy().take(batch, axis=0, out=buffer.numpy(), mode="clip")  # In any other mode NumPy copies twice.
        return buffer

    # The buffers are pinned in the caller's thread, which alone knows its GPU.
    orders = ((batch, torch.empty(len(batch), *rows.shape[1:], dtype=rows.dtype, pin_memory=pin)) for batch in batches)
    return ahead(filled, orders, AHEAD, threads=AHEAD)
