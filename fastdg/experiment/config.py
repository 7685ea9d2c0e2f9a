"""An experiment as plain nested values: in `config.yaml`, and in layers that override one another."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from fastdg import migrations
from fastdg._shared._errors import InputError
from fastdg.outputs import CONFIG, METRICS, RESULTS, read_json, require_free, require_version
from fastdg.reading.table_files import is_frame
from fastdg.train.checkpoint import read_checkpoint

FORMAT_VERSION = 3
SECTIONS = ("data", "model", "method", "training")

Config = dict[str, dict[str, Any]]


def layered(*layers: Mapping[str, Mapping[str, Any]]) -> Config:
    """Later layers win. One that names another method leaves the earlier method's settings behind."""
    result: Config = {title: {} for title in SECTIONS}
    for layer in layers:
        names = result["method"].get("name"), layer.get("method", {}).get("name")
        if all(names) and len({str(name).rpartition(":")[2] for name in names}) > 1:  # A class's file may move.
            result["method"] = {}
        for title, values in layer.items():
            result[title].update(values)
    return result


def as_yaml(config: Config) -> str:
    plain = json.loads(json.dumps(config))
    return yaml.safe_dump({"format_version": FORMAT_VERSION, **plain}, sort_keys=False, allow_unicode=True)


def read_config(path: str | os.PathLike[str], begun: bool = False) -> Config:
    """Nothing in the file is executed. `begun` says that it lies in the folder of work which is to go on."""
    try:
        contents = yaml.safe_load(Path(path).expanduser().read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from error
    if not isinstance(contents, dict):
        raise InputError(f"{path} must be a mapping with the keys {', '.join(SECTIONS)}")
    require_version(path, version := contents.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    config: Config = {}
    for title, values in contents.items():
        if title not in SECTIONS:
            raise InputError(f"{path} has the unknown key {title}; it takes {', '.join(SECTIONS)}")
        config[title] = as_section(title, values)
        for name, value in config[title].items():
            # Aliases can make a few lines stand for billions of items, and no setting is nested.
            if any(isinstance(item, list | dict) for item in (value if isinstance(value, list) else [value])):
                raise InputError(f"{title}.{name} in {path} must be a single value or a list of them")
    return migrations.config(config, version, begun)


def stored_config(folder: Path) -> Config:
    """Of the run in a folder. It is empty where there is none."""
    require_free(folder, "run", to_write=False)
    if (folder / CONFIG).is_file() and (folder / METRICS).exists():
        return migrations.whole_config(read_config(folder / CONFIG, begun=True))
    results, saved = read_json(folder / RESULTS) or {}, read_checkpoint(folder) or {}
    return migrations.config_of_run(results.get("config", {}) | saved.get("identity", {}))


def as_section(title: str, values: Any) -> dict[str, Any]:
    """The data and the method may be given by their names alone."""
    if title in ("data", "method") and (isinstance(values, str | os.PathLike) or is_frame(values)):
        return {"source": values} if title == "data" else {"name": os.fspath(values)}
    if values is not None and not isinstance(values, Mapping):
        raise InputError(f"{title} must be a mapping of settings, got {type(values).__name__}")
    return dict(values or {})


def python_files(config: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Those that running this experiment executes."""
    settings = [*config.get("model", {}).items(), *config.get("method", {}).items()]
    names = [value for key, value in settings if str(key).endswith("backbone")]
    names.append(str(config.get("method", {}).get("name")).rpartition(":")[0])
    return list(dict.fromkeys(name for name in names if str(name).endswith(".py")))
