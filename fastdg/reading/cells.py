"""A table's column, and the numbers in it as spreadsheets in any locale write them."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property, lru_cache
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdg.reading.names import MISSING
from fastdg.reading.vectors import Vectors, of_each_row

GAP = re.compile(rf"(?i)|\?|na|-|\.|#NV|#N/D|{MISSING.pattern}")
USUAL_GAPS = dict.fromkeys(("", "?", "NA", "N/A", "#N/A", "NULL"), "nan")
FLAGS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), 1.0)
FLAGS |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), 0.0)
AS_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: 0x2D}  # East Asian keyboards, and the minus
GROUPING = dict.fromkeys(map(ord, "\u2019\u00a0\u202f"), " ")
OTHER_MARK = {".": ",", ",": "."}
# Numbers that mark a gap, where they lie far outside a column's other values.
NINES = [10.0**digits - 1 for digits in range(2, 10)]
MARKS = np.array([-9, *NINES, *(-n for n in NINES), 99.9, 999.9, 9999.9, -99.9, -999.9, -9999.9, -999.25, -32768])
MARKS = np.setdiff1d([MARKS, MARKS.astype(np.float32)], [1e8, 1e9])  # float32's nines too, unless they look like sums
DATE = re.compile(
    r"(?i)([a-z]{3,9},? )?\d{1,4}[-/. ]\s?\w{1,9}\.?[-/. ]\s?\d{1,4}([ T,].*\d.*)?|(\w+, )?[a-z]{3,9}\.? \d\d?,? \d\d.*"
    r"|(19|20)\d\d(-\d\d|[01]\d[0-3]\d(T.*)?)|\d\d?:\d\d.*"
)
DURATION = re.compile(r"-?\d+ days?(,? \+?\d+:\d\d:[\d.]+)?|-?\d+:\d\d:[\d.]+|-?P(\d+D)?T\d[\d.HMS]*[HMS]")
AMOUNT = re.compile(r"(\D*?)((?<![a-z])[.,]\d+|\d(?:[\d.,' ]*\d)?[.,]?)([eE][+-]?\d+)?(\D*)")
PLAIN = re.compile(r"[$\u20ac\u00a3\u00a5 ]*[+-]?0( ?%)?[$\u20ac\u00a3\u00a5 ]*")  # with 0 for the digits
CURRENCY = re.compile(r"[A-Z]{0,3}[$\u00a2-\u00a5\u0e3f\u20a0-\u20c0\u5143\u5186]|\b(kr|Rs|Rp|z\u0142|K\u010d)\b\.?")
SIGNS = re.compile(r"[^\d\s.,()%<>=+\u2013\u2212\u2264\u2265-]+")  # around a number's digits
OTHER_SPELLINGS = {"US$": "$", "Rs": "\u20b9", "z\u0142": "PLN", "K\u010d": "CZK", "Rp": "IDR"}
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Each character is a word.
ONES = str.maketrans("0123456789", "1" * 10)
MOST_VOTERS = 1000  # cells of a column that have a say in its decimal mark


class Typed(str):
    """A cell that is no text in its file. It shows and compares as text, and the encoders take its `value`."""

    value: Any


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

    def with_limits(self, mark: str) -> "Cells":
        """With a laboratory's <5 as 5."""
        if not self.words.any():
            return self
        limits = each_distinct(lambda word: number_in(word.lstrip("<>=\u2264\u2265 "), mark), self.words, float)
        limits[np.isinf(limits)] = np.nan
        return Cells(np.fmin(self.numbers, limits), np.where(np.isnan(limits), self.words, ""))


