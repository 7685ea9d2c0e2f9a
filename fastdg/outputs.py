"""The one owner of what may be replaced. It loses nothing that fastdg did not write, or that someone has changed."""

import csv
import hashlib
import json
import os
import re
import shutil
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from fastdg._shared._digest import plain
from fastdg._shared._errors import InputError
from fastdg._shared._replacing import naming as naming
from fastdg._shared._replacing import replace_together, settle, sync
from fastdg._shared._replacing import replacing as replacing

MODEL, METRICS, RESULTS = "model.safetensors", "metrics.jsonl", "results.json"
CHECKPOINT, PREVIOUS = "checkpoint.pt", "checkpoint.previous.pt"
CONFIG, USERS_CONFIG, EVIDENCE, REPORT = "config.yaml", "config.previous.yaml", "evidence.json", "report.html"
PLAN, TRIALS, SEARCHED, BEST = "plan.json", "trials.jsonl", "search.json", "best"
ANSWERS, HELD_OUT_ANSWERS = "answers", "held_out.parquet"
SHARED, COMPARED, DATA_SETS = "compare.yaml", "compare.json", "data_sets.json"
FOR_PAPERS = ("compare.md", "compare.tex", "compare.csv", "compare.svg")
PASSING = ".fastdg-passing-checkpoint"  # The checkpoint beside it is to go once its run has finished.
MATCHES = "matches.parquet"
ADAPTED, TO_LABEL = "adapt.json", "to_label.csv"
ROLES = "estimator_roles.json"  # what an estimator was given beside X
RECORD = ".fastdg-written"  # the digests of what was written in a folder, and from where
TRAINED = (MODEL, METRICS, RESULTS, CHECKPOINT, PREVIOUS)
PYTHON_COPIES = tuple(f"model.{role}backbone.py" for role in ("", "topic_", "domain_"))

# All that each job may write, apart from a config.yaml, which is moved aside.
FILES = {
    "fit": (*TRAINED, MATCHES),
    "run": (*TRAINED, MATCHES, EVIDENCE, REPORT, *PYTHON_COPIES),
    "search": (PLAN, TRIALS, SEARCHED, REPORT, BEST, EVIDENCE, ANSWERS, HELD_OUT_ANSWERS),
    "adapted run": (ADAPTED, TO_LABEL, MODEL, CONFIG, RESULTS, REPORT, *PYTHON_COPIES),
    "comparison": (SHARED, PLAN, TRIALS, COMPARED, REPORT, *FOR_PAPERS, "runs.csv"),
    "comparison of data sets": (DATA_SETS, COMPARED, REPORT, *FOR_PAPERS),
}
DOCUMENTS = (".csv", ".html", ".md", ".svg", ".tex")  # They are for people, and no job reads them back.
UNRECORDED = (MODEL, METRICS)  # They are rewritten at each epoch.
# By suffix, how releases that kept no record began such a file. A match only lets a job start: it keeps a copy.
OPENINGS = {
    ".json": rb'\{\s*"format_version"',
    ".jsonl": rb'\{"format_version"|\Z',
    ".yaml": rb"format_version:",
    ".html": rb'<!doctype html>\s*<html lang="en">\s*<head>\s*<meta charset="utf-8">\s*'
    rb'<meta name="viewport" \S+>\s*<title>',
    ".svg": rb'<svg class="fastdg"',
    ".md": rb"Test .*: mean ",
    ".tex": rb"\\begin\{table\}\s*\\centering\s*\\caption\{Test ",
    ".csv": rb"method,(held_out|data),|name\n",
}
VERSIONS = {PLAN: 3}  # Every other JSON file is at 1.
LOCK, LOCK_SECONDS = ".fastdg-lock", 10  # The loader workers of a killed run hold its lock until they notice.


