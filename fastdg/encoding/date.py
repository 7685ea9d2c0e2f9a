"""A column of dates or times."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg.encoding.column import ColumnEncoder, exactly
from fastdg.encoding.encoder import Context
from fastdg.encoding.number import MARGIN, MOST_STRAYS
from fastdg.reading.cells import DATE, Column, each_distinct, word_in
from fastdg.reading.table import Table

DAY = 86_400.0
CYCLES = {"day": DAY, "week": 7 * DAY, "year": 365.2425 * DAY}
ISO = "ISO8601"  # as a workbook, Parquet or a DataFrame gives a date
# Where pandas guesses none: it will not for a year of two digits, or for a time alone.
DAY_FIRST = [f"%d{mark}%m{mark}%y{time}" for mark in "/.-" for time in ("", " %H:%M", " %H:%M:%S")]
OTHER_FORMATS = ["%d-%b-%y", "%H:%M", "%H:%M:%S", "%I:%M %p"]


@dataclass(kw_only=True)
class DateEncoder(ColumnEncoder):
    """Its trend, and two waves for each cycle that training spanned. Its values are seconds since 1970."""

    kind = "date"

    name: str
    formats: list[str]  # as `strptime` takes them, in the order in which they are tried
    span: list[float]
    cycles: list[str]

    def __post_init__(self) -> None:
        self.shape = [1 + 4 * len(self.cycles)]

    @classmethod
    def of(cls, column: Column, rows: NDArray[np.int64], notes: list[str]) -> "DateEncoder | None":
        if column.is_numeric and not 19_000_000 < np.fmin.reduce(column.cells[rows], axis=None) < 21_000_000:
            return None
        filled = rows[~column.is_empty(rows)]
        texts = [text for text in column.at(filled[:: 1 + len(filled) // 20]).texts() if len(text) > 3]
        if not any(map(DATE.fullmatch, texts[:5])):
            return None
        if sum(map(bool, map(DATE.fullmatch, texts))) <= sum(map(bool, map(word_in, texts))) / 2:
            return None
        distinct = np.array(sorted(filter(word_in, set(column.at(rows).texts()))), object)
        formats = _formats(distinct[:: 1 + len(distinct) // 2000])
        seconds = _seconds(distinct, formats)
        if np.isnan(seconds).mean() > MOST_STRAYS or not np.ptp(known := np.sort(seconds[~np.isnan(seconds)])):
            return None
        if _swapped(formats[0]) and not np.isnan(_seconds(distinct, [_swapped(formats[0])])).any():
            notes.append(f"the dates in {column.header!r} do not show their order, and are read as {formats[0]}")
        span = [float(known[len(known) // 200]), float(known[-1 - len(known) // 200])]  # without a 9999-12-31 or so
        steps = np.unique(known % DAY), np.unique(known // DAY % 7), np.unique(known // (31 * DAY) % 12)
        cycles = [
            name
            for (name, length), seen in zip(CYCLES.items(), steps, strict=True)
            if len(seen) > 2 and span[1] - span[0] > 0.75 * length
        ]
        return cls(name=column.header, formats=formats, span=span, cycles=cycles)

    def values(self, table: Table, context: Context) -> Tensor:
        texts = np.array(table[self.name].texts(), object)
        _, firsts, places = np.unique(table[self.name].codes, return_index=True, return_inverse=True)
        distinct = np.where(each_distinct(word_in, texts[firsts]) == "", "", texts[firsts])
        seconds = _seconds(distinct, [*self.formats, ISO])
        if len(strays := np.flatnonzero((np.isnan(seconds) & (distinct != ""))[places])):
            first = f"{table.where(int(strays[0]))} has {texts[strays[0]][:40]!r} for {self.name!r}"
            other_order = _seconds(texts[strays], [*filter(None, map(_swapped, self.formats))])
            if context.later and (len(strays) > MOST_STRAYS * len(texts) or not np.isnan(other_order).all()):
                raise InputError(f"{first}, where training had dates as {self.formats[0]}")
            context.notes.append(f"{first}, which is no date; {len(strays)} such cell(s) are taken as gaps")
        return torch.from_numpy(seconds[places])

    def forward(self, values: Tensor) -> Tensor:
        (low, high), gaps = self.span, values.isnan()[:, None]
        seconds = torch.where(gaps, exactly((low + high) / 2), values[:, None])
        parts = [(((seconds - exactly(low)) / exactly(high - low)).clamp(-MARGIN, 1 + MARGIN).float() - 0.5) * 12**0.5]
        for cycle in self.cycles:
            turns = seconds / CYCLES[cycle]
            angles = (turns - turns.floor()) * torch.tensor([2 * math.pi, 4 * math.pi] * 2, dtype=turns.dtype)
            waves = (angles + torch.tensor([0, 0, math.pi / 2, math.pi / 2], dtype=turns.dtype)).sin()
            # Rounded, equal values are equal in every runtime, and a tree cannot split between them.
            parts.append(torch.where(gaps, 0.0, (waves * 4096).float().round() / 4096))
        return torch.cat(parts, 1)

    def examples(self) -> list[str]:
        seconds = np.interp([0, 0.13, 0.5, 0.71, 1], [0, 1], self.span).astype("datetime64[s]")
        return [*map(str, seconds), ""]

    def in_words(self) -> dict[str, str]:
        cycles = f", and its place in the {' and '.join(self.cycles)}" if self.cycles else ""
        return {self.name: f"a date, as {self.formats[0]}: its trend{cycles}"}


def _seconds(texts: NDArray[np.object_], formats: list[str]) -> NDArray[np.float64]:
    """NaN where no format fits."""
    import pandas as pd

    seconds = np.full(len(texts), np.nan)
    for one in formats:
        if (left := np.isnan(seconds)).any():
            dates = pd.to_datetime(texts[left], format=one, errors="coerce", utc=True).as_unit("s")
            seconds[left] = np.where(dates.isna(), np.nan, dates.asi8)
    return seconds


def _swapped(form: str) -> str:
    """With its day for its month, if either leads."""
    return (
        "%m".join(part.replace("%m", "%d") for part in form.split("%d"))
        if form[:2] in ("%d", "%m") and "%m" in form
        else ""
    )


def _formats(texts: NDArray[np.object_]) -> list[str]:
    """The one that reads most, then up to two for the rest. In a tie, points mean day first, and else the month is."""
    from pandas.tseries.api import guess_datetime_format

    if not np.isnan(_seconds(texts, [ISO])).any():
        return [ISO]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a date has its day first
        guessed = {*filter(None, map(guess_datetime_format, texts[:: 1 + len(texts) // 50]))}
    forms = {*guessed, *DAY_FIRST}
    forms = (forms | {*map(_swapped, forms)}) - {""}
    candidates = [*sorted(forms, key=lambda form: (form.startswith("%d") != ("." in form[:3]), form)), *OTHER_FORMATS]
    reads = {form: ~np.isnan(_seconds(texts, [form])) for form in [ISO, *candidates]}
    chosen, left = list[str](), np.ones(len(texts), bool)
    while left.any() and len(chosen) < 3:
        # A column that needs both orders has no one meaning.
        best = max((form for form in reads if _swapped(form) not in chosen), key=lambda f: (reads[f] & left).sum())
        if chosen and not (reads[best] & left).any():
            break
        chosen.append(best)
        left &= ~reads[best]
    return chosen
