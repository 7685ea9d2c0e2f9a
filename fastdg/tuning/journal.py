"""The folder of a search or a comparison, and its record of finished trials.

Planning is deterministic, so continuing is planning again from the start, and finding most answers here.
"""

import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fastdg.experiment import Experiment
from fastdg.train.identity import plain
from fastdg.tuning.spaces import essence

FORMAT_VERSION = 1  # of every JSON file that this package writes
TRIALS, PLAN = "trials.jsonl", "plan.json"


class Journal:
    """Claims the folder until `close`. `spent` counts the seconds of earlier sittings too."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.lock = folder / TRIALS, FileLock(folder / ".lock")
        try:
            self.lock.acquire(1)
        except Timeout:
            raise FileExistsError(f"another process is working in {folder}") from None
        try:
            lines = self._read()
        except BaseException:
            self.close()
            raise
        self.outcomes = {line["key"]: line["outcome"] for line in lines if line["key"]}
        self.began = time.time() - max((line["clock"] for line in lines), default=0.0)

    def _read(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        whole, newline, cut_short = self.path.read_bytes().rpartition(b"\n")
        if cut_short:
            os.truncate(self.path, len(whole + newline))
        return [_parsed(line, self.path) for line in whole.splitlines()]

    @property
    def spent(self) -> float:
        return time.time() - self.began

    def add(self, key: str | None, outcome: dict[str, Any]) -> None:
        """Without a key, only the time counts."""
        line = {"format_version": FORMAT_VERSION, "key": key, "clock": self.spent, "outcome": outcome}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(plain(line))}\n")
            file.flush()
            os.fsync(file.fileno())
        if key:
            self.outcomes[key] = outcome

    def close(self) -> None:
        self.lock.release()
        Path(self.lock.lock_file).unlink(missing_ok=True)


def key_for(experiment: Experiment, *more: Any) -> str:
    return hashlib.sha256(json.dumps([essence(experiment), *more], sort_keys=True).encode()).hexdigest()[:20]


def read_json(path: Path) -> dict[str, Any] | None:
    return _parsed(path.read_bytes(), path) if path.is_file() else None


def write_json(path: Path, contents: dict[str, Any]) -> dict[str, Any]:
    """Returns what a reader of the file will get. It sees the whole file or the one before it."""
    written: dict[str, Any] = plain({"format_version": FORMAT_VERSION, **contents})
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(f"{json.dumps(written, indent=1)}\n", encoding="utf-8")
    partial.replace(path)
    return written


def _parsed(text: bytes, path: Path) -> dict[str, Any]:
    try:
        contents: dict[str, Any] = json.loads(text)
        version = contents["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error})") from error
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}; this release of fastdg reads {FORMAT_VERSION}")
    return contents


def require_same_plan(before: dict[str, Any], now: dict[str, Any], folder: Path) -> None:
    def flat(values: dict[str, Any]) -> dict[tuple[str, ...], Any]:
        nested = {key: flat(value) if isinstance(value, dict) else {(): value} for key, value in values.items()}
        return {(key, *rest): value for key, inner in nested.items() for rest, value in inner.items()}

    there, here = flat(before), flat(plain(now))
    for key in {**here, **there}:
        if key != ("format_version",) and there.get(key) != here.get(key):
            values = f" ({there.get(key, 'left out')} there, {here.get(key, 'left out')} here)"
            detail = "" if key[-1].startswith("the ") else values
            raise ValueError(f"{folder} was run before, and this differs in {key[-1]}{detail}; choose another --out")
