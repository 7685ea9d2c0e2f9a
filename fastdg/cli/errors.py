"""A mistake gets a line that names it, and no traceback. A bug gets its traceback."""

import argparse
import dis
import sys
import traceback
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
    """Whether a ValueError shows a fault in code, and not in the flags or the data.

    Before training, a method may refuse its settings or the data with a `raise` of its own or of fastdg's. Once
    training has begun, only reading the data can still find a mistake.
    """
    from fastdg.train import Method

    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    if not isinstance(error, ValueError):
        return False
    if any(frame.f_code.co_name == "train_and_score" for frame in frames):
        return not [name for name in modules if name.startswith("fastdg.")][-1].startswith("fastdg.data.")
    own = {name for name, frame in zip(modules, frames, strict=True) if isinstance(frame.f_locals.get("self"), Method)}
    if not own:
        return False
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    assert last is not None
    on_purpose = last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return not (on_purpose and (modules[-1] in own or modules[-1].startswith("fastdg.")))
