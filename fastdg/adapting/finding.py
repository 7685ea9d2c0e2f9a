"""Finding what a run was trained on, from another working folder or from an estimator's `X`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from fastdg._shared._errors import InputError
from fastdg.experiment.config import Config
from fastdg.outputs import ROLES, read_json, started_in
from fastdg.reading.sources import BUILT_IN
from fastdg.reading.table_files import as_pandas, is_frame

PATHS = ("source", "data_dir", "unlabelled", "class_map", "pretrained")


def found_from_here(config: Config, run: Path) -> Config:
    """Relative paths start where the run was made. Failing that here, or, as is usual, at a folder above the run."""
    starts = [*{started_in(run)} - {run.resolve()}, Path.cwd(), *run.resolve().parents, run.resolve()]

    def found(path: str) -> str:
        start = next((one for one in starts if os.path.exists(one / path)), Path.cwd())
        return path if start == Path.cwd() else str(start / path)

    def moved(key: str, value: Any) -> Any:
        if not isinstance(value, str) or value in BUILT_IN:
            return value
        if key.endswith("backbone") and value.startswith("hf:"):
            return "hf:" + found(value.removeprefix("hf:"))
        if key == "name" and ".py:" in value:
            file, _, name = value.rpartition(":")
            return f"{found(file)}:{name}"
        return found(value) if key in PATHS or (key.endswith("backbone") and value.endswith(".py")) else value

    return {title: {key: moved(key, value) for key, value in part.items()} for title, part in config.items()}


def as_the_estimator_had(run: Path, data: Any, inputs: Any) -> tuple[Any, Any]:
    """Its saved run has the `y` and the groups that belong beside `data`, and the names of an array's columns."""
    if (roles := read_json(run / ROLES)) is None:
        return data, inputs
    import pandas as pd

    def named(x: Any) -> Any:
        x = as_pandas(x)
        has_no_names = not any(isinstance(name, str) for name in x.columns) if is_frame(x) else np.ndim(x) == 2
        if has_no_names and np.shape(x)[1] == len(roles["features"]):
            return pd.DataFrame(x).set_axis(roles["features"], axis=1)
        return x

    suffix = Path(data).suffix.lower() if isinstance(data, str | os.PathLike) else None
    if suffix == ".csv":
        data = pd.read_csv(data, dtype=str, keep_default_na=False)
    elif suffix == ".parquet":
        data = pd.read_parquet(data)
    elif suffix == ".npy":
        data = np.load(data)
    if is_frame(data := named(data)):
        if len(data) != (rows := len(next(iter(roles["beside"].values())))):
            raise InputError(f"the estimator was fitted on {rows:,} rows, and the data has {len(data):,}; give its X")
        data = data.assign(**{header: cells for header, cells in roles["beside"].items() if header not in data})
    return data, named(inputs)
