"""The user's own modules that a method's or a backbone's file imports, which are as much a part of a run as it is."""

import ast
import csv
import site
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from fastdg import identity
from fastdg.data.decoded import file_digest

INSTALLED = [
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[1]),
]


def of_imported(file: str | Path) -> identity.Identity:
    """A digest of each, and of all that those import in turn. Installed packages are left out."""
    found, waiting = dict[str, Any](), [(Path(file), "")]
    while waiting:
        for name in _names_in(*waiting.pop()):
            for module, path in _files_of(name):
                if (key := f"the source of the module {module}") not in found:
                    found[key] = file_digest(str(path))
                    waiting.append((path, module if path.stem == "__init__" else module.rpartition(".")[0]))
    return found


def _names_in(file: Path, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else None
            yield from (".".join(filter(None, (start, node.module, alias.name))) for alias in node.names)


def _files_of(name: str) -> Iterator[tuple[str, Path]]:
    """Of the module and the packages above it. Nothing is imported."""
    parts, folders = name.split("."), None
    for depth, part in enumerate(parts, 1):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return
        if spec.origin and _is_installed(Path(spec.origin), depth):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield ".".join(parts[:depth]), Path(spec.origin)
        folders = list(getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations) or ())


def _is_installed(file: Path, depth: int) -> bool:
    if any(file.is_relative_to(folder) for folder in INSTALLED):
        return True
    root = file.parents[depth - (not file.name.startswith("__init__."))]  # its entry of sys.path
    within, owned = file.relative_to(root), _owned_in(root)
    return within.as_posix() in owned or within.parts[0].removesuffix(".py") in owned


@cache
def _owned_in(root: Path) -> set[str]:
    """The files that installers put there, or the top-level names where they listed none."""
    owned = set[str]()
    is_project = any((root / name).exists() for name in ("setup.py", "pyproject.toml"))
    for one in distributions(path=[str(root)]):
        if record := one.read_text("RECORD"):
            owned |= {row[0] for row in csv.reader(record.splitlines()) if row}
        elif one.read_text("installed-files.txt") or not (is_project or one.read_text("SOURCES.txt")):
            owned |= {*(one.read_text("top_level.txt") or "").split()}  # A project being worked on has these too.
    return owned
