"""Which Parquet or Arrow files a source names, what their paths say of them, and their rows a batch at a time."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fastdg.data.images import is_image
from fastdg.data.spans import mapped
from fastdg.reading.folders import files_under
from fastdg.reading.shards import blamed, shards_of, unreadable
from fastdg.reading.task import SPLITS
from fastdg.reading.vectors import BLOCK, MOST_IN_MEMORY

END_OF_STREAM = b"\xff" * 4 + bytes(4)
LOOKED_AT = 1000  # files of a folder, to tell what it holds


def holds_columns(path: Path) -> bool:
    """Whether it is a folder or glob of Parquet files, what `datasets` saved, or one Parquet file that is large."""
    if path.is_file():
        return path.suffix.lower() == ".parquet" and _numbers_in(_footer(path)) > MOST_IN_MEMORY
    if _saved_by_datasets(path):
        return True
    if path.is_dir():  # A table may lie among a folder's images.
        files = [file for _, file in islice(files_under(path), LOOKED_AT)]
        if sum(map(is_image, files)) > sum(".parquet" in file.lower() for file in files):
            return False
    return bool(shards_of(path, ".parquet"))


def column_shards(path: Path, notes: list[str]) -> list[Path]:
    if not (folders := _saved_by_datasets(path)):
        return shards_of(path, ".parquet")
    if known := [folder for folder in folders if folder.name.casefold() in SPLITS]:
        notes += [f"the split {one.name!r} is left out; give its folder alone" for one in folders if one not in known]
    return [one / file for one in known or folders for file in _listed(one / "state.json", "_data_files", "filename")]


def said_by_paths(path: Path, shards: list[Path]) -> dict[str, list[Any]]:
    """Columns with one value for each shard: Hive's `key=value` folders, and splits, as in `train-00001.parquet`."""
    from pyarrow import dataset

    if path.is_file():
        return {}
    top = next(folder for folder in (path, *path.parents) if folder.is_dir())
    words = [re.split(r"[/_.-]", shard.relative_to(top).as_posix().casefold()) for shard in shards]
    splits = [next((word for word in some if word in SPLITS), None) for some in words]
    if shards[0].suffix == ".arrow":  # Splits with names of their own, such as photo and sketch, are domains.
        parts = [shard.parent.name for shard in shards]
        return {} if shards[0].parent == top else {"split" if all(splits) else "domain": parts}
    top = next(folder for folder in (top.absolute(), *top.absolute().parents) if "=" not in folder.name)
    files = [shard.absolute().as_posix() for shard in shards]
    if shards[0].suffix.lower() == ".tar":  # which Arrow would open as Parquet
        keys = [dict(re.findall(r"/([^/=]+)=([^/]+)(?=/)", file.removeprefix(top.as_posix()))) for file in files]
    else:
        found = dataset.dataset(files, partitioning="hive", partition_base_dir=top.as_posix()).get_fragments()
        keys = [dataset.get_partition_keys(fragment.partition_expression) for fragment in found]
    said = {name: [own.get(name) for own in keys] for name in dict.fromkeys(name for own in keys for name in own)}
    return said | {"split": splits} if all(splits) and len(set(splits)) > 1 and "split" not in said else said


def schema_of(shard: Path) -> Any:
    import pyarrow as pa

    if shard.suffix != ".arrow":
        return _footer(shard).schema.to_arrow_schema()
    with blamed(shard):
        if (whole := mapped(shard))[-8:].to_pybytes() != END_OF_STREAM:  # Arrow takes a cut between batches.
            raise EOFError
        return pa.ipc.open_stream(whole).schema


def unpacked_size(shard: Path) -> int:
    """About, in bytes."""
    if shard.suffix == ".arrow":
        return shard.stat().st_size
    sizes = {"FLOAT": 4, "BOOLEAN": 1}
    chunks = _chunks(_footer(shard))
    return sum(max(one.num_values * sizes.get(one.physical_type, 8), one.total_uncompressed_size) for one in chunks)


def batches_of(shard: Path, headers: list[str]) -> Iterator[Any]:
    """Each of some megabytes, however large a row group is."""
    import pyarrow as pa
    from pyarrow import parquet

    if shard.suffix == ".arrow":
        for batch in pa.ipc.open_stream(mapped(shard)):
            batch.validate(full=True)
            step = max(1, len(batch) * 4 * BLOCK // max(1, batch.nbytes))
            yield from (batch.select(headers).slice(start, step) for start in range(0, len(batch), step))
        return
    with parquet.ParquetFile(shard, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True) as file:
        left = file.metadata.num_rows
        step = max(1, left * BLOCK // max(1, _numbers_in(file.metadata, headers)))
        for batch in file.iter_batches(step, columns=headers, use_threads=False):
            batch.validate(full=True)
            left -= len(batch)
            yield batch
    if left:
        raise unreadable(shard)


def _footer(shard: Path) -> Any:
    from pyarrow import parquet

    if shard.suffix.lower() != ".parquet":
        raise unreadable(shard)
    with blamed(shard):
        return parquet.read_metadata(shard)


def _chunks(footer: Any) -> Iterator[Any]:
    groups = map(footer.row_group, range(footer.num_row_groups))
    return (group.column(place) for group in groups for place in range(group.num_columns))


def _numbers_in(footer: Any, headers: list[str] | None = None) -> int:
    """In these columns, or in all. Eight bytes of a string count as one."""
    starts = "" if headers is None else tuple(f"{header}." for header in headers)
    chunks = (one for one in _chunks(footer) if f"{one.path_in_schema}.".startswith(starts))
    return sum(max(one.num_values, one.total_uncompressed_size // 8) for one in chunks)


def _saved_by_datasets(path: Path) -> list[Path]:
    """A folder for each split."""
    if (path / "dataset_dict.json").is_file():
        return [path / split for split in _listed(path / "dataset_dict.json", "splits")]
    return [path] if (path / "state.json").is_file() and (path / "dataset_info.json").is_file() else []


def _listed(file: Path, key: str, inner: str | None = None) -> list[str]:
    with blamed(file):
        return [str(one[inner] if inner else one) for one in json.loads(file.read_bytes())[key]]
