"""What tells an id from a measurement or a category, whatever its name."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastdg.data.copies import MOST_COLUMNS, near_copies, on_one_scale
from fastdg.data.dataset import DomainDataset

YEARS = 1700, 2200
EXPLAINED, BEYOND_CHANCE = 0.1, 16  # a share of the labels' variance; that share, times the number of values
FEW_CLASSES, MOST_ROWS = 32, 20_000
ALIKE, UNRELATED = 0.7, 0.3  # correlations between rows


class Evidence:
    """Of a table's training rows alone. The methods take one column's values in those rows.

    `columns` are its features as numbers, by header. `label` has the first label's numbers and its codes.
    `is_settled` says that the user has named what belongs together, so that no more groups are sought.
    """

    def __init__(
        self,
        columns: Iterable[tuple[str, NDArray[np.float64]]],
        label: tuple[NDArray[np.float64], NDArray[np.int64]],
        train: DomainDataset,
        notes: list[str],
        is_settled: bool,
    ) -> None:
        rows, self.domains = train.positions.numpy(), train.domains.numpy()
        numbers, codes = label[0][rows], np.unique(label[1][rows], return_inverse=True)[1]
        is_numeric = codes.max() >= FEW_CLASSES and np.isfinite(numbers).mean() > 0.5
        self.labels: NDArray[Any] = numbers if is_numeric else codes
        each = ((header, scaled) for header, column in columns for scaled in on_one_scale([column], rows))
        scaled = {} if is_settled else dict(islice(each, MOST_COLUMNS))
        kinds = train.domains if is_numeric else train.domains * len(rows) + torch.from_numpy(codes)
        self.copies = near_copies([*scaled.values()], train.positions, kinds, notes)
        self.own_copies = None if self.copies is None else self.copies.numpy()[rows]
        self.scaled = {header: column[rows] for header, column in scaled.items()}

    def measures_something(self, numbers: NDArray[np.float64]) -> bool:
        return _is_a_measure(numbers, self.labels, self.domains)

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
        return bool(found) and not self.measures_something(numbers)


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


def _is_a_measure(numbers: NDArray[np.float64], labels: NDArray[Any], domains: NDArray[np.int64]) -> bool:
    """Whether these are years, or the labels follow them within the domains, and not because the file is sorted.

    `labels` are floats for a regression, and else the classes' codes.
    """
    values, firsts = np.unique(numbers, return_index=True)
    firsts = firsts[np.isfinite(values) & np.isfinite(labels[firsts])]
    if len(firsts) < 3:
        return False
    values, labels, domains = numbers[firsts], labels[firsts], np.unique(domains[firsts], return_inverse=True)[1]
    if YEARS[0] <= values[0] and values[-1] <= YEARS[1]:
        return True
    if (np.bincount(domains) == 1).mean() > 0.5:
        domains = np.zeros_like(domains)
    order = domains.argsort(kind="stable")
    steps = np.diff(labels[order])[np.diff(domains[order]) == 0]
    if labels.dtype.kind == "f":  # Sorted values rise by fits and starts, and a law does so evenly.
        is_sorted = (steps.min() >= 0 or steps.max() <= 0) and np.abs(np.diff(steps)).sum() > np.abs(steps).sum() / 2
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


def _centred(values: NDArray[Any], domains: NDArray[np.int64]) -> NDArray[np.float64]:
    means = np.stack([np.bincount(domains, column) for column in values.T], 1) / np.bincount(domains)[:, None]
    return np.asarray(values - means[domains])
