"""Choosing the reader for a name or a path."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from fastdg._shared._errors import InputError, as_input_errors
from fastdg.data.copies import near_copies_of_texts, near_copies_of_vectors
from fastdg.data.dataset import choose_domains
from fastdg.objectives import OBJECTIVES
from fastdg.reading.arrays import holds_arrays, read_arrays
from fastdg.reading.colored import read_colored_mnist, read_irm_colored_mnist, read_mnistcolor10
from fastdg.reading.column_files import holds_columns
from fastdg.reading.folders import read_image_folder, read_mini_vlcs
from fastdg.reading.ids import prose_in
from fastdg.reading.labelled import read_table, read_table_file
from fastdg.reading.lists import list_files, read_lists
from fastdg.reading.packed import image_shards, open_packed
from fastdg.reading.rotated import read_rotated_digits, read_rotated_mnist
from fastdg.reading.sharded_table import open_shards
from fastdg.reading.table_files import SUFFIXES, FrameSource, is_table
from fastdg.reading.task import Request, Task
from fastdg.reading.wilds import read_wilds

Reader = Callable[[Request], Task]

SMALL_IMAGES: dict[str, Reader] = {
    "rotated-digits": read_rotated_digits,
    "rotated-mnist": partial(read_rotated_mnist, "mnist"),
    "rotated-fashion-mnist": partial(read_rotated_mnist, "fashion-mnist"),
    "colored-mnist": read_colored_mnist,
    "irm-colored-mnist": read_irm_colored_mnist,
    "mnistcolor10": read_mnistcolor10,
}
BUILT_IN: dict[str, Reader] = {**SMALL_IMAGES, "mini_vlcs": read_mini_vlcs}
OF_CELLS = ("decimal", "day_first", "missing_values", "text_encoder")
OF_TABLES = ("class_map", "objective", *OF_CELLS, *(name for name in vars(Request()) if "_column" in name))
PARTICULAR = ("digits", "folder_levels", *OF_TABLES)  # Each is refused by a reader that does not list it.


def read(request: Request) -> Task:
    reader, takes = _reader_for(request)
    if request.objective and OBJECTIVES[request.objective].has_classes:  # Every reader gives classes.
        takes = (*takes, "objective")
    for name in PARTICULAR:
        if getattr(request, name) not in (None, []) and name not in takes:
            raise InputError(f"--{name.replace('_', '-')} does not apply to {request.source}")
    held_out = request.val_domains or []  # A reader is asked for these as training domains.
    asked = replace(
        request, val_domains=None, train_domains=request.train_domains and [*request.train_domains, *held_out]
    )
    with as_input_errors(f"cannot read {request.source}: "):
        task = reader(asked)
    if request.image_size and task.kind != "image" and request.source not in SMALL_IMAGES:
        raise InputError(f"--image-size does not apply to {request.source}, which names no image files")
    if request.find_ids == "evidence" and (keys := _near_copies(task, request)) is not None:
        for part in task.parts().values():
            part.units = keys[part.positions]
    return _with_validation_domains(task, held_out) if held_out else task


def _reader_for(request: Request) -> tuple[Reader, tuple[str, ...]]:
    source, path = request.source, request.path
    if source in BUILT_IN:
        takes = ("digits",) if source.startswith("rotated") else ()
        return BUILT_IN[source], takes if source in SMALL_IMAGES else ("class_map",)
    if source.startswith("wilds:"):
        return partial(read_wilds, source), ()
    if not isinstance(source, FrameSource) and (shards := image_shards(path, request)):
        return lambda asked: read_table(open_packed(path, shards, asked), asked), OF_TABLES
    if not holds_arrays(path) and holds_columns(path):
        return lambda asked: read_table(open_shards(path, asked), asked), OF_TABLES
    if isinstance(source, FrameSource) or is_table(path):
        return read_table_file, OF_TABLES
    if source.startswith(FrameSource.PREFIX):
        raise InputError(f"the data was a {source}, which is not stored; give it again, as the experiment's source")
    if not path.exists():
        raise FileNotFoundError(f"{source} is not a file, a folder, wilds:<name> or built in ({', '.join(BUILT_IN)})")
    if holds_arrays(path):
        return partial(read_arrays, path), ("class_map", "objective")
    if path.is_dir():
        files = [] if request.folder_levels else list_files(path)
        return partial(read_lists, files) if files else partial(read_image_folder, path), ("class_map", "folder_levels")
    if path.suffix.lower() == ".txt":
        return partial(read_lists, [path]), ("class_map",)
    raise InputError(
        f"cannot read {source}: expected a folder, a .txt list, an .npz or a table ({', '.join(SUFFIXES)})"
    )


def _near_copies(task: Task, request: Request) -> Tensor | None:
    """Among vectors or texts, unless something else says what belongs together. A benchmark keeps its splits."""
    train = task.train
    if train.objects is not None or train.units is not None or train.benchmark is not None:
        return None
    if task.kind == "array":
        return near_copies_of_vectors(train, task.notes)
    if task.kind in ("text", "table") and request.group_repeats and (texts := prose_in(train.x, train.positions)):
        return near_copies_of_texts(texts, train.positions, task.notes)
    return None


def _with_validation_domains(task: Task, names: list[str | int]) -> Task:
    present = task.train.present_domains()
    if unknown := [name for name in names if str(name) not in map(str, present)]:
        raise InputError(f"unknown validation domain {unknown[0]!r}; choose among {', '.join(map(str, present))}")
    train, val = (task.train.subset(task.train.in_domains(part)) for part in choose_domains(present, names, None))
    notes = [f"the data's own validation split ({len(task.val)} samples) is not used"] if task.val else []
    return replace(task, train=train, val=val, notes=task.notes + notes)


def what_is_unlearnable(task: Task) -> str | None:
    data = task.train
    if not data.goal.has_classes or len(present := data.labels.unique()) > 1:
        return None
    advice = f"; the folders are read as {task.layout}, which --folder-levels changes" if task.layout else ""
    where = "the data has" if len(data.classes) == 1 else "the training domains have"
    return f"{where} only one class, {data.classes[present[0]]!r}{advice}"
