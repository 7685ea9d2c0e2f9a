"""How reading a table grows with its rows and its columns, beside `pandas.read_csv`."""

import io
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import fastdg
from bench.jobs import Line
from fastdg.cli import main
from fastdg.reading.sources import read
from fastdg.reading.task import Request

SHAPES = [(20_000, 30), (200_000, 30), (100, 1000), (100, 4000), (100, 10_000)]


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def reading() -> Iterator[Line]:
    rng = np.random.default_rng(0)
    for rows, columns in SHAPES:
        frame = pd.DataFrame(rng.normal(size=(rows, columns)).round(4)).add_prefix("x")
        frame = frame.assign(label=rng.integers(2, size=rows), domain=rng.choice([*"abcd"], rows))
        with tempfile.TemporaryDirectory() as folder:
            frame.to_csv(path := Path(folder) / "table.csv", index=False)
            theirs, whole = seconds(partial(pd.read_csv, path)), seconds(partial(fastdg.read_data, path))
            ours = seconds(partial(read, Request(source=str(path))))
        yield Line(f"Reading {rows:,} x {columns:,}", ours, "`pandas.read_csv`", theirs, at_most=5)
        yield Line("That, with every column's encoder fitted and applied", whole, "`pandas.read_csv`", theirs)
    for rows in (3000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            yield from _commands(rows, Path(folder))


def _commands(rows: int, folder: Path) -> Iterator[Line]:
    """On a table of numbers, categories and dates, in this process."""
    rng, path, runs = np.random.default_rng(0), folder / "table.csv", count()
    frame = pd.DataFrame(x := rng.normal(size=(rows, 12)).round(3)).add_prefix("x")
    frame = frame.assign(
        **{f"c{size}": [f"kind {n}" for n in rng.integers(size, size=rows)] for size in (3, 8, 20, 40)}
    )
    frame["when"] = np.datetime64("2020-01-01") + rng.integers(1000, size=rows)
    label = x[:, 0] * x[:, 1] + x[:, 2] + rng.normal(size=rows) > 0
    frame.assign(label=label.astype(int), domain=rng.choice([*"abcd"], rows)).to_csv(path, index=False)

    def command(*words: object) -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
            if main([*map(str, words)]):
                raise RuntimeError(errors.getvalue())

    def encoded() -> tuple[np.ndarray, pd.Series]:
        table = pd.read_csv(path, parse_dates=["when"]).astype({"when": "int64"}).drop(columns="domain")
        labels = table.pop("label")
        return StandardScaler().fit_transform(pd.get_dummies(table)), labels

    def described() -> object:
        table = pd.read_csv(path)
        return table.describe(include="all"), table.groupby("domain").describe()

    sides: dict[str, tuple[Callable[[], object], str, Callable[[], object]]] = {
        "read_data": (partial(fastdg.read_data, path), "pandas, with dummies and scaling", encoded),
        "fastdg data": (partial(command, "data", path), "pandas' `describe`", described),
        "train --learner linear": (
            lambda: command("train", "--data", path, "--learner", "linear", "--out", folder / str(next(runs))),
            "one logistic regression",
            lambda: LogisticRegression().fit(*encoded()),
        ),
    }
    for work, (ours, against, theirs) in sides.items():
        yield Line(f"`{work}`, {rows:,} rows of mixed columns", seconds(ours), against, seconds(theirs))
