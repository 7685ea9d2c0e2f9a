"""A table from Parquet or Arrow shards. Each is converted once, into the cache, where many numbers then stay."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg.data.spans import mapped
from fastdg.reading.cells import Column
from fastdg.reading.column_files import batches_of, column_shards, said_by_paths, schema_of, unpacked_size
from fastdg.reading.shards import blamed, once_each, passing_cache, stamp, with_room
from fastdg.reading.table import Table, key_of
from fastdg.reading.table_files import MOST_CELLS, from_frame, with_class_names
from fastdg.reading.task import Request
from fastdg.reading.vectors import Vectors, is_large

VECTORS, BYTES, MOST_AT_ONCE = "lists of numbers", "bytes", 16  # Each conversion takes some 50 MB.
PLAIN = "plain.arrow"  # ends the names of a shard's files in the cache that hold neither vectors nor images
COLUMNS_AT_ONCE = 16  # Parquet's reader holds a few megabytes for each.


def open_shards(path: Path, request: Request) -> Table:
    """Of a source that `holds_columns`. Columns of bytes are not read."""
    import pyarrow as pa

    notes = list[str]()
    if not (shards := column_shards(path, notes)):
        raise InputError(f"{path} has no rows")
    kinds = common_kinds(shards)
    notes += [f"the column {name!r} holds bytes, and is left out" for name, kind in kinds.items() if kind == BYTES]
    headers = [name for name, kind in kinds.items() if kind != BYTES and not re.fullmatch(r"__index_level_\d+__", name)]
    widths = {name: width for name in headers if kinds[name] == VECTORS and (width := _width(shards, name))}
    converted = once_each(
        shards,
        digest("columns 3", headers, widths),
        request.the_cache,
        size=unpacked_size,
        build=partial(_convert, headers, widths),
        load=partial(_load, widths),
        most_at_once=MOST_AT_ONCE,
    )
    counts = [len(next(iter(arrays.values()), others)) for others, arrays in converted]
    origin, rows, columns = digest([*map(stamp, shards)]), np.arange(sum(counts)), []
    others = joined([others for others, _ in converted], shards, request)
    numbers = [field.name for field in others.schema if _kind(field.type) == "numbers"]
    if (cells := len(rows) * (others.num_columns - len(numbers))) > MOST_CELLS:
        raise InputError(f"{path} has {cells:,} cells that are not numbers, and the limit is {MOST_CELLS:,}")
    on_disk = _mapped_numbers(others.select(numbers), origin, request) if is_large(len(rows), len(numbers)) else {}
    for header in headers:
        if header in widths:
            maps = [arrays[header] for _, arrays in converted]
            dtype = np.result_type(*{one.dtype for one in maps})
            columns.append(Column(header.strip(), Vectors(maps, f"{origin} {header}", rows, dtype)[:]))
        elif header in on_disk:
            columns.append(Column(header.strip(), on_disk[header]))
        else:
            columns.append(column_of(header, others[header]))
    columns += columns_in_paths(path, shards, counts, headers)
    del others
    pa.default_memory_pool().release_unused()
    starts = dict(zip(np.cumsum([0, *counts]).tolist(), map(str, shards), strict=False))
    return Table(path.name, columns, rows + 1, notes=notes, shards=starts)


def joined(parts: Sequence[Any], shards: list[Path], request: Request) -> Any:
    """One Arrow table of what `read_plain` gave for each shard."""
    import pyarrow as pa

    if not request.class_numbers:
        parts = [with_class_names(part, shard) for part, shard in zip(parts, shards, strict=True)]
    return pa.concat_tables(parts, promote_options="permissive")


def columns_in_paths(path: Path, shards: list[Path], counts: list[int], headers: list[str]) -> list[Column]:
    """For shards of so many rows. The `headers` within the shards come first."""
    import pyarrow as pa

    said = said_by_paths(path, shards).items()
    each = [column_of(h, pa.chunked_array([values])) for h, values in said if key_of(h) not in map(key_of, headers)]
    return [Column(one.header, one.cells.repeat(counts), one.typed) for one in each]


def column_of(header: str, values: Any) -> Column:
    """From a chunked array of Arrow's. Equal strings share one object."""
    import pyarrow as pa

    if _kind(values.type) != "strings":
        return from_frame(pa.table({header: values}), "").columns[0]
    coded = values.cast(pa.large_string()).dictionary_encode("encode").combine_chunks()
    return from_frame(pa.table({header: coded.dictionary}), "").columns[0].at(coded.indices.to_numpy())


def _kind(of: Any) -> str | None:
    """Types of one kind may stand for each other. None is for a column of gaps."""
    from pyarrow import types

    if types.is_dictionary(of):
        return _kind(of.value_type)
    if types.is_list(of) or types.is_large_list(of) or types.is_fixed_size_list(of):
        return BYTES if (inner := _kind(of.value_type)) == BYTES else inner and f"lists of {inner}"
    if types.is_integer(of) or types.is_floating(of):
        return "numbers"
    if types.is_string(of) or types.is_large_string(of):
        return "strings"
    if re.search("binary|bytes: ", str(of)):
        return BYTES
    return None if types.is_null(of) else re.sub(r"\[[mun]?s", "[", str(of))


