"""Choosing the reader for a name or a path."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fastdg.data import tables
from fastdg.data.arrays import holds_arrays, read_arrays
from fastdg.data.cache import Cache
from fastdg.data.colored import read_colored_mnist, read_mnistcolor10
from fastdg.data.folders import read_image_folder, read_mini_vlcs
from fastdg.data.inspection import bad_inputs, cache_notes, without
from fastdg.data.lists import list_files, read_lists
from fastdg.data.rotated import read_rotated_digits, read_rotated_mnist
from fastdg.data.task import Request, Task
from fastdg.data.wilds import read_wilds

Reader = Callable[[Request], Task]

SMALL_IMAGES: dict[str, Reader] = {
    "rotated-digits": read_rotated_digits,
    "rotated-mnist": partial(read_rotated_mnist, "mnist"),
    "rotated-fashion-mnist": partial(read_rotated_mnist, "fashion-mnist"),
    "colored-mnist": read_colored_mnist,
    "mnistcolor10": read_mnistcolor10,
}
BUILT_IN: dict[str, Reader] = {**SMALL_IMAGES, "mini_vlcs": read_mini_vlcs}


def read_data(
    source: str | os.PathLike[str],
    *,
    test_domains: Sequence[str] | None = None,
    train_domains: Sequence[str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    image_size: int | None = None,
    class_map: Mapping[str, str] | None = None,
    columns: Mapping[str, str] | None = None,
    digits: int | None = None,
    augment: bool = True,
    skip_bad_images: bool = False,
    full_decode: bool = False,
    cache: bool = True,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Task:
    """Read what `fastdg train --data` takes. The result has `train`, `val` (or None), `test`, `notes` and `skipped`.

    Args:
        source: a built-in name, `wilds:<name>`, an image folder, list files, a table, an `.npz` or a folder of `.npy`.
        test_domains, train_domains: whichever is not given takes the remaining domains. With neither, the data's own
            splits hold, if it has any.
        data_dir: where built-in data is, or the folder that the paths in a list or table start from.
        image_size: image files become uint8 `[3, size, size]`, 224 by default.
        class_map: `{old name: new name}`, to join classes that the domains name differently.
        columns: a table's own headers for "path", "label", "domain", "object" or "split".
        digits: how many images each angle of the rotated sets has.
        augment: whether training crops, flips and recolours image files. Embedding and evaluation never do.
        skip_bad_images: decode every image now, and leave out those that fail. Otherwise none is opened here.
        full_decode: decode all of each image and resize it once, which gives the pixels of fastdg 0.1.0.
        cache, cache_dir: whether and where image files are kept decoded, from the first pass over them on.
    """
    request = Request(
        test_domains=test_domains, train_domains=train_domains, image_size=image_size, class_map=class_map or {},
        data_dir=None if data_dir is None else Path(data_dir).expanduser(), columns=columns or {}, digits=digits,
        augment=augment, full_decode=full_decode, cache=Cache.at(cache_dir) if cache else None,
    )  # fmt: skip
    task = read_task(os.fspath(source), request)
    if not skip_bad_images:
        return task
    task = without(task, bad_inputs(task, skip=True))
    return replace(task, notes=task.notes + cache_notes(task))


def holds_image_files(source: str) -> bool:
    if source in BUILT_IN or source.startswith("wilds:"):
        return source not in SMALL_IMAGES
    return (path := Path(source).expanduser()).exists() and not holds_arrays(path)


def read_task(source: str, request: Request) -> Task:
    path = Path(source).expanduser()
    is_table = path.suffix.lower() in tables.SUFFIXES and path.is_file()
    stray = {
        "--digits": request.digits and not (source in BUILT_IN and source.startswith("rotated")),
        "a column's name": request.columns and not is_table,
        "--class-map": request.class_map and (source in SMALL_IMAGES or source.startswith("wilds:")),
    }
    if any(stray.values()):
        raise ValueError(f"{next(name for name in stray if stray[name])} does not apply to {source}")
    if source in BUILT_IN:
        return BUILT_IN[source](request)
    if source.startswith("wilds:"):
        return read_wilds(source.removeprefix("wilds:").lower(), request)
    if not path.exists():
        raise FileNotFoundError(f"{source} is not a file, a folder, wilds:<name> or built in ({', '.join(BUILT_IN)})")
    if holds_arrays(path):
        return read_arrays(path, request)
    if is_table:
        return tables.read_table(path, request)
    if path.is_dir():
        return read_lists(files, request) if (files := list_files(path)) else read_image_folder(path, request)
    if path.suffix.lower() == ".txt":
        return read_lists([path], request)
    raise ValueError(f"cannot read {source}: expected a folder, a .csv or .tsv table, a .txt list or an .npz")
