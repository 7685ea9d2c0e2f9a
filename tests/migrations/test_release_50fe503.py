"""What 50fe503 stored opens, resumes and predicts as it did."""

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

OLD = RELEASED.with_name("50fe503")
RECORDED = runpy.run_path(str(OLD.with_name("release_50fe503.py")))
PREDICTS, MANY, COMMON = (RECORDED[name] for name in ("PREDICTS", "MANY", "COMMON"))


@pytest.fixture(autouse=True)
def with_its_inputs(sample_files):
    for name in RECORDED["INPUTS"]:
        shutil.copy(OLD / name, name)


def assert_predicts(name, flags, recorded):
    found = predicted(f"{OLD / name} {PREDICTS[name]} --trust-code --device cpu {flags}")
    pd.testing.assert_frame_equal(found, pd.read_csv(OLD / f"{name}.{recorded}.csv"), atol=1e-3, check_dtype=False)


@pytest.mark.parametrize("name", PREDICTS)
def test_a_run_predicts_what_it_did(name):
    assert_predicts(name, "" if name == "regression" else "--probabilities", "predicted")


@pytest.mark.parametrize("name", ["search", "adapted"])
def test_its_sets_are_the_same(name):
    assert_predicts(name, "--coverage 0.8", "covered")


@pytest.mark.parametrize("name", ["german", "regression", "blend"])
def test_an_export_has_every_entry_that_it_had(name):
    run(f"export {OLD / name} --out model.pt2")
    with zipfile.ZipFile("model.pt2") as archive:
        (entry,) = (entry for entry in archive.namelist() if entry.endswith("fastdg.json"))
        now, old = stored(archive.extract(entry)), stored(OLD / f"{name}.exported.json")
    assert old.keys() <= now.keys()
    assert all(now[key] == old[key] for key in ("classes", "objective"))
    assert repr(now["inputs"]).replace("float64", "float32") == repr(old["inputs"]).replace("float64", "float32")


@pytest.mark.parametrize("name", RECORDED["STOPPED"])
def test_a_stopped_run_resumes_to_the_end_that_its_writer_reached(name):
    shutil.copytree(OLD / "stopped" / name, "run")
    assert "resuming" in run("train --resume --out run").out
    ours, theirs = (fastdg.load(folder, trust_code=True).state_dict() for folder in ("run", OLD / name))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_run_begun_without_candidates_is_not_given_them():
    shutil.copytree(OLD / "stopped/matchdg", "run")
    assert "candidates (None there, 3 here)" in refused("train --resume --out run --candidates 3")


@pytest.mark.parametrize("name", ["matchdg", "forest", "blend"])
def test_a_finished_run_is_taken_for_the_same_run(name):
    shutil.copytree(OLD / name, "run")
    run("train --resume --out run")
    assert Path("run/metrics.jsonl").read_text() == (OLD / name / "metrics.jsonl").read_text()
    torch.testing.assert_close(*(fastdg.load(folder, trust_code=True).state_dict() for folder in ("run", OLD / name)))


def test_a_search_continues_with_no_trial_run_again():
    shutil.copytree(OLD / "search", "found")
    run(f"{MANY['search']} {COMMON} --out found")
    ours, theirs = Path("found"), OLD / "search"
    assert stored(ours / "search.json")["trials"] == stored(theirs / "search.json")["trials"]  # with their seconds
    assert (ours / "best/model.safetensors").read_bytes() == (theirs / "best/model.safetensors").read_bytes()
    pd.testing.assert_frame_equal(*(pd.read_parquet(folder / "held_out.parquet") for folder in (ours, theirs)))


def test_a_comparison_continues_with_no_run_trained_again():
    shutil.copytree(OLD / "compare", "table")
    run(f"{MANY['compare']} {COMMON} --out table")
    assert stored("table/compare.json")["runs"] == stored(OLD / "compare/compare.json")["runs"]
