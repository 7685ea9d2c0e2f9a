"""A table from a file of any format, or from a DataFrame. Only this module loads pandas, and only when it must."""

import csv
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from decimal import Decimal
from importlib import import_module
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from fastdg._shared._errors import InputError, blamed_on
from fastdg.data.images import is_image
from fastdg.reading.arrow_csv import read_with_arrow
from fastdg.reading.cells import Column, as_cell
from fastdg.reading.folders import is_litter
from fastdg.reading.shards import blamed
from fastdg.reading.table import Table, key_of
from fastdg.reading.task import Request
from fastdg.reading.textfiles import MOST_BYTES, decoded, first_lines, require_size
from fastdg.reading.workbooks import read_sheets

TEXT_SUFFIXES, WORKBOOK_SUFFIXES = (".csv", ".tsv", ".tab"), (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet", ".jsonl", ".ndjson", ".json", ".zip")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
DELIMITERS = ",;\t|"
TITLE_ROWS, HEAD = 20, 1 << 17  # The header is looked for in this many rows, and characters.
MOST_CELLS = 1 << 28

Row = tuple[int, list[str]]  # its line, and its cells


class FrameSource(str):
    """A DataFrame as an experiment's source. Its text, which is all that a config file gets, is its digest."""

    PREFIX = "DataFrame "
    table: Table

    @staticmethod
    def of(frame: Any) -> "FrameSource":
        table = from_frame(frame, "the DataFrame")
        source = FrameSource(FrameSource.PREFIX + table.digest(np.arange(len(table)))[:12])
        source.table = table
        return source


def is_frame(value: object) -> bool:
    return hasattr(value, "columns") and (hasattr(value, "iloc") or hasattr(value, "to_pandas"))


def as_pandas(value: Any) -> Any:
    """A frame or a series of Polars or Arrow is converted, and anything else is left as it is."""
    exact = is_frame(value) and type(value).__module__.startswith(("polars", "pyarrow"))
    return value.to_pandas(**{"integer_object_nulls": True} if exact else {}) if hasattr(value, "to_pandas") else value


def is_table(path: Path) -> bool:
    """A .txt file is one unless it lists images."""
    if not path.is_file():
        return False
    if path.suffix.lower() in COMPRESSIONS:
        return Path(path.stem).suffix.lower() in (*SUFFIXES, ".txt")
    if path.suffix.lower() != ".txt":
        return path.suffix.lower() in SUFFIXES
    lines = first_lines(path, HEAD)
    is_list = bool(lines) and any(is_image(word.strip('"')) for word in lines[0].split())
    return not is_list and any(delimiter in line for line in lines[:TITLE_ROWS] for delimiter in DELIMITERS)


def open_table(path: Path, wanted: Collection[str], request: Request, spelled: Collection[str] | None = None) -> Table:
    """The `wanted` headers help to find the header's row, the delimiter and a workbook's sheet.

    With `spelled`, only the columns that it names need keep the spelling of their numbers.
    """
    keys, notes = set(map(key_of, wanted)), list[str]()
    suffix, contents = _unpacked(path)
    text = "" if suffix in (*WORKBOOK_SUFFIXES, ".parquet") else decoded(contents, path, notes, request.encoding)
    if suffix in (*TEXT_SUFFIXES, ".txt"):
        table = _from_text(path, text, keys, None if spelled is None else set(map(key_of, spelled)))
    elif suffix in WORKBOOK_SUFFIXES:
        table = _from_workbook(path, contents, keys)
    else:
        with blamed_on(f"cannot read {path}", ValueError, TypeError, OSError, RecursionError):
            rows = _from_parquet(path, contents, request) if suffix == ".parquet" else _records(text)
            table = from_frame(rows, path.name)
    table.notes += notes
    return table


def _unpacked(path: Path) -> tuple[str, bytes]:
    """The table's own suffix, and its contents."""
    require_size(path, path.stat().st_size)
    name, suffix = path.name, path.suffix.lower()
    with blamed_on(f"cannot read {path}", *DAMAGE), ExitStack() as files:
        file: Any = files.enter_context(path.open("rb"))
        if suffix in COMPRESSIONS:
            name, file = path.stem, files.enter_context(import_module(COMPRESSIONS[suffix]).open(file))
        elif suffix == ".zip":
            archive = files.enter_context(zipfile.ZipFile(file))
            name = _only_table_in(archive, path)
            require_size(path, archive.getinfo(name).file_size)
            file = files.enter_context(archive.open(name))
        contents = file.read() if name == path.name else file.read(MOST_BYTES + 1)
    require_size(path, len(contents))
    return Path(name).suffix.lower(), contents


def _only_table_in(archive: zipfile.ZipFile, path: Path) -> str:
    names = [name for name in archive.namelist() if not any(map(is_litter, name.split("/")))]
    tables = [name for name in names if name.lower().endswith(SUFFIXES[:-1])]
    if len(tables := tables or [name for name in names if name.lower().endswith(".txt")]) != 1:
        raise InputError(f"{path} must hold one table, and has {', '.join(tables[:5]) or 'none'}; unpack it")
    return tables[0]


def from_frame(contents: Any, name: str) -> Table:
    """Of whatever makes a DataFrame. An index that has a name is a column."""
    import pandas as pd

    kept = object if isinstance(contents, list) else None  # pandas would make floats of whole numbers beside a gap.
    frame = contents if isinstance(contents, pd.DataFrame) else pd.DataFrame(as_pandas(contents), dtype=kept)
    if any(frame.index.names):
        frame = frame.reset_index([name for name in frame.index.names if name and name not in frame.columns])
    columns = [_column(str(header).strip(), values) for header, values in frame.items()]
    return Table(name, columns, np.arange(1, len(frame) + 1))


def _column(header: str, values: Any) -> Column:
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "fiu" and values.dtype != np.uint64:
        return Column(header, np.array(values.array, np.float64 if values.dtype.kind == "f" else np.int64))
    cells = values.to_numpy(object, copy=True)
    if set(map(type, cells)) == {str}:
        return Column(header, np.array([*map(str.strip, cells)], object), typed=True)
    cells[gaps := values.array.isna()] = None
    if (kinds := set(map(type, cells[~gaps]))) == {Decimal} and any(cell % 1 for cell in map(float, cells[~gaps])):
        return Column(header, cells.astype(np.float64))
    has_codes = kinds == {int} and max(map(abs, cells[~gaps])) >= 2**53  # A float would lose their last digits.
    are_numbers = all(issubclass(kind, Real) and kind is not bool for kind in kinds)
    if are_numbers and values.dtype != "category" and not has_codes:
        return Column(header, cells.astype(np.float64 if gaps.any() else np.array(cells.tolist()).dtype))
    if kinds and kinds <= {list, tuple, np.ndarray}:
        with suppress(ValueError, TypeError):  # Lists of several lengths stay lists.
            known = np.array(cells[~gaps].tolist(), np.float64).reshape(int((~gaps).sum()), -1)
            vectors = np.full((len(cells), known.shape[1]), np.nan)
            vectors[~gaps] = known
            return Column(header, vectors)
    return Column(header, np.array([*map(as_cell, cells)], object), typed=kinds == {str} or values.dtype == "category")


def _records(text: str) -> list[dict[str, Any]]:
    """A list of them, or one on each line."""
    if text.lstrip().startswith("["):
        return [{**record} for record in json.loads(text)]
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records += [{**json.loads(line)}] if line.strip() else []
        except (ValueError, TypeError) as error:
            raise InputError(f"line {number} is not a JSON object, and the file is no list of them") from error
    return records


def _from_parquet(path: Path, contents: bytes, request: Request) -> Any:
    from pyarrow import parquet

    name = Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name)
    with blamed(name):
        file = parquet.ParquetFile(io.BytesIO(contents))
        if (cells := file.metadata.num_rows * file.metadata.num_columns) > MOST_CELLS:
            raise InputError(f"it has {cells:,} cells, and the limit is {MOST_CELLS:,}")
        rows = file.read()
    return (rows if request.class_numbers else with_class_names(rows, name)).to_pandas(integer_object_nulls=True)


