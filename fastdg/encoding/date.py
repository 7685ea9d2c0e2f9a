"""A column of dates or times."""

import math
import re
import warnings
from dataclasses import dataclass
from datetime import date

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg.encoding.column import ColumnEncoder, exactly
from fastdg.encoding.encoder import Context
from fastdg.encoding.number import MARGIN, MOST_STRAYS
from fastdg.reading.cells import DATE, Column, Typed, each_distinct, word_in
from fastdg.reading.table import Table

DAY = 86_400.0
CYCLES = {"day": DAY, "week": 7 * DAY, "year": 365.2425 * DAY}
ISO = "ISO8601"  # as a workbook, Parquet or a DataFrame gives a date
# Where pandas guesses none: it will not for a year of two digits, or for a time alone.
TIMES = "", " %H:%M", " %H:%M:%S", " %I:%M %p"
DAY_FIRST = [f"%d{mark}%m{mark}%y{time}" for mark in "/.-" for time in TIMES]
OTHER_FORMATS = ["%d-%b-%y", "%d %b %y", "%b %d, %y", "%H:%M", "%H:%M:%S", "%I:%M %p"]
ZONE = re.compile(r"(:\d\d(?:\.\d+)?(?: ?[AP]M)?|T\d{4,6}) ?(?:Z|[A-Z]{3,5})? ?(?:[+-]\d\d?:?\d*)?(?:\[.*\])?$")


