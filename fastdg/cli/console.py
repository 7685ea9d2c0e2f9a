"""Printing that cannot stop a run."""

import argparse
import os
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn, TextIO

from fastdg._shared._text import printable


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


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = partial(argparse.HelpFormatter, width=98)  # The cache keeps one text for every terminal.
        # No abbreviations: a flag added later would change the meaning of a user's script.
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    def early(self, words: list[str]) -> argparse.Namespace:
        """The flags that it has so far, which decide what others there are. Help waits for those."""
        return self.parse_known_args([word for word in words if word not in ("-h", "--help")])[0]

    def error(self, message: str) -> NoReturn:
        """One line, where argparse would bury it under the usage."""
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def fail(command: str, error: BaseException | str, status: int) -> int:
    say(f"fastdg {command}: error: {error}", sys.stderr)
    return status
