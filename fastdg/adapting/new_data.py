"""The new domain's data, with whatever labels it has."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset, unlabelled
from fastdg.data.images import ImageFiles
from fastdg.encoding.encoder import Context, Encoder
from fastdg.encoding.kinds import Encoded
from fastdg.reading.arrays import holds_arrays
from fastdg.reading.cells import FLAGS, Column, as_text, marks_for_gaps, word_in
from fastdg.reading.lists import lines_of
from fastdg.reading.names import folded, whole_number
from fastdg.reading.new_inputs import NewInputs
from fastdg.reading.npy import load_arrays
from fastdg.reading.table import Table

NO_CLASS = ("unlabelled", "unlabeled", "unknown", "unsorted")  # as a folder's name


class NewData(NamedTuple):
    samples: DomainDataset  # encoded
    later: NewInputs
    labelled: Tensor  # places among the samples
    labels: Tensor  # of those, as a data set has them

    def name_of(self, sample: int) -> object:
        return self.later.names[int(self.samples.positions[sample])]


def read_new(inputs: Any, given: Any, encoder: Encoder, task: Encoded, context: Context) -> NewData:
    """`given` are labels from Python, with None or NaN for each that is unknown."""
    later = encoder.read(inputs, context)
    samples = encoder.prepare(unlabelled(later.x), context) if len(later.names) else None
    if not samples:
        raise InputError("the new data is empty")
    table = _labels_in(inputs, later, task, context.request.encoding) if given is None else _as_table(given)
    if table is not None and len(table) != len(later.names):
        raise InputError(f"there are {len(table)} labels for {len(later.names)} samples")
    if table is None:
        labels = torch.full((len(later.names),), torch.nan)
    elif task.train.goal.has_classes:
        labels = _classes(table, task, later)
    else:
        labels = _numbers(table, task, context)
    labels = labels[samples.positions]
    is_known = ~labels.isnan().reshape(len(labels), -1)
    labelled = (is_known.any(1) if task.train.goal.has_flags else is_known.all(1)).nonzero()[:, 0]
    labels = labels[labelled].long() if task.train.goal.has_classes else labels[labelled]
    return NewData(encoder.embed(samples, context), later, labelled, labels)


def _as_table(values: Any) -> Table:
    columns = np.asarray(values, object).reshape(len(values), -1).T
    cells = [Column(f"output {place}", np.array([*map(as_text, one)], object)) for place, one in enumerate(columns)]
    return Table("the labels", cells, np.arange(1, len(values) + 1))


def _labels_in(inputs: Any, later: NewInputs, task: Encoded, encoding: str | None) -> Table | None:
    """In the columns that training had them in, in an `.npz`'s `y`, in a list, or as the names of images' folders."""
    if later.table is not None:
        headers = [header for header, role in task.raw.columns.items() if role.startswith("a label")] or ["label"]
        headers = list(map(str, task.train.classes)) if len(headers) > 1 else headers
        found = [later.table.find(header) for header in headers]
        if not any(found):
            return None
        blank = np.full(len(later.table), "", object)
        columns = [column or Column(header, blank) for header, column in zip(headers, found, strict=True)]
        return Table(later.table.name, columns, later.table.lines, later.table.delimiter)
    if not isinstance(inputs, str | os.PathLike):
        return None
    if holds_arrays(path := Path(inputs).expanduser()):
        names = {file.stem for file in path.iterdir()} if path.is_dir() else set(np.load(path).files)
        return _as_table(load_arrays(path, ("y",))["y"]) if "y" in names else None
    if path.suffix.lower() == ".txt" and all(isinstance(name, int) for name in task.train.classes):
        return _as_table([line.number for line in lines_of(path, [], encoding)])  # as training took its lists'
    if isinstance(later.x, ImageFiles) and task.train.goal.has_classes:
        parents = [Path(str(name)).parent for name in later.names]
        folders = ["" if one == path or folded(one.name) in NO_CLASS else one.name for one in parents]
        if {*map(_key, folders)} & _class_places(task).keys():
            return _as_table(folders)
    return None


def _key(name: object) -> object:
    return folded(str(name)) if (number := whole_number(str(name))) is None else number


def _class_places(task: Encoded) -> dict[object, int]:
    places = {_key(name): place for place, name in enumerate(task.train.classes)}
    renamed = {_key(old): places[_key(new)] for old, new in task.context.request.renames.items() if _key(new) in places}
    meanings = {FLAGS.get(folded(str(name))): place for place, name in enumerate(task.train.classes)}
    flags = (
        {} if None in meanings else {_key(word): meanings[value] for word, value in FLAGS.items() if value in meanings}
    )
    return flags | places | renamed


def _classes(table: Table, task: Encoded, later: NewInputs) -> Tensor:
    """A gap is an unknown label, as is -1 unless that is a class."""
    texts, places, exact = table.columns[0].texts(), _class_places(task), list(map(str, task.train.classes))
    found: dict[str, float] = {}
    for text in dict.fromkeys(texts):
        is_renamed = _key(text) in map(_key, task.context.request.renames)
        place = exact.index(text) if text in exact and not is_renamed else places.get(_key(text))
        if place is None and word_in(text) and whole_number(text) != -1:
            row = texts.index(text)
            where = table.where(row) if later.table is not None else f"the sample {later.names[row]}"
            raise InputError(
                f"{where} has the class {text!r}, which training lacked; the classes are {', '.join(exact[:30])}. "
                "Remove its label, or train again with it"
            )
        found[text] = torch.nan if place is None else place
    return torch.tensor([found[text] for text in texts], dtype=torch.float64)


def _numbers(table: Table, task: Encoded, context: Context) -> Tensor:
    if len(table.columns) != len(task.train.classes):
        raise InputError(
            f"the labels have {len(table.columns)} column(s), and the model {len(task.train.classes)} outputs"
        )
    columns, request = list[np.ndarray](), task.context.request
    for column in table.without(request.gaps or (), context.request.decimal).columns:
        cells = column.read(context.request.decimal or table.decimal_mark(column))
        values = cells.with_flags() if task.train.goal.has_flags else cells.numbers
        is_no_flag = task.train.goal.has_flags and (values != 0) & (values != 1)
        wrong = np.where(np.isnan(values), cells.words != "", is_no_flag)
        if wrong.any():
            row = int(wrong.argmax())
            raise InputError(
                f"{table.where(row)} has {column.texts()[row][:40]!r} for {column.header!r}, which is no label"
            )
        known = task.train.labels.reshape(len(task.train), -1)[:, len(columns)].numpy()
        marks = marks_for_gaps(np.sort(known)) if request.gaps is None and task.train.goal.has_units else []
        columns.append(np.where(np.isin(values, marks), np.nan, values))
    return torch.from_numpy(np.stack(columns, 1))