def with_class_names(rows: Any, file: Path) -> Any:
    """Of an Arrow table. Hugging Face `datasets` numbers the classes of a ClassLabel, and has -1 for none."""
    import pyarrow as pa
    from pyarrow import compute

    with blamed(file):
        about = json.loads((rows.schema.metadata or {}).get(b"huggingface", "{}"))
        for header, feature in about.get("info", {}).get("features", {}).items():
            names, place = isinstance(feature, dict) and feature.get("names"), rows.schema.get_field_index(header)
            if names and place >= 0 and pa.types.is_integer(rows[place].type):
                numbers = compute.if_else(compute.less(rows[place], 0), None, rows[place])
                rows = rows.set_column(place, header, pa.array(names).take(numbers))
    return rows


def _from_text(path: Path, text: str, keys: set[str], spelled: set[str] | None) -> Table:
    heads = {d: csv.reader(io.StringIO(text[: HEAD - 1]), delimiter=d, skipinitialspace=True) for d in DELIMITERS}
    found = {delimiter: _header_among(islice(rows, TITLE_ROWS), keys) for delimiter, rows in heads.items()}
    delimiter = max(found, key=lambda delimiter: found[delimiter][0])
    if found[delimiter][1] == 0 and not (first := text.partition("\n")[0]).count('"') % 2 and len(first) < HEAD:
        header = next(csv.reader([first], delimiter=delimiter, skipinitialspace=True), [])
        if (table := read_with_arrow(path.name, text, header, delimiter, spelled)) is not None:
            return table
    # A quote that is never closed would take in the rest of the file, and so this last line too.
    reader = csv.reader(io.StringIO(f"{text}\n\n"), delimiter=delimiter, skipinitialspace=True)
    limit = csv.field_size_limit(MOST_BYTES)
    try:
        rows = [(reader.line_num, cells) for cells in islice(reader, found[delimiter][1], None)]
    finally:
        csv.field_size_limit(limit)
    if rows[-1][1]:
        raise InputError(f"cannot read {path}: a quote on line {rows[-2][0] + 1 if rows[1:] else 1} is never closed")
    width = len(rows[0][1])
    rows = [(line, cells) for line, cells in rows if len(cells) > 1 or (cells and (width == 1 or cells[0].strip()))]
    return _below_header(path.name, rows, delimiter)


