"""A large file of text in which every line is one whole row. Arrow cuts that into cells ten times as fast as `csv`."""

import io
from collections.abc import Collection
from typing import Any

import numpy as np

from fastdg.reading.cells import USUAL_GAPS, Column
from fastdg.reading.table import Table, key_of

FEWEST_ROWS = 2000  # Of fewer, importing and calling Arrow takes longer than it saves.
WOULD_BE_RESPELLED = r"^[+-]?0\d|^\+|\d{16}|^-?[iInN]"  # codes, long ids and words that a cast would take


def read_with_arrow(
    name: str, text: str, header: list[str], delimiter: str, spelled: Collection[str] | None
) -> Table | None:
    """None for any other file. Columns of plain numbers become numbers, unless `spelled` has their key or is None."""
    first, _, body = text.rstrip("\n").partition("\n")
    if (rows := body.count("\n") + 1) < FEWEST_ROWS or len(header) < 2 or not all(map(str.strip, header)):
        return None
    if f"\n{first}" in text or ('"' in body and (f'{delimiter} "' in body or body.count('"') % 2)):
        return None
    import pyarrow as pa
    from pyarrow import csv

    names = [str(place) for place in range(len(header))]
    try:
        found = csv.read_csv(
            io.BytesIO(body.encode()),
            csv.ReadOptions(column_names=names, block_size=1 << 24),
            csv.ParseOptions(delimiter=delimiter, newlines_in_values='"' in body),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if len(found) != rows:
        return None

    columns: list[Column] = []
    may_have_decimal_commas = "," in body and delimiter != ","
    for title, cells in zip(map(str.strip, header), found.columns, strict=True):
        keeps_text = spelled is None or key_of(title) in spelled or may_have_decimal_commas or delimiter == ";"
        numbers = None if keeps_text else _numbers(cells)
        columns.append(Column(title, _texts(cells) if numbers is None else numbers))
    table = Table(name, columns, np.arange(2, len(found) + 2), delimiter)
    return read_with_arrow(name, text, header, delimiter, None) if spelled is not None and table.leaning > 0 else table


def _texts(cells: Any) -> np.ndarray:
    return np.fromiter(map(str.strip, cells.to_numpy().tolist()), object, len(cells))


def _numbers(cells: Any) -> np.ndarray | None:
    import pyarrow as pa
    from pyarrow import compute

    if compute.any(gaps := compute.is_in(cells, pa.array([*USUAL_GAPS]))).as_py():
        cells = compute.if_else(gaps, None, cells)
    try:
        cells[:100].cast(pa.float64())  # Arrow words an error for every cell of a column of text before it gives up.
        numbers = np.array(cells.cast(pa.float64()).to_numpy())
    except pa.ArrowInvalid:
        return None
    has_fractions = (numbers != numbers.round()).sum() > cells.null_count
    checked = cells[:2000] if has_fractions else cells  # A measure is rarely padded.
    return None if compute.any(compute.match_substring_regex(checked, WOULD_BE_RESPELLED)).as_py() else numbers
