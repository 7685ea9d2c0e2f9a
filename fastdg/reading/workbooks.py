"""The sheets of an Excel or OpenDocument workbook."""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from fastdg._shared._errors import InputError
from fastdg.reading.cells import as_cell
from fastdg.reading.textfiles import require_size

MOST_EMPTY_CELLS = 1 << 22  # between a sheet's corner and its farthest cell; each takes memory as a full one does
ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>/]*>')  # One with nothing but a style ends in />.


class Sheet(NamedTuple):
    rows: list[list[str]]
    merged: list[Any]  # each range's first and last cell, as (row, column)

    def as_it_looks(self, below: int) -> list[list[str]]:
        """A merged cell below that row has its value in every row and column that it covers."""
        for (top, left), (bottom, right) in self.merged:
            if below < top < len(self.rows) and left < len(self.rows[top]):
                for row in self.rows[top : bottom + 1]:
                    row[left : right + 1] = [self.rows[top][left]] * len(row[left : right + 1])
        return self.rows


def read_sheets(path: Path, contents: bytes) -> tuple[dict[str, Sheet], list[str]]:
    """The visible ones that hold anything, and the names of those and of the hidden ones."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    sheets, archive = {}, zipfile.is_zipfile(io.BytesIO(contents))
    try:
        is_excel = not archive or _require_within_limits(path, zipfile.ZipFile(io.BytesIO(contents)))
        book = CalamineWorkbook.from_filelike(io.BytesIO(contents))
        hidden = [one.name for one in book.sheets_metadata if one.visible != SheetVisibleEnum.Visible]
        for name in (name for name in book.sheet_names if name not in hidden):
            sheet = book.get_sheet_by_name(name, load_merged_cells=is_excel)
            if rows := sheet.to_python(skip_empty_area=False):
                merged = sheet.merged_cell_ranges if is_excel else [*_merged_in_ods(contents, name)]
                sheets[name] = Sheet([[*map(as_cell, row)] for row in rows], merged or [])
    except (InputError, KeyboardInterrupt):
        raise
    except BaseException as error:  # calamine raises its own kinds, and a panic of Rust's is no Exception.
        cause = "a date or a duration is out of range: " * bool(re.search("days=|TimeDelta", str(error)))
        raise InputError(f"cannot read {path}: {cause}{error}") from error
    return sheets or {"": Sheet([], [])}, [*sheets, *hidden]


def _merged_in_ods(contents: bytes, sheet: str) -> Iterator[Any]:
    def count(element: ElementTree.Element, what: str) -> int:
        return int(element.get(f"{ODS}number-{what}", 1))

    xml, top = zipfile.ZipFile(io.BytesIO(contents)).read("content.xml"), 0
    tables = ElementTree.XML(xml).iter(f"{ODS}table") if b"-spanned=" in xml else ()
    for row in (row for table in tables if table.get(f"{ODS}name") == sheet for row in table.iter(f"{ODS}table-row")):
        left = 0
        for cell in row:
            if (size := (count(cell, "rows-spanned"), count(cell, "columns-spanned"))) != (1, 1):
                yield (top, left), (top + size[0] - 1, left + size[1] - 1)
            left += count(cell, "columns-repeated")
        top += count(row, "rows-repeated")


def _require_within_limits(path: Path, archive: zipfile.ZipFile) -> bool:
    """Also says whether it is Excel's: calamine knows the merged cells of no other."""
    require_size(path, sum(part.file_size for part in archive.infolist()))
    if "xl/workbook.xml" not in archive.namelist():
        return False
    links = {
        link.get("Id"): link.get("Target", "") for link in ElementTree.XML(archive.read("xl/_rels/workbook.xml.rels"))
    }
    for sheet in ElementTree.XML(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        target = next(links[value] for key, value in sheet.items() if key.endswith("}id"))
        if not (cells := CELL.findall(archive.read(target[1:] if target.startswith("/") else f"xl/{target}"))):
            continue
        lowest, widest = max(cells, key=lambda cell: int(cell[1])), max(cells, key=lambda cell: (len(cell[0]), cell[0]))
        width = sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(widest[0])))
        if int(lowest[1]) * width - 10 * len(cells) > MOST_EMPTY_CELLS:
            corners = " and ".join(dict.fromkeys(b"".join(cell).decode() for cell in (lowest, widest)))
            raise InputError(
                f"the sheet {sheet.get('name')!r} of {path} reaches to {corners}, past the limit of "
                f"{MOST_EMPTY_CELLS:,} empty cells; delete what is stray"
            )
    return True
