"""`mix_gather` in PyTorch, a strip of rows at a time. gather.py has checked the arguments."""

import torch
from torch import Tensor

from fastdg._shared import _private
from fastdg._shared._numeric import strip_rows


def check_indices(first: Tensor, second: Tensor, count: int) -> None:
    for name, index, lowest in (("first", first, 0), ("second", second, -1)):
        stray = (index < lowest) | (index >= count)
        if index.is_cuda:
            _private.assert_async(~stray.any(), f"mix_gather: an index in {name} is out of range")
        elif stray.any():
            raise IndexError(f"{name} holds the index {int(index[stray][0])}, but source has {count} rows") from None


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


@torch.no_grad()
def fill(
    source: Tensor, first: Tensor, second: Tensor, lam: Tensor, scale: Tensor | None, shift: Tensor | None, out: Tensor
) -> None:
    check_indices(first, second, len(source))
    column = (len(first), *[1] * (source.dim() - 1))
    lam, alone = lam.expand(len(first)).reshape(column), (second < 0).view(column)
    step = strip_rows(source.shape[1:].numel(), source.device)
    for start in range(0, len(first), step):
        rows = slice(start, start + step)
        a, b = source[first[rows]].to(lam.dtype), source[second[rows]].to(lam.dtype)
        x = torch.where(alone[rows], a, b.mul_(1 - lam[rows]).addcmul_(a, lam[rows]))
        if scale is not None and shift is not None:
            x.mul_(along_channels(scale, x)).add_(along_channels(shift, x))
        out[rows] = x.nan_to_num_().round_().clamp_(0, 255) if out.dtype == torch.uint8 else x
