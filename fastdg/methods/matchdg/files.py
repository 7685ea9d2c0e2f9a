"""Matches as people keep them: a line for each sample of each row. A CSV has no metadata, and is of version 1."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pyarrow import csv, parquet
from torch import Tensor

from fastdg._shared._errors import InputError, blamed_on
from fastdg.data import DomainDataset
from fastdg.data.spans import Spans
from fastdg.methods.matchdg.rows import WIDEST_ROW
from fastdg.outputs import is_table_of, require_version
from fastdg.train.method import RunContext

FORMAT_VERSION, KEY = 1, b"fastdg.matches"
COLUMNS = ["row", "name", "domain", "label", "distance"]
LINES_AT_ONCE = 1 << 19


def is_csv(path: Path) -> bool:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"a file of matches must end in .parquet or .csv, got {path}")
    return path.suffix.lower() == ".csv"


def holds_matches(path: Path) -> bool:
    try:
        return is_table_of(COLUMNS, path) if is_csv(path) else KEY in (parquet.read_schema(path).metadata or {})
    except pa.ArrowException:
        return False


def names_of(data: DomainDataset) -> Any:
    """An Arrow array, by position."""
    if isinstance(data.names, Spans):
        return data.names.names.take(np.ascontiguousarray(data.names.places["row"]))
    if data.names is None or isinstance(data.names, np.ndarray):
        return pa.array(np.arange(len(data.x)) if data.names is None else data.names)
    return pa.array((str(name).encode(errors="backslashreplace") for name in data.names), pa.large_string())


def write(
    table: Tensor, distances: Tensor, data: DomainDataset, in_view: list[str], file: BinaryIO, as_csv: bool = False
) -> None:
    """`in_view` has the domains whose labels had a part in the matching."""
    blocks = _lines(table, distances, data)
    first = next(blocks)
    about = {KEY: json.dumps({"format_version": FORMAT_VERSION, "labels_in_view": in_view})}
    schema = first.schema.with_metadata(about)
    with csv.CSVWriter(file, schema) if as_csv else parquet.ParquetWriter(file, schema) as writer:
        writer.write_table(first)
        for block in blocks:
            writer.write_table(block)


def _lines(table: Tensor, distances: Tensor, data: DomainDataset) -> Iterator[Any]:
    names, step = names_of(data), max(1, LINES_AT_ONCE // table.shape[1])
    domains, classes = pa.array(data.domain_names), pa.array(data.classes)
    for start in range(0, len(table), step):
        present = (rows := table[start : start + step]) >= 0
        samples = rows[present]
        values = data.labels[samples].reshape(len(samples), -1).T.contiguous().numpy()
        if len(values) > 1:
            labels = pc.binary_join_element_wise(*(pa.array(one).cast(pa.string()) for one in values), " ")
        else:
            labels = classes.take(values[0]) if data.goal.has_classes else values[0]
        named = names.take(data.positions[samples].numpy()), domains.take(data.domains[samples].numpy()), labels
        numbers = present.nonzero()[:, 0] + start
        yield pa.table([numbers.numpy(), *named, distances[start : start + step][present].numpy()], COLUMNS)


def read(source: Any, context: RunContext) -> tuple[Tensor, list[str]]:
    """A table of the training samples alone, and the domains whose labels were in view when it was made."""
    data, given, lines = context.data, context.given or context.data, None
    if isinstance(source, str | os.PathLike):
        with blamed_on(f"cannot use the matches in {source}", ValueError, pa.ArrowException):
            lines, in_view = _opened(Path(source).expanduser())
            rows, positions = _codes(lines["row"])[1], _positions(lines["name"], data)
    else:
        table = checked(source)
        if (worst := int(table.max())) >= len(given):
            raise InputError(f"matches has the index {worst}, and the data has {len(given)} samples")
        rows, chosen, source = (table >= 0).nonzero()[:, 0], table[table >= 0], "the table of matches"
        positions, in_view = given.positions[chosen], list(map(str, given.subset(chosen).present_domains()))

    samples = torch.full((len(data.x),), -1).index_put_((data.positions,), torch.arange(len(data)))[positions]
    kept = samples >= 0
    if lines is not None:
        _require_agreement(lines, kept, samples[kept], data, source)
    if dropped := int((~kept).sum()):
        context.notes.append(
            f"{dropped:,} of the {len(kept):,} entries of {source} are not for training, and are dropped"
        )
    if others := sorted(set(in_view) - set(map(str, data.present_domains()))):
        context.warnings.append(
            f"{source} was made with the labels of {', '.join(others[:10])} in view; those samples are left out, "
            "but they may have shaped the other matches, so a score on them may be too good"
        )
    return _as_table(rows[kept], samples[kept], data, source), in_view


def checked(source: Any) -> Tensor:
    table = (source.cpu() if isinstance(source, Tensor) else torch.from_numpy(np.array(source))).detach()
    if table.dim() != 2 or not table.numel() or table.is_floating_point() or table.dtype == torch.bool:
        raise InputError(f"matches must be a path or integers [rows, K], got {table.dtype} {list(table.shape)}")
    if (table := table.long()).min() < -1:
        raise InputError(f"matches has the index {int(table.min())}; only -1 marks a gap")
    return table


def _opened(path: Path) -> tuple[Any, list[str]]:
    if is_csv(path):
        lines = csv.read_csv(path, convert_options=csv.ConvertOptions(column_types=dict.fromkeys(COLUMNS, "string")))
    else:
        held = [name for name in COLUMNS[:-1] if name in parquet.read_schema(path).names]
        lines = parquet.ParquetFile(path, read_dictionary={*held} - {"row", "name"}).read(held)
    about = json.loads((lines.schema.metadata or {}).get(KEY, '{"format_version": 1}'))
    require_version("it", about.get("format_version"), FORMAT_VERSION)
    for name in ("row", "name"):
        if lines.column_names.count(name) != 1:
            raise InputError(f"it must have one column called {name!r}")
        if lines[name].null_count or (is_csv(path) and pc.any(pc.equal(lines[name], "")).as_py()):
            raise InputError(f"a line has no {name}")
    if not len(lines):
        raise InputError("it has no lines")
    named = pc.unique(lines["domain"]).drop_null().to_pylist() if "domain" in lines.column_names else []
    return lines, sorted(map(str, {*named, *about.get("labels_in_view", ())}))


def _codes(column: Any) -> tuple[Any, Tensor]:
    """Its distinct values, as they first appear, and each line's place among them, or -1 for a gap."""
    coded = column.combine_chunks().dictionary_encode()
    return coded.dictionary, torch.from_numpy(coded.indices.fill_null(-1).to_numpy().astype(np.int64))


