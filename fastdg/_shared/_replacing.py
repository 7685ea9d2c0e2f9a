"""Replacing files so that a kill or a full disk leaves the old or the new. Links are followed, and modes kept."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

SWITCH = ".fastdg-switch"  # a folder, which exists only while several files change
NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)


@contextmanager
def replacing(path: Path, before_rename: Callable[[], object] = lambda: None) -> Iterator[BinaryIO]:
    """A reader sees the whole file or the one before it, even after a power cut."""
    if path.exists() and not path.is_file():  # such as a pipe
        with naming(path), path.open("wb") as stream:
            yield stream
        return
    partial = _beside(target := _real(path), "partial")
    try:
        with naming(path):
            with _like(target, partial) as file:
                yield file
            before_rename()
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def replace_together(folder: Path, files: Mapping[str, bytes]) -> None:
    """At every moment, any program that opens these names finds all the old contents, or all the new.

    One rename changes one name. So each file first becomes a link that leads through `SWITCH/current` to its old
    contents. Turning that one link shows all the new ones, which then take the links' places.
    """
    switch, targets = _real(folder) / SWITCH, {name: _real(folder / name) for name in files}
    try:
        with naming(folder):
            switch.mkdir()
        with replacing(switch / "targets") as file:
            file.write(json.dumps([os.path.relpath(target, switch) for target in targets.values()]).encode())
        for name, target in targets.items():
            with naming(folder / name), _like(target, _beside(target, "new")) as file:
                file.write(files[name])
        with naming(folder):
            if _takes_links(switch):
                _turn(switch, targets)
            else:  # As on FAT. Nothing is left that needs room.
                for target in targets.values():
                    _beside(target, "new").replace(target)
    finally:
        settle(folder)


def _takes_links(switch: Path) -> bool:
    try:
        (switch / "current").symlink_to("old", target_is_directory=True)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        return False
    return os.name == "posix"  # Windows cannot rename one link to a folder over another.


def _turn(switch: Path, targets: Mapping[str, Path]) -> None:
    for side in ("old", "new"):
        (switch / side).mkdir()
        for name, target in targets.items():
            _link(switch / side / name, _beside(target, side))
    for name, target in targets.items():
        if target.exists():
            try:
                os.link(target, _beside(target, "old"))
            except OSError:  # Not every file system has hard links.
                shutil.copy2(target, _beside(target, "old"))
        _link(_beside(target, "link"), switch / "current" / name).replace(target)
    _link(switch / "next", switch / "new").replace(switch / "current")


def settle(folder: Path) -> None:
    """Makes plain files of whichever side a `replace_together` was showing when it ended, or was killed."""
    if not (switch := _real(folder) / SWITCH).exists():
        return
    for place in json.loads((switch / "targets").read_bytes()) if (switch / "targets").exists() else ():
        target = Path(os.path.normpath(switch / place))
        if target.is_symlink():
            shown = _beside(target, os.readlink(switch / "current"))
            if shown.exists():
                shown.replace(target)
            else:
                target.unlink()
        for role in ("old", "new", "link"):
            _beside(target, role).unlink(missing_ok=True)
    shutil.rmtree(switch)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _beside(target: Path, role: str) -> Path:
    return target.with_name(f".{target.name}.fastdg-{role}")


def _link(path: Path, to: Path) -> Path:
    path.symlink_to(os.path.relpath(to, path.parent))
    return path


@contextmanager
def _like(target: Path, path: Path) -> Iterator[BinaryIO]:
    """A new file with the owner and mode of `target`, if that exists."""
    path.unlink(missing_ok=True)
    with path.open("x+b") as file:
        if target.exists():
            status = target.stat()
            with suppress(PermissionError, AttributeError):  # Few may give a file away, and Windows has no owners.
                os.chown(path, -1, status.st_gid)
                os.chown(path, status.st_uid, -1)
            if path.stat().st_mode != status.st_mode:
                shutil.copymode(target, path)
        yield file
        sync(file)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