def common_kinds(shards: list[Path]) -> dict[str, str | None]:
    """By header. A shard that differs from most is refused."""
    each = [{field.name: _kind(field.type) for field in schema_of(shard)} for shard in shards]
    usual = {}
    for header in dict.fromkeys(header for kinds in each for header in kinds):
        found = [kinds.get(header, "nothing") for kinds in each]
        usual[header] = next((kind for kind, _ in Counter(found).most_common() if kind), None)
        for shard, kind in zip(shards, found, strict=True):
            if kind not in (None, usual[header]):
                raise InputError(
                    f"{shard} is of another schema: it has {kind} for {header[:60]!r}, where "
                    f"{shards[found.index(usual[header])]} has {usual[header]}; write it again, or move it away"
                )
    return usual


def _lengths(lists: Any) -> set[int]:
    from pyarrow import compute

    return set(compute.list_value_length(lists).drop_null().unique().to_pylist()) if lists.type != "null" else set()


def _width(shards: list[Path], header: str) -> int:
    """By the first batch that has lists. 0 if they are of several lengths, as tags are."""
    for shard in shards:
        with blamed(shard):
            if lengths := next(filter(None, (_lengths(batch[0]) for batch in batches_of(shard, [header]))), None):
                return lengths.pop() if len(lengths) == 1 else 0
    return 0


def _convert(headers: list[str], widths: dict[str, int], shard: Path, folder: Path) -> None:
    """A file of numbers for each column of vectors, and Arrow streams of the others."""
    import pyarrow as pa

    schema, others = schema_of(shard), [header for header in headers if header not in widths]
    for start in range(0, len(others) or 1, COLUMNS_AT_ONCE):
        some = others[start : start + COLUMNS_AT_ONCE]
        empty = plain(schema.empty_table(), some, schema)
        with (folder / f"{start}-{PLAIN}").open("wb") as file, pa.ipc.new_stream(file, empty.schema) as writer:
            for batch in batches_of(shard, some):
                writer.write(plain(batch, some, schema))
    for place, (header, width) in enumerate(widths.items()):
        dtype = _dtype(schema.field(header).type)
        with (folder / f"{place}.{dtype}").open("wb") as file:
            for batch in batches_of(shard, [header]):
                if wrong := _lengths(lists := batch[0]) - {width}:
                    raise InputError(
                        f"{shard} has a list of {min(wrong)} numbers for {header!r}, where the first rows have "
                        f"{width}; write it again with vectors of one length, or move it away"
                    )
                block = np.full((len(lists), width), np.nan, dtype)
                if lists.null_count < len(lists):
                    known = lists.is_valid().to_numpy(zero_copy_only=False)
                    block[known] = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
                file.write(block.data)


def _mapped_numbers(numbers: Any, origin: str, request: Request) -> dict[str, NDArray[Any]]:
    """The cells of an Arrow table's columns, from one map in the cache. It leaves out codes that are too long."""

    def build(folder: Path) -> None:
        dtypes = {}
        with (folder / "numbers").open("wb") as file:
            for header in numbers.column_names:
                if (column := column_of(header, numbers[header])).is_numeric:
                    dtypes[header] = column.cells.dtype.name
                    file.write(column.cells.data)
        (folder / "dtypes").write_text(json.dumps(dtypes))

    def load(folder: Path) -> dict[str, NDArray[Any]]:
        if not (dtypes := json.loads((folder / "dtypes").read_text())):
            return {}
        whole = np.memmap(folder / "numbers", np.float64, "r", shape=(len(dtypes), len(numbers)))
        return {header: cells.view(dtype) for (header, dtype), cells in zip(dtypes.items(), whole, strict=True)}

    cache, size = request.the_cache or passing_cache(), 8 * len(numbers) * numbers.num_columns
    with with_room(cache, size):
        return cache.require(f"numbers-{digest(origin, numbers.column_names)}", size=size, build=build, load=load)


def plain(batch: Any, headers: list[str], schema: Any) -> Any:
    """An Arrow table of these columns, without their dictionaries, which differ between shards."""
    import pyarrow as pa

    def decoded(values: Any) -> Any:
        return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values

    return pa.table({header: decoded(batch[header]) for header in headers}, metadata=schema.metadata)


def read_plain(folder: Path) -> Any:
    import pyarrow as pa

    parts = [pa.ipc.open_stream(mapped(file)).read_all() for file in sorted(folder.glob(f"*{PLAIN}"))]
    if not parts:
        raise FileNotFoundError(folder / PLAIN)
    columns = {header: part[header] for part in parts for header in part.column_names}
    return pa.table(columns, metadata=parts[0].schema.metadata)


def _dtype(lists: Any) -> str:
    """The smaller that loses nothing."""
    number = getattr(lists, "value_type", lists)
    return "float32" if number in ("null", "float") or number.bit_width < 32 else "float64"


def _load(widths: dict[str, int], folder: Path) -> tuple[Any, dict[str, NDArray[Any]]]:
    arrays = {}
    for place, (header, width) in enumerate(widths.items()):
        (file,) = folder.glob(f"{place}.*")
        arrays[header] = np.frombuffer(mapped(file), file.suffix[1:]).reshape(-1, width)
    others = read_plain(folder)
    if len({*map(len, arrays.values()), *map(len, others.columns)}) > 1:
        raise EOFError
    return others, arrays
