"""Arrays `x`, `y` and optionally `domain`, `object` and `split`: in an `.npz`, or in a folder of `.npy` files."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg._shared._errors import InputError, blamed_on
from fastdg.data.dataset import DomainDataset
from fastdg.data.labels import likely_objective
from fastdg.objectives import CLASSIFICATION, OBJECTIVES
from fastdg.reading.names import ONE_DOMAIN, joined
from fastdg.reading.npy import load_arrays
from fastdg.reading.table import Table
from fastdg.reading.task import Request, Task, divide, split_code

REQUIRED, OPTIONAL = ("x", "y"), ("domain", "object", "split")


def holds_arrays(path: Path) -> bool:
    if path.is_dir():
        return (path / "x.npy").is_file() or (path / "x.npz").is_file()
    return path.suffix.lower() == ".npz"


def read_arrays(path: Path, request: Request) -> Task:
    """Read vectors `[N, D]` or images `[N, H, W]`, `[N, C, H, W]` or `[N, H, W, C]`, or strings `[N]`."""
    arrays = load_arrays(path, REQUIRED, OPTIONAL)
    x, notes = arrays["x"], list[str]()
    is_text = x.dtype.kind == "U" and x.ndim == 1
    if not (is_text or (x.dtype.kind in "fiub" and 2 <= x.ndim <= 4)) or 0 in x.shape:
        raise InputError(
            f"x in {path} must hold numeric vectors or images, or a string for each sample, "
            f"got {x.dtype} of shape {x.shape}"
        )
    if "domain" not in arrays:
        notes.append(f"{path.name} has no array named domain, so the data is one domain")
    with blamed_on(path, TypeError, ValueError):
        objective, labels = _labels(arrays["y"], request, notes)
        domains = _spelled("domain", arrays.get("domain", np.full(x.shape[0], ONE_DOMAIN)), notes)
        x = Table.of_texts(path.name, "text", x) if is_text else x
        data = DomainDataset(x, labels, domains, arrays.get("object"), objective=objective)
        splits = None
        if "split" in arrays:
            names, places = np.unique(arrays["split"].astype(str), return_inverse=True)
            splits = np.array([split_code(name) for name in names.tolist()])[places]
    return divide(data, splits, request, kind="text" if is_text else "array", notes=notes)


def _labels(labels: NDArray[Any], request: Request, notes: list[str]) -> tuple[str, NDArray[Any]]:
    objective = OBJECTIVES[request.objective or CLASSIFICATION.name]
    if request.objective is None and labels.dtype.kind in "fiub" and (labels.dtype.kind == "f" or labels.ndim == 2):
        objective = likely_objective(labels.reshape(len(labels), -1), counts_too=labels.dtype.kind == "f")
        if not objective.has_classes:
            notes.append(f"the labels are read as {objective}; --objective chooses another")
    if not objective.has_classes:
        if request.class_map:
            raise InputError(f"--class-map does not apply to {objective}")
        return objective.name, labels
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    labels = labels.astype(str) if request.class_map else labels
    return objective.name, _spelled("class", labels, notes, request.renames)


def _spelled(kind: str, values: NDArray[Any], notes: list[str], renames: Any = None) -> NDArray[Any]:
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise InputError(f"sample {int(np.isnan(values).argmax())} has NaN for its {kind}")
    if values.dtype.kind not in "SU" or values.ndim != 1:
        return values
    names, places = np.unique(
        np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values, return_inverse=True
    )
    spelled: NDArray[Any] = np.array(joined(kind, names.tolist(), notes, renames))[places]
    return spelled
