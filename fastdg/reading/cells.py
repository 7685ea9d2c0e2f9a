"""A table's column, and the numbers in it as spreadsheets in any locale write them."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdg.reading.names import MISSING

GAP = re.compile(rf"(?i)|\?|na|-|\.|#NV|#N/D|{MISSING.pattern}")
USUAL_GAPS = dict.fromkeys(("", "?", "NA", "N/A", "#N/A", "NULL"), "nan")
FLAGS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), 1.0)
FLAGS |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), 0.0)
GROUPING = " '\u2019\u00a0\u202f"
CURRENCY = "$\u20ac\u00a3\u00a5 \u00a0"
AS_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: 0x2D}  # East Asian keyboards, and the minus
OTHER_MARK = {".": ",", ",": "."}
# Numbers that mark a gap, where they lie far outside a column's other values.
NINES = [10.0**digits - 1 for digits in range(2, 10)]
MARKS = np.array([-9, *NINES, *(-n for n in NINES), 99.9, 999.9, 9999.9, -99.9, -999.9, -9999.9, -999.25, -32768])
DATE = re.compile(
    r"(?i)\d{1,4}[-/. ]\s?\w{1,9}\.?[-/. ]\s?\d{1,4}([ T,].*\d.*)?|[a-z]{3,9}\.? \d\d?, \d{4}.*"
    r"|(19|20)\d\d(-\d\d|[01]\d[0-3]\d(T.*)?)|\d\d?:\d\d.*"
)
MOST_VOTERS = 1000  # cells of a column that have a say in its decimal mark


def _grammar(mark: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{OTHER_MARK[mark]}{GROUPING}]\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?(?:[{GROUPING}]?%)?")


GRAMMARS = {mark: _grammar(mark) for mark in OTHER_MARK}
AS_PYTHON = {mark: str.maketrans(mark, ".", f"{other}{GROUPING}%") for mark, other in OTHER_MARK.items()}


class Cells(NamedTuple):
    numbers: NDArray[np.float64]  # NaN where a cell is a gap or a word
    words: NDArray[np.object_]  # "" where a cell is a gap or a number

    def at(self, rows: NDArray[np.int64]) -> "Cells":
        return Cells(self.numbers[rows], self.words[rows])

    def names(self) -> NDArray[np.object_]:
        """Each cell as a category, so that 3 and 3.0 are one, as are Male and male."""
        names, known = each_distinct(str.casefold, self.words), ~np.isnan(self.numbers)
        names[known] = each_distinct(lambda number: f"{number:.15g}", self.numbers[known])
        return names

    def with_flags(self) -> NDArray[np.float64]:
        """Its numbers, with 1 for yes and 0 for no."""
        flags = each_distinct(lambda word: FLAGS.get(word.casefold(), math.nan), self.words, float)
        return np.where(np.isnan(self.numbers), flags, self.numbers)


class Column:
    """`cells` holds numbers, vectors `[N, D]`, or else strings in which an empty cell is "".

    `typed` says that the file itself calls them strings, as Parquet can and CSV cannot.
    """

    def __init__(self, header: str, cells: NDArray[Any], typed: bool = False) -> None:
        self.header, self.cells, self.typed, self.is_numeric = header, cells, typed, cells.dtype.kind != "O"
        self._read: dict[str, Cells] = {}

    def at(self, rows: Any) -> "Column":
        return Column(self.header, self.cells[rows], self.typed)

    def is_empty(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        cells = self.cells[rows]
        return np.isnan(cells).all(axis=tuple(range(1, cells.ndim))) if self.is_numeric else cells == ""

    def without(self, gaps: Sequence[str], mark: str) -> "Column":
        """With these values as empty cells. Those that are numbers are found however they are written."""
        if self.cells.ndim > 1:
            return self
        found = np.isin(self.read(mark).numbers, [number_in(gap, ".") for gap in gaps])
        if not self.is_numeric:
            found |= each_distinct(set(gaps).__contains__, self.cells, bool)
        return Column(self.header, np.where(found, np.nan if self.is_numeric else "", self.cells), self.typed)

    @cached_property
    def codes(self) -> NDArray[np.int64]:
        """Equal for equal cells, and -1 for an empty one."""
        if self.is_numeric and self.cells.ndim == 1:
            codes, known = np.full(len(self.cells), -1), ~np.isnan(self.cells)
            _, firsts, places = np.unique(self.cells[known], return_index=True, return_inverse=True)
            codes[known] = firsts.argsort().argsort()[places]  # They count up in the order of the rows.
            return codes
        cells = [*map(np.ndarray.tobytes, self.cells)] if self.cells.ndim > 1 else self.cells.tolist()
        seen = dict(zip(dict.fromkeys(["", *cells]), count(-1)))
        return np.fromiter(map(seen.__getitem__, cells), np.int64, len(cells))

    def texts(self) -> list[str]:
        return list(map(as_text, self.cells.tolist())) if self.is_numeric else self.cells.tolist()

    def has(self, character: str) -> bool:
        return not self.is_numeric and character in self._joined

    @cached_property
    def _joined(self) -> str:
        return "".join(self.cells.tolist())

    @cached_property
    def leaning(self) -> int:
        """Positive if more of its cells need a decimal comma than a point, and negative if fewer do."""
        marked = (text for text in self.texts() if "," in text or "." in text) if not self.is_numeric else ()
        voters = list(islice(marked, MOST_VOTERS))
        return sum(math.isnan(number_in(text, ".")) - math.isnan(number_in(text, ",")) for text in voters)

    def groups_thousands(self, character: str) -> bool | None:
        """Of a column whose 1,234 could be either: 950 beside it says that it groups, and 1950 that it does not."""
        bare = [len(text.lstrip("+-")) for text in self.texts() if character not in text and text[-1:].isdigit()]
        return max(bare) <= 3 if bare else None

    def read(self, mark: str) -> Cells:
        """With this decimal mark."""
        if mark not in self._read:
            if (numbers := self._plain_numbers(mark)) is None:
                numbers = each_distinct(lambda text: number_in(text, mark), self.cells, float)
            words, others = np.full(len(numbers), "", object), ~np.isfinite(numbers)
            if others.any():
                numbers[others] = np.nan
                words[others] = "" if self.is_numeric else each_distinct(word_in, self.cells[others])
            self._read[mark] = Cells(numbers, words)
        return self._read[mark]

    def _plain_numbers(self, mark: str) -> NDArray[np.float64] | None:
        """Most columns of numbers need no grammar, and are then read ten times as fast."""
        if self.is_numeric:
            return self.cells.astype(np.float64)
        if not (self.has(OTHER_MARK[mark]) or self.has("_")):
            texts = self.texts() if mark == "." else [text.replace(",", ".") for text in self.texts()]
            with suppress(ValueError):
                return np.fromiter(map(float, texts), np.float64, len(texts))
            with suppress(ValueError):
                return np.fromiter(map(float, map(USUAL_GAPS.get, texts, texts)), np.float64, len(texts))
        return None


def number_in(text: str, mark: str) -> float:
    """NaN if it is no number under this decimal mark."""
    text = (text if text.isascii() else text.translate(AS_ASCII)).strip(CURRENCY)
    if not GRAMMARS[mark].fullmatch(text):
        return math.nan
    return float(text.translate(AS_PYTHON[mark])) / (100 if text.endswith("%") else 1)


def word_in(text: str) -> str:
    text = text if text.isascii() else unicodedata.normalize("NFC", text).translate(AS_ASCII)
    return "" if GAP.fullmatch(text) else text


def each_distinct(function: Callable[[Any], Any], values: NDArray[Any], dtype: type = object) -> NDArray[Any]:
    """`function` of each value, computed once for those that are equal."""
    items = values.tolist()
    results = {item: function(item) for item in set(items)}
    return np.fromiter(map(results.__getitem__, items), dtype, len(items))


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) < 2**53:
        return str(int(value))
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def marks_for_gaps(known: NDArray[np.float64]) -> list[float]:
    """Those of the usual marks that lie too far from a column's values to be among them. `known` is ascending."""
    first, last = known.searchsorted(MARKS), known.searchsorted(MARKS, "right")
    rest = known if (first == last).all() else known[~np.isin(known, MARKS)]
    if not len(rest) or (low := rest[0]) == (high := rest[-1]):
        return []
    far = (high + 3 * (high - low) < MARKS) | (low - 3 * (high - low) > MARKS) | ((low >= 0) & (MARKS <= -999))
    # 99.9 among values from 97 to 97.5 is one of them.
    marks: list[float] = MARKS[far & ((np.abs(MARKS) > 2 * max(-low, high)) | (MARKS * low < 0))].tolist()
    return marks