class OutputFolder:
    """Claims a folder for one job, until `close`. The folder may hold the user's files too, under other names."""

    def __init__(self, path: Path, job: str) -> None:
        require_free(path, job)
        path.mkdir(parents=True, exist_ok=True)
        self.path, self.lock = path, FileLock(path / LOCK)
        try:
            self.lock.acquire(LOCK_SECONDS)
        except Timeout:
            raise FileExistsError(f"another process is working in {path}") from None
        self.waiting: dict[str, bytes] | None = None
        settle(path)

    def close(self) -> None:
        self.lock.release()
        (self.path / LOCK).unlink(missing_ok=True)

    @contextmanager
    def together(self) -> Iterator[None]:
        """What is written within appears all at once at the end, or not at all."""
        self.waiting = files = dict[str, bytes]()
        try:
            yield
        finally:
            self.waiting = None
        replace_together(self.path, self._prepared(files))

    def write(self, name: str, contents: str | bytes) -> None:
        files = {name: contents.encode() if isinstance(contents, str) else contents}
        if self.waiting is not None:
            self.waiting |= files
            return
        for one, held in self._prepared(files).items():
            with replacing(self.path / one) as file:
                file.write(held)

    def write_from(self, name: str, write: Callable[[BinaryIO], object]) -> None:
        """For contents that need not fit in memory."""
        with replacing(self.path / name) as file:
            write(file)
            file.flush()
            record = self._record_with({name: _file_digest(Path(file.name))})
            with replacing(self.path / RECORD) as recording:
                recording.write(record)

    def remove(self, name: str) -> None:
        self._keep_if_changed(name)
        Path(os.path.realpath(self.path / name)).unlink(missing_ok=True)

    def unspoilt_name(self, name: str) -> str:
        """For a file that people are meant to write in: the first such name under which nobody has."""
        return next(one.name for one in _numbered(self.path / name, "") if not one.exists() or _is_as_written(one))

    def _prepared(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """With the record first."""
        recorded = {name: _digest(files[name]) for name in sorted(files.keys() - UNRECORDED)}
        return {RECORD: self._record_with(recorded), **files} if recorded else files

    def _record_with(self, coming: dict[str, str]) -> bytes:
        """It has the old digests too, for a kill before the files follow."""
        digests = _record(self.path).get("digests", {})
        for name, new in coming.items():
            old = _file_digest(file) if (file := self.path / name).is_file() else new
            if old != new:
                self._keep_if_changed(name)
            digests[name] = sorted({new} | ({old} & {*digests.get(name, ())}))
        try:
            start = os.path.relpath(Path.cwd(), self.path.resolve())
        except (ValueError, FileNotFoundError):  # on another drive, or removed
            start = "."
        return json_line({"started_in": start, "digests": digests}).encode()

    def _keep_if_changed(self, name: str) -> None:
        if (file := self.path / name).is_file() and not _is_as_written(file):
            kept = next(one for one in _numbered(file, "kept-") if not os.path.lexists(one))
            with naming(kept):
                shutil.copy2(file, kept)
            if name in _record(self.path).get("digests", {}):
                warnings.warn(f"{file} was changed by hand, so a copy is kept as {kept.name}", stacklevel=2)

    def write_json(self, name: str, contents: dict[str, Any]) -> dict[str, Any]:
        """Returns what a reader of the file will get."""
        written: dict[str, Any] = plain({"format_version": VERSIONS.get(name, 1), **contents})
        self.write(name, f"{json.dumps(written, indent=1)}\n")
        return written

    def append(self, name: str, record: dict[str, Any]) -> None:
        """A line that cannot be written whole is taken back."""
        path = self.path / name
        length = path.stat().st_size if path.exists() else 0
        try:
            with naming(path), path.open("ab") as file:
                file.write(json_line(record).encode())
                sync(file)
        except OSError:
            with suppress(OSError):
                os.truncate(path, length)
            raise


def require_free(path: Path, job: str, to_write: bool = True) -> None:
    """Raise unless all that the job may write is absent, or was written by an earlier sitting of such a job."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file; the output must be a folder")
    held, wanted = _job_in(path, job), "run" if job == "fit" else job
    if held not in (None, wanted):
        raise FileExistsError(f"{path} holds {'an' if held[0] == 'a' else 'a'} {held}; choose another output folder")
    moved_aside = [USERS_CONFIG] if job == "run" and held is None and (path / CONFIG).exists() else []
    for file in (path / name for name in (*FILES[job], *moved_aside)):
        if not file.exists() or (file.name == TO_LABEL and held):  # A new list takes another name.
            continue
        if held is None or not _looks_ours(file):
            raise FileExistsError(f"this {wanted} would write over {file}; move that, or choose another output folder")
        is_recorded = file.name in _record(path).get("digests", {})
        if to_write and file.suffix in DOCUMENTS and is_recorded and not _is_as_written(file):
            raise FileExistsError(
                f"this {wanted} would write over the changes made to {file}; move that, or choose another output folder"
            )


def started_in(folder: Path) -> Path:
    """The working folder of the job that wrote this one, at which its relative paths start."""
    return Path(os.path.normpath(folder.resolve() / _record(folder).get("started_in", ".")))


def _record(folder: Path) -> dict[str, Any]:
    return read_json(folder / RECORD) or {}


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


def _file_digest(path: Path) -> str:
    total = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total.update(block)
    return total.hexdigest()[:32]


def _is_as_written(file: Path) -> bool:
    return file.is_file() and _file_digest(file) in _record(file.parent).get("digests", {}).get(file.name, ())


def _numbered(file: Path, word: str) -> Iterator[Path]:
    yield file
    yield from (file.with_name(f"{file.stem}.{word}{number}{file.suffix}") for number in count(1))


def _job_in(path: Path, asking: str) -> str | None:
    def ours(name: str) -> bool:
        return (path / name).is_file() and _looks_ours(path / name)

    if ours(DATA_SETS):
        return "comparison of data sets"
    if ours(SHARED) or ours("compare.csv") or (asking == "comparison" and any(path.glob(f"*/*/seed-*/{METRICS}"))):
        return "comparison"
    if ours(ADAPTED):
        return "adapted run"
    if ours(PLAN):
        return "search"
    return "run" if ours(METRICS) or (ours(CHECKPOINT) and not (path / METRICS).exists()) else None


def _looks_ours(file: Path) -> bool:
    if file.suffix not in OPENINGS or file.name in _record(file.parent).get("digests", {}):
        return True
    with file.open("rb") as opened:
        return bool(re.match(OPENINGS[file.suffix], opened.read(256)))


def require_replaceable(path: Path, what: str, is_such: Callable[[Path], bool]) -> None:
    """A single output replaces only an empty file, or an earlier one of its kind."""
    if path.is_dir() or (path.is_file() and path.stat().st_size and not is_such(path)):
        raise FileExistsError(f"{path} holds something else than {what}; move it, or choose another output file")
    if path.is_file() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only; choose another output file")


def is_table_of(header: Sequence[str], path: Path) -> bool:
    """Whether a CSV has exactly this header, and a cell under each and no more."""
    with suppress(csv.Error, UnicodeError), path.open(newline="", encoding="utf-8") as file:
        rows = csv.reader(file)
        return next(rows) == list(header) and all(len(row) == len(header) for row in rows)
    return False


def seal_of(archive: zipfile.ZipFile) -> bytes:
    """As an archive's comment, it shows that fastdg wrote just these members."""
    return f"fastdg {_digest(repr([(one.filename, one.CRC) for one in archive.infolist()]).encode())}".encode()


def is_sealed(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment == seal_of(archive)
    return False


def is_export(path: Path) -> bool:
    """Whether it has fastdg's metadata, in either format."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/fastdg.json") for name in archive.namelist())
    with suppress(Exception):  # There is no onnx, or protobuf cannot parse the file.
        import onnx

        keys = {entry.key for entry in onnx.load_model_from_string(path.read_bytes()).metadata_props}
        return {"format_version", "objective", "classes", "inputs"} <= keys
    return False


@contextmanager
def with_parents(path: Path) -> Iterator[None]:
    """Makes the folders that a file needs, and removes them again if the work fails."""
    made = [folder for folder in path.parents if not folder.exists()]
    try:
        with naming(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for folder in made:
            with suppress(OSError):
                folder.rmdir()
        raise


def json_line(record: dict[str, Any]) -> str:
    return json.dumps(plain({"format_version": 1, **record})) + "\n"


def read_json(path: Path) -> dict[str, Any] | None:
    return parsed(path.read_bytes(), path) if path.is_file() else None


def parsed(text: bytes, path: Path) -> dict[str, Any]:
    try:
        contents: dict[str, Any] = json.loads(text)
        version = contents["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error})") from error
    require_version(path, version, VERSIONS.get(path.name, 1))
    return contents


def require_version(path: object, version: object, latest: int) -> None:
    if version not in range(1, latest + 1):
        raise InputError(f"{path} has format version {version}; this release of fastdg reads up to {latest}")
