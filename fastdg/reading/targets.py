"""A table's labels, and the objective that they call for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg._shared._errors import InputError
from fastdg.data.labels import MOST_CLASSES, likely_objective
from fastdg.objectives import CLASSIFICATION, OBJECTIVES, REGRESSION, Objective
from fastdg.reading.cells import FLAGS, Cells, Column, in_both_precisions, marks_for_gaps, number_in
from fastdg.reading.names import MISSING, as_classes, joined, rival_spellings
from fastdg.reading.table import Table
from fastdg.reading.task import Request

FEW_CLASSES = 10  # So few whole numbers are classes, whatever else they look like.
MOST_WITNESSES = 64  # columns that are asked whether the labels have an order


def filled(table: Table, header: str, role: str) -> list[str]:
    """A column in which every row must have a value."""
    texts = table[header].texts()
    if lost := {text for text in set(texts) if not text or MISSING.fullmatch(text)}:
        row = next(row for row, text in enumerate(texts) if text in lost)
        lack = f"has {texts[row]} for its {role}, which marks a missing value" if texts[row] else f"has no {role}"
        raise InputError(f"{table.where(row)} {lack}")
    return texts


def targets_of(
    table: Table, headers: list[str], features: list[str], domains: Any, training: NDArray[np.bool_], request: Request
) -> tuple[Objective, Any]:
    """The objective and the labels. A regression's gaps are NaN. `training` marks the rows that may decide."""
    cells = [_cells(table, table[header], training, request) for header in headers]
    if request.objective:
        objective = OBJECTIVES[request.objective]
    elif not (objective := _objective(cells, [table[one] for one in features], training, request)).has_classes:
        table.notes.append(f"the labels are read as {objective}; --objective chooses another")
    if objective.has_classes:
        if len(headers) > 1:
            raise InputError("classification takes one --label-column; several are for multilabel or regression")
        return objective, _classes(table, headers[0], cells[0], domains, request)
    if request.class_map:
        raise InputError(f"--class-map does not apply to {objective}")
    columns, regression = [], objective.has_units
    for header, own in zip(headers, cells, strict=True):
        if not request.mix_currencies:
            table.currency_of(table[header])
        columns.append(values := own.numbers if regression else own.with_flags())
        wrong = np.where(np.isnan(values), own.words != "", not regression and (values != 0) & (values != 1))
        if wrong.any():
            row, wanted = int(wrong.argmax()), "a number" if regression else "0, 1 or empty"
            raise InputError(
                f"{table.where(row)} has {table[header].texts()[row][:40]!r} for {header!r}, which must be {wanted}; "
                "--missing-values leaves such labels out, and --objective says what they are"
            )
    return objective, columns[0] if len(columns) == 1 else np.stack(columns, 1)


def _cells(table: Table, column: Column, training: NDArray[np.bool_], request: Request) -> Cells:
    if column.cells.ndim > 1:
        raise InputError(f"the label {column.header!r} of {table.name} holds lists; give each output a column")
    cells = column.read(request.decimal or table.decimal_mark(column))
    known = np.sort(cells.numbers[training & ~np.isnan(cells.numbers)])
    marks = in_both_precisions(number_in(gap, ".") for gap in request.gaps or ())
    if request.gaps is None and request.tables != "basic":  # A class may well be numbered 99.
        marks = [mark for mark in marks_for_gaps(known) if not 0 <= mark <= 999 or len(np.unique(known)) > FEW_CLASSES]
    if (marked := np.isin(cells.numbers, marks)).any():
        table.notes.append(note_on_marks(column.header, cells.numbers[marked]))
    return cells._replace(numbers=np.where(marked, np.nan, cells.numbers))


def note_on_marks(header: str, found: NDArray[np.float64]) -> str:
    marks = " and ".join(f"{mark:.{7 if mark % 1 else 15}g}" for mark in np.unique(found))
    return f"the column {header!r} has {marks} in {len(found)} row(s), taken as gaps; --missing-values overrides that"


def _objective(cells: list[Cells], features: list[Column], training: NDArray[np.bool_], request: Request) -> Objective:
    numbers, words = cells[0].numbers[training], cells[0].words[training] != ""
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if len(cells) == 1 and not features:  # The inputs are images.
        return CLASSIFICATION
    if len(cells) == 1 and words.mean() > 0.05:
        is_measured = len(values) > MOST_CLASSES or (len(values) > FEW_CLASSES and (values % 1).any())
        if not is_measured or words.mean() > 0.5 or request.tables == "basic":
            return CLASSIFICATION
    objective = likely_objective(np.stack([own.with_flags() for own in cells], 1), counts_too=True)
    if not objective.has_classes or len(values) <= FEW_CLASSES or request.tables == "basic" or request.class_map:
        return objective
    has_a_tail = counts.max() >= 10 * counts.min() and counts.min() < 3 and counts.argmax() > 0
    return REGRESSION if has_a_tail or _have_an_order(numbers, features, training) else objective


def _have_an_order(labels: NDArray[np.float64], features: list[Column], training: NDArray[np.bool_]) -> bool:
    """Whether some feature rises or falls steadily with the labels, as it would with a count and not with classes."""
    from scipy.stats import spearmanr

    for column in (column for column in features[:MOST_WITNESSES] if column.cells.ndim == 1):
        numbers = column.read(".").numbers[training]
        known = ~np.isnan(numbers + labels)
        values, places, counts = np.unique(labels[known], return_inverse=True, return_counts=True)
        is_row_number = (np.diff(numbers[known]) > 0).all()  # which follows the classes in a sorted file
        if len(values) > FEW_CLASSES and np.ptp(numbers[known]) and not is_row_number:
            means = np.bincount(places, numbers[known]) / counts
            if np.ptp(means) and spearmanr(values, means).pvalue < 1e-4:
                return True
    return False


def _classes(table: Table, header: str, cells: Cells, domains: Any, request: Request) -> Any:
    names = filled(table, header, "label")
    if len(marked := np.flatnonzero(np.isnan(cells.numbers) & ~np.isnan(table[header].read(".").numbers))):
        raise InputError(
            f"{table.where(int(marked[0]))} has {names[marked[0]]} for its label, which marks a missing value; "
            "--missing-values '' makes it a class"
        )
    apart = set()
    for first, second, *more in () if request.tables == "basic" else rival_spellings(names, domains):
        if first.casefold() in FLAGS:
            continue
        if len(first) > 2 and not {first, second} & request.renames.keys():
            raise InputError(
                f"{table.name} has many rows of both {first!r} and {second!r}; join them with --class-map "
                f"{second}={first}, or keep them apart with --class-map {second}=ANOTHER_NAME"
            )
        apart |= {first, second, *more}
    return as_classes(joined("class", names, table.notes, request.renames, apart))
