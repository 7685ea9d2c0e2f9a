"""A column of numbers."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg.encoding.category import listed
from fastdg.encoding.column import ColumnEncoder, exactly
from fastdg.encoding.encoder import Context
from fastdg.reading.cells import OTHER_MARK, Cells, Column, as_text, in_both_precisions, marks_for_gaps, number_in
from fastdg.reading.table import Table
from fastdg.reading.targets import note_on_marks
from fastdg.reading.task import Request

FEW_NUMBERS, ROWS_EACH = 32, 20  # Whole numbers, such as an hour, are categories too if there are so few.
MOST_STRAYS = 0.2  # of a later column's cells, the share that may be words which training never saw
FENCE = 4  # ranges of the middle 90%, beyond which a value is a slip
MARGIN = 0.25  # of the range, by which the bounds lie beyond it
ABSURD = 10  # ranges; a later value that lies further out is a slip too
INFINITY = re.compile(r"(?i)[+-]?(inf|infinity|\u221e|[\d.]+e\+?\d{3,})")
USUAL_GAPS = 0.02  # of the rows; from here on, that a value is missing may say something


@dataclass(kw_only=True)
class NumberEncoder(ColumnEncoder):
    """`(value - mean) / scale`, with `fill` for a gap, and the nearer of its `bounds` for a value beyond its `limits`.
    Then, as the column needs: the same of its logarithm, a 1 for a gap, and a 0 or a 1 for each of its `categories`."""

    kind = "number"

    name: str
    fill: float
    mean: float
    scale: float
    categories: list[str] = field(default_factory=list)
    bounds: list[float] | None = None
    limits: list[float] | None = None  # None stands for its bounds
    origin: float = 0.0  # from which its logarithm counts
    marks: list[float] = field(default_factory=list)  # values that stand for a gap
    logarithm: list[float] | None = None  # of a long tail: the unit, and then its own bounds, mean and scale
    shows_gaps: bool = False
    span: list[float] | None = None  # its lowest and highest value in training
    # How the training file wrote it. None is for a file that did not show it.
    decimal: str | None = None
    delimiter: str = ""
    notation: str = "amounts"  # as `number_in` takes it
    percent: bool | None = None
    currency: str | None = None  # "" if it named none; None takes any mix
    gap_words: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.shape = [1 + bool(self.logarithm) + self.shows_gaps + len(self.categories)]

    @classmethod
    def of(cls, table: Table, column: Column, cells: Cells, decimal: str, request: Request) -> "NumberEncoder":
        known, given = np.sort(cells.numbers[~np.isnan(cells.numbers)]), request.gaps
        marks = marks_for_gaps(known) if given is None else in_both_precisions(number_in(gap, ".") for gap in given)
        if not (marked := np.isin(known, marks)).all():
            known = known[~marked]
        (low, high, mean, scale), limits = _standardised(known)
        return cls(
            name=column.header,
            fill=float(known[(len(known) - 1) // 2] + known[len(known) // 2]) / 2,
            mean=mean,
            scale=scale,
            categories=[f"{number:.17g}" for number in _levels(known)],
            bounds=[low, high],
            limits=None if request.clip_numbers else limits,
            marks=marks,
            origin=(origin := 0.0 if request.clip_numbers else _origin(known)),
            logarithm=_logarithm(known - origin),
            shows_gaps=len(cells.numbers) - len(known) >= max(5, USUAL_GAPS * len(cells.numbers)),
            span=[float(known[0]), float(known[-1])],
            decimal=None if column.is_numeric and not table.delimiter else decimal,
            delimiter=table.delimiter,
            notation=column.notation,
            percent=column.has("%"),
            currency=None if request.mix_currencies else table.currency_of(column),
            gap_words=[] if column.is_numeric else sorted(set(cells.words.tolist()) - {""}),
        )

    def values(self, table: Table, context: Context) -> Tensor:
        if context.later and self._is_ordinary(column := table[self.name]):
            return torch.from_numpy(column.cells.astype(np.float64))
        cells = self._later_cells(table, context) if context.later else self._read(table[self.name])
        if not table[self.name].is_numeric and cells.words.any():
            strays = np.flatnonzero(cells.words != "")
            first = f"{cells.words[strays[0]][:40]!r} on {table.where(int(strays[0]))}"
            context.notes.append(
                f"the column {self.name!r} has {len(strays)} word(s) among its numbers, taken as gaps: {first}"
            )
        return torch.from_numpy(cells.numbers if context.later else self._unmarked(cells.numbers, context))

    def forward(self, values: Tensor) -> Tensor:
        """Numbers are centred in float64, so a timestamp keeps its seconds."""
        values = values[:, None]
        x = torch.where(gaps := values.isnan(), exactly(self.fill), values)
        low, high = self.bounds or (-math.inf, math.inf)
        least, most = map(exactly, self.limits or (low, high))
        kept = torch.where((x < least) | (x > most), x.clamp(exactly(low), exactly(high)), x)
        parts = [(kept - exactly(self.mean)) / exactly(self.scale)]
        if self.logarithm:
            x, (unit, low, high, mean, scale) = x - exactly(self.origin), map(exactly, self.logarithm)
            parts.append(((x.sign() * (x.abs() / unit + 1).log()).clamp(low, high) - mean) / scale)
        parts += [gaps] * self.shows_gaps
        if self.categories:
            parts.append(values == torch.tensor([*map(float, self.categories)], dtype=values.dtype))
        return torch.cat([part.float() for part in parts], 1) if parts[1:] else parts[0].float()

    def comparable(self, table: Table, context: Context) -> NDArray[np.float64]:
        return self.values(table, context).double().numpy()

    def for_graph(self, gaps: list[str]) -> "NumberEncoder":
        return replace(self, marks=[*self.marks, *filter(math.isfinite, (number_in(gap, ".") for gap in gaps))])

    def graph_inputs(self, table: Table, context: Context) -> dict[str, Tensor]:
        return {self.name: replace(self, marks=[]).values(table, context)}

    def in_graph(self, *inputs: Tensor) -> Tensor:
        marks = torch.tensor([math.inf, -math.inf, *self.marks], dtype=torch.float64)
        return self.forward(torch.where((inputs[0][:, None] == marks).any(1), torch.nan, inputs[0]))

    def examples_near(self, splits: Callable[[int], NDArray[np.float64]]) -> list[str]:
        """And those at and beside each of its marks and bounds."""
        numbers = [*self.mean + self.scale * np.array([-400, -1.1, -0.3, 0.2, 0.9, 400, *splits(0)])]
        if self.logarithm:
            unit, _, _, mean, scale = self.logarithm
            logs = mean + scale * splits(1)
            numbers += [*self.origin + unit * np.sign(logs) * np.expm1(np.abs(logs))]
        edges = np.array([*self.marks, *(self.bounds or ()), *(self.limits or ()), *map(float, self.categories)])
        numbers += [*edges, *np.nextafter(edges, -np.inf), *np.nextafter(edges, np.inf)]
        return [f"{100 * number:.15f}%" if self.percent else f"{number:.17e}" for number in numbers] + [""]

    def _is_ordinary(self, column: Column) -> bool:
        """Whether it has only numbers within training's range, which need none of the checks."""
        if self.span is None or self.percent or not column.is_numeric or column.cells.ndim > 1:
            return False
        low, high = sorted([*self.span, *(self.bounds or self.span)])[1:3]  # where the two overlap
        is_within = low <= column.cells.min() and column.cells.max() <= high
        return is_within and not any(low <= mark <= high for mark in self.marks)

    def _unmarked(self, numbers: NDArray[np.float64], context: Context) -> NDArray[np.float64]:
        low, high = np.fmin.reduce(numbers, initial=0), np.fmax.reduce(numbers, initial=0)
        possible = [mark for mark in self.marks if low <= mark <= high]
        if not possible or not (marked := np.isin(numbers, possible)).any():
            return numbers
        context.notes.append(note_on_marks(self.name, numbers[marked]))
        return np.where(marked, np.nan, numbers)

    def possible_inputs(self) -> float:
        return len(self.categories) or (2 if self.span == [0, 1] else math.inf)

    def in_words(self) -> dict[str, str]:
        also = "; also its logarithm" if self.logarithm else ""
        also += f"; also {listed(self.categories)}" if self.categories else ""
        return {self.name: f"a number, with {self.fill:.6g} for a gap{also}"}

    def _later_cells(self, table: Table, context: Context) -> Cells:
        """A cell's number depends on that cell alone. The others can only get the file refused, or add a warning."""
        if (column := table[self.name]).cells.ndim > 1:
            raise InputError(f"the column {self.name!r} of {table.name} holds lists, where training had numbers")
        cells = self._in_its_locale(table, column, context.request.decimal)
        if self.span == [0, 1]:
            cells = cells._replace(numbers=cells.with_flags())
        cells = cells._replace(words=np.where(np.isnan(cells.numbers), cells.words, ""))
        self._refuse_other_units(table, column, cells)
        if self.currency is not None:
            table.currency_of(column, trained_on=self.currency)
        cells = cells._replace(numbers=self._unmarked(cells.numbers, context))
        if self.span is not None:
            (low, high), known = self.span, cells.numbers[~np.isnan(cells.numbers)]
            (lower, upper), (least, most) = (ends or self.span for ends in (self.bounds, self.limits or self.bounds))
            if not len(known) or known.min() < lower or known.max() > upper or not low <= np.median(known) <= high:
                found = f"runs from {known.min():.10g} to {known.max():.10g}" if len(known) else "is empty throughout"
                far = np.count_nonzero((known < least) | (known > most))
                note = f"the column {self.name!r} {found}; in training it ran from {low:.10g} to {high:.10g}"
                context.notes.append(note + f"; {far} value(s) far out are clipped" * bool(far))
        return cells

    def _read(self, column: Column, mark: str | None = None) -> Cells:
        cells = column.read(mark := mark or self.decimal or ".", self.notation)
        return cells.with_limits(mark) if self.notation == "amounts" else cells

    def _in_its_locale(self, table: Table, column: Column, given: str | None) -> Cells:
        """By training's decimal mark. In a file that was saved otherwise, 1,234 is what fits the column's size."""
        as_in_training = self.decimal is not None and table.delimiter in (self.delimiter, "")
        mark = given or (self.decimal if as_in_training or table.delimiter != "," else None) or "."
        own, has_commas_as_delimiters = self._read(column, mark), table.delimiter == ","
        if given or not (column.has(",") or (column.has(".") and (mark == "," or not has_commas_as_delimiters))):
            return own
        other = self._read(column, OTHER_MARK[mark]).numbers
        take_other = np.isnan(own.numbers) & ~np.isnan(other)
        doubtful, contradicted = np.abs(own.numbers - other) > 0, take_other.any()
        if not as_in_training and not has_commas_as_delimiters:
            settled = doubtful & (self._fits(own.numbers) != self._fits(other))
            take_other, doubtful = take_other | (settled & self._fits(other)), doubtful & ~settled
            contradicted |= table.leaning > 0 if mark == "." else table.leaning < 0
        if contradicted and doubtful.any():
            row = int(doubtful.argmax())
            raise InputError(
                f"{table.where(row)} has {column.cells[row]!r} for {self.name!r}, which can be read in two ways; "
                "give this file's decimal mark with --decimal"
            )
        return own._replace(numbers=np.where(take_other, other, own.numbers))

    def _fits(self, numbers: NDArray[np.float64]) -> NDArray[np.bool_]:
        low, high = self.span or (self.mean - 2 * self.scale, self.mean + 2 * self.scale)
        least = 0 if low <= 0 <= high else min(abs(low), abs(high))
        return (np.abs(numbers) >= least / 10) & (np.abs(numbers) <= 10 * max(abs(low), abs(high)))

    def _refuse_other_units(self, table: Table, column: Column, cells: Cells) -> None:
        is_number = ~np.isnan(cells.numbers)
        wrong, lack = cells.words != "", "numbers"
        wrong[wrong] = [word not in self.gap_words and not INFINITY.fullmatch(word) for word in cells.words[wrong]]
        is_row_of_units = wrong[0] and all(math.isnan(number_in(as_text(c.cells[0]), ".")) for c in table.columns)
        if not is_row_of_units and wrong.sum() <= max(1, MOST_STRAYS * (wrong | is_number).sum()):
            wrong = np.zeros_like(wrong)
        if not wrong.any() and self.percent is not None and (self.percent or column.has("%")):
            signed = np.array(["%" in text for text in column.texts()])
            largest_share = max(1.0, *np.abs(self.span or ()))
            wrong = is_number & (~signed & (np.abs(cells.numbers) > largest_share) if self.percent else signed)
            lack = "percentages, with their sign" if self.percent else "numbers with no % sign"
        if wrong.any():
            row = int(wrong.argmax())
            raise InputError(
                f"{table.where(row)} has {column.texts()[row][:40]!r} for {self.name!r}, where training had {lack}"
            )


