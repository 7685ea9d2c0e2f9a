"""Inputs for a model that is already trained. They need no label, and may come from a file or from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fastdg._shared._errors import InputError
from fastdg.data.dataset import is_sparse
from fastdg.data.images import ImageFiles
from fastdg.reading.arrays import holds_arrays
from fastdg.reading.cells import Column
from fastdg.reading.column_files import holds_columns
from fastdg.reading.folders import images_under
from fastdg.reading.labelled import image_paths
from fastdg.reading.lists import lines_of
from fastdg.reading.npy import load_arrays
from fastdg.reading.packed import image_shards, open_packed
from fastdg.reading.roles import ROLES
from fastdg.reading.sharded_table import open_shards
from fastdg.reading.table import Table, key_of
from fastdg.reading.table_files import SUFFIXES, from_frame, is_frame, is_table, open_table
from fastdg.reading.task import Request, skipped_notes
from fastdg.reading.textfiles import existing, find_root


class NewInputs(NamedTuple):
    x: Any
    names: Sequence[object]  # each sample's path, or else its row
    table: Table | None = None  # all of its columns, if the samples came from one


def read_columns(inputs: Any, headers: list[str], request: Request, notes: list[str]) -> NewInputs:
    """A table with these columns. One column alone may come as strings, or under another header."""
    instead = request.text_column or request.smiles_column
    if instead and len(headers) > 1 and key_of(instead) not in map(key_of, headers):
        raise InputError("this model takes several columns, and finds each by the header that it had in training")
    wanted = [instead] if instead and len(headers) == 1 else ROLES["text"] if headers == ["text"] else headers
    if not isinstance(table := _opened(inputs, wanted, request, notes), Table):
        if len(headers) > 1 or isinstance(table, Path) or not all(isinstance(cell, str | None) for cell in table):
            strings = ", or strings in a list, an .npz or an .npy" if len(headers) == 1 else ""
            raise InputError(f"this model takes a table ({', '.join(SUFFIXES)}) or a DataFrame{strings}")
        table = Table.of_texts("the inputs", wanted[0], table)
    if len(headers) == 1:
        column = table.find(*wanted) or table.require(wanted[0], ", and the model needs it")
        return NewInputs(
            replace(table, columns=[Column(headers[0], column.cells, column.typed)]), range(len(table)), table
        )
    for header in headers:
        table.require(header, ", and the model needs it")
    return NewInputs(table, range(len(table)), table)


def read_images_or_arrays(inputs: Any, request: Request, notes: list[str]) -> NewInputs:
    if isinstance(inputs, str | os.PathLike) and (shards := image_shards(path := Path(inputs).expanduser(), request)):
        notes += (packed := open_packed(path, shards, request)).notes
        return NewInputs(ImageFiles(packed.images), packed[packed.header].cells.tolist(), packed)
    wanted = [request.path_column] if request.path_column else ROLES["path"]
    found = _opened(inputs, wanted, request, notes)
    if isinstance(found, Table):
        if is_frame(inputs) and all(column.is_numeric for column in found.columns):
            return NewInputs(inputs.to_numpy(), range(len(found)), found)
        table = found.without_empty_rows()
        header = (table.find(*wanted) or table.require(wanted[0], "; name it with --path-column")).header
        paths = image_paths(table, header, Path(table.name if is_frame(inputs) else inputs).expanduser(), request)
        return NewInputs(ImageFiles(paths), paths, table)
    if isinstance(found, Path):
        found = _paths_in(found, request, notes)
    if is_sparse(found) or (len(found) and not isinstance(found[0], str | os.PathLike | Image.Image)):
        array = found if is_sparse(found) else np.asarray(found)
        return NewInputs(array, range(array.shape[0]))
    names = [row if isinstance(image, Image.Image) else os.fspath(image) for row, image in enumerate(found)]
    return NewInputs(ImageFiles(found), names)


def _opened(inputs: Any, wanted: Sequence[str], request: Request, notes: list[str]) -> Any:
    """A Table, an array, a list, or the path of something else."""
    if isinstance(inputs, str | os.PathLike):
        if not holds_arrays(path := Path(inputs).expanduser()) and holds_columns(path):
            notes += (table := open_shards(path, request)).notes
            return table
        if not os.path.exists(path):
            raise FileNotFoundError(f"{inputs} does not exist")
        if holds_arrays(path) or path.suffix.lower() == ".npy":
            return load_arrays(path, ("x",))["x"]
        if not is_table(path):
            return path
        notes += (table := open_table(path, wanted, request)).notes
        return table
    if isinstance(inputs, Image.Image):
        return [inputs]
    if is_frame(inputs) or isinstance(inputs, Mapping) or (isinstance(inputs, list) and dict in map(type, inputs[:1])):
        return from_frame(inputs, "the DataFrame")
    if hasattr(inputs, "iloc"):
        return inputs.astype(object).where(inputs.notna(), None).tolist()
    return inputs if hasattr(inputs, "shape") else list(inputs)


def _paths_in(path: Path, request: Request, notes: list[str]) -> list[str]:
    if path.is_dir():
        skipped = dict[str, list[str]]()
        paths = [file for _, file in images_under(path, skipped)]
        notes += skipped_notes(skipped)
        return paths
    if path.suffix.lower() != ".txt":
        return [str(path)]
    lines = lines_of(path, notes, request.encoding)
    root = find_root(path, [line.name for line in lines], request) if lines else ""
    return [existing(root, line.name, line.where) for line in lines]
