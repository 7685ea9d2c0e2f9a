"""A table from Parquet or Arrow shards. Each is converted once, into the cache, where large vectors then stay."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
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
from fastdg.reading.shards import blamed, once_each, stamp
from fastdg.reading.table import Table, key_of
from fastdg.reading.table_files import MOST_CELLS, from_frame, with_class_names
from fastdg.reading.task import Request
from fastdg.reading.vectors import Vectors

VECTORS, BYTES, MOST_AT_ONCE = "lists of numbers", "bytes", 16  # Each conversion takes some 50 MB.
PLAIN = "plain.arrow"  # in a shard's entry: its columns, but for vectors and images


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
        digest("columns 2", headers, widths),
        request.the_cache,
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
    others = joined([others for others, _ in converted], shards, request)
    for header in headers:
        if header in widths:
            maps = [arrays[header] for _, arrays in converted]
            dtype = np.result_type(*{one.dtype for one in maps})
            columns.append(Column(header.strip(), Vectors(maps, f"{origin} {header}", rows, dtype)[:]))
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
    """A file of numbers for each column of vectors, and an Arrow stream of the others."""
    import pyarrow as pa

    schema, others = schema_of(shard), [header for header in headers if header not in widths]
    dtypes = {header: _dtype(schema.field(header).type) for header in widths}
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"{n}.{dtypes[h]}").open("wb")) for n, h in enumerate(widths)]
        sink = stack.enter_context((folder / PLAIN).open("wb"))
        writer = stack.enter_context(pa.ipc.new_stream(sink, plain(schema.empty_table(), others, schema).schema))
        for batch in batches_of(shard, headers):
            writer.write(plain(batch, others, schema))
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


def plain(batch: Any, headers: list[str], schema: Any) -> Any:
    """An Arrow table of these columns, without their dictionaries, which differ between shards."""
    import pyarrow as pa

    def decoded(values: Any) -> Any:
        return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values

    return pa.table({header: decoded(batch[header]) for header in headers}, metadata=schema.metadata)


def read_plain(folder: Path) -> Any:
    import pyarrow as pa

    return pa.ipc.open_stream(mapped(folder / PLAIN)).read_all()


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
