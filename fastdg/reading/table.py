"""`Table`: named columns, whatever file or frame they came from."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg._shared._digest import digest_in_turn
from fastdg._shared._errors import InputError
from fastdg.reading.cells import Column, as_text, number_in
from fastdg.reading.names import folded


@dataclass
class Table:
    name: str
    columns: list[Column]
    lines: NDArray[np.int64]  # where each row is in its file
    delimiter: str = ""  # empty where nothing shows how the file writes its numbers
    notes: list[str] = field(default_factory=list)
    shards: dict[int, str] = field(default_factory=dict)  # where it has several files, each by the lines before it
    computed: dict[object, Any] = field(default_factory=dict, init=False)  # what each fold of a search would repeat

    @staticmethod
    def of_texts(name: str, header: str, texts: Iterable[Any]) -> "Table":
        cells = np.array([str(text) if isinstance(text, str) else as_text(text) for text in texts], object)
        return Table(name, [Column(header, cells)], np.arange(1, len(cells) + 1))

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, name: str) -> Column:
        return self.require(name)

    @property
    def headers(self) -> list[str]:
        return [column.header for column in self.columns]

    def find(self, *names: str) -> Column | None:
        """The first of these that the table has. Case, spaces and dashes matter only in a tie."""
        for name in names:
            alike = self._by_key.get(key_of(name), [])
            if len(found := [column for column in alike if column.header == name] or alike) > 1:
                raise InputError(f"{self.name} has two columns named {found[0].header!r}")
            if found:
                return found[0]
        return None

    def require(self, name: str, advice: str = "") -> Column:
        if (column := self.find(name)) is None:
            seen = ", ".join(self.headers)[:200] or "nothing"
            raise InputError(f"{self.name} has no {name!r} column (its header holds {seen}){advice}")
        return column

    def where(self, row: int) -> str:
        if self.shards:
            before = max(count for count in self.shards if count < self.lines[row])
            return f"row {self.lines[row] - before} of {self.shards[before]}"
        return f"line {self.lines[row]} of {self.name}"

    def at(self, rows: Sequence[int] | NDArray[Any]) -> "Table":
        columns = [column.at(rows) for column in self.columns]
        return replace(self, columns=columns, lines=self.lines[rows], notes=list(self.notes))

    def without_empty_rows(self) -> "Table":
        empty = np.arange(len(self))
        for column in sorted(self.columns, key=lambda column: column.cells.ndim):
            empty = empty[column.is_empty(empty)] if len(empty) else empty
        return self.at(np.delete(np.arange(len(self)), empty)) if len(empty) else replace(self, notes=list(self.notes))

    def digest(self, rows: NDArray[np.int64]) -> str:
        cells = (column.cells[rows] for column in self.columns)  # Stored digests are of vectors in float32.
        return digest_in_turn(chain([self.headers], (one.astype(np.float32) if one.ndim > 1 else one for one in cells)))

    def without(self, gaps: Sequence[str], decimal: str | None) -> "Table":
        """With these values as empty cells."""
        return replace(self, columns=[one.without(gaps, decimal or self.decimal_mark(one)) for one in self.columns])

    def decimal_mark(self, column: Column) -> str:
        """A cell such as 1,234 is settled by its column, else by the other columns, else by the delimiter."""
        has_commas = column.has(",")
        if not has_commas and not (column.has(".") and (self.leaning > 0 or self.delimiter == ";")):
            return "."
        if leaning := column.leaning or self.leaning:
            return "," if leaning > 0 else "."
        doubtful = [row for row, text in enumerate(column.texts()) if "," in text and np.isfinite(number_in(text, ","))]
        if not has_commas:
            return "," if column.groups_thousands(".") else "."
        if not doubtful or self.delimiter == ",":
            return "."
        if (groups := column.groups_thousands(",")) is not None or self.delimiter == ";":
            return "." if groups else ","
        raise InputError(
            f"{self.where(doubtful[0])} has {column.cells[doubtful[0]]!r} for {column.header!r}, which can be read in "
            "two ways; give the file's decimal mark with --decimal"
        )

    def currency_of(self, column: Column, trained_on: str = "") -> str:
        """The only one that its amounts are written in, or "" if they name none."""
        found = column.currencies
        usual = trained_on or next(iter(found), "")
        if (row := next((row for currency, row in found.items() if currency != usual), None)) is not None:
            other = "training" if trained_on else self.where(found[usual])
            raise InputError(
                f"{self.where(row)} has {column.cells[row][:40]!r} for {column.header!r}, where {other} has {usual}; "
                "convert the column to one currency, or train with --mix-currencies to read all as one unit"
            )
        return usual

    @cached_property
    def leaning(self) -> int:
        """Positive if more of its columns show a decimal comma than a point."""
        if not any(column.has(",") for column in self.columns):
            return 0
        return sum(int(np.sign(column.leaning)) for column in self.columns)

    @cached_property
    def _by_key(self) -> dict[str, list[Column]]:
        found = defaultdict(list)
        for column in self.columns:
            found[key_of(column.header)].append(column)
        return found


@lru_cache(1 << 16)
def key_of(header: str) -> str:
    return re.sub(r"[\s_-]", "", folded(header))
