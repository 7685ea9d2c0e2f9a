"""A run's folder, and the format of its `checkpoint.pt`. Only the first rank has one."""

import pickle
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from fastdg import migrations
from fastdg._shared._errors import InputError
from fastdg.data.ranks import Ranks
from fastdg.outputs import (
    CHECKPOINT,
    CONFIG,
    METRICS,
    MODEL,
    PASSING,
    PREVIOUS,
    RESULTS,
    TRAINED,
    USERS_CONFIG,
    OutputFolder,
    json_line,
    replacing,
    require_free,
    require_version,
)

FORMAT_VERSION = 3
KEYS = {"identity", "stage", "loop", "model", "history", "best", "best_weights", "backends"}


class RunFolder(OutputFolder):
    """`job` is "fit" or "run". Only with `resume` may the folder hold a run already."""

    def __init__(self, path: Path, job: str, resume: bool) -> None:
        self.check(path, job, resume)
        super().__init__(path, job)
        self.is_new = not (path / METRICS).exists()
        if self.is_new or not resume:
            (path / METRICS).touch(exist_ok=False)  # Of two runs that start together, only one gets past this.

    @staticmethod
    def check(path: Path, job: str, resume: bool) -> None:
        require_free(path, job)
        held = [file for name in TRAINED if (file := path / name).exists()]
        if held and not resume:
            raise FileExistsError(f"{path} already holds a run; resume it, or choose another output folder")
        # A model alone is of a run whose first checkpoint failed, which starts afresh. Only epochs leave metrics.
        if {file.name for file in held if file.stat().st_size} - {MODEL, RESULTS} and not has_checkpoint(path):
            raise FileExistsError(f"{path} holds a run with no {CHECKPOINT} to resume from; choose another folder")

    def write_checkpoint(self, contents: dict[str, Any]) -> None:
        """The one before is kept, in case this one is damaged later. A run that goes on loses its old results."""
        with replacing(self.path / CHECKPOINT, self._keep_checkpoint) as file:
            write(contents, file)
        self.remove(RESULTS)

    def write_config(self, text: str) -> None:
        """A file of that name that was here before the run is the user's, and is kept."""
        if self.is_new:
            self._keep(CONFIG, USERS_CONFIG)
        self.write(CONFIG, text)

    def write_history(self, history: list[dict[str, Any]]) -> None:
        self.write(METRICS, "".join(map(json_line, history)))

    def write_results(self, results: dict[str, Any]) -> None:
        """A run is finished once it has these."""
        self.write_json(RESULTS, results)
        if (self.path / CHECKPOINT).exists():
            (self.path / PREVIOUS).unlink(missing_ok=True)

    def plan_checkpoint(self, keep: bool) -> None:
        """Whether it is to outlast training. One that was stored for good, as by an earlier release, always does."""
        if keep:
            self.remove(PASSING)
        elif not has_checkpoint(self.path):
            self.write(PASSING, "")

    def drop_passing_checkpoint(self) -> None:
        if (self.path / PASSING).exists():
            for name in (PREVIOUS, CHECKPOINT, PASSING):
                (self.path / name).unlink(missing_ok=True)

    def _keep_checkpoint(self) -> None:
        if (latest := self.path / CHECKPOINT).is_symlink() and latest.exists():  # The link stays where it is.
            shutil.move(latest.resolve(), self.path / PREVIOUS)
        elif not latest.is_symlink():
            self._keep(CHECKPOINT, PREVIOUS)

    def _keep(self, name: str, new_name: str) -> None:
        if (self.path / name).exists():
            (self.path / name).replace(self.path / new_name)


class SharedFolder:
    """A run's folder as every rank sees it. The first claims it, until `close`, and does all the writing."""

    def __init__(self, path: Path, job: str, resume: bool, ranks: Ranks) -> None:
        self.path, self.ranks = path, ranks
        self.own: RunFolder | None = None
        ranks.on_first(lambda: setattr(self, "own", RunFolder(path, job, resume)))

    def write(self, action: Callable[[RunFolder], object]) -> None:
        def act() -> None:
            assert self.own is not None
            action(self.own)

        self.ranks.on_first(act)

    @contextmanager
    def saving_model(self, contents: Callable[[], bytes], has_learnt: Callable[[], object]) -> Iterator[None]:
        """At the end of training. A run that is stopped keeps what it had."""
        try:
            yield
        except BaseException:
            if has_learnt() and self.own is not None:
                with suppress(OSError):  # The first error is the one to report.
                    self.own.write(MODEL, contents())
            raise
        self.write(lambda folder: folder.write(MODEL, contents()))

    def close(self) -> None:
        if self.own is not None:
            self.own.close()


def has_checkpoint(folder: Path) -> bool:
    return (folder / CHECKPOINT).exists() or (folder / PREVIOUS).exists()


def read_checkpoint(folder: Path) -> dict[str, Any] | None:
    latest, previous = folder / CHECKPOINT, folder / PREVIOUS
    if not latest.exists():
        return read(previous) if previous.exists() else None
    try:
        return read(latest)
    except ValueError as error:
        if previous.exists():
            raise InputError(f"{error}; delete it to resume from {PREVIOUS}") from error
        raise


def write(contents: dict[str, Any], file: BinaryIO) -> None:
    try:
        torch.save({"format_version": FORMAT_VERSION, **contents}, file)
    except RuntimeError as error:  # After a failed write, torch's own error in closing the archive hides the cause.
        cause = error.__context__
        raise cause if isinstance(cause, OSError | KeyboardInterrupt) else OSError(str(error)) from None


def load(path: Path, device: str | None = None) -> dict[str, Any]:
    """What `write` was given, on `device` or where it was. Nothing in the file is executed."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the sums that torch.save writes.
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {member}")
        contents = torch.load(path, device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} holds pickled objects, which are never loaded") from error
    except PermissionError:
        raise
    except Exception as error:  # Damage can show as nearly any kind.
        raise InputError(f"{path} is damaged ({str(error).partition(chr(10))[0]})") from error
    if not isinstance(contents, dict) or "format_version" not in contents:
        raise InputError(f"{path} is not a fastdg checkpoint")
    require_version(path, contents["format_version"], FORMAT_VERSION)
    return contents


def read(path: Path) -> dict[str, Any]:
    contents = load(path, "cpu")
    if missing := KEYS - contents.keys():
        raise InputError(f"{path} is damaged (it lacks {min(missing)})")
    return migrations.checkpoint(contents)
