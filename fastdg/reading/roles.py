"""Which column of a table is what."""

from typing import NamedTuple

import numpy as np

from fastdg._shared._errors import InputError
from fastdg.data.images import is_image
from fastdg.reading.cells import Column
from fastdg.reading.names import whole_number
from fastdg.reading.table import Table, key_of
from fastdg.reading.task import SPLITS, Request

# The headers that each column goes by.
ROLES = {
    "path": ("path", "file", "filename", "filepath", "img_filename", "image_path", "img_path", "image"),
    "label": ("label", "y", "class", "target"),
    "domain": ("domain", "env", "environment", "place"),
    "object": ("object",),
    "id": (),
    "split": ("split",),
    "text": ("text", "sentence"),
    "smiles": ("smiles",),
}


class Roles(NamedTuple):
    labels: list[str]
    others: dict[str, str]  # each role's header
    features: list[str]  # the text and the SMILES among them; none beside images


def roles_of(table: Table, request: Request) -> Roles:
    """A role that no flag names goes to a column with its usual header, if the values fit it."""
    named = {
        role: [table.require(name, f"; check --{role}-column").header for name in names]
        for role, names in request.named_columns.items()
    }
    features, ignored, categories = (
        [table[name].header for name in some or ()]
        for some in (request.feature_columns, request.ignore_columns, request.categorical_columns)
    )
    no_features = [*ignored, *(h for role, some in named.items() for h in some if role not in ("text", "smiles"))]
    for header in [*features, *categories, *named.get("label", [])]:
        if no_features.count(header) + features.count(header) + (header in categories and header not in features) > 1:
            raise InputError(f"the column {header!r} is named twice")
    if "path" in named and (features or named.keys() & {"text", "smiles"}):
        raise InputError("--path-column makes images the inputs, so no other column can be one")
    given = {key_of(header) for some in (features, ignored, categories, *named.values()) for header in some}

    def usual(role: str) -> list[Column]:
        return [column for name in ROLES[role] if key_of(name) not in given and (column := table.find(name))]

    roles = {role: headers[0] for role, headers in named.items()}
    if not features and not roles.keys() & {"path", "text", "smiles"}:
        spare = [header for header in table.headers if key_of(header) not in given]
        of_roles = {column.header for role in ("label", "domain", "object", "split") for column in usual(role)}
        for column in usual("path")[:1]:
            if set(spare) - of_roles == {column.header} or any(map(is_image, column.texts()[:20])):
                roles["path"] = column.header
    has_features = "path" not in roles and request.tables != "basic"
    if "label" not in roles:
        roles["label"] = _label(table, usual("label"), has_features)
    for role in ("domain", "object", "split", *(() if "path" in roles or features else ("smiles", "text"))):
        fitting = [column.header for column in usual(role) if not has_features or _fits(role, column)]
        if role not in roles and fitting:
            roles[role] = fitting[0]
    if guessed := [f"{header!r} is the {role}" for role, header in roles.items() if role not in named]:
        table.notes.append(f"of the columns, {', '.join(guessed)}")
    labels, inputs = named.get("label", [roles["label"]]), [roles[role] for role in ("smiles", "text") if role in roles]
    taken = {*no_features, *roles.values()}
    features = [*dict.fromkeys([*inputs, *(features or (header for header in table.headers if header not in taken))])]
    return Roles(
        labels, {role: header for role, header in roles.items() if role != "label"}, features * ("path" not in roles)
    )


def _label(table: Table, found: list[Column], has_features: bool) -> str:
    """Beside a `label`, a `y` is a coordinate."""
    if not found:
        table.require("label", "; name it with --label-column")
    if has_features and len(found) > 1 and [key_of(column.header) for column in found] != ["label", "y"]:
        first, second = (column.header for column in found[:2])
        raise InputError(f"{table.name} has both {first!r} and {second!r}; name the label with --label-column")
    return found[0].header


def _fits(role: str, column: Column) -> bool:
    if role == key_of(column.header) == "domain":
        return True
    values = {text.casefold() for text in column.texts()} - {""}
    numbers = column.read(".").numbers if column.cells.ndim == 1 else np.array([0.5])
    has_fractions = bool((numbers % 1 > 0).any())
    if role == "split":  # Of 0 and 1 alone, it is more likely a flag.
        codes = set(map(whole_number, values))
        return bool(values & SPLITS.keys()) or (codes <= {0, 1, 2} and 2 in codes and 0 in codes)
    if role == "object":
        return not has_fractions and len(values) > max(2, len(numbers) ** 0.5 / 2)
    if role == "domain":
        return not has_fractions and len(values) <= max(len(numbers) / 2, 2)
    return not column.is_numeric and bool(np.isnan(numbers).mean() > 0.5)
