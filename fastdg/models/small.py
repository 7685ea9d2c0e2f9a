"""The built-in featurizers. Saved models name these, so their layers are part of the file format: a changed network
needs a new name."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg.models.table import TableNetwork

WIDE = 100  # columns; from here on they are taken to be features or counts, many of which say the same


def mlp(shape: Sequence[int]) -> nn.Module:
    """Two linear layers over the flattened input."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 256), nn.ReLU(), nn.Linear(256, 128))


def linear(shape: Sequence[int]) -> nn.Module:
    """The flattened input itself, so that the model is its head alone."""
    return nn.Flatten()


class Adapter(nn.Module):
    """The flattened input plus a small MLP of it. The MLP starts at zero, so the model starts as a linear one.

    In training it drops some of a wide input's columns, so that no few of them decide.
    """

    def __init__(self, shape: Sequence[int], thin: bool = True) -> None:
        super().__init__()
        width = math.prod(shape)
        self.thinning = nn.Dropout(0.2) if thin and width >= WIDE else nn.Identity()
        self.inner, self.dropout, self.outer = nn.Linear(width, 256), nn.Dropout(0.5), nn.Linear(256, width)
        nn.init.zeros_(self.outer.weight)
        nn.init.zeros_(self.outer.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.thinning(x.flatten(1))
        change: Tensor = self.outer(self.dropout(self.inner(x).relu()))
        return x + change


def cnn(shape: Sequence[int]) -> nn.Module:
    """Three blocks of convolution, batch norm, ReLU and pooling, then a linear layer. For small images."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for filters in (16, 32, 64):
        # Average pooling: with max pooling, phase 1 of MatchDG finds about half as many true matches.
        convolution = nn.Conv2d(channels, filters, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(filters), nn.ReLU(), nn.AvgPool2d(2, ceil_mode=True)]
        channels, height, width = filters, math.ceil(height / 2), math.ceil(width / 2)
    if max(height, width) > 4:
        height, width = min(height, 4), min(width, 4)
        layers.append(nn.AdaptiveAvgPool2d((height, width)))
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * width, 128))
    # Pooling is vectorised over channels in this layout.
    return network.to(memory_format=torch.channels_last)


def conv_bn_pool_2(shape: Sequence[int]) -> nn.Module:
    """DomainLab's network of that name: two blocks of 5 x 5 convolution, batch norm, ReLU and pooling."""
    layers: list[nn.Module] = []
    for channels, filters in ((shape[0], 32), (32, 64)):
        layers += [nn.Conv2d(channels, filters, 5, bias=False), nn.BatchNorm2d(filters), nn.ReLU(), nn.MaxPool2d(2)]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * _area_after_two_blocks(shape), 64))
    return network.to(memory_format=torch.channels_last)


def lenet(shape: Sequence[int]) -> nn.Module:
    """LeNet-5 with ReLU and max pooling, up to its 84 features."""
    layers: list[nn.Module] = []
    for channels, filters in ((shape[0], 6), (6, 16)):
        layers += [nn.Conv2d(channels, filters, 5), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(16 * _area_after_two_blocks(shape), 120), nn.ReLU()]
    layers += [nn.Linear(120, 84), nn.ReLU()]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def _area_after_two_blocks(shape: Sequence[int]) -> int:
    if min(shape[1:]) < 16:
        raise InputError(f"this backbone takes images of at least 16 x 16, got {shape[1]} x {shape[2]}")
    return math.prod(((side - 4) // 2 - 4) // 2 for side in shape[1:])


DIRECTLY_FITTED = ("linear", "adapter", "tabular", "table")  # Each starts as a linear model.
FOR_VECTORS = (*DIRECTLY_FITTED, "mlp")  # The others take only images.
BUILT_IN: dict[str, Callable[[Sequence[int]], nn.Module]] = {
    "linear": linear,
    "adapter": Adapter,
    "tabular": partial(Adapter, thin=False),  # No column of a table can be spared.
    "table": TableNetwork,
    "mlp": mlp,
    "cnn": cnn,
    "conv_bn_pool_2": conv_bn_pool_2,
    "lenet": lenet,
}
