"""A comparison's names, its figure and report, data sets' own settings, held-out inputs and checkpoints."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from commands import contents, refused, run, stored
from safetensors.torch import load_file

import fastdg
from fastdg.experiment.job import Job

NAME = "../<b>O&r_s (k=2)"
QUICK = "--backbone mlp --no-fit-head --no-baseline"


def texts(file):
    return [one.text for one in ElementTree.parse(file).iter("{http://www.w3.org/2000/svg}text")]


def test_named_methods_on_data_sets_with_their_own_settings(experiment):
    Path("all.yaml").write_text("training: {epochs: 1, lr: 0.5}")
    Path("own.yaml").write_text(
        "data: {source: d.npz, test_domains: [test], unlabelled: held-out}\ntraining: {epochs: 2, batch_size: 8}"
    )
    Path("two.yml").write_text("data: {source: d.npz, test_domains: [c_&]}")
    flags = f"--config all.yaml --methods Plain=erm '{NAME}=coral --penalty=2' --batch-size 64 --seeds 2 {QUICK}"
    run(f"compare --data own.yaml two.yml {flags} --out c")
    for name, epochs in (("own", 2), ("two", 1)):
        last = stored("c/compare.json")["data_sets"][name]["runs"][-1]
        assert last["method"] == NAME and ".." not in last["folder"]
        config = stored(f"c/{name}/{last['folder']}/results.json")["config"]
        assert [config[key] for key in ("epochs", "lr", "batch_size", "penalty")] == [epochs, 0.5, 64, 2]
        assert config["with_unlabelled"] == (name == "own")
    assert texts("c/compare.svg").count(NAME) == 2 and NAME in texts("c/two/compare.svg")
    page = Path("c/report.html").read_text(encoding="utf-8")
    assert page.count("Worst test groups") == page.count("(95% interval)") == 2
    for text in (page, Path("c/compare.md").read_text(encoding="utf-8")):
        assert "<b>O" not in text and "&lt;b&gt;O&amp;r" in text and "unlabelled inputs in own" in text
    latex = Path("c/own/compare.tex").read_text(encoding="utf-8")
    assert latex.count(r"O\&r\_s (k=2) aligned to each held-out") == latex.count(r"\caption") == 3
    assert pd.read_csv("c/compare.csv").unlabelled.fillna("").tolist() == ["", "", "", "held-out", "", "held-out"]

    run(f"compare --data two.yml {flags} --out c/two")
    Path("c/compare.svg").write_text("<svg/>")
    assert "compare.svg" in refused(f"compare --data own.yaml two.yml {flags} --out c")
    assert "data.source" in refused("compare --data all.yaml --methods erm --out other")
    assert "two methods the name" in refused("compare --data d.npz --methods A=erm A=coral --out other")


def test_held_out_inputs_are_aligned_to_and_their_labels_are_not(experiment, arrays):
    def weights(out, **changed):
        np.savez("d.npz", **arrays | changed)
        aligned = experiment.updated(data={"unlabelled": "held-out"})
        fastdg.compare(aligned, out, methods=["coral"], seeds=1, baseline=False)
        assert "coral" in texts(f"{out}/compare.svg")
        return torch.cat([one.flatten() for one in load_file(f"{out}/coral/test/seed-0/model.safetensors").values()])

    held, first = arrays["domain"] == "test", weights("a")
    assert torch.equal(first, weights("b", y=np.where(held, arrays["y"][::-1], arrays["y"])))
    assert not torch.equal(first, weights("c", x=arrays["x"] * np.float32(1 + held[:, None])))
    assert "needs test data" in refused("train --data d.npz --unlabelled held-out --method coral --out r")


def test_a_checkpoint_outlasts_its_run_only_if_that_was_asked(experiment, monkeypatch):
    def compare(seeds, epochs=1, **more):
        longer = experiment.updated(training={"epochs": epochs, "schedule": "constant"})
        fastdg.compare(longer, "c", seeds=seeds, baseline=False, **more)
        return [file.parent.name for file in Path("c").rglob("checkpoint*")]

    def stop(*_):
        raise KeyboardInterrupt

    assert compare(1, keep_checkpoints=True) == ["seed-0"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Job, "_report", stop)
        compare(2)
    assert Path("c/erm/test/seed-1/checkpoint.pt").exists()
    assert compare(2) == ["seed-0"]
    before = contents("c/erm")
    assert compare(3) == ["seed-0"] and before.items() <= contents("c/erm").items()
    assert compare(2, epochs=2) == ["seed-0"]
    assert [folder.name for folder in Path("c/superseded/erm/test").iterdir()] == ["seed-1"]
    assert stored("c/erm/test/seed-1/results.json")["config"]["epochs"] == 2