def _quantiles(ascending: NDArray[np.float64], *shares: float) -> list[float]:
    return [float(ascending[round(share * (len(ascending) - 1))]) for share in shares]


def _standardised(known: NDArray[np.float64]) -> tuple[list[float], list[float]]:
    """The bounds, mean and scale of ascending values, in which a few that are far out have no say. Then the limits."""
    low, high = _quantiles(known, 0.05, 0.95)
    if low == high and len(others := known[known != low]):  # It has one value nearly throughout.
        ends = _quantiles(others, 0.1, 0.9)
        low, high = min(low, ends[0]), max(high, ends[1])
    least, most = low - FENCE * (high - low), high + FENCE * (high - low)
    low, high = float(known[known.searchsorted(least)]), float(known[known.searchsorted(most, "right") - 1])
    least = least if known[0] < least else low - ABSURD * (high - low)  # Training's own slips must stay out.
    most = most if known[-1] > most else high + ABSURD * (high - low)
    low, high = low - MARGIN * (high - low), high + MARGIN * (high - low)
    within = np.clip(known, low, high)
    return [low, high, float(within.mean()), float(within.std()) or 1.0], [min(least, low), max(most, high)]


def _origin(known: NDArray[np.float64]) -> float:
    """Zero, or for values far from it, such as Unix times, the round number near which they start, or their start."""
    low, high = _quantiles(known, 0.02, 0.98)
    origin = round(low, -math.ceil(math.log10(20 * (high - low) or 1)))
    return low if origin and abs(low - origin) > 2 * (high - low) else origin


