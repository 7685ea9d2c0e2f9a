"""Printing that cannot stop a run."""

import io
import os
import sys
from collections.abc import Iterable
from typing import TextIO

from fastdg._text import printable


def escape_what_cannot_be_encoded() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has had enough. The run's files are still wanted.
        discard(stream)


def discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def note(texts: Iterable[str], kind: str = "note") -> None:
    for text in texts:
        say(f"{kind}: {printable(text)}", sys.stderr)