def _positions(names: Any, data: DomainDataset) -> Tensor:
    known = names_of(data)
    advice = f"samples are named as predict names them, such as {known[0].as_py()!r}"
    with blamed_on(advice, pa.ArrowException):
        names = names.cast(known.type)
    # Row numbers need no table of all the names.
    found = names.to_numpy() if data.names is None else pc.index_in(names, known).fill_null(-1).to_numpy()
    if (unknown := (found < 0) | (found >= len(known))).any():
        raise InputError(f"the data has no sample {names[int(unknown.argmax())].as_py()!r}; {advice}")
    return torch.from_numpy(found.astype(np.int64))


def _require_agreement(lines: Any, kept: Tensor, samples: Tensor, data: DomainDataset, source: object) -> None:
    """Row numbers fit any data, so only these columns can show that a file is of other data."""
    columns = {"domain": (data.domain_names, data.domains)}
    columns |= {"label": (data.classes, data.labels)} if data.goal.has_classes else {}
    for header in sorted(columns.keys() & set(lines.column_names)):
        (names, ids), (distinct, codes) = columns[header], _codes(lines[header])
        place = {str(name): i for i, name in enumerate(names)}
        said = torch.tensor([place.get(str(name), -1) for name in distinct.to_pylist()] + [-1])[codes[kept]]
        if len(wrong := (said != ids[samples]).nonzero()[:, 0]):
            line, true = int(kept.nonzero()[wrong[0]]), names[ids[samples[wrong[0]]]]
            raise InputError(
                f"{source} gives the sample {lines['name'][line].as_py()} the {header} {lines[header][line].as_py()}, "
                f"and the data gives it {true}; is the file of other data?"
            )


def _as_table(rows: Tensor, samples: Tensor, data: DomainDataset, source: object) -> Tensor:
    """A column for each domain, as phase 1 would give, unless they are many or a row has one twice."""
    rows, order = rows.sort(stable=True)
    _, rows, sizes = rows.unique_consecutive(return_inverse=True, return_counts=True)
    if len(sizes) == len(rows):
        raise InputError(f"no row of {source} has two samples that this run trains on")
    samples, present = samples[order], data.domains.bincount() > 0
    if (width := int(present.sum())) <= WIDEST_ROW:
        table = torch.full((len(sizes), width), -1)
        table[rows, (present.cumsum(0) - 1)[data.domains[samples]]] = samples
        if (table >= 0).sum() == len(samples):
            return table
    if len(sizes) * (width := int(sizes.max())) > WIDEST_ROW * max(len(samples), 1 << 16):
        raise InputError(f"a row of {source} has {width:,} samples, far more than the others; split it")
    table = torch.full((len(sizes), width), -1)
    table[rows, torch.arange(len(rows)) - (sizes.cumsum(0) - sizes)[rows]] = samples
    return table
