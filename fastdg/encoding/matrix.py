"""A table's encoded columns as one matrix. That of large shards is a map in the cache, which ranks share."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastdg._shared._digest import digest
from fastdg.data.cache import Cache
from fastdg.encoding.column import ColumnEncoder
from fastdg.encoding.encoder import Context, state_of
from fastdg.encoding.vector import VectorEncoder
from fastdg.reading.shards import passing_cache, with_room
from fastdg.reading.table import Table
from fastdg.reading.vectors import Vectors, blocks_of, is_large


def side_by_side(encoders: list[ColumnEncoder], table: Table, context: Context) -> np.ndarray:
    shape = len(table), sum(one.shape[0] for one in encoders)
    if not (table.shards and is_large(*shape)):
        return torch.cat([one.matrix(table, context) for one in encoders], 1).numpy()
    cache, size = context.request.the_cache or passing_cache(), 4 * shape[0] * shape[1]
    vectors: dict[int, Any] = {
        place: one.vectors(table, context)
        for place, one in enumerate(encoders)
        if isinstance(one, VectorEncoder) and isinstance(table[one.name].cells, Vectors)
    }
    others = [place for place in range(len(encoders)) if place not in vectors]
    with with_room(cache, size + 4 * len(table) * sum(encoders[place].shape[0] for place in others)):
        matrices = _on_disk([encoders[place] for place in others], table, context, cache)
        encoded = dict(zip(others, matrices, strict=True))

        def block(place: int, rows: slice) -> np.ndarray:
            if place in encoded:
                return encoded[place][rows]
            return encoders[place].forward(torch.from_numpy(vectors[place][rows])).numpy()

        def build(folder: Path) -> None:
            with (folder / "x").open("wb") as file:
                for rows in blocks_of(*shape):
                    file.write(np.hstack([block(place, rows) for place in range(len(encoders))]).data)

        def load(folder: Path) -> np.ndarray:
            return np.memmap(folder / "x", np.float32, "r", shape=shape)

        about = [encoded[i] if i in encoded else [state_of(one), vectors[i].name()] for i, one in enumerate(encoders)]
        return cache.require(f"table-{digest(*about)}", size=size, build=build, load=load)


def _on_disk(encoders: list[ColumnEncoder], table: Table, context: Context, cache: Cache) -> list[np.ndarray]:
    """Each one's matrix. It is made whole, so it waits in a file with no name until its rows' turn comes."""
    if not encoders:
        return []
    with tempfile.TemporaryFile(dir=cache.folder) as file:
        for one in encoders:
            file.write(one.matrix(table, context).contiguous().numpy().data)
        file.flush()
        whole = np.asarray(np.memmap(file, np.float32, "r"))
    ends = np.cumsum([len(table) * one.shape[0] for one in encoders])
    return [part.reshape(len(table), -1) for part in np.split(whole, ends[:-1])]
