"""`--tables basic`: numbers standardised as they are, the commonest categories, and no ids, dates or free text."""

import re
from collections import Counter

import numpy as np

from fastdg.encoding.category import CategoryEncoder
from fastdg.encoding.column import ColumnEncoder
from fastdg.encoding.encoder import Context
from fastdg.encoding.number import NumberEncoder
from fastdg.reading.cells import Column
from fastdg.reading.task import Task

DATE = re.compile(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}([ T].*)?|\d{1,2}:\d\d.*")
OF_AN_ID = re.compile(r"(.*[\W_])?(?i:id|idx|index)|.*[a-z](Id|ID)|(?i:unnamed.*)")  # a header
MOST_CATEGORIES = 100


def basic_encoder(column: Column, task: Task, context: Context) -> ColumnEncoder | str:
    """Or why it is no feature."""
    rows, decimal = task.train.positions.numpy(), task.train.x.decimal_mark(column)
    cells = column.read(decimal, "plain").at(rows)
    known, words = cells.numbers[~np.isnan(cells.numbers)], np.count_nonzero(cells.words)
    distinct, is_whole = np.unique(known), not (known % 1).any()
    if words > len(known) or (len(distinct) <= 10 and words > len(known) / 20):
        counts = Counter(sorted(filter(None, cells.names())))
        commonest = [value for value, _ in counts.most_common(MOST_CATEGORIES)]
        is_date = sum(bool(DATE.fullmatch(value)) for value in commonest[:20]) > len(commonest[:20]) / 2
        if is_date or len(counts) > max(10, counts.total() / 2) or [*counts.values()] == [len(rows)]:
            return "has dates, free text or one value"
        return CategoryEncoder(name=column.header, decimal=decimal, categories=sorted(commonest))
    is_id = len(known) == len(rows) >= 20 and np.ptp(known - rows) == 0
    is_id |= bool(OF_AN_ID.fullmatch(column.header)) and len(distinct) > len(known) / 2
    if len(distinct) < 2 or (is_id and is_whole and not context.request.feature_columns):
        return "has one value, or is an id"
    filled = np.nan_to_num(cells.numbers, nan=(fill := float(np.median(known))))
    levels = distinct if is_whole and 2 < len(distinct) <= min(32, len(known) / 20) else distinct[:0]
    return NumberEncoder(
        name=column.header,
        decimal=decimal,
        notation="plain",
        fill=fill,
        mean=float(filled.mean()),
        scale=float(filled.std()),
        categories=[f"{level:.15g}" for level in levels],
    )
