"""The index of a Parquet or Arrow file with a column of images: bytes, or a struct of `bytes` and `path`."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fastdg._shared._errors import InputError
from fastdg.data.images import DAMAGE, FORMATS, is_image
from fastdg.data.spans import mapped
from fastdg.reading.column_files import batches_of, schema_of
from fastdg.reading.roles import ROLES
from fastdg.reading.sharded_table import plain
from fastdg.reading.shards import blamed
from fastdg.reading.table import key_of
from fastdg.reading.tars import KEY, SIZE, START
from fastdg.reading.task import Request

COPY = "images"  # in a Parquet file's entry: its pages are compressed, and cannot be read at random
LOOKED_AT = 16  # rows


def image_column(shard: Path, request: Request) -> str | None:
    """The one that is named, or else whose first rows hold images."""
    ignored = set(map(key_of, request.ignore_columns or ()))
    with blamed(shard):
        schema = schema_of(shard)
        possible = [one.name for one in schema if _may_hold_images(one.type) and key_of(one.name) not in ignored]
        if request.path_column:
            return next((name for name in possible if key_of(name) == key_of(request.path_column)), None)
        if not possible or (first := next(batches_of(shard, possible), None)) is None:
            return None
        found = [name for name in possible if any(map(_is_an_image, first[name][:LOOKED_AT].to_pylist()))]
        if len(found := [name for name in found if key_of(name) in map(key_of, ROLES["path"])] or found) > 1:
            raise InputError(f"{shard} has images in {' and '.join(map(repr, found))}; name one with --path-column")
        return found[0] if found else None


def index_of(shard: Path, header: str, folder: Path) -> Any:
    """An Arrow table of its plain columns, and of each image's path and span. One with no bytes has a size of 0."""
    import pyarrow as pa

    schema, parts = schema_of(shard), []
    others = [one.name for one in schema if not (one.type.num_fields or _may_hold_images(one.type))]
    whole = mapped(shard) if shard.suffix == ".arrow" else None
    batches = batches_of(shard, [header, *others]) if whole is None else pa.ipc.open_stream(whole)
    with (folder / COPY).open("wb") as copy:
        for batch in filter(len, batches):
            images, gaps = batch[header], pa.nulls(len(batch), pa.binary())
            is_struct = pa.types.is_struct(images.type)
            fields = dict(zip(_names_in(images.type), images.flatten(), strict=True)) if is_struct else {}
            contents = fields.get("bytes", gaps if is_struct else images)
            if not pa.types.is_binary(contents.type):
                contents = contents.cast(pa.large_binary())
            _, offsets, data = contents.buffers()
            width = np.int32 if pa.types.is_binary(contents.type) else np.int64
            ends = np.frombuffer(offsets, width)[contents.offset :][: len(batch) + 1].astype(np.int64)
            sizes = np.diff(ends) * contents.is_valid().to_numpy(zero_copy_only=False)
            if not sizes.any():
                starts = sizes
            elif whole is None:
                starts = ends[:-1] - ends[0] + copy.tell()
                copy.write(data[ends[0] : ends[-1]])
            elif 0 <= data.address - whole.address < whole.size:
                starts = ends[:-1] + (data.address - whole.address)
            else:
                raise InputError(f"{shard} is compressed, so it cannot be read at random; save it plain, or as Parquet")
            own = {
                KEY: fields.get("path", gaps).cast(pa.large_string()),
                START: pa.array(starts),
                SIZE: pa.array(sizes),
            }
            parts.append(plain({name: batch[name] for name in others} | own, [*others, *own], schema))
    empty = {KEY: pa.array([], pa.large_string()), START: np.zeros(0, np.int64), SIZE: np.zeros(0, np.int64)}
    return pa.concat_tables(parts) if parts else pa.table(empty)


def _names_in(kind: Any) -> list[str]:
    return [kind.field(place).name for place in range(kind.num_fields)]


def _may_hold_images(kind: Any) -> bool:
    return "binary" in str(kind) if not kind.num_fields else bool({"bytes", "path"} & set(_names_in(kind)))


def _is_an_image(cell: Any) -> bool:
    cell = cell if isinstance(cell, dict) else {"bytes": cell}
    with suppress(*DAMAGE):
        return is_image(str(cell.get("path"))) or bool(Image.open(io.BytesIO(cell.get("bytes")), formats=FORMATS))
    return False
