"""Columns that name a row, a patient or the like. A model would learn them by heart, so they are no features."""

import re

import numpy as np
from numpy.typing import NDArray

from fastdg.reading.cells import DATE, Column

COUNTER = re.compile(r"(.*[\W_])?(?i:idx|index)|(?i:unnamed.*)")
ID = re.compile(r"(.*[\W_])?(?i:id|uuid|guid)|.*[a-z](Id|ID)|(?i:id[\W_].*)")
PERSON = re.compile(
    r"(?i)(patient|subject|participant|person|individual|user|customer|client|speaker|student|donor|animal|mouse"
    r"|household|family|case|mrn)[\W_]?(id|no|nr|num|number|code|name)?\.?"
)
FEW_PEOPLE, FEW_THINGS = 8, 20  # Fewer values than these are categories, as in student: yes or no.


def is_id(column: Column, rows: NDArray[np.int64], domains: NDArray[np.int64] | None) -> bool:
    """By its header and the training `rows`. With their `domains`, also if no value could recur in a new domain."""
    if column.cells.ndim > 1 or not len(rows):
        return False
    if column.is_numeric and (column.cells[rows[:4]] % 1 > 0).any():
        return False
    cells = column.read(".").at(rows)
    steps = cells.numbers[1:] - cells.numbers[:-1]
    if len(rows) >= FEW_THINGS and (steps == np.diff(rows)).all():
        return True
    named = [pattern for pattern in (PERSON, ID, COUNTER) if pattern.fullmatch(column.header)]
    if (not named and (domains is None or not cells.words.all())) or (cells.numbers % 1 > 0).any():
        return False
    codes = column.codes[rows]
    distinct = int(np.count_nonzero(np.bincount(codes[codes >= 0])))
    if named:
        least = {PERSON: FEW_PEOPLE, ID: FEW_THINGS, COUNTER: len(rows)}[named[0]]
        return distinct >= min(least, max(3, (codes >= 0).sum() // 2 + 1)) and distinct > 2
    assert domains is not None
    if distinct < FEW_THINGS or any(" " in text or DATE.fullmatch(text) for text in cells.words[:20]):
        return False
    nested = len(np.unique(codes * (domains.max() + 1) + domains)) == distinct
    count = len(np.unique(domains))
    return nested and count > 1 and distinct >= 2 * count
