"""A table as a task."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from fastdg._shared._errors import InputError, blamed_on
from fastdg.data.dataset import DomainDataset
from fastdg.data.images import ImageFiles
from fastdg.data.sampling import joined_units
from fastdg.reading import molecules
from fastdg.reading.cells import Column
from fastdg.reading.ids import ids_of
from fastdg.reading.names import MISSING, ONE_DOMAIN, as_numbers, joined, whole_number
from fastdg.reading.packed import PackedTable
from fastdg.reading.roles import ROLES, roles_of
from fastdg.reading.table import Table
from fastdg.reading.table_files import FrameSource, open_table
from fastdg.reading.targets import filled, targets_of
from fastdg.reading.task import Request, Task, divide, split_code
from fastdg.reading.textfiles import existing, find_root, portable

KINDS = {"text": "text", "smiles": "molecule"}  # of the inputs, where that column is the only feature


def read_table_file(request: Request) -> Task:
    """Or a DataFrame."""
    if isinstance(request.source, FrameSource):
        return read_table(request.source.table, request)
    wanted = [name for role, usual in ROLES.items() for name in request.named_columns.get(role, usual)]
    spelled = None if request.decimal or request.gaps else wanted + (request.categorical_columns or [])
    return read_table(open_table(request.path, wanted + (request.feature_columns or []), request, spelled), request)


def read_table(table: Table, request: Request) -> Task:
    if isinstance(table, PackedTable):
        request = replace(request, path_column=table.header)
    every_line, table = table.lines, table.without_empty_rows()
    labels, roles, features = roles_of(table, request)
    if not len(table):
        raise InputError(f"{request.source} has a header and no rows")
    if any(request.gaps or ()):
        used = replace(table, columns=[table[header] for header in (*labels, *features)])
        cleared = used.without(request.gaps or (), request.decimal)
        table = replace(table, columns=[cleared.find(one.header) or one for one in table.columns])
    skipped = dict[str, list[str]]()
    if "path" in roles and not isinstance(table, PackedTable):
        table, skipped["listed before"] = _without_repeats(table, roles["path"], [*labels, *roles.values()])

    domains, splits = _domains(table, roles), _splits(table, roles["split"]) if "split" in roles else None
    training = _training(domains, splits, request)
    ids, repeated = ids_of(table, labels[0], features, roles, training, request)
    is_training = training.as_mask().numpy()
    del training  # It takes 24 bytes a row.
    features = [header for header in features if header not in ids]
    if request.tables == "basic" and ("smiles" in roles or request.text_column):
        features = features[:1]
    kind = "image" if "path" in roles else "table"
    for role in KINDS:
        if features == [roles.get(role)]:
            kind = KINDS[role]
    x: Any = replace(table, columns=[table[header] for header in features])
    if kind == "image":
        x = ImageFiles(image_paths(table, roles["path"], request.path, request))
        if unused := [h for h in table.headers if h not in (*labels, *roles.values(), *(request.ignore_columns or ()))]:
            table.notes.append(f"the images are the only inputs, so these columns are left out: {', '.join(unused)}")
    elif not features:
        raise InputError("; ".join(["no column can serve as a feature", *table.notes[-3:]]))

    objective, targets = targets_of(table, labels, features, domains, is_training, request)
    keep = np.ones(len(table), bool)
    if objective.has_units:
        keep, targets = ~np.isnan(targets).reshape(len(table), -1).any(1), np.nan_to_num(targets)
        skipped["no target"] = [table.where(row) for row in np.flatnonzero(~keep).tolist()]
    objects = _objects(table[roles["object"]]) if "object" in roles else None
    data = DomainDataset(x, targets, domains, objects, objective=objective.name)
    if len(table) < len(every_line):
        data.names = every_line.searchsorted(table.lines)
    if repeated and request.group_repeats:
        data.units, data.units_bind_inner_folds = joined_units(repeated), request.find_ids == "evidence"
    if not objective.has_classes:
        data.classes = [*labels]
    about = dict.fromkeys(table.headers, "not used") | dict.fromkeys(labels, f"a label, for {objective}")
    about |= dict.fromkeys(features, "left out") | {header: f"the {role}" for role, header in roles.items()}
    about |= {header: "an id" + ", whose rows stay together" * repeats for header, repeats in ids.items()}
    return divide(
        data.subset(torch.from_numpy(keep)),
        None if splits is None else splits[keep],
        request,
        kind=kind,
        notes=table.notes,
        skipped={why: some for why, some in skipped.items() if some},
        columns=about,
    )


def _training(domains: Any, splits: Any, request: Request) -> DomainDataset:
    """The rows that may decide what the columns and the labels are."""
    rows = DomainDataset(range(len(domains)), np.zeros(len(domains), bool), domains)
    return divide(rows, splits, request, kind="table").train


def image_paths(table: Table, header: str, path: Path, request: Request) -> Sequence[Any]:
    if isinstance(table, PackedTable):
        return table.images
    names = list(map(portable, filled(table, header, "path")))
    root = find_root(path, names[:20], request) if names else ""
    rows = tqdm(enumerate(names), table.name, len(names), leave=False, disable=None, delay=0.5)
    return [existing(root, name, table.where(row)) for row, name in rows]


def _without_repeats(table: Table, paths: str, headers: list[str]) -> tuple[Table, list[str]]:
    """Of an image. Also says where they were."""
    others = [table[header].texts() for header in headers if header != paths]
    first, repeats = dict[str, int](), []
    for row, name in enumerate(map(portable, filled(table, paths, "path"))):
        if (earlier := first.setdefault(name, row)) != row:
            if any(column[row] != column[earlier] for column in others):
                raise InputError(f"{table.where(row)} and {table.where(earlier)} say different things of {name}")
            repeats.append(table.where(row))
    return table.at(list(first.values())), repeats


def _domains(table: Table, roles: dict[str, str]) -> Any:
    if "domain" in roles:
        return as_numbers(joined("domain", filled(table, roles["domain"], "domain"), table.notes))
    scaffolds = molecules.scaffolds(table[roles["smiles"]].texts()) if "smiles" in roles else None
    reading = f"the {len(set(scaffolds)):,} scaffolds are the domains" if scaffolds else "the data is one domain"
    table.notes.append(f"there is no domain column, so {reading}; --domain-column names one")
    return scaffolds or [ONE_DOMAIN] * len(table)


def _objects(column: Column) -> list[str] | None:
    def spelled(name: str) -> str:
        if (number := whole_number(name)) is None:
            return "" if MISSING.fullmatch(name) else name
        return "" if number < 0 else name if name.isdigit() else str(number)

    names = list(map(spelled, column.texts()))
    return names if any(names) else None


def _splits(table: Table, header: str) -> np.ndarray:
    texts, codes = table[header].texts(), {}
    for text in dict.fromkeys(texts):
        with blamed_on(table.where(texts.index(text)), ValueError):
            codes[text] = split_code(text)
    return np.array([codes[text] for text in texts], np.int8)
