"""A saved model's inputs, from a table that it has not seen. Columns are found by name, and no label is needed."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from fastdg.data.tables import ROLES, columns, molecules
from fastdg.data.tables.numbers import cells_of
from fastdg.data.tables.sheet import Sheet, from_frame, read_sheet


def inputs_of(table: Any, steps: dict[str, Any], notes: list[str], skip: bool = False) -> tuple[list[int], Any]:
    """The rows that could be read, and the inputs of all rows. `table` is a file, or whatever makes a DataFrame."""
    if steps["kind"] == "table":
        names = [column["name"] for column in steps["columns"]]
    else:
        names = [steps["column"]] if "column" in steps else [*ROLES["text"]]
    if isinstance(table, str | os.PathLike):
        sheet = read_sheet(Path(table), names)
    else:
        sheet = from_frame(pd.DataFrame(table), "the table", [])
    notes += sheet.notes
    rows = list(range(len(sheet.frame)))
    if steps["kind"] == "table":
        headers = [_needed(sheet, name) for name in names]
        cells = cells_of(sheet, headers)
        by_name = {name: cells[header] for name, header in zip(names, headers, strict=True)}
        return rows, columns.encode(by_name, steps["columns"], sheet.where, notes)
    texts = sheet.texts(sheet.find(*names) or _needed(sheet, names[0]))
    if steps["kind"] == "text":
        return rows, texts
    x, _, faults = molecules.read_molecules(texts, steps, sheet.where, skip)
    notes += [f"skipped {len(faults)} ({molecules.UNPARSED}): {fault}" for fault in list(faults.values())[:1]]
    return [row for row in rows if row not in faults], x


def _needed(sheet: Sheet, name: str) -> str:
    return sheet.require(name, ", and the model needs it")
