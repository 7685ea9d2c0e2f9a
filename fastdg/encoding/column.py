"""`ColumnEncoder`: what every kind of column must say of itself."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg.data.dataset import DomainDataset
from fastdg.encoding.encoder import Context, Encoder
from fastdg.encoding.lookup import Lookup
from fastdg.reading.table import Table

BLOCK_WEIGHT = 32
BLOCK = 1 << 22  # values that are encoded together


class ColumnEncoder(Encoder):
    """Python parses the cells into `values`, and torch does the rest, so that an exported graph can hold it."""

    name: str
    joins_others: ClassVar[bool] = False  # It has no `name`: its `headers` are columns with encoders of their own.
    is_ordered: ClassVar[bool] = True  # Its `comparable` numbers are, and do not merely name things.

    def headers(self) -> list[str]:
        return [self.name]

    def is_free_text(self) -> bool:
        return False

    def values(self, table: Table, context: Context) -> Tensor:
        """`[N, ...]`: each cell as numbers, with NaN for a gap, or as places in a list."""
        raise NotImplementedError

    def forward(self, values: Tensor) -> Tensor:
        """Float32 `[N, width]`."""
        raise NotImplementedError

    def comparable(self, table: Table, context: Context) -> NDArray[np.float64]:
        """One number for each cell, and NaN for a gap, to profile the column by. A text is known by its length."""
        if (column := table[self.name]).cells.ndim > 1:
            return np.asarray(column.cells[:, 0], np.float64)
        return np.array([len(text) or np.nan for text in column.texts()], np.float64)

    def readable(self, samples: DomainDataset, context: Context) -> DomainDataset:
        """Without those that the request says to skip."""
        return samples

    def for_graph(self, gaps: list[str]) -> "ColumnEncoder":
        """As a graph holds it, whose inputs still have these marks for gaps in them."""
        return self

    def graph_inputs(self, table: Table, context: Context) -> dict[str, Tensor]:
        """What an exported graph takes for these cells, by the inputs' names."""
        return {self.name: self.values(table, context)}

    def in_graph(self, *inputs: Tensor) -> Tensor:
        """`forward`, from those inputs."""
        return self.forward(*inputs)

    def known_strings(self) -> dict[str, int] | None:
        """Of a column that a graph takes as strings, each one's value. That of "" is for any other too."""
        return None

    def for_export(self) -> dict[str, Any]:
        return {}

    def examples(self) -> list[str]:
        """Cells to check an export on, with awkward ones among them."""
        raise NotImplementedError

    def examples_near(self, splits: Callable[[int], NDArray[np.float64]]) -> list[str]:
        """The same, and if it can, cells that give its first features the values that `splits` has for each."""
        return self.examples()

    def matrix(self, table: Table, context: Context) -> Tensor:
        values = self.values(table, context)
        rows = max(1, BLOCK // (self.shape[0] * (1 if values.is_floating_point() else values.shape[1:].numel())))
        x = self.forward(values) if len(values) <= rows else torch.cat([*map(self.forward, values.split(rows))])
        for network in () if context.later else self.networks():
            if isinstance(network, Lookup) and network.held_out:  # No training row may see its own label.
                training, held_out = network.held_out
                x[training, x.shape[1] - held_out.shape[1] :] = held_out
        return x


def block_scale(variance: float, width: int) -> float:
    """For many columns of one meaning, of this mean variance. Together they then weigh as a few dozen numbers do."""
    return float((variance * max(1, width / BLOCK_WEIGHT)) ** 0.5) or 1.0


def exactly(number: float) -> Any:
    """ONNX's exporter would round a Python number to float32."""
    return torch.tensor(number, dtype=torch.float64) if torch.compiler.is_exporting() else number
