"""What an encoder gives to be exported: a module of plain tensors, and inputs to trace it and to check it on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

Inputs = dict[str, Tensor]  # by the names that the file gives them, in its order
Axes = dict[str, dict[int, str]]  # of each input, those that may have any length, with their names
Texts = dict[str, list[str]]  # the cells of those inputs that a format may take as strings
REAL_ROWS = 200


@dataclass
class Check:
    inputs: Inputs
    texts: Texts = field(default_factory=dict)
    raw: Any = None  # the same samples as an encoder reads them, if `predict` can be asked for their outputs
    is_real: bool = False


@dataclass
class Exportable:
    module: nn.Module
    traced: Inputs  # made up, since a file may keep them
    axes: Axes
    checks: list[Check]
    strings: dict[str, dict[str, int]] = field(default_factory=dict)  # by input, each string's value
    usual_shapes: dict[str, Sequence[int | str]] = field(default_factory=dict)  # where one shape is the best of many


def evenly_spread(rows: int, most: int) -> NDArray[np.int64]:
    return np.unique(np.linspace(0, rows - 1, most).astype(np.int64))
