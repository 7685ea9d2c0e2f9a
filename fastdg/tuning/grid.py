"""A comparison's grid: which domains are held out, where each run is kept, and what stored runs say of the rest."""

import re
from pathlib import Path
from typing import Any

from fastdg._shared._random import seed_for
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config, stored_config
from fastdg.methods import METHODS
from fastdg.train.held_out import domain_groups
from fastdg.tuning.tasks import Tasks

OWN_TEST_SET = "test set"
EACH_RUNS_OWN = ("seed", "test_domains", "train_domains")
MOST_COLUMNS = 100  # More domains than this are held out in a few groups.

Columns = dict[str, list[str] | None]  # each one's test domains; None for the data's own test set


def folder_name(name: str) -> str:
    """Safe in any file system, and different for different names."""
    safe = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:60]
    return safe if safe == name else f"{safe}-{seed_for(ascii(name)):08x}".lstrip("-")


def run_folder(method: str, column: str, seed: int) -> Path:
    return Path(folder_name(method), folder_name(column), f"seed-{seed}")


def one_run(experiment: Experiment, held_out: list[str] | None, seed: int) -> Experiment:
    sources = experiment.data.train_domains
    if sources and held_out:
        sources = [name for name in sources if str(name) not in held_out]
    return experiment.updated(data={"test_domains": held_out, "train_domains": sources}, training={"seed": seed})


def stored_recipe(out: Path, method: str, asked: Config) -> Config:
    """The settings of one stored run of this method, to which all its runs are then held.

    A method that is new to the folder takes those of a plain built-in one, unless it is asked to differ from them.
    """

    def first_of(name: str) -> Config:
        runs = sorted(out.joinpath(folder_name(name)).glob("*/seed-*"))
        configs = filter(None, map(stored_config, runs))
        config = next(configs, {})
        if config and "source" not in config["data"]:  # A config that was made from a checkpoint lacks it.
            config = next((other for other in configs if "source" in other["data"]), config)
        if config.get("training", {}).get("steps"):  # Each held-out domain then has epochs of its own.
            config["training"].pop("epochs", None)
        return {title: {k: v for k, v in values.items() if k not in EACH_RUNS_OWN} for title, values in config.items()}

    if own := first_of(method):
        return own
    other: Config = next(filter(None, map(first_of, METHODS)), {}) | {"method": {}}
    differs = any(other[title].get(key, value) != value for title in other for key, value in asked[title].items())
    return {} if differs else other


def find_columns(tasks: Tasks, shared: Experiment, out: Path) -> tuple[Columns, str]:
    """Each of the test domains in turn; else the data's own test set; else each domain in turn. And the objective."""
    if names := shared.data.test_domains:
        for name in names:
            task = tasks.raw(shared.updated(data={"test_domains": [name], "train_domains": None}))
        return _each_alone(names), task.train.objective
    task = tasks.raw(shared)
    if len(task.test):
        return {OWN_TEST_SET: None}, task.train.objective
    names = task.train.present_domains()
    begun_one_by_one = any(out.glob(f"*/{folder_name(str(names[0]))}/seed-*"))
    if len(names) <= MOST_COLUMNS or begun_one_by_one:
        return _each_alone(names), task.train.objective
    groups = enumerate(domain_groups(task.train), 1)
    columns: Columns = {f"fold {n} ({len(group)} domains)": sorted(map(str, group)) for n, group in groups}
    return columns, task.train.objective


def _each_alone(names: list[Any]) -> Columns:
    return {str(name): [str(name)] for name in names}
