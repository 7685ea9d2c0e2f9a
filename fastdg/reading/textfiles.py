"""What list files and tables have in common: their text, and the paths in it."""

import os
import re
from contextlib import suppress
from pathlib import Path

from fastdg._shared._errors import InputError
from fastdg.reading.folders import entries_of
from fastdg.reading.task import Request

MOST_BYTES = 1 << 30
LATIN, OTHER_SCRIPTS = "cp1252 cp1250 cp1254", " utf-16 cp1251 cp1253 cp1255 cp1256 cp874 gb18030 cp932 cp949 cp950"


def require_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path} holds over {MOST_BYTES:,} bytes, which is the limit")


def decoded(contents: bytes, path: Path, notes: list[str], encoding: str | None) -> str:
    """With \\n for every line break."""
    if encoding is None and contents.decode(errors="ignore").encode() != contents:
        import chardet

        possible = LATIN + OTHER_SCRIPTS * bool(re.search(rb"[\x80-\xff]{2}", contents))  # An accent stands alone.
        cells = (one for one in re.split(rb'[,;\t"\r\n]', contents) if not one.isascii())  # Numbers would drown them.
        found = chardet.detect(b" ".join(cells), include_encodings=possible.split())
        encoding = found["encoding"] if found["confidence"] > 0.01 else "Windows-1252"
        notes.append(f"{path.name} is not UTF-8, and is read as {encoding}; --encoding names another")
    with suppress(UnicodeError, LookupError):
        if "\0" not in (text := contents.decode(encoding or "utf-8")):
            return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{path} is not text in {encoding or 'UTF-8'}, or holds a NUL; give its encoding with --encoding")


def portable(path: str) -> str:
    return os.path.normpath(path.replace("\\", "/")).replace(os.sep, "/")


def find_root(listed_in: Path, names: list[str], request: Request) -> str:
    """The folder that the paths start from: `data_dir`, or else the file's own, its parent, or one beside it."""
    folder = listed_in.absolute().parent
    starts = [request.folder] if request.folder else [folder, folder.parent]
    for places in (starts, *([Path(entry) for entry in entries_of(start)] for start in starts)):
        found = [str(place) for place in places if any(os.path.isfile(place / name) for name in names[:20])]
        if len(found) > 1 and places is not starts:
            raise InputError(
                f"{listed_in} names {names[0]}, which is in {found[0]} and {found[1]}; choose with --data-dir"
            )
        if found:
            return found[0]
    raise FileNotFoundError(
        f"{listed_in} names {names[0]}, which is not under {starts[0]}; give its folder with --data-dir"
    )


def existing(root: str, name: str, where: str) -> str:
    if not os.path.isfile(path := os.path.join(root, name)):
        raise FileNotFoundError(f"{where} names {name}, which is not a file under {root}")
    return path


def first_lines(path: Path, characters: int) -> list[str]:
    """Enough to tell what a file is, in whatever encoding."""
    with path.open(encoding="utf-8-sig", errors="ignore") as file:
        return file.read(characters).replace("\0", "").strip().splitlines()
