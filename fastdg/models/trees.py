"""Boosted trees as tensors, so that they are saved, moved and exported as a network is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg._shared._backends import torch_only, why_not
from fastdg._shared._native import address
from fastdg._shared._tensors import is_traced

MOST_PAIRS = 1 << 17  # of rows and trees that are walked together, so that they stay in a CPU's cache


class Trees(nn.Module):
    """Every tree is complete: node `i` has the children `2i` and `2i + 1`, from the root at 1.

    `columns`, `thresholds` and `leaves` are `[rounds, outputs, 2^depth]`. Two classes share one output.
    """

    columns: Tensor
    thresholds: Tensor
    leaves: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.plant(torch.zeros(1, width, 1, dtype=torch.int32), torch.zeros(1, width, 1), torch.zeros(1, width, 1))

    def plant(self, columns: Tensor, thresholds: Tensor, leaves: Tensor) -> None:
        is_complete = leaves.dim() == 3 and leaves.shape[2].bit_count() == 1
        if not (is_complete and columns.shape == thresholds.shape == leaves.shape):
            raise RuntimeError("a forest's tensors must have one shape, which ends in a power of two")
        device = self.leaves.device if hasattr(self, "leaves") else None
        for name, tensor in (("columns", columns), ("thresholds", thresholds), ("leaves", leaves)):
            self.register_buffer(name, tensor.to(device, copy=True))

    def _load_from_state_dict(self, weights: dict[str, Any], prefix: str, *rest: Any) -> None:
        if all(prefix + name in weights for name, _ in self.named_buffers()):
            self.plant(*(weights[prefix + name] for name in ("columns", "thresholds", "leaves")))
        super()._load_from_state_dict(weights, prefix, *rest)

    def splits_of(self, column: int) -> list[float]:
        """The distinct thresholds at which some tree splits this column."""
        columns, thresholds = self.columns[..., 1:], self.thresholds[..., 1:]
        splits: list[float] = thresholds[(columns == column) & thresholds.isfinite()].unique().tolist()
        return splits

    def forward(self, x: Tensor) -> Tensor:
        x, (rounds, outputs, _) = x.flatten(1).float(), self.leaves.shape
        if not x.is_cpu or torch.compiler.is_compiling() or is_traced(x):
            sums = self._walk(x)
        elif torch_only() or why_not("native", x.device):
            sums = torch.cat([self._walk(some) for some in x.split(max(1, MOST_PAIRS // (rounds * outputs)))])
        else:
            sums = self._walk_natively(x)
        return F.pad(sums, (self.width - outputs, 0)) if outputs < self.width else sums

    def _walk_natively(self, x: Tensor) -> Tensor:
        from fastdg import _C

        forest = [one.contiguous() for one in (self.columns.int(), self.thresholds.float(), self.leaves.float())]
        x, sums = x.detach().contiguous(), x.new_zeros(len(x), self.leaves.shape[1])
        columns, thresholds, leaves = map(address, forest)
        threads = torch.get_num_threads()
        _C.trees(columns, thresholds, leaves, self.leaves.shape, address(x), len(x), x.shape[1], address(sums), threads)
        return sums

    def _walk(self, x: Tensor) -> Tensor:
        rounds, outputs, size = self.leaves.shape
        columns, thresholds, leaves = (one.flatten(0, 1) for one in (self.columns, self.thresholds, self.leaves))
        by_column, columns = x.T.contiguous(), columns.long()
        nodes = torch.ones(rounds * outputs, x.shape[0], dtype=torch.int64, device=x.device)
        for _ in range(size.bit_length() - 1):
            goes_right = by_column.gather(0, columns.gather(1, nodes)) > thresholds.gather(1, nodes)
            nodes = torch.add(goes_right.long(), nodes, alpha=2)
        return leaves.gather(1, nodes - size).view(rounds, outputs, -1).sum(0).T


class Members(nn.ModuleList):
    """Several models' outputs, side by side. A regression's are as each model learnt them, standardised."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([member.get_submodule("head")(member.get_submodule("featurizer")(x)) for member in self], 1)
