"""Which calls take the same kernels, and what the cache says of those kernels on this card.

Each verdict is a file of its own that appears whole, so processes share the cache without waiting for each other.
"""

import ctypes
import json
import os
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import torch

from fastdg._shared._digest import digest
from fastdg._shared._folders import ENTRY, cache_folder

PASSED = "passed"
# Up to each of these widths, features take other kernels. A trial has the widest of its class, or else `WIDE`.
WIDTH_CLASSES, WIDE = (64, 128, 256, 512), 656
MOST_IN_A_SMALL_CALL = 1024  # entries; up to here, wide features take other kernels
# The entries of a trial, on either side of that. They fill several of the largest tiles, so that every loop goes round.
FEW, MANY = 912, 1296
TILED_BY_WIDTH = ("match_infonce", "infonce", "supcon", "mmd")
JUDGED_BY = {"match_balanced": "neighbours"}  # It launches that op's kernels, and only for large groups.


class Kind(NamedTuple):
    """Calls that take the same kernels. `width` and `entries` are those of the trial that stands for them all."""

    op: str
    backend: str
    dtype: str
    tf32: bool
    width: int
    entries: int
    switches: tuple[str, ...]  # options that are compiled into the kernels


def takes_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def kind_of(
    op: str,
    backend: str,
    dtype: torch.dtype = torch.float32,
    width: int = 0,
    entries: int = 0,
    switches: tuple[str, ...] = (),
) -> Kind:
    tried, few = 2 * WIDE if op == "match_distance" else WIDE, False  # That takes 1,024 columns at a time.
    if op in TILED_BY_WIDTH:
        tried = next((most for most in WIDTH_CLASSES if width <= most), WIDE)
        few = entries <= MOST_IN_A_SMALL_CALL
    if width % 16:  # Triton compiles anew for a number that 16 does not divide.
        tried -= 5
    tf32 = backend == "triton" and takes_tf32()
    name = str(dtype).removeprefix("torch.")
    return Kind(JUDGED_BY.get(op, op), backend, name, tf32, tried, FEW if few else MANY, switches)


def _driver() -> str:
    """The kernel module's release, which WSL does not show, and the version of CUDA that it offers."""
    release, cuda = "", ctypes.c_int()
    with suppress(OSError):
        release = Path("/proc/driver/nvidia/version").read_text()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
    return f"{release} {cuda.value}"


def _sources() -> list[Path]:
    """The kernels, the extension, and what tries them."""
    specs = [find_spec(f"fastdg.{name}") for name in ("kernels.probe", "_C", "_shared._trials", "_shared._cases")]
    probe, *others = [Path(spec.origin) for spec in specs if spec and spec.origin]
    return [*sorted(probe.parent.rglob("*.py")), *others]


@cache
def _software() -> str:
    versions = [str(torch.__version__), torch.version.cuda, _driver()]
    with suppress(ImportError, RuntimeError, OSError):  # The CUDA kernels run without it.
        versions.append(import_module("triton").__version__)
    with suppress(metadata.PackageNotFoundError):
        versions.append(metadata.version("fastdg"))
    return digest(versions, *[path.read_bytes() for path in _sources()])


def _folder(device: torch.device) -> Path:
    card = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    return cache_folder() / f"kernels-{digest(card, _software())}{ENTRY}"


def _path(kind: Kind, device: torch.device) -> Path:
    return _folder(device) / f"{kind.op}-{digest(kind)}.json"


def _read(path: Path) -> tuple[Kind, str] | None:
    """None if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        record = json.loads(path.read_bytes())
        kind = Kind(**record["kind"])
        if isinstance(record["verdict"], str) and path.stem.endswith(digest(kind)):
            return kind._replace(switches=tuple(kind.switches)), record["verdict"]
    return None


def stored(kind: Kind, device: torch.device) -> str | None:
    """`PASSED`, what went wrong, or None if these kernels have not been tried on this card with these versions."""
    with suppress(OSError, RuntimeError):  # The second is for a user who has no home folder.
        if found := _read(_path(kind, device)):
            return found[1]
    return None


def stored_kinds(device: torch.device) -> list[Kind]:
    with suppress(OSError, RuntimeError):
        return [found[0] for path in sorted(_folder(device).glob("*.json")) if (found := _read(path))]
    return []


def store(kind: Kind, device: torch.device, verdict: str) -> None:
    """Where the cache cannot be written, the next process tries again."""
    with suppress(OSError, RuntimeError):
        path = _path(kind, device)
        path.parent.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name(uuid4().hex)
        try:
            partial.write_text(json.dumps({"kind": kind._asdict(), "verdict": verdict}))
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
