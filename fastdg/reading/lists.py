"""List files of `path label` lines, one for each domain and split, as PACS and DomainNet ship."""

import re
from pathlib import Path
from typing import NamedTuple

from tqdm.auto import tqdm

from fastdg._shared._errors import InputError
from fastdg.data.images import is_image
from fastdg.reading.folders import Listing, entries_of
from fastdg.reading.levels import FULL
from fastdg.reading.names import folded
from fastdg.reading.task import SPLITS, TEST, TRAIN, VAL, Request, Task
from fastdg.reading.textfiles import decoded, existing, find_root, first_lines, portable, require_size

PRECEDENCE = (VAL, TRAIN, TEST)  # for an image in several lists: PACS's test lists hold their whole domain


class Line(NamedTuple):
    name: str
    number: int  # its label
    where: str


def list_files(folder: Path) -> list[Path]:
    """The text files here that begin as lists do."""
    texts = (Path(entry) for entry in entries_of(folder) if entry.name.lower().endswith(".txt") and entry.is_file())
    return [p for p in texts if any(is_image(name) for name, _ in filter(None, map(_parted, first_lines(p, 4096)[:3])))]


def read_lists(files: list[Path], request: Request) -> Task:
    notes: list[str] = []
    lists = {file: lines for file in files if (lines := lines_of(file, notes, request.encoding))}
    if not lists:
        raise InputError(f"{files[0]} lists no images")
    # Where each folder has one number and each number one folder, the folders' names are the classes.
    named = all(map(_folders_are_classes, lists.values()))
    listing, seen = Listing(numbers=not named, notes=notes), dict[str, tuple[str, str]]()
    listing.notes.append(
        f"read {len(lists)} list file(s); the classes are {'the folders' if named else 'their numbers'}"
    )
    level = _domain_level(lists) if named else None
    for file in sorted(lists, key=lambda file: PRECEDENCE.index(_about(file)[1])):
        (own_domain, split), root = _about(file), find_root(file, [line.name for line in lists[file][:20]], request)
        for name, number, where in tqdm(lists[file], file.name, leave=False, disable=None, delay=0.5):
            path, folders = existing(root, name, where), name.split("/")[:-1]
            label = folders[-1] if named else str(number)
            if path not in seen:
                seen[path], above = (label, where), _above(name)
                domain = above[level] if level is not None and level < len(above) else own_domain
                listing.add(path, label, domain, split)
            elif seen[path][0] != label:
                raise InputError(f"{where} gives {name} another label than {seen[path][1]} does")
            else:
                listing.skipped["listed before"].append(where)
    listing.rows.sort()
    return listing.task(request)


def lines_of(file: Path, notes: list[str], encoding: str | None) -> list[Line]:
    require_size(file, file.stat().st_size)
    lines = []
    for number, text in enumerate(decoded(file.read_bytes(), file, notes, encoding).split("\n"), 1):
        if parts := _parted(text):
            lines.append(Line(portable(parts[0]), parts[1], f"line {number} of {file.name}"))
        elif text.strip():
            raise InputError(f"line {number} of {file} is not a path and a whole number: {text.strip()[:80]!r}")
    return lines


def _parted(line: str) -> tuple[str, int] | None:
    *name, number = line.strip().rsplit(None, 1) or [""]
    if name and name[0].strip('"') and re.fullmatch(r"-?\d{1,18}", number):
        return name[0].strip('"'), int(number)
    return None


def _above(name: str) -> list[str]:
    """The folders above its class's, from the nearest up."""
    return [part for part in reversed(name.split("/")[:-2]) if part.casefold() not in (*SPLITS, FULL, "..", "")]


def _domain_level(lists: dict[Path, list[Line]]) -> int | None:
    """The nearest level above the classes whose folders differ. Where none does, the lists' own names must."""
    paths = {tuple(_above(line.name)) for lines in lists.values() for line in lines}
    levels = [{path[level] if level < len(path) else None for path in paths} for level in range(max(map(len, paths)))]
    if varying := [level for level, names in enumerate(levels) if len(names) > 1]:
        return varying[0]
    if len(stems := {folded(_about(file)[0]) for file in lists}) > 1:
        return None
    named = (level for level, (name,) in enumerate(levels) if min(stems).startswith(folded(name or "")))
    return next(named, 0)


def _folders_are_classes(lines: list[Line]) -> bool:
    pairs = {(folded(line.name.rpartition("/")[0].rpartition("/")[2]), line.number) for line in lines}
    folders, numbers = map(set, zip(*pairs, strict=True))
    return "" not in folders and len(folders) == len(numbers) == len(pairs)


def _about(file: Path) -> tuple[str, int]:
    """The domain and the split in a name such as art_painting_crossval_kfold.txt."""
    words = re.split(r"([_\-. ])", file.stem)
    for i, word in reversed(list(enumerate(words))):
        if word.casefold() in SPLITS:
            domain = "".join(words[: max(i - 1, 0)] or words[i + 2 :]) or file.absolute().parent.name
            return domain, SPLITS[word.casefold()]
    return file.stem, TRAIN
