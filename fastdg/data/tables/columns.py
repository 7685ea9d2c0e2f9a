"""Feature columns: what each is, as the training rows show it, and the numbers that a model gets for it.

A column is described by plain values, which are saved with the model. It has a `name`. A number has its `fill`,
`mean` and `scale`, and gives `(value - mean) / scale`. `categories` give a 0 or a 1 each, and all 0 for any other
value. A column of a few whole numbers has both.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fastdg.data.statistics import OTHER_UNITS
from fastdg.data.tables.numbers import Cells
from fastdg.models.small import WIDE

MOST_CATEGORIES, FEW_NUMBERS, ROWS_EACH = 100, 32, 20
DATE = re.compile(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}([ T].*)?|\d{1,2}:\d\d.*")
ID = re.compile(r"(.*[\W_])?(?i:id|idx|index)|.*[a-z](Id|ID)|(?i:unnamed.*)")

Column = dict[str, Any]
Rows = NDArray[np.int64]


def fit_columns(cells: Mapping[str, Cells], rows: Rows, chosen: bool, notes: list[str]) -> list[Column]:
    """`chosen` says that the user named these columns. One that cannot serve is then refused, and not left out."""
    columns = []
    for name, whole in cells.items():
        found = _fit(name, Cells(whole.numbers[rows], whole.words[rows]), rows, chosen, notes)
        if not isinstance(found, str):
            columns.append(found)
        elif chosen and found.startswith("looks"):
            raise ValueError(f"the column {name!r} {found}, so it cannot be one of --feature-columns")
        else:
            notes.append(f"the column {name!r} {found}, and is left out")
    if not columns:
        raise ValueError(f"no column can serve as a feature{''.join(f'; {note}' for note in notes[-3:])}")
    scales = [column["scale"] for column in columns if "scale" in column]
    if len(scales) >= WIDE and max(scales) < OTHER_UNITS * min(scales):  # Such as an embedding, whose geometry matters.
        common = float(np.sqrt(np.mean(np.square(scales))))
        columns = [column | {"scale": common} if "scale" in column else column for column in columns]
    return columns


def _fit(name: str, cells: Cells, rows: Rows, chosen: bool, notes: list[str]) -> Column | str:
    """Or why it is no feature."""
    numbers, words = cells.numbers[~np.isnan(cells.numbers)], cells.words[cells.words != ""]
    distinct = np.unique(numbers)
    if len(distinct) + len(set(words)) == 0:
        return "is empty in the training data"
    # Levels such as 1, 2 and "3+" are categories. Among many numbers, a few words are mistakes or marks for gaps.
    if len(words) > len(numbers) or (len(distinct) <= 10 and len(words) > len(numbers) / 20):
        return _categories(name, cells, notes)
    if len(distinct) == 1:
        return "has one value in the training data"
    whole = bool((distinct == distinct.round()).all())
    counts_rows = len(numbers) == len(rows) >= ROWS_EACH and np.ptp(numbers - rows) == 0
    if not chosen and whole and (counts_rows or (ID.fullmatch(name) and len(distinct) > len(numbers) / 2)):
        return "looks like an id"
    filled = np.where(np.isnan(cells.numbers), fill := float(np.median(numbers)), cells.numbers)
    column = {"name": name, "fill": fill, "mean": float(filled.mean()), "scale": float(filled.std())}
    if whole and 2 < len(distinct) <= min(FEW_NUMBERS, len(numbers) / ROWS_EACH):  # such as an hour, or a code
        return column | {"categories": [f"{number:.15g}" for number in distinct]}
    return column


def _categories(name: str, cells: Cells, notes: list[str]) -> Column | str:
    names = pd.Series(cells.names())
    counts = names[names != ""].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    if sum(bool(DATE.fullmatch(value)) for value in counts.index[:20]) > min(len(counts), 20) / 2:
        return "looks like a date or a time"
    if len(counts) > max(10, counts.sum() / 2):
        return "looks like an id or free text (see --text-column)"
    if len(counts) == 1 and counts.sum() == len(names):
        return "has one value in the training data"
    if len(counts) > MOST_CATEGORIES:
        notes.append(
            f"the column {name!r} has {len(counts):,} categories, and only the commonest {MOST_CATEGORIES} are used"
        )
    return {"name": name, "categories": sorted(counts.index[:MOST_CATEGORIES])}


def width_of(column: Column) -> int:
    return ("scale" in column) + len(column.get("categories", ()))


def encode(
    cells: Mapping[str, Cells], columns: list[Column], where: Callable[[int], str], notes: list[str]
) -> NDArray[np.float32]:
    """Numbers are centred in float64, so a timestamp keeps its seconds."""
    x = np.zeros((len(cells[columns[0]["name"]].numbers), sum(map(width_of, columns))), np.float32)
    start = 0
    for column in columns:
        name, own = column["name"], cells[column["name"]]
        if "scale" in column:
            x[:, start] = (np.nan_to_num(own.numbers, nan=column["fill"]) - column["mean"]) / column["scale"]
            if len(strays := np.flatnonzero(own.words != "")):
                first = f"{own.words[strays[0]][:40]!r} on {where(int(strays[0]))}"
                notes.append(f"the column {name!r} has {len(strays)} word(s) among its numbers, taken as gaps: {first}")
        if "categories" in column:
            names = own.names()
            codes = pd.Index(column["categories"], dtype=object).get_indexer(names)
            x[np.flatnonzero(codes >= 0), start + ("scale" in column) + codes[codes >= 0]] = 1
            if "scale" not in column and len(new := names[(codes < 0) & (names != "")]):
                notes.append(
                    f"the column {name!r} has {len(new)} value(s) that count as unknown, such as {new[0][:40]!r}"
                )
        start += width_of(column)
    return x


def in_words(column: Column) -> str:
    names = column.get("categories", [])
    listed = f"{len(names)} categories: {', '.join(names[:6])}{', ...' * (len(names) > 6)}"
    if "scale" not in column:
        return listed
    return f"a number, with {column['fill']:.6g} for a gap" + (f"; also {listed}" if names else "")
