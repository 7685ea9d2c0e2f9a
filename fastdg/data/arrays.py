"""Arrays `x`, `y`, `domain` and optionally `object` and `split`: in an `.npz`, or memory-mapped from `.npy` files."""

import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg.data.dataset import DomainDataset
from fastdg.data.names import joined
from fastdg.data.splits import divide, split_code
from fastdg.data.task import Request, Task, array_steps, text_steps

REQUIRED, OPTIONAL = ("x", "y", "domain"), ("object", "split")


def holds_arrays(path: Path) -> bool:
    return (path / "x.npy").is_file() if path.is_dir() else path.suffix.lower() == ".npz"


def read_arrays(path: Path, request: Request) -> Task:
    """Read vectors `[N, D]` or images `[N, H, W]`, `[N, C, H, W]` or `[N, H, W, C]`, or strings `[N]`.

    Nothing is ever unpickled.
    """
    if request.image_size is not None:
        raise ValueError(f"--image-size does not apply to {path}: arrays are used at the size they have")
    arrays = load_arrays(path, REQUIRED, OPTIONAL)
    x, notes = arrays["x"], list[str]()
    text = x.dtype.kind == "U" and x.ndim == 1
    if not (text or (x.dtype.kind in "fiub" and 2 <= x.ndim <= 4)) or x.size == 0:
        raise ValueError(
            f"x in {path} must hold numeric vectors or images, or a string for each sample, "
            f"got {x.dtype} of shape {x.shape}"
        )
    if not text and x.dtype not in (np.uint8, np.float16, np.float32) and not isinstance(x, np.memmap):
        x = x.astype(np.float32)
    channels_last = x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3)
    layout = "no_channels" if x.ndim == 3 else "channels_last" if channels_last else "as_stored"
    try:
        labels = arrays["y"]
        if labels.ndim == 1 and (labels.dtype.kind == "U" or request.class_map):
            labels = np.array(joined("class", labels.astype(str).tolist(), notes, request.class_map))
        data = DomainDataset(
            in_layout(x, layout), labels, arrays["domain"], arrays.get("object"), collate=list if text else None
        )
        splits = [split_code(name) for name in arrays["split"].astype(str)] if "split" in arrays else None
        if splits is not None and len(splits) != len(x):
            raise ValueError(f"split must have one value for each of {len(x)} samples, got {len(splits)}")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    white = 255.0 if x.ndim > 2 and x.dtype == np.uint8 else None
    steps = text_steps() if text else array_steps(white, layout)
    return divide(data, splits, request, preprocessing=steps, notes=notes)


def in_layout(x: NDArray[Any], layout: str) -> NDArray[Any]:
    """A batch as it is stored, with its channels put in dimension 1."""
    return x[:, None] if layout == "no_channels" else np.moveaxis(x, -1, 1) if layout == "channels_last" else x


def load_arrays(path: Path, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, NDArray[Any]]:
    """From an `.npz`, a folder of `.npy` files, or one of those, which is then `x`."""

    def load(readers: dict[str, Callable[[], NDArray[Any]]]) -> dict[str, NDArray[Any]]:
        if missing := [key for key in required if key not in readers]:
            raise ValueError(f"{path} lacks {', '.join(missing)}; it holds {', '.join(readers) or 'nothing'}")
        arrays = {}
        for key in (key for key in (*required, *optional) if key in readers):
            try:
                arrays[key] = np.asanyarray(readers[key]())
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                pickled = "pickle" in str(error) or "Python objects" in str(error)
                reason = "it is a pickle, which is never loaded; save numbers or strings" if pickled else error
                raise ValueError(f"cannot read {key} in {path}: {reason}") from error
        return arrays

    if path.is_dir() or path.suffix.lower() == ".npy":
        files = {file.stem: file for file in sorted(path.glob("*.npy"))} if path.is_dir() else {"x": path}
        return load({key: partial(np.load, file, "r" if key == "x" else None) for key, file in files.items()})
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz archive, or is cut short")
    with np.load(path, allow_pickle=False) as archive:
        return load({key: partial(archive.__getitem__, key) for key in archive})
