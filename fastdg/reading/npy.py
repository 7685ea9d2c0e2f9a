"""NumPy's files, checked from their headers before anything is inflated. Nothing is ever unpickled."""

import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fastdg._shared._errors import InputError, blamed_on

SPARSE = ("data", "indices", "indptr", "shape")  # as scipy.sparse.save_npz names the parts of a CSR array
FAULTS = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, SyntaxError)


class Stored(NamedTuple):
    open: Callable[[], IO[Any]]
    size: int  # of the whole file, once inflated
    file: Path | None  # if it can be memory-mapped


def load_arrays(path: Path, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, Any]:
    """From an `.npz`, a folder of `.npy` files, or one of those, which is then `x`. `x` may be sparse."""
    with _contents(path) as stored:
        sparse = "x" not in stored and all(part in stored for part in SPARSE)
        if missing := [key for key in required if key not in stored and not (key == "x" and sparse)]:
            raise InputError(f"{path} lacks {', '.join(missing)}; it holds {', '.join(stored) or 'nothing'}")
        keys = [key for key in (*required, *optional) if key in stored]
        shapes = {key: _checked_shape(path, key, stored[key]) for key in [*keys, *(SPARSE if sparse else ())]}
        lengths = {key: shapes[key][:1] for key in keys}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{key} {length[0] if length else 'one value'}" for key, length in lengths.items())
            raise InputError(f"the arrays in {path} must have one value for each sample, but have lengths {listed}")
        arrays = {key: _load(path, key, stored[key]) for key in keys}
        return arrays | {"x": _sparse(path, stored)} if sparse else arrays


@contextmanager
def _contents(path: Path) -> Iterator[dict[str, Stored]]:
    if path.is_dir():
        files, archives = {file.stem: file for file in sorted(path.glob("*.npy"))}, list(path.glob("x.npz"))
    else:
        files, archives = ({"x": path}, []) if path.suffix.lower() == ".npy" else ({}, [path])
    stored = {key: Stored(partial(Path.open, file, "rb"), file.stat().st_size, file) for key, file in files.items()}
    with ExitStack() as stack:
        for file in archives:
            try:
                archive = stack.enter_context(zipfile.ZipFile(file))
            except zipfile.BadZipFile as error:
                raise InputError(f"{file} is not an .npz archive, or is cut short") from error
            for entry in archive.infolist():
                key = entry.filename.removesuffix(".npy")
                stored[key] = Stored(partial(archive.open, entry), entry.file_size, None)
        yield stored


def _checked_shape(path: Path, key: str, stored: Stored) -> tuple[int, ...]:
    with blamed_on(f"cannot read {key} in {path}", *FAULTS), stored.open() as file:
        first = np.lib.format.read_magic(file) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise InputError("it is a pickle, which is never loaded; save numbers or strings")
        if (size := math.prod(shape) * dtype.itemsize) > stored.size:
            raise InputError(f"its header claims {size:,} bytes, and it has {stored.size:,}")
        if size > _memory() and not (stored.file and key == "x"):
            raise InputError(f"its {size:,} bytes do not fit in memory; a folder with x.npy is memory-mapped")
    return shape


def _load(path: Path, key: str, stored: Stored) -> Any:
    with blamed_on(f"cannot read {key} in {path}", *FAULTS), stored.open() as file:
        return np.load(stored.file, "r") if stored.file and key == "x" else np.lib.format.read_array(file)


def _sparse(path: Path, stored: dict[str, Stored]) -> Any:
    from scipy.sparse import csc_array, csr_array

    *parts, shape = (_load(path, key, stored[key]) for key in SPARSE)
    by_column = "format" in stored and "csc" in str(_load(path, "format", stored["format"]))
    with blamed_on(f"cannot read the sparse x in {path}", *FAULTS):
        x = (csc_array if by_column else csr_array)(tuple(parts), shape=tuple(shape))
        x.check_format()  # An index out of range would be read unchecked.
    return x.tocsr()


def _memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