def _from_workbook(path: Path, contents: bytes, keys: set[str]) -> Table:
    sheets, names = read_sheets(path, contents)
    found = {name: _header_among(sheet.rows[:TITLE_ROWS], keys) for name, sheet in sheets.items()}
    chosen = max(found, key=lambda name: found[name][0][0])
    rows = sheets[chosen].as_it_looks(below=(header := found[chosen][1]))
    table = _below_header(path.name, list(enumerate(rows, 1))[header:], ",")
    if len(names) > 1:
        table.notes.append(f"of the {len(names)} sheets in {path.name}, only {chosen!r} is read")
    return table


def _header_among(rows: Iterable[Sequence[str]], keys: set[str]) -> tuple[tuple[int, int, int], int]:
    """How likely a header the best row is, and its place: the first with most of the keys, or else the widest."""
    best, widest = ((0, 0, 0), 0), 0
    for place, cells in enumerate(rows):
        found, width = (
            len(keys & {key_of(cell) for cell in cells if cell.strip("-.0123456789") or cell in keys}),
            sum(bool(cell.strip()) for cell in cells),
        )
        if found > 1 or width > widest:  # A value such as "y" does not make a header of a row like those above it.
            best = max(best, ((found, -place if found else 0, width), place), key=lambda pair: pair[0])
        widest = max(widest, width)
    return best


def _below_header(name: str, rows: list[Row], delimiter: str) -> Table:
    """Without repeats of the header, and columns that have neither a name nor a value."""
    header = rows[0][1] if rows else []
    width, named = len(header), max((place + 1 for place, cell in enumerate(header) if cell.strip()), default=0)
    body = [(line, cells) for line, cells in rows[1:] if cells != header or width == 1]
    for line, cells in (row for row in body if len(row[1]) != width):
        if "".join(cells[width:]).strip():
            advice = f"put quotes around a value that holds {delimiter!r}"
            raise InputError(f"line {line} of {name} has more cells than the header; {advice}")
        if len(cells) < named and "".join(cells).strip():
            raise InputError(f"line {line} of {name} is cut short: it has {len(cells)} cells, and the header {named}")
        cells[:] = [*cells, *[""] * width][:width]
    stripped = (cell.strip() if type(cell) is str else cell for _, cells in body for cell in cells)
    grid = np.fromiter(stripped, object, len(body) * width).reshape(len(body), width)
    columns = [
        Column(title.strip() or f"unnamed {place + 1}", grid[:, place])
        for place, title in enumerate(header)
        if title.strip() or grid[:, place].any()
    ]
    return Table(name, columns, np.array([line for line, _ in body], np.int64), delimiter if width > 1 else "")
