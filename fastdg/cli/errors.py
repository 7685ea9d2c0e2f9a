"""A mistake gets a line that names it, and no traceback. A bug gets its traceback."""

import argparse
import sys
from typing import Any, NoReturn

from fastdg.cli.console import say

MISTAKES = (ValueError, OSError, ImportError)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # No abbreviations: a flag added later would change the meaning of a user's script.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        """One line, where argparse would bury it under the usage."""
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def fail(command: str, error: BaseException, status: int) -> int:
    say(f"fastdg {command}: error: {error}", sys.stderr)
    return status


def is_a_bug(error: BaseException) -> bool:
    from fastdg.experiment import mistakes  # which `fastdg --help` need not load

    return mistakes.is_a_bug(error)
