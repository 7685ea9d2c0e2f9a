"""What 5f28a95 stored opens, resumes and predicts as it did."""

import runpy
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from commands import RELEASED, predicted, refused, run, stored

import fastdg

pytestmark = pytest.mark.usefixtures("sample_files")

RECORDED = runpy.run_path(str(RELEASED.parent / "release.py"))
RUNS, MANY, COMMON = (RECORDED[name] for name in ("RUNS", "MANY", "COMMON"))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_predicts_what_it_did(name):
    if name == "molecules":
        pytest.importorskip("rdkit")
    found = predicted(f"{RELEASED / name} {RUNS[name][1]} --trust-code --device cpu")
    pd.testing.assert_frame_equal(found, pd.read_csv(RELEASED / f"{name}.predicted.csv"), atol=1e-3, check_dtype=False)


@pytest.mark.parametrize("name", ["clock", "frozen-text", "images"])
def test_an_export_has_every_entry_that_it_had(name):
    run(f"export {RELEASED / name} --trust-code --out model.pt2")
    with zipfile.ZipFile("model.pt2") as archive:
        (entry,) = (entry for entry in archive.namelist() if entry.endswith("fastdg.json"))
        now, old = stored(archive.extract(entry)), stored(RELEASED / f"{name}.exported.json")
    assert old.keys() <= now.keys()
    assert all(now[key] == old[key] for key in ("classes", "objective", "inputs"))


@pytest.mark.parametrize("name", RECORDED["STOPPED"])
def test_a_stopped_run_resumes_to_the_end_that_its_writer_reached(name):
    shutil.copytree(RELEASED / "stopped" / name, "run")
    assert "resuming" in run("train --resume --out run").out
    ours, theirs = (fastdg.load(folder, trust_code=True).state_dict() for folder in ("run", RELEASED / name))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_stopped_run_still_notices_other_data():
    shutil.copytree(RELEASED / "stopped/table", "run")
    table = pd.read_csv("table.csv", keep_default_na=False)
    table.assign(weight=table["weight"][::-1].to_numpy()).to_csv("table.csv", index=False)
    assert "data's inputs" in refused("train --resume --out run")


@pytest.mark.parametrize("name", ["search-table", "search-frozen"])
def test_a_search_continues_with_no_trial_run_again(name):
    shutil.copytree(RELEASED / name, "found")
    for _ in range(2):  # The second sitting finds what the first has migrated.
        run(f"{MANY[name]} {COMMON} --out found")
        trials = [stored(folder / "search.json")["trials"] for folder in (Path("found"), RELEASED / name)]
        assert trials[0] == trials[1]  # with their seconds, which no second run would repeat
        assert (Path("found/best/model.safetensors")).read_bytes() == (
            RELEASED / name / "best/model.safetensors"
        ).read_bytes()


@pytest.mark.parametrize("name", ["compare", "compare-trials"])
def test_a_comparison_continues_with_no_run_trained_again(name):
    shutil.copytree(RELEASED / name, "table")
    for _ in range(2):
        run(f"{MANY[name]} {COMMON} --out table")
        ours, theirs = (stored(folder / "compare.json")["runs"][0] for folder in (Path("table"), RELEASED / name))
        assert ours == theirs