def _logarithm(known: NDArray[np.float64]) -> list[float] | None:
    """Where a tail is so long that a straight scale would crowd most values together."""
    least, lower, middle, upper, most = _quantiles(known, 0.02, 0.25, 0.5, 0.75, 0.98)
    is_lopsided = least >= 0 and most - middle > 2.5 * (middle - least)
    if not (is_lopsided or most - least > 8 * (upper - lower)) or np.count_nonzero(np.diff(known)) < FEW_NUMBERS // 2:
        return None
    (unit,) = _quantiles(np.sort(np.abs(known[known != 0])), 0.01 if least >= 0 else 0.25)
    return [unit, *_standardised(np.sign(known) * np.log1p(np.abs(known) / unit))[0]]


def _levels(known: NDArray[np.float64]) -> NDArray[np.float64]:
    """The whole numbers that it keeps to, but for a slip or two. There are none if it is a measure."""
    if len(known) < 3 * ROWS_EACH or known[len(known) // 2] % 1 or np.count_nonzero(np.diff(known)) > 2 * FEW_NUMBERS:
        return known[:0]
    values, counts = np.unique(known, return_counts=True)
    levels = (values % 1 == 0) & (counts > 1)
    is_few = 2 < levels.sum() <= min(FEW_NUMBERS, len(known) / ROWS_EACH)
    return values[levels] if is_few and counts[levels].sum() >= 0.97 * len(known) else known[:0]
