"""Columns that name a row, a patient or the like. A model would learn them by heart, so they are no features."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastdg.data.copies import MOST_COLUMNS, near_copies, on_one_scale
from fastdg.data.dataset import DomainDataset
from fastdg.reading.cells import DATE, UNSPACED, Cells, Column
from fastdg.reading.table import Table
from fastdg.reading.task import Request

COUNTER = re.compile(r"(.*[\W_])?(?i:idx|index)|(?i:unnamed.*)")
ID = re.compile(r"(.*[\W_])?(?i:id|uuid|guid)|.*[a-z](Id|ID)|(?i:id[\W_].*)")
PERSON = re.compile(
    r"(?i)(patient|subject|participant|person|individual|user|customer|client|speaker|student|donor|animal|mouse"
    r"|household|family|case|mrn)[\W_]?(id|no|nr|num|number|code|name)?\.?"
)
UNSPACED_SENTENCE = re.compile(rf"(?:[{UNSPACED}]\W?){{16}}")  # as in Chinese; a name is shorter
FEW_PEOPLE, FEW_THINGS = 8, 20  # Fewer values than these are categories, as in student: yes or no.
YEARS = 1700, 2200
EXPLAINED, BEYOND_CHANCE = 0.1, 16  # a share of the labels' variance; that share, times the number of values
FEW_CLASSES, MOST_ROWS = 32, 20_000
ALIKE, UNRELATED = 0.7, 0.3  # correlations between rows


def ids_of(
    table: Table, label: str, features: list[str], roles: dict[str, str], train: DomainDataset, request: Request
) -> tuple[dict[str, bool], list[torch.Tensor]]:
    """The ids, with whether each repeats, and keys that no split may part. A column named as a feature is no id."""
    named = {table[name].header for name in [*(request.feature_columns or ()), *(request.categorical_columns or ())]}
    if request.tables == "basic" and "text" not in roles:
        return {}, []
    columns = [table[header] for header in features if header not in roles.values() and table[header].cells.ndim == 1]
    evidence, by_header = None, request.find_ids == "header"

    def cells(column: Column) -> Cells:
        return column.read(".", "plain") if by_header else column.read(request.decimal or table.decimal_mark(column))

    if not by_header and columns and table[label].cells.ndim == 1:
        is_settled = "id" in roles or "object" in roles  # The user has named what belongs together.
        numbers = () if is_settled else ((one.header, cells(one).numbers) for one in columns)
        evidence = Evidence(numbers, cells(table[label]).numbers, table[label].codes, train, table.notes)
    about = train.positions.numpy(), None if "split" in roles else train.domains.numpy(), evidence
    found = [one for one in columns if one.header not in named and _is_id(one, cells(one), *about)]
    ids = {one.header: bool(one.codes.max() + 1 < (one.codes >= 0).sum()) for one in found}
    for header, repeats in ids.items():
        kept = ", and the rows of each stay on one side of every split" if repeats else ""
        table.notes.append(f"the column {header!r} looks like an id; it is left out{kept}")
    ids = {roles["id"]: True} | ids if "id" in roles else ids
    keys = [torch.from_numpy(table[header].codes) for header in ids if ids[header]]
    return ids, keys if evidence is None or evidence.copies is None else [*keys, evidence.copies]


def _is_id(column: Column, cells: Cells, rows: NDArray[np.int64], domains: Any, evidence: "Evidence | None") -> bool:
    """By its header and the training `rows`. With their `domains`, also if no value could recur in a new domain."""
    if not len(rows) or (cells.numbers[rows[:4]] % 1 > 0).any() or ((cells := cells.at(rows)).numbers % 1 > 0).any():
        return False
    named = [pattern for pattern in (PERSON, ID, COUNTER) if pattern.fullmatch(column.header)]
    if len(rows) >= FEW_THINGS and (np.diff(cells.numbers) == np.diff(rows)).all():
        return bool(named) or evidence is None or not evidence.is_a_measure(cells.numbers)
    codes = column.codes[rows]
    distinct = int(np.count_nonzero(np.bincount(codes[codes >= 0])))
    if named:
        least = {PERSON: FEW_PEOPLE, ID: FEW_THINGS, COUNTER: len(rows)}[named[0]]
        return distinct >= min(least, max(3, (codes >= 0).sum() // 2 + 1)) and distinct > 2
    if distinct < FEW_THINGS or any(DATE.fullmatch(text) or text.count(" ") > 2 for text in cells.words[:20]):
        return False
    if evidence is not None and any(map(UNSPACED_SENTENCE.search, cells.words[:20])):
        return False
    if domains is not None and cells.words.all() and not any(" " in text for text in cells.words[:20]):
        nested, count = len(np.unique(codes * (domains.max() + 1) + domains)) == distinct, len(np.unique(domains))
        if nested and count > 1 and distinct >= 2 * count:
            return True
    return evidence is not None and evidence.names_alike_rows(column.header, codes, cells.numbers)


def prose_in(table: Table, rows: torch.Tensor) -> list[str]:
    """Its longest column of free text, if it has one. In these rows, that is mostly letters and mostly distinct."""
    sample, lengths = rows[:: 1 + len(rows) // 200].numpy(), {}
    for column in (column for column in table.columns if not column.is_numeric):
        some = {text[:200] for text in column.cells[sample] if not text.startswith("[")}  # not lists
        text = "".join(some)
        has_words = text.count(" ") >= 3 * len(some) or not text.isascii()
        if len(some) > len(sample) / 2 and has_words and sum(map(str.isalpha, text)) > len(text) / 2:
            lengths[column] = len(text)
    return max(lengths, key=lengths.__getitem__).texts() if lengths else []


class Evidence:
    """What tells an id from a measurement or a category, whatever its name. The methods take a column's training rows.

    `features` are the numbers, by header, in which rows may be alike. `numbers` and `codes` are the first label's.
    """

    def __init__(
        self,
        features: Iterable[tuple[str, NDArray[np.float64]]],
        numbers: NDArray[np.float64],
        codes: NDArray[np.int64],
        train: DomainDataset,
        notes: list[str],
    ) -> None:
        rows, self.domains = train.positions.numpy(), train.domains.numpy()
        numbers, codes = numbers[rows], np.unique(codes[rows], return_inverse=True)[1]
        is_numeric = codes.max() >= FEW_CLASSES and np.isfinite(numbers).mean() > 0.5
        self.labels: NDArray[Any] = numbers if is_numeric else codes  # floats for a regression
        each = ((header, scaled) for header, column in features for scaled in on_one_scale([column], rows))
        scaled = dict(islice(each, MOST_COLUMNS))
        kinds = train.domains if is_numeric else train.domains * len(rows) + torch.from_numpy(codes)
        self.copies = near_copies([*scaled.values()], train.positions, kinds, notes)
        self.own_copies = None if self.copies is None else self.copies.numpy()[rows]
        self.scaled = {header: column[rows] for header, column in scaled.items()}

    def names_alike_rows(self, header: str, codes: NDArray[np.int64], numbers: NDArray[np.float64]) -> bool:
        """Whether it has one value for each group of near-copies, or else for each of many groups of alike rows."""
        known = np.flatnonzero(codes >= 0)
        if (distinct := np.count_nonzero(np.bincount(codes[known]))) > 0.9 * len(known):
            return False
        if (copies := self.own_copies) is not None:
            pairs = len(np.unique(copies[known] * (codes.max() + 1) + codes[known]))
            found = pairs <= 1.05 * distinct and pairs <= 1.25 * len(np.unique(copies[known]))
        else:  # A few large groups are categories.
            others = [column for name, column in self.scaled.items() if name != header]
            found = distinct**2 >= len(known) / 2 and _tells_rows_apart(codes, numbers, others)
        return bool(found) and not self.is_a_measure(numbers)

    def is_a_measure(self, numbers: NDArray[np.float64]) -> bool:
        """Whether these are years, or the labels follow them within the domains, and not because the file is sorted."""
        values, firsts = np.unique(numbers, return_index=True)
        firsts = firsts[np.isfinite(values) & np.isfinite(self.labels[firsts])]
        if len(firsts) < 3:
            return False
        values, labels = numbers[firsts], self.labels[firsts]
        domains = np.unique(self.domains[firsts], return_inverse=True)[1]
        if YEARS[0] <= values[0] and values[-1] <= YEARS[1]:
            return True
        if (np.bincount(domains) == 1).mean() > 0.5:
            domains = np.zeros_like(domains)
        order = domains.argsort(kind="stable")
        steps = np.diff(labels[order])[np.diff(domains[order]) == 0]
        if labels.dtype.kind == "f":  # Sorted values rise by fits and starts, and a law does so evenly.
            is_monotone = steps.min() >= 0 or steps.max() <= 0
            is_sorted = is_monotone and np.abs(np.diff(steps)).sum() > np.abs(steps).sum() / 2
            targets = labels[:, None]
        else:
            is_sorted = np.count_nonzero(steps) < len(np.unique(labels)) * (domains.max() + 1)
            targets = (labels[:, None] == np.unique(labels)[:FEW_CLASSES]).astype(float)
        if is_sorted and np.median(np.diff(values)) == np.diff(values).min():
            return False
        curves = np.vander(np.linspace(-1, 1, len(values)), 4)[:, :3]
        curves, targets = (_centred(some, domains) for some in (curves, targets))
        explained = np.square(curves @ np.linalg.lstsq(curves, targets, rcond=None)[0]).sum()
        return bool(explained > np.square(targets).sum() * max(EXPLAINED, min(0.8, BEYOND_CHANCE / len(values))) > 0)


def _tells_rows_apart(codes: NDArray[np.int64], numbers: NDArray[np.float64], others: list[NDArray[Any]]) -> bool:
    """Whether rows with one value are alike in most of the `others`, while rows with the next number are not."""
    known = np.random.default_rng(0).permutation(np.flatnonzero(codes >= 0))[:MOST_ROWS]
    order = known[np.lexsort((codes[known], numbers[known]))]
    if len(others) < 2 or not (same := np.diff(codes[order]) == 0).any():
        return False
    values = np.stack([column[order] for column in others], 1)
    unlike = np.square(np.diff(values, axis=0)) / (2 * values.var(0) + 1e-12)
    is_alike = 1 - unlike[same].mean(0) >= ALIKE
    if np.isfinite(numbers).any():
        is_alike &= 1 - unlike[~same].mean(0) < UNRELATED
    return bool(is_alike.sum() >= max(2, len(others) / 2))


def _centred(values: NDArray[Any], domains: NDArray[np.int64]) -> NDArray[np.float64]:
    means = np.stack([np.bincount(domains, column) for column in values.T], 1) / np.bincount(domains)[:, None]
    return np.asarray(values - means[domains])
