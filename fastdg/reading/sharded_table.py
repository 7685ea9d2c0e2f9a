"""A table from Parquet or Arrow shards. Each is converted once, into the cache, where large vectors then stay."""

import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg.data.cache import Cache
from fastdg.reading.cells import Column
from fastdg.reading.column_files import batches_of, column_shards, said_by_paths, schema_of, unpacked_size
from fastdg.reading.shards import blamed, once_each, stamp
from fastdg.reading.table import Table, key_of
from fastdg.reading.table_files import MOST_CELLS, from_frame
from fastdg.reading.vectors import Vectors

VECTORS, BYTES, MOST_AT_ONCE = "lists of numbers", "bytes", 16  # Each conversion takes some 50 MB.


def open_shards(path: Path, cache: Cache | None) -> Table:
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
        digest("columns", headers, widths),
        cache,
        size=unpacked_size,
        build=partial(_convert, headers, widths),
        load=partial(_load, widths),
        most_at_once=MOST_AT_ONCE,
    )
    counts = [len(next(iter(arrays.values()), others)) for others, arrays in converted]
    if (cells := sum(counts) * (len(headers) - len(widths))) > MOST_CELLS:
        raise InputError(
            f"{path} has {cells:,} cells outside lists, and the limit is {MOST_CELLS:,}; "
            "write its numbers as one column of lists, which may be of any size"
        )
    origin, rows, columns = digest([*map(stamp, shards)]), np.arange(sum(counts)), []
    for header in headers:
        if header in widths:
            maps = [arrays[header] for _, arrays in converted]
            dtype = np.result_type(*{one.dtype for one in maps})
            columns.append(Column(header.strip(), Vectors(maps, f"{origin} {header}", rows, dtype)[:]))
        else:
            pieces = [others.select([header]) for others, _ in converted]
            columns.append(column_of(header, pa.concat_tables(pieces, promote_options="permissive")[0]))
    for header, values in said_by_paths(path, shards).items():
        if key_of(header) not in map(key_of, headers):
            columns.append(column_of(header, pa.chunked_array([values])).at(np.repeat(range(len(shards)), counts)))
    pa.default_memory_pool().release_unused()
    starts = dict(zip(np.cumsum([0, *counts]).tolist(), map(str, shards), strict=False))
    return Table(path.name, columns, rows + 1, notes=notes, shards=starts)


def column_of(header: str, values: Any) -> Column:
    """From a chunked array of Arrow's. Equal strings share one object."""
    import pyarrow as pa

    if _kind(values.type) != "strings":
        return from_frame(pa.table({header: values}), "").columns[0]
    coded = values.cast(pa.large_string()).combine_chunks().dictionary_encode("encode")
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
    return (
        BYTES
        if re.search("binary|bytes: ", str(of))
        else None
        if types.is_null(of)
        else re.sub(r"\[[mun]?s", "[", str(of))
    )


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
    """A file of numbers for each column of vectors, and an Arrow stream of the others."""
    import pyarrow as pa

    schema, others = schema_of(shard), [header for header in headers if header not in widths]
    plain = plain_columns(schema, others)
    dtypes = {header: _dtype(schema.field(header).type) for header in widths}
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"{n}.{dtypes[h]}").open("wb")) for n, h in enumerate(widths)]
        sink = stack.enter_context((folder / "others.arrow").open("wb"))
        writer = stack.enter_context(pa.ipc.new_stream(sink, plain(schema.empty_table()).schema))
        for batch in batches_of(shard, headers):
            writer.write(plain(batch))
            for file, (header, width) in zip(files, widths.items(), strict=True):
                if wrong := _lengths(lists := batch[header]) - {width}:
                    raise InputError(
                        f"{shard} has a list of {min(wrong)} numbers for {header!r}, where the first rows have "
                        f"{width}; write it again with vectors of one length, or move it away"
                    )
                block = np.full((len(lists), width), np.nan, dtypes[header])
                if lists.null_count < len(lists):
                    known = lists.is_valid().to_numpy(zero_copy_only=False)
                    block[known] = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
                file.write(block.data)


def plain_columns(schema: Any, headers: list[str]) -> Callable[[Any], Any]:
    """What makes a table of these columns of a batch, with the names of its classes."""
    import pyarrow as pa

    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    classes = {name: one["names"] for name, one in features.items() if isinstance(one, dict) and "names" in one}
    return lambda batch: pa.table({header: _plain(batch[header], classes.get(header)) for header in headers})


def _plain(values: Any, classes: list[str] | None) -> Any:
    """`datasets` numbers its classes, and has -1 for none."""
    import pyarrow as pa
    from pyarrow import compute

    if classes and pa.types.is_integer(values.type):
        return pa.array(classes).take(compute.if_else(compute.less(values, 0), None, values))
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values


def _dtype(lists: Any) -> str:
    """The smaller that loses nothing."""
    number = getattr(lists, "value_type", lists)
    return "float32" if number in ("null", "float") or number.bit_width < 32 else "float64"


def _load(widths: dict[str, int], folder: Path) -> tuple[Any, dict[str, NDArray[Any]]]:
    """Arrow's maps keep no file open, of which a process may have only so many."""
    import pyarrow as pa

    def mapped(file: Path) -> Any:
        with pa.memory_map(str(file)) as opened:
            return opened.read_buffer()

    arrays = {}
    for place, (header, width) in enumerate(widths.items()):
        (file,) = folder.glob(f"{place}.*")
        arrays[header] = np.frombuffer(mapped(file), file.suffix[1:]).reshape(-1, width)
    others = pa.ipc.open_stream(mapped(folder / "others.arrow")).read_all()
    if len({*map(len, arrays.values()), *map(len, others.columns)}) > 1:
        raise EOFError
    return others, arrays
