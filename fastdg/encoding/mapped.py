"""A table's features as a memory map in the cache, where its vectors are too large for memory."""

from pathlib import Path

import numpy as np
import torch

from fastdg._shared._digest import digest
from fastdg.encoding.column import ColumnEncoder
from fastdg.encoding.encoder import Context, state_of
from fastdg.encoding.vector import VectorEncoder
from fastdg.reading.shards import no_room, passing_cache
from fastdg.reading.table import Table
from fastdg.reading.vectors import Vectors


def on_disk(encoders: list[ColumnEncoder], table: Table) -> list[VectorEncoder]:
    return [one for one in encoders if isinstance(one, VectorEncoder) and isinstance(table[one.name].cells, Vectors)]


def mapped_matrix(encoders: list[ColumnEncoder], table: Table, context: Context) -> np.ndarray:
    """Each encoder's `matrix`, side by side. Ranks and later runs share it."""
    large = {id(one): (one, one.vectors(table, context)) for one in on_disk(encoders, table)}
    small = {id(one): one.matrix(table, context) for one in encoders if id(one) not in large}
    shape = len(table), sum(one.shape[0] for one in encoders)
    about = [small[id(one)] if id(one) in small else [state_of(one), large[id(one)][1].name()] for one in encoders]

    def build(folder: Path) -> None:
        with (folder / "x").open("wb") as file:
            for rows in max((cells.slices() for _, cells in large.values()), key=len):
                blocks = {key: one.forward(torch.from_numpy(cells[rows])) for key, (one, cells) in large.items()}
                blocks |= {key: matrix[rows] for key, matrix in small.items()}
                file.write(torch.cat([blocks[id(one)] for one in encoders], 1).numpy().data)

    def load(folder: Path) -> np.ndarray:
        return np.memmap(folder / "x", np.float32, "r", shape=shape)

    cache, size = context.request.the_cache or passing_cache(), 4 * shape[0] * shape[1]
    try:
        return cache.require(f"table-{digest(*about)}", size=size, build=build, load=load)
    except OSError as error:
        raise no_room(cache, size, error) from error
