"""A network for a table's columns, with a piecewise-linear embedding of each number (Gorishniy and others, 2022)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

PIECES, HIDDEN = 8, 128
FEW_VALUES, MOST_NUMBERS = 12, 128  # A column of fewer values has no curve; more columns than this are features.

Knots = list[list[float]]  # for each number, its place among the inputs and then its quantiles


def knots_of(x: Tensor) -> Knots:
    ordered = np.sort(x.flatten(1).T.contiguous().numpy(force=True))  # many times as fast as PyTorch's on a CPU
    places = torch.from_numpy(np.argwhere((ordered[:, 1:] > ordered[:, :-1]).sum(1) >= FEW_VALUES)[:MOST_NUMBERS])
    quantiles = torch.from_numpy(ordered)[places, torch.linspace(0, len(x) - 1, PIECES + 1).long()]
    knots: Knots = torch.cat([places, quantiles], 1).tolist()
    return knots


class Pieces(nn.Module):
    """The inputs, and how far each number has come through each of its pieces."""

    places: Tensor
    slopes: Tensor
    offsets: Tensor

    def __init__(self, knots: Knots) -> None:
        super().__init__()
        table = torch.tensor(knots).view(-1, PIECES + 2)
        slopes = 1 / (table[:, 1:].diff(dim=1) + 1e-3)
        self.register_buffer("places", table[:, 0].long(), persistent=False)
        self.register_buffer("slopes", slopes, persistent=False)
        self.register_buffer("offsets", -table[:, 1:-1] * slopes - 0.5, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not len(self.places):
            return x
        pieces = torch.addcmul(self.offsets, x.index_select(1, self.places)[:, :, None], self.slopes)
        return torch.cat([x, pieces.clamp(-0.5, 0.5).flatten(1)], 1)


class TableNetwork(nn.Module):
    """Its features are the inputs and then a hidden layer. A direct fit of the head takes only the inputs."""

    def __init__(self, shape: Sequence[int], knots: Knots | None = None) -> None:
        super().__init__()
        self.linear_width, self.pieces = math.prod(shape), Pieces(knots or [])
        first = nn.Linear(self.linear_width + PIECES * len(knots or []), HIDDEN)
        self.hidden = nn.Sequential(first, nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        return torch.cat([x, self.hidden(self.pieces(x))], 1)