class Column:
    """`cells` holds numbers, vectors `[N, D]` (which may be `Vectors`), or else strings in which an empty cell is "".

    `typed` says that the file itself calls them strings, as Parquet can and CSV cannot.
    """

    def __init__(self, header: str, cells: NDArray[Any], typed: bool = False) -> None:
        self.header, self.cells, self.typed, self.is_numeric = header, cells, typed, cells.dtype.kind != "O"
        self._read: dict[tuple[str, str], Cells] = {}
        self._codes: NDArray[np.int64] | None = None

    def at(self, rows: Any) -> "Column":
        return Column(self.header, self.cells[rows], self.typed)

    def is_empty(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        cells = self.cells[rows]
        if not self.is_numeric:
            return np.asarray(cells == "")
        return of_each_row(lambda some: np.asarray(np.isnan(some).all(axis=tuple(range(1, some.ndim)))), cells)

    def without(self, gaps: Sequence[str], mark: str) -> "Column":
        """With these values as empty cells. Those that are numbers are found however they are written."""
        if self.cells.ndim > 1:
            return self
        if self.cells.dtype.kind == "i" and np.abs(self.cells).max(initial=0) >= 2**53:  # NaN would round such codes.
            return Column(self.header, np.array(self.texts(), object)).without(gaps, mark)
        found = np.isin(self.read(mark).numbers, [number_in(gap, ".") for gap in gaps])
        if self.cells.dtype.kind == "f" and not found.any():  # It may be on disk, and then stays there.
            return self
        if not self.is_numeric:
            found |= each_distinct(set(gaps).__contains__, self.cells, bool)
        return Column(self.header, np.where(found, np.nan if self.is_numeric else "", self.cells), self.typed)

    @property
    def codes(self) -> NDArray[np.int64]:
        """Equal for equal cells, and -1 for an empty one. Those of numbers on disk are not kept in memory either."""
        codes = self._coded() if self._codes is None else self._codes
        self._codes = None if isinstance(self.cells, np.memmap) else codes
        return codes

    def _coded(self) -> NDArray[np.int64]:
        if isinstance(self.cells, Vectors):
            return Column("", of_each_row(lambda some: np.array([hash(x.tobytes()) for x in some]), self.cells)).codes
        if self.is_numeric and self.cells.ndim == 1:
            codes, known = np.full(len(self.cells), -1), ~np.isnan(self.cells)
            _, firsts, places = np.unique(self.cells[known], return_index=True, return_inverse=True)
            codes[known] = firsts.argsort().argsort()[places]  # They count up in the order of the rows.
            return codes
        cells = [*map(np.ndarray.tobytes, self.cells)] if self.cells.ndim > 1 else self.cells.tolist()
        seen = dict(zip(dict.fromkeys(["", *cells]), count(-1)))
        return np.fromiter(map(seen.__getitem__, cells), np.int64, len(cells))

    def texts(self) -> list[str]:
        if self.is_numeric and self.cells.ndim == 1:  # Equal numbers share one string.
            values = np.unique(self.cells)
            texts = np.array([*map(as_text, values.tolist())], object)
            shared: list[str] = texts[values.searchsorted(self.cells)].tolist()
            return shared
        return list(map(as_text, self.cells.tolist())) if self.is_numeric else self.cells.tolist()

    def has(self, character: str) -> bool:
        return not self.is_numeric and character in self._joined

    @cached_property
    def _joined(self) -> str:
        return " ".join(self.cells.tolist())

    @cached_property
    def leaning(self) -> int:
        """Positive if more of its cells need a decimal comma than a point, and negative if fewer do."""
        marked = (str(text) for text in self.texts() if "," in text or "." in text) if not self.is_numeric else ()
        voters = list(islice(marked, MOST_VOTERS))
        return sum(math.isnan(number_in(text, ".")) - math.isnan(number_in(text, ",")) for text in voters)

    def groups_thousands(self, character: str) -> bool | None:
        """Of a column whose 1,234 could be either: 950 beside it says that it groups, and 1950 that it does not."""
        bare = [len(text.lstrip("+-")) for text in self.texts() if character not in text and text[-1:].isdigit()]
        return max(bare) <= 3 if bare else None

    @cached_property
    def notation(self) -> str:
        some = [] if self.is_numeric else [*islice(filter(word_in, self.cells), 20)]
        return "durations" if sum(map(bool, map(DURATION.fullmatch, some))) > len(some) / 2 else "amounts"

    def read(self, mark: str, notation: str | None = None) -> Cells:
        """With this decimal mark, and in a notation of `number_in` if not in its own."""
        if self.is_numeric:  # Nothing is kept, and its words take no memory.
            no_words = np.broadcast_to(np.array("", object), len(self.cells))
            return Cells(np.where(np.isfinite(self.cells), self.cells, np.nan), no_words)
        if (key := (mark, notation or self.notation)) not in self._read:
            if (numbers := self._plain_numbers(mark)) is None:
                numbers = each_distinct(lambda text: number_in(text, *key), self.cells, float)
            words, others = np.full(len(numbers), "", object), ~np.isfinite(numbers)
            if others.any():
                numbers[others] = np.nan
                words[others] = each_distinct(word_in, self.cells[others])
            self._read[key] = Cells(numbers, words)
        return self._read[key]

    @cached_property
    def currencies(self) -> dict[str, int]:
        """Those that its amounts name, each with the first row that does."""
        found: dict[str, int] = {}
        possible = set() if self.is_numeric else {*map(_currency, set(SIGNS.findall(self._joined)))} - {None}
        for row, text in enumerate(self.cells if possible else ()):
            for currency in filter(None, map(_currency, SIGNS.findall(text))):
                if currency not in found and any(math.isfinite(number_in(text, mark)) for mark in ".,"):
                    found[currency] = row
            if len(found) == len(possible):
                break
        return found

    def _plain_numbers(self, mark: str) -> NDArray[np.float64] | None:
        """Most columns of numbers need no grammar, and are then read ten times as fast."""
        if not (self.has(OTHER_MARK[mark]) or self.has("_")):
            texts = self.texts() if mark == "." else [text.replace(",", ".") for text in self.texts()]
            with suppress(ValueError):
                return np.fromiter(map(float, texts), np.float64, len(texts))
            with suppress(ValueError):
                return np.fromiter(map(float, map(USUAL_GAPS.get, texts, texts)), np.float64, len(texts))
        return None


def number_in(text: str, mark: str, notation: str = "amounts") -> float:
    """NaN if it is no number under this decimal mark. Beyond "plain" numbers, "amounts" are written as in any ledger,
    and "durations" give their seconds."""
    if isinstance(text, Typed) and notation != "plain" and isinstance(text.value, float | timedelta):
        return text.value if isinstance(text.value, float) else text.value.total_seconds()
    if notation == "durations" and DURATION.fullmatch(text):
        import pandas as pd

        return float(pd.to_timedelta(text, errors="coerce").total_seconds())
    if not (parts := AMOUNT.fullmatch(text if text.isascii() else text.translate(AS_ASCII | GROUPING))):
        return math.nan
    before, digits, exponent, after = parts.groups("")
    whole, _, fraction = digits.replace("'", " ").replace(OTHER_MARK[mark], " ").partition(mark)
    if (fraction and not fraction.isdigit()) or math.isnan(divisor := _divisor(f"{before}0{after}", notation)):
        return math.nan
    if " " in whole and (whole[0] == "0" or not _is_grouped(whole.translate(ONES), notation)):
        return math.nan
    return float(f"{whole.replace(' ', '')}.{fraction}{exponent}") / divisor


@lru_cache(1 << 10)
def _is_grouped(shape: str, notation: str) -> bool:
    """Babel judges each shape once, as it takes twenty times as long as a cast."""
    from babel.numbers import parse_decimal

    for locale in ("en",) if notation == "plain" else ("en", "en_IN"):
        with suppress(ValueError, ArithmeticError):
            return bool(parse_decimal(shape.replace(" ", ","), locale, strict=True))
    return False


@lru_cache(1 << 10)
def _divisor(frame: str, notation: str) -> float:
    """What the signs around the digits, for which it has a 0, do to them. NaN if they make it no number."""
    if not PLAIN.fullmatch(frame):
        from babel.numbers import is_currency

        bare = re.sub(r"\b([A-Z]{3})\b", lambda code: "" if is_currency(code[1]) else code[1], frame)
        bare = CURRENCY.sub("", bare.replace("0", " 0 ")).replace(" ", "").replace("\u2013", "-")
        if notation == "plain" or not re.fullmatch(r"[+-]?0%?|0-|\(0%?\)|\(0\)%", bare):
            return math.nan
    return (-1 if re.search("[-(\u2013]", frame) else 1) * (100 if "%" in frame else 1)


@lru_cache(1 << 10)
def _currency(sign: str) -> str | None:
    """As English writes it, so that EUR is the euro's sign, USD is $ and CAD is CA$."""
    sign = unicodedata.normalize("NFKC", sign)
    if CURRENCY.fullmatch(sign):
        return OTHER_SPELLINGS.get(sign, sign)
    if not re.fullmatch("[A-Z]{3}", sign):
        return None
    from babel.numbers import get_currency_symbol, is_currency

    return get_currency_symbol(sign, "en") if is_currency(sign) else None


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


def as_cell(value: Any) -> str:
    if not isinstance(value, float | timedelta | list | tuple | np.ndarray):
        return as_text(value)
    (cell := Typed(as_text(value))).value = value
    return cell


def in_both_precisions(marks: Iterable[float]) -> list[float]:
    """A float32 column holds -999.9 as -999.9000244."""
    return sorted({one for mark in marks if math.isfinite(mark) for one in (mark, float(np.float32(mark)))})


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
