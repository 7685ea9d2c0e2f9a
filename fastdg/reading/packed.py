"""Images inside shards (tar, Parquet or Arrow), as a table whose rows know where their images are."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fastdg._shared._errors import InputError
from fastdg.data.images import is_image
from fastdg.data.spans import LOOSE, PLACE, Holder, Spans
from fastdg.reading import image_columns, tars
from fastdg.reading.arrays import holds_arrays
from fastdg.reading.cells import Column
from fastdg.reading.column_files import column_shards
from fastdg.reading.folders import files_under
from fastdg.reading.lists import list_files
from fastdg.reading.sharded_table import PLAIN, column_of, columns_in_paths, common_kinds, joined, read_plain
from fastdg.reading.shards import once_each, shards_of
from fastdg.reading.table import Table
from fastdg.reading.tars import KEY, SIZE, START
from fastdg.reading.task import Request, skipped_notes
from fastdg.reading.textfiles import find_root, portable

VERSION = 2
MANY_LOOSE = 100  # images: a folder with so many is searched for no shards


@dataclass(kw_only=True)
class PackedTable(Table):
    """Its `lines` count the rows of all the shards, from 1."""

    spans: Spans  # of all those rows
    header: str  # of the images

    @property
    def images(self) -> Spans:
        return self.spans[self.lines - 1]

    def where(self, row: int) -> str:
        shard, _, _, place = self.spans.places[self.lines[row] - 1].item()
        return f"the sample {self.spans.names[place].as_py()!r} of {self.spans.holders[shard].shard}"

    def find(self, *names: str) -> Column | None:
        return super().find(*names, *["cls"] * ("label" in names))

    def without_empty_rows(self) -> Table:
        return self


class _Unread(Column):
    """Most columns, such as captions, are never looked at, and so take no memory."""

    def __init__(self, header: str, read: Callable[[], Column]) -> None:
        self.header, self._reader = header, read

    def __getattr__(self, name: str) -> Any:
        vars(self).update(vars(self._reader()), header=self.header)
        return object.__getattribute__(self, name)

    def at(self, rows: Any) -> Column:
        return _Unread(self.header, lambda: Column.at(self, rows))


def image_shards(path: Path, request: Request) -> list[Path]:
    """Empty unless its samples are images in shards. A folder of loose images may well hold its own archive."""
    if request.feature_columns or request.text_column or request.smiles_column or request.folder_levels:
        return []
    if path.is_dir() and (holds_arrays(path) or list_files(path)):
        return []
    files = files_under(path) if path.is_dir() else iter(())
    if (loose := len([*islice((file for _, file in files if is_image(file)), MANY_LOOSE)])) == MANY_LOOSE:
        return []
    if len(shards := column_shards(path, [])) > loose and image_columns.image_column(shards[0], request):
        return shards
    return shards if len(shards := shards_of(path, ".tar")) > loose else []


def open_packed(path: Path, shards: list[Path], request: Request) -> PackedTable:
    notes = list[str]()
    if not (are_tars := shards[0].suffix.lower() not in (".parquet", ".arrow")):
        common_kinds(column_shards(path, notes))
    header = request.path_column if are_tars else image_columns.image_column(shards[0], request)
    entries = once_each(
        shards,
        f"images {VERSION} in {header}",
        request.the_cache,
        size=lambda shard: shard.stat().st_size // (1 if _is_copied(shard) else 100),
        build=partial(_write_index, are_tars, header),
        load=lambda folder: (read_plain(folder), str(folder / image_columns.COPY)),
        pool=tars.indexers if are_tars else ThreadPoolExecutor,
    )
    parts, copies = zip(*entries, strict=True)
    whole, counts = joined(parts, shards, request), list(map(len, parts))
    places = np.empty(len(whole), PLACE)
    places["shard"], places["row"] = np.repeat(range(len(parts)), counts), np.arange(len(whole))
    places["start"], places["size"] = whole[START].to_numpy(), whole[SIZE].to_numpy()
    holders = [Holder(str(one), copy if _is_copied(one) else None) for one, copy in zip(shards, copies, strict=True)]
    paths = None if are_tars else _loose_paths(whole[KEY], places, shards[0], request)
    spans = Spans(holders, places, _names(whole[KEY], places["shard"], shards if are_tars else [], notes), paths)
    cells = {name: whole[name] for name in whole.column_names if name not in (KEY, START, SIZE)}
    cells[header := KEY if are_tars else str(header)] = spans.names
    columns: list[Column] = [_Unread(name, partial(column_of, name, values)) for name, values in cells.items()]
    columns += columns_in_paths(path, shards, counts, [*cells])
    table = PackedTable(str(path), columns, places["row"] + 1, notes=notes, spans=spans, header=header)
    return _with_images(table, request)


def _is_copied(shard: Path) -> bool:
    return shard.suffix.lower() == ".parquet"


def _write_index(is_tar: bool, header: Any, shard: Path, folder: Path) -> None:
    import pyarrow as pa

    index = tars.index_of(shard, header) if is_tar else image_columns.index_of(shard, header, folder).combine_chunks()
    with (folder / PLAIN).open("wb") as file, pa.ipc.new_stream(file, index.schema) as writer:
        writer.write_table(index)


def _loose_paths(paths: Any, places: np.ndarray, shard: Path, request: Request) -> Any:
    """Rows that only name a file are marked in `places`. Their paths start where a table's do."""
    import pyarrow as pa

    is_loose = (places["size"] == 0) & paths.is_valid().to_numpy()
    if not is_loose.any():
        return None
    rows = np.flatnonzero(is_loose)
    try:
        root = find_root(shard, [portable(paths[row].as_py()) for row in rows[:20]], request)
    except FileNotFoundError:
        if places["size"].any():  # Beside rows with bytes, these have lost theirs.
            return None
        raise
    paths = pa.array((os.path.join(root, portable(path.as_py() or "")) for path in paths), pa.large_string())
    places["size"][rows] = [LOOSE if os.path.isfile(paths[row].as_py()) else 0 for row in rows]
    return paths


def _names(keys: Any, owners: np.ndarray, tars: list[Path], notes: list[str]) -> Any:
    """The keys or paths, if they tell the samples apart. Otherwise a key gains its tar, and a row has its number."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not keys.null_count and pc.count_distinct(keys).as_py() == len(keys):
        return keys
    if not tars:
        return pa.chunked_array([np.arange(len(keys))])
    counts = keys.value_counts()
    key = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0]
    first, second = (tars[owner] for owner in owners[pc.equal(keys, key).to_numpy()][:2])
    notes.append(
        f"keys repeat, as {key.as_py()!r} does in {first} and {second}, so each sample is named SHARD/KEY; "
        "if one shard is a copy of the other, move it away"
    )
    names = pa.array([f"{os.path.relpath(tar, os.path.commonpath(tars))}/" for tar in tars], keys.type)
    return pc.binary_join_element_wise(names.take(owners), keys, pa.scalar("", keys.type))


def _with_images(table: PackedTable, request: Request) -> Any:
    lacking = np.flatnonzero(table.spans.places["size"] == 0).tolist()
    if lacking and not request.skip_bad_images:
        more = f", nor have {len(lacking) - 1:,} more" * (len(lacking) > 1)
        raise InputError(f"{table.where(lacking[0])} has no image{more}; --skip-bad-images leaves such samples out")
    table.notes += skipped_notes({"no image": list(map(table.where, lacking))})
    return table.at(np.flatnonzero(table.spans.places["size"]))
