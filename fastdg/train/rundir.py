"""The folder that a run writes to. Only the first rank has one."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from fastdg.train import checkpoint
from fastdg.train.identity import plain

FORMAT_VERSION = 1  # of metrics.jsonl and results.json; the model and the checkpoint have their own
MODEL, METRICS, RESULTS, REPORT = "model.safetensors", "metrics.jsonl", "results.json", "report.html"
CHECKPOINT, PREVIOUS = "checkpoint.pt", "checkpoint.previous.pt"
CONFIG, USERS_CONFIG = "config.yaml", "config.previous.yaml"
LOCK_SECONDS = 10  # The loader workers of a killed run hold its lock until they notice.


class RunDirectory:
    """Claims a folder for one run, until `close`. It may hold other files, but only with `resume` those of a run."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path = path
        self.check(path, resume)
        path.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(path / ".lock")
        try:
            self.lock.acquire(LOCK_SECONDS)
        except Timeout:
            raise FileExistsError(f"another process is training in {path}") from None
        self.is_new = not (path / METRICS).exists()
        if self.is_new or not resume:
            (path / METRICS).touch(exist_ok=False)  # Of two runs that start together, only one gets past this.

    @staticmethod
    def check(path: Path, resume: bool) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"{path} is a file; the output must be a folder")
        held = [file for name in (MODEL, METRICS, RESULTS, CHECKPOINT, PREVIOUS) if (file := path / name).exists()]
        if held and not resume:
            raise FileExistsError(f"{path} already holds a run; resume it, or choose another output folder")
        written = {file.name for file in held if file.stat().st_size}
        if written == {MODEL} and path / METRICS in held:  # Its first checkpoint failed, so it starts afresh.
            return
        if written and not {CHECKPOINT, PREVIOUS} & {file.name for file in held}:
            raise FileExistsError(f"{path} holds a run with no {CHECKPOINT} to resume from; choose another folder")

    def close(self) -> None:
        self.lock.release()
        (self.path / ".lock").unlink(missing_ok=True)

    def read_checkpoint(self) -> dict[str, Any] | None:
        return read_checkpoint(self.path)

    def write_checkpoint(self, contents: dict[str, Any]) -> None:
        """The one before is kept, in case this one is damaged later. A run that goes on loses its old results."""
        self._replace(CHECKPOINT, lambda file: checkpoint.write(contents, file), keep_as=PREVIOUS)
        (self.path / RESULTS).unlink(missing_ok=True)

    def write_config(self, text: str) -> None:
        """A file of that name that was here before the run is the user's, and is kept."""
        self._replace(CONFIG, lambda file: file.write(text.encode()), keep_as=USERS_CONFIG if self.is_new else None)

    def write_history(self, history: list[dict[str, Any]]) -> None:
        lines = (json.dumps({"format_version": FORMAT_VERSION, **record}) + "\n" for record in history)
        self.write(METRICS, "".join(lines).encode())

    def write_results(self, results: dict[str, Any]) -> None:
        """A run is finished once it has these."""
        text = json.dumps({"format_version": FORMAT_VERSION, **plain(results)}, indent=2)
        self.write(RESULTS, f"{text}\n".encode())
        if (self.path / CHECKPOINT).exists():
            (self.path / PREVIOUS).unlink(missing_ok=True)

    def write(self, name: str, contents: bytes) -> None:
        self._replace(name, lambda file: file.write(contents))

    def _replace(self, name: str, write: Callable[[BinaryIO], object], keep_as: str | None = None) -> None:
        """A reader sees the whole file or the one before it, even after a power cut."""
        partial, path = self.path / f".{name}.partial", self.path / name
        try:
            with partial.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
        except BaseException as error:
            partial.unlink(missing_ok=True)
            if not isinstance(error, OSError):
                raise
            raise OSError(
                f"cannot write {path}: {error.strerror or error}; the run's other files are intact"
            ) from error
        if keep_as and path.exists():
            path.replace(self.path / keep_as)
        partial.replace(path)


def read_checkpoint(folder: Path) -> dict[str, Any] | None:
    latest, previous = folder / CHECKPOINT, folder / PREVIOUS
    if not latest.exists():
        return checkpoint.read(previous) if previous.exists() else None
    try:
        return checkpoint.read(latest)
    except ValueError as error:
        if previous.exists():
            raise ValueError(f"{error}; delete it to resume from {PREVIOUS}") from error
        raise
