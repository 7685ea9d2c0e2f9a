"""Columns that name a row, a patient or the like. A model would learn them by heart, so they are no features."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg.data.ids import Evidence
from fastdg.reading.cells import DATE, Cells, Column

COUNTER = re.compile(r"(.*[\W_])?(?i:idx|index)|(?i:unnamed.*)")
ID = re.compile(r"(.*[\W_])?(?i:id|uuid|guid)|.*[a-z](Id|ID)|(?i:id[\W_].*)")
PERSON = re.compile(
    r"(?i)(patient|subject|participant|person|individual|user|customer|client|speaker|student|donor|animal|mouse"
    r"|household|family|case|mrn)[\W_]?(id|no|nr|num|number|code|name)?\.?"
)
FEW_PEOPLE, FEW_THINGS = 8, 20  # Fewer values than these are categories, as in student: yes or no.


def is_id(column: Column, cells: Cells, rows: NDArray[np.int64], domains: Any, evidence: Evidence | None) -> bool:
    """By its header and the training `rows`. With their `domains`, also if no value could recur in a new domain."""
    if not len(rows) or (cells.numbers[rows[:4]] % 1 > 0).any() or ((cells := cells.at(rows)).numbers % 1 > 0).any():
        return False
    named = [pattern for pattern in (PERSON, ID, COUNTER) if pattern.fullmatch(column.header)]
    if len(rows) >= FEW_THINGS and (np.diff(cells.numbers) == np.diff(rows)).all():
        return bool(named) or evidence is None or not evidence.measures_something(cells.numbers)
    codes = column.codes[rows]
    distinct = int(np.count_nonzero(np.bincount(codes[codes >= 0])))
    if named:
        least = {PERSON: FEW_PEOPLE, ID: FEW_THINGS, COUNTER: len(rows)}[named[0]]
        return distinct >= min(least, max(3, (codes >= 0).sum() // 2 + 1)) and distinct > 2
    if distinct < FEW_THINGS or any(DATE.fullmatch(text) or text.count(" ") > 2 for text in cells.words[:20]):
        return False
    if domains is not None and cells.words.all() and not any(" " in text for text in cells.words[:20]):
        nested, count = len(np.unique(codes * (domains.max() + 1) + domains)) == distinct, len(np.unique(domains))
        if nested and count > 1 and distinct >= 2 * count:
            return True
    return evidence is not None and evidence.names_alike_rows(column.header, codes, cells.numbers)
