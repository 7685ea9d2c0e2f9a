"""Domain generalization by solving jigsaw puzzles (Carlucci and others, arXiv 1903.06864)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg import Batch, DomainDataset, Draw, Method, Outputs, setting
from fastdg._shared._errors import InputError
from fastdg._shared._numeric import widened
from fastdg._shared._random import generator_for
from fastdg.methods.parts import input_sample

CANDIDATES = 2000  # orders, among which the puzzles are chosen


@dataclass(frozen=True)
class Puzzles(Draw):
    puzzles: Tensor  # each sample's; 0 leaves it whole

    def extras(self, data: DomainDataset) -> dict[str, Tensor]:
        return {"puzzles": self.puzzles}


class JiGen(Method, flag="jigen"):
    """Shuffles the tiles of some images, and has the features tell in which order. Only whole images are classified."""

    penalty: float = setting(0.7, "weight of the puzzles' loss", search=(0.1, 1), at_least=0)
    shuffled: float = setting(
        0.1, "the share of the images that are shuffled", search=(0.1, 0.5), at_least=0, at_most=0.9
    )
    puzzles: int = setting(30, "how many orders there are", at_least=1, at_most=1000)
    grid: int = setting(3, "tiles along each side", at_least=2)

    objectives = ("classification", "regression", "multilabel")

    def setup(self) -> None:
        features, (height, width) = self.context.first_output(self.model.featurizer), self.image_size()
        pixels = torch.arange(height * width).view(height, width)
        rows = pixels[: height - height % self.grid, : width - width % self.grid].chunk(self.grid)
        tiles = [tile.flatten() for row in rows for tile in row.chunk(self.grid, 1)]
        self.tiles = torch.stack(tiles).to(features.device)
        self.orders = _far_apart(self.grid**2, self.puzzles).to(features.device)
        self.area = height * width
        self.solver = nn.Linear(features.numel(), len(self.orders), dtype=features.dtype)

    def image_size(self) -> Sequence[int]:
        shape = input_sample(self).shape[1:]
        if len(shape) != 3 or min(shape[1:]) < self.grid:
            raise InputError(f"jigen cuts images into tiles, so it cannot take inputs of shape {list(shape)}")
        return shape[1:]

    def draws(self, batch_size: int, generator: torch.Generator) -> Sequence[Draw]:
        samples = torch.randperm(len(self.data), generator=generator)
        luck = torch.rand(len(self.data), generator=generator)
        puzzles = torch.randint(1, len(self.orders), samples.shape, generator=generator) * (luck < self.shuffled)
        return list(map(Puzzles, samples.split(batch_size), puzzles.split(batch_size)))

    def forward(self, batch: Batch) -> Outputs:
        x = batch.x.reshape(len(batch.x), -1, self.area)
        sources = self.tiles[self.orders[batch.extras["puzzles"]]].flatten(1)[:, None].expand(-1, x.shape[1], -1)
        x = x.index_copy(2, self.tiles.flatten(), x.gather(2, sources))
        return super().forward(replace(batch, x=x.view_as(batch.x)))

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        puzzles = batch.extras["puzzles"]
        whole = (puzzles == 0).to(widened(outputs.logits).dtype)
        task = batch.mean(batch.sample_losses(outputs.logits) * whole) / batch.whole_mean(whole).clamp(min=1e-6)
        solving = F.cross_entropy(self.solver(outputs.features.flatten(1)), puzzles, reduction="none")
        return {self.data.goal.term: task, "puzzles": self.penalty * batch.mean(solving)}


def _far_apart(tiles: int, count: int) -> Tensor:
    """The tiles in place, and then up to `count` orders, each as unlike those before it as can be found."""
    candidates = torch.rand(CANDIDATES, tiles, generator=generator_for("puzzles")).argsort(1)
    orders = [torch.arange(tiles)]
    distances = (candidates != orders[0]).sum(1)
    while len(orders) <= count and distances.max() > 0:
        orders.append(candidates[distances.argmax()])
        distances = distances.minimum((candidates != orders[-1]).sum(1))
    return torch.stack(orders)
