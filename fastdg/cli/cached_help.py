"""A command's help is kept in the cache, since making its flags takes the seconds of `import torch`."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from zlib import crc32

from fastdg._shared._folders import ENTRY, cache_folder


def help_of(command: str, print_help: Callable[[], object]) -> str:
    """It is made again after any change to the package's source."""
    sources = sorted((str(file), file.stat().st_mtime_ns) for file in Path(__file__).parents[1].rglob("*.py"))
    kept, stamp = cache_folder() / f"help{ENTRY}" / f"{command}.txt", f"\n{crc32(repr(sources).encode())}."
    with suppress(OSError, ValueError):
        if (text := kept.read_text("utf-8")).endswith(stamp):  # It comes last, so that half a file is not taken.
            return text.removesuffix(stamp)
    with redirect_stdout(said := io.StringIO()), suppress(SystemExit):
        print_help()
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(said.getvalue().rstrip() + stamp, "utf-8")
    return said.getvalue().rstrip()
