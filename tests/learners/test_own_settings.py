"""A learner has settings of its own, only the network has a loop, and the manual's learner works."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import refused, run, stored

import fastdg
import fastdg.learners

pytestmark = pytest.mark.usefixtures("sample_files")
TRAIN = "train --data clock.npz --test-domains c --device cpu --out run"
MANUAL = Path(__file__).parents[2] / "docs/developers/development.md"
WITH_THE_COPY = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("fastdg.learners", "learners/__init__.py")
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
from fastdg.cli import main
for command in sys.argv[1:]:
    assert main(command.split()) == 0
"""


@pytest.mark.parametrize("learner", ["linear", "forest", "blend"])
def test_a_learner_with_no_loop_shows_no_sign_of_one(learner):
    said = run(f"{TRAIN} --learner {learner}").out
    assert (
        "epoch" not in said
        and "classifier 1" not in said
        and "epoch" not in Path("run/config.yaml").read_text().partition("training:")[2]
    )
    assert not list(Path("run").glob("checkpoint*")) and stored("run/results.json")["best_epoch"] is None
    assert "--lr, --patience do not apply" in refused(f"{TRAIN} --resume --lr 0.001 --patience 2")


def test_another_learners_setting_is_named():
    assert "--trees does not apply to --learner network" in refused(f"{TRAIN} --trees 5")
    with pytest.raises(ValueError, match="--epochs does not apply to --learner forest"):
        fastdg.Experiment("clock.npz", {"learner": "forest"}, training={"epochs": 2}).run("run")


def test_the_manuals_learner_takes_one_file_and_one_list():
    folder = shutil.copytree(Path(fastdg.learners.__file__).parent, Path("learners"))
    section = MANUAL.read_text().partition("## Adding a learner")[2]
    (folder / "ridge.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    listed = (folder / "__init__.py").read_text().replace("Blend)", "Blend, Ridge)")
    (folder / "__init__.py").write_text(f"from fastdg.learners.ridge import Ridge\n{listed}")
    commands = [
        f"{TRAIN} --learner ridge --shrink 2",
        "predict run clock.npz --out answers.csv",
        "search --data clock.npz --learners ridge --trials 2 --jobs 1 --out found",
    ]
    subprocess.run([sys.executable, "-c", WITH_THE_COPY, *commands], check=True)
    results = stored("run/results.json")
    assert results["config"]["shrink"] == 2 and Path("answers.csv").is_file()
    assert results["train_accuracy"] > results["constant_guess"]["train"]["accuracy"] + 0.1
    assert stored("found/search.json")["winner"]["method"] == "ridge"
    assert [*stored("found/search.json")["trials"][-1]["settings"]] == ["model.shrink"]
