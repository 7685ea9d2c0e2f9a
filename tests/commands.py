"""Running fastdg's commands in this process, on files in the working folder."""

import io
import json
import shlex
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fastdg.cli import main

RELEASED = Path(__file__).parent / "fixtures/5f28a95"


class Printed(NamedTuple):
    out: str
    err: str


def run(command, status=0):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        found = main(shlex.split(command))
    assert found == status, err.getvalue()
    return Printed(out.getvalue(), err.getvalue())


def refused(command):
    """The one line that says why."""
    return run(command, status=2).err.splitlines()[-1]


def predicted(arguments, **options):
    return pd.read_csv(io.StringIO(run(f"predict {arguments}").out), **options)


def stored(path):
    return json.loads(Path(path).read_text())


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