@dataclass(kw_only=True)
class DateEncoder(ColumnEncoder):
    """Its trend, and two waves for each cycle that training spanned. Its values are seconds since 1970."""

    kind = "date"

    name: str
    formats: list[str]  # as `strptime` takes them, in the order in which they are tried
    span: list[float]
    cycles: list[str]
    last_year: int  # the latest that two digits stand for
    local: bool = True  # whether a time is as its own clock showed it, or as in UTC
    other_formats: bool = True  # whether a later file may have any that is unambiguous

    def __post_init__(self) -> None:
        self.shape = [1 + 4 * len(self.cycles)]

    @classmethod
    def of(cls, column: Column, rows: NDArray[np.int64], context: Context) -> "DateEncoder | None":
        if column.is_numeric and not 19_000_000 < np.fmin.reduce(column.cells[rows], axis=None) < 21_000_000:
            return None
        filled = rows[~column.is_empty(rows)]
        texts = [text for text in column.at(filled[:: 1 + len(filled) // 20]).texts() if len(text) > 3]
        if not any(map(DATE.fullmatch, texts[:5])):
            return None
        if column.notation == "durations" and (type(texts[0]) is Typed or (column.read(".").numbers > DAY).any()):
            return None
        if sum(map(bool, map(DATE.fullmatch, texts))) <= sum(map(bool, map(word_in, texts))) / 2:
            return None
        distinct = _local(np.array(sorted(filter(word_in, set(column.at(rows).texts()))), object))
        formats = _formats(distinct[:: 1 + len(distinct) // 2000], context.request.day_first)
        seconds = _seconds(distinct, formats)
        if np.isnan(seconds).mean() > MOST_STRAYS or not np.ptp(known := seconds[~np.isnan(seconds)]):
            return None
        if context.request.day_first is None and any(map(_swapped, formats)):  # Rows of any part may show the order.
            formats = _settled(_local(np.array(sorted(set(column.texts())), object)), column.header)
        years = known.astype("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970
        last_year = _last_year(years) if "%y" in "".join(formats) else int(np.quantile(years, [0.01, 0.99]).mean()) + 50
        if "%y" in "".join(formats):
            context.notes.append(f"the years of two digits in {column.header!r} are {last_year - 99} to {last_year}")
        seconds = _seconds(distinct, formats, last_year) if formats != [ISO] else seconds
        known = np.sort(seconds[~np.isnan(seconds)])
        span = [float(known[len(known) // 200]), float(known[-1 - len(known) // 200])]  # without a 9999-12-31 or so
        steps = np.unique(known % DAY), np.unique(known // DAY % 7), np.unique(known // (31 * DAY) % 12)
        cycles = [
            name
            for (name, length), seen in zip(CYCLES.items(), steps, strict=True)
            if len(seen) > 2 and span[1] - span[0] > 0.75 * length
        ]
        return cls(name=column.header, formats=formats, span=span, cycles=cycles, last_year=last_year)

    def values(self, table: Table, context: Context) -> Tensor:
        texts = np.array(table[self.name].texts(), object)
        _, firsts, places = np.unique(table[self.name].codes, return_index=True, return_inverse=True)
        distinct = np.where(each_distinct(word_in, texts[firsts]) == "", "", texts[firsts])
        distinct, day_first = _local(distinct) if self.local else distinct, context.request.day_first
        formats = [form if _has_order(form, day_first) else _swapped(form) for form in self.formats]
        seconds = _seconds(distinct, [*formats, ISO], self.last_year)
        left = np.flatnonzero(np.isnan(seconds) & (distinct != ""))
        in_other_order = not np.isnan(_seconds(distinct[left], [*filter(None, map(_swapped, formats))])).all()
        left = left[each_distinct(DATE.fullmatch, distinct[left], bool)]
        if self.other_formats and len(left) and not in_other_order:
            others = _settled(distinct[left], self.name) if day_first is None else _formats(distinct[left], day_first)
            seconds[left] = _seconds(distinct[left], others, self.last_year)
        if len(strays := np.flatnonzero((np.isnan(seconds) & (distinct != ""))[places])):
            first = f"{table.where(int(strays[0]))} has {texts[strays[0]][:40]!r} for {self.name!r}"
            if context.later and (len(strays) > MOST_STRAYS * len(texts) or in_other_order):
                advice = "; give this file's order with --day-first or --no-day-first" * in_other_order
                raise InputError(f"{first}, where training had dates as {self.formats[0]}{advice}")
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

    def comparable(self, table: Table, context: Context) -> NDArray[np.float64]:
        return self.values(table, context).numpy()

    def examples(self) -> list[str]:
        seconds = np.interp([0, 0.13, 0.5, 0.71, 1], [0, 1], self.span).astype("datetime64[s]")
        return [*map(str, seconds), ""]

    def in_words(self) -> dict[str, str]:
        cycles = f", and its place in the {' and '.join(self.cycles)}" if self.cycles else ""
        return {self.name: f"a date, as {self.formats[0]}: its trend{cycles}"}


def _local(texts: NDArray[np.object_]) -> NDArray[np.object_]:
    """Without their zones, since pandas takes several only by turning all to UTC."""
    return np.array([ZONE.sub(lambda time: time[1], text) for text in texts.tolist()], object)


def _seconds(texts: NDArray[np.object_], formats: list[str], last_year: int = 2068) -> NDArray[np.float64]:
    """NaN where no format fits."""
    import pandas as pd

    seconds = np.full(len(texts), np.nan)
    for one in formats:
        if (left := np.isnan(seconds)).any():
            dates = pd.to_datetime(texts[left], format=one, errors="coerce", utc=True)
            dates = dates.tz_convert(None).as_unit("s").to_numpy()
            if "%y" in one:
                months = dates.astype("datetime64[M]")
                dates = months + (12 * (last_year - 1970) + 11 - months.astype(int)) // 1200 * 1200 + (dates - months)
            seconds[left] = np.where(np.isnat(dates), np.nan, dates.astype(np.int64))
    return seconds


def _last_year(years: NDArray[np.int64]) -> int:
    """The century is cut in the first wide gap among the years from now on. Most of them are not far in the future."""
    now = date.today().year
    ahead = np.unique((years - now - 1) % 100) + now + 1
    widths = np.diff(ahead, prepend=ahead[-1] - 100)
    gap = (widths >= min(10, widths.max())).argmax()
    last = int(ahead[gap] - (widths[gap] + 1) // 2)
    return last - 100 if np.median(last - (last - years) % 100) > now + 10 else last


def _has_order(form: str, day_first: bool | None) -> bool:
    return day_first is None or not _swapped(form) or form.startswith("%d") == day_first


def _settled(texts: NDArray[np.object_], header: str) -> list[str]:
    """Their formats, unless the other order of day and month reads them as well. Points mean that the day is first."""
    formats = _formats(texts := texts[:: 1 + len(texts) // 2000], None)
    swapped = [form if "." in form[:3] else _swapped(form) or form for form in formats]
    own, other = _seconds(texts, formats), _seconds(texts, swapped)
    if np.isnan(other).sum() <= np.isnan(own).sum() and len(doubtful := texts[np.abs(own - other) > 0]):
        advice = "give the order with --day-first or --no-day-first"
        raise InputError(f"the column {header!r} has dates such as {doubtful[0]!r}, which read in two ways; {advice}")
    return formats


def _swapped(form: str) -> str:
    """With its day for its month, if either leads."""
    leads = form[:2] in ("%d", "%m") and "%m" in form
    return "%m".join(part.replace("%m", "%d") for part in form.split("%d")) if leads else ""


def _formats(texts: NDArray[np.object_], day_first: bool | None) -> list[str]:
    """The one that reads most, then up to two for the rest. In a tie, points mean day first, and else the month is."""
    from pandas.tseries.api import guess_datetime_format

    if not np.isnan(_seconds(texts, [ISO])).any():
        return [ISO]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a date has its day first
        guessed = {*filter(None, map(guess_datetime_format, texts[:: 1 + len(texts) // 50]))}
    forms = {*guessed, *DAY_FIRST}
    forms = {form for form in (*forms, *map(_swapped, forms)) if form and _has_order(form, day_first)}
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
