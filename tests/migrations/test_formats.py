"""The files in fixtures/ were written by the release that introduced their format. Add to them; never remake them."""

import inspect
import io
import json
import runpy
import shutil
from operator import attrgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fastdg
from fastdg.cli import main
from fastdg.reading.task import Request
from fastdg.train.storage import read_model

pytestmark = pytest.mark.sampled

FIXTURES = Path(__file__).parents[1] / "fixtures"
V1 = FIXTURES / "v1"


@pytest.mark.parametrize("backbone", ["mlp", "cnn", "hduva"])
def test_a_version_1_model_gives_the_logits_that_it_gave(backbone):
    _, model, blueprint = read_model(V1 / f"{backbone}.safetensors", trust_code=False)
    x = torch.linspace(-3, 3, 2 * np.prod(blueprint.input_shape)).view(2, *blueprint.input_shape)
    expected = torch.tensor(json.loads((V1 / "logits.json").read_text())[backbone])
    assert model.classes == ["cat", "dog"]
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-5)


def test_a_saved_regression_gives_the_values_that_it_gave():
    model = fastdg.load(FIXTURES / "v2/regression.safetensors", fastdg.Classifier(nn.Linear(2, 3), nn.Linear(3, 2)))
    expected = json.loads((FIXTURES / "v2/regression.json").read_text())
    torch.testing.assert_close(model(torch.eye(2)), torch.tensor(expected))


def test_an_unknown_version_is_refused(tmp_path):
    save_file({}, tmp_path / "model.safetensors", {"format_version": "99"})
    with pytest.raises(ValueError, match="format version 99"):
        fastdg.load(tmp_path)


def tiny_run(out, **changes):
    index = torch.arange(24)
    data = fastdg.DomainDataset(torch.stack([index % 2, index % 5], 1).float(), index % 2, index // 12)
    model = fastdg.Classifier(nn.Linear(2, 3), nn.Linear(3, 2))
    options = {"val": 0, "batch_size": 4, "device": "cpu", "resume": True, "checkpoint_minutes": 0}
    return fastdg.fit(model, data, fastdg.MatchDG(contrastive_epochs=1), 2, out=out, **options, **changes)


def test_a_version_1_checkpoint_resumes_within_its_epoch(tmp_path):
    saved = torch.load(shutil.copy(V1 / "checkpoint.pt", tmp_path), weights_only=True)
    assert (saved["stage"], saved["loop"]["epoch"], saved["loop"]["step"]) == (1, 1, 1)
    history = tiny_run(tmp_path)
    assert history[:2] == saved["history"] and [record["epoch"] for record in history] == [1, 1, 2]
    final = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert final["loop"]["optimizers"]["main"][0]["step"] == 6
    torch.testing.assert_close(final["model"], saved["model"], rtol=0, atol=0.01)  # Two small steps on.


def test_a_setting_newer_than_the_checkpoint_may_not_change_either(tmp_path):
    shutil.copy(V1 / "checkpoint.pt", tmp_path)
    with pytest.raises(ValueError, match=r"max_grad_norm \(None there, 5 here\)"):
        tiny_run(tmp_path, max_grad_norm=5)


@pytest.mark.parametrize("name", ["v1/matchdg-phase-1", "v1/dann-averaged", "v1/lisa-float16", "v2/swad-cosine"])
@pytest.mark.not_repeated
def test_a_checkpoint_resumes_to_the_end_that_its_writer_reached(name, tmp_path):
    saved = torch.load(shutil.copy(FIXTURES / f"{name}.pt", tmp_path / "checkpoint.pt"), weights_only=True)
    assert saved["format_version"] == int(name[1]) and saved["loop"]["step"] > 0
    reached = runpy.run_path(str(FIXTURES / "runs.py"))["run"](Path(name).name, tmp_path)
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    rounding = 1e-3 if "float16" in name else 1e-5
    torch.testing.assert_close(reached["weights"], expected["weights"], rtol=rounding, atol=rounding / 10)
    for record, old in zip(reached["history"], expected["history"], strict=True):
        assert old.pop("val_domains", None) in (None, record.get("val_domains"))
        assert old.pop("stage") == record["stage"]
        assert {key: record[key] for key in old} == pytest.approx(old, rel=rounding)


def test_every_released_signature_still_takes_its_arguments():
    def spelt(parameter):
        return parameter.name + ("" if parameter.default is parameter.empty else f"={parameter.default!r}")

    for name, old in json.loads((V1 / "signatures.json").read_text()).items():
        if name.endswith("irm_penalty"):  # The changelog has an upgrade step for the first argument's name.
            old["positional"][0] = "outputs"
        parameters = inspect.signature(attrgetter(name)(fastdg)).parameters.values()
        positional = [spelt(p) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        assert positional[: len(old["positional"])] == old["positional"], name
        # None now stands for the objective's first metric, which for classification is accuracy.
        now = {spelt(p).replace("select=None", "select='accuracy'") for p in parameters if p.kind is not p.VAR_KEYWORD}
        if name == "read_data":  # It takes every setting of the data.
            now |= set(map(spelt, inspect.signature(Request).parameters.values()))
        released = {*old["positional"], *old["keyword"]}
        assert released <= now and all("=" in new for new in now - released), name


def test_a_later_checkpoint_is_refused(tmp_path):
    torch.save({"format_version": 99}, tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match="format version 99"):
        tiny_run(tmp_path)


def shape_of(value, path=()):
    """Each leaf's path and type."""
    if not isinstance(value, dict):
        return {(path, type(value))}
    return {leaf for key, item in value.items() for leaf in shape_of(item, (*path, key))}


def test_results_and_metrics_keep_every_version_1_key(arrays, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    flags = ["--test-domains", "sketch", "--epochs", "1", "--contrastive-epochs", "1", "--matching", "nearest"]
    assert main(["train", "--data", str(tmp_path / "d.npz"), "--out", str(tmp_path), *flags]) == 0

    def read(folder):
        records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return shape_of({"results": json.loads((folder / "results.json").read_text()), **dict(enumerate(records))})

    assert read(V1) <= read(tmp_path)


def test_a_version_1_search_continues_with_no_trial_run_again(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "search-v1", tmp_path / "copy"))
    stored = json.loads(Path("found/search.json").read_text())
    weights = load_file("found/best/model.safetensors")
    flags = "--data t.csv --test-domains d --methods erm coral --trials 3 --epochs 2 --jobs 1 --device cpu --out found"
    assert main(["search", *flags.split()]) == 0
    continued = json.loads(Path("found/search.json").read_text())
    assert continued["trials"][:-1] == stored["trials"]  # with their seconds, which no second run would repeat
    torch.testing.assert_close(load_file("found/best/model.safetensors"), weights, rtol=0, atol=0)
    assert Path("found/report.html").is_file()


def test_a_version_1_model_of_a_table_predicts_what_it_did(capsys):
    folder = FIXTURES / "search-v1"
    assert main(["predict", str(folder / "found/best"), str(folder / "t.csv"), "--device", "cpu"]) == 0
    predicted = pd.read_csv(io.StringIO(capsys.readouterr().out))
    pd.testing.assert_frame_equal(predicted, pd.read_csv(folder / "predictions.csv"), atol=1e-3)
