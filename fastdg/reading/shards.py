"""Data that lies in many files, and work that is done once for each of them, into the cache."""

import atexit
import errno
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from tqdm.auto import tqdm

from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg.data.cache import Cache, in_words
from fastdg.data.workers import usable_cores

T = TypeVar("T")

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def shards_of(source: str | os.PathLike[str], suffix: str) -> list[Path]:
    """The files of this suffix that a file, a folder or a glob names, in order. Compressed ones are listed too."""
    text, endings = os.path.expanduser(source), (suffix, *(suffix + more for more in COMPRESSED))
    endings += (".tgz",) * (suffix == ".tar")
    found = []
    for named in [text] if os.path.exists(text) else _matches(text):
        found += [] if os.path.isdir(named) else [named]
        for folder, below, names in os.walk(named, followlinks=True):
            below[:] = [name for name in below if not name.startswith((".", "_"))]  # Spark's and Delta's own
            found += [os.path.join(folder, name) for name in names if not name.startswith((".", "_"))]
    return sorted({Path(file) for file in found if file.lower().endswith(endings)})


def _matches(pattern: str) -> list[str]:
    """Of a glob, in which braces such as {000..099} or {a,b} name files that must all be there."""
    if not (braces := re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", pattern)):
        return glob.glob(pattern, recursive=True)
    first, last, listed = braces.groups()
    words = listed.split(",") if listed else (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
    found = []
    for one in (pattern[: braces.start()] + word + pattern[braces.end() :] for word in words):
        if not (some := _matches(one)):
            raise FileNotFoundError(f"{one} is missing, and {pattern} names it")
        found += some
    return found


def once_each(
    shards: Sequence[Path],
    what: str,
    cache: Cache | None,
    *,
    size: Callable[[Path], int],
    build: Callable[[Path, Path], None],
    load: Callable[[Path], T],
    pool: Callable[[int], Executor] = ThreadPoolExecutor,
    most_at_once: int | None = None,
) -> list[T]:
    """`load(folder)` for each shard, where `build(shard, folder)` has written about `size(shard)` bytes.

    `what` must say all that the work depends on, besides the shard. Processes that ask at once share the shards,
    and one that is killed loses only those that it had in hand. With a `pool` of processes, `build` must pickle.
    """
    cache = cache or passing_cache()
    names = {shard: f"shard-{digest(what, *stamp(shard))[:32]}" for shard in shards}
    missing = [shard for shard in shards if not cache.has(names[shard])]
    needed = sum(map(size, missing))
    with with_room(cache, needed):
        if missing:
            cache.make_room(needed)
            with pool(min(usable_cores(), len(missing), most_at_once or len(missing))) as workers:
                done = workers.map(partial(_unless_in_hand, cache, build), missing, map(names.get, missing))
                list(tqdm(done, "indexing shards", len(missing), leave=False, disable=None, delay=0.5))
        return [cache.require(names[one], size=0, build=partial(_blamed, build, one), load=load) for one in shards]


def stamp(shard: Path) -> tuple[str, int, int]:
    """It changes when the file does."""
    about = shard.stat()
    return str(shard.resolve()), about.st_size, about.st_mtime_ns


def unreadable(shard: Path, error: Exception | None = None) -> InputError:
    """A library's own words are left out, as they may quote the file's bytes."""
    if shard.suffix.lower() in COMPRESSED:
        return InputError(f"{shard} is compressed as a whole, so it cannot be read at random; unpack it")
    if isinstance(error, FileNotFoundError | PermissionError):
        return InputError(f"cannot open {shard}: {os.strerror(error.errno or errno.ENOENT)}")
    return InputError(f"{shard} is cut short or damaged; copy or write it again, or move it away")


@contextmanager
def with_room(cache: Cache, needed: int) -> Iterator[None]:
    """For work that cannot go on without its files in the cache."""
    try:
        cache.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        yield
    except OSError as error:
        raise InputError(
            f"this data needs {in_words(needed)} in the cache in {cache.folder}: {error.strerror or error}. "
            "Make room or give --cache-dir, and run again; what is done is kept"
        ) from error


@cache
def passing_cache() -> Cache:
    """For a run that is to keep nothing."""
    folder = tempfile.mkdtemp(prefix="fastdg-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Cache(Path(folder), shutil.disk_usage(folder).total)


def _unless_in_hand(cache: Cache, build: Callable[[Path, Path], None], shard: Path, name: str) -> None:
    if not cache.is_being_written(name):
        cache.require(name, size=0, build=partial(_blamed, build, shard), load=bool)


def _blamed(build: Callable[[Path, Path], None], shard: Path, folder: Path) -> None:
    with blamed(shard):
        build(shard, folder)


@contextmanager
def blamed(shard: Path) -> Iterator[None]:
    """Whatever goes wrong in reading it names it, unless the disk is full."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise unreadable(shard, error) from error
