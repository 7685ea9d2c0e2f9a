"""Flags that must keep working, users' own files, and what can go wrong around a run."""

import io
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fastdg.cli import main
from fastdg.predicting import Predictor
from fastdg.train import checkpoint

QUICK = "train --data d.npz --test-domains sketch --epochs 1 --out run"
pytestmark = [pytest.mark.sampled, pytest.mark.not_repeated]

READING = (
    "--data-dir --test-domains --train-domains --class-map --path-column --label-column --domain-column "
    "--object-column --split-column --digits --skip-bad-images"
)
RUNNING = (
    f"{READING} --data --out --image-size --no-augment --no-check-inputs --backbone --no-pretrained --model "
    "--topic-backbone --domain-backbone --gamma-y --zy-dim --zd-dim --zx-dim --topic-dim --beta-y --beta-d --beta-x "
    "--beta-t --epochs --batch-size --lr --max-grad-norm --select --freeze-batch-norm --no-freeze-batch-norm "
    "--average-weights --no-average-weights --device --precision --workers --memory-gib --checkpoint-minutes "
    "--matching --contrastive-epochs --contrastive-batch-size --match-every --tau --penalty --penalty-on --metric "
    "--approximate --no-approximate --convention --alternate --no-alternate --alpha --beta --layer --balance-groups "
    "--no-balance-groups --p-intra-domain --warm-up --bottleneck"
)
RELEASED = {
    "train": f"{RUNNING} --method --seed --resume --tag",
    "compare": f"{RUNNING} --methods --seeds",
    "data": f"{READING} --json",
    "predict": "--data-dir --path-column --skip-bad-images --device --workers",
    "check": "--device",
}
METHODS = """
from __future__ import annotations
import math
import fastdg

class Odd(fastdg.Method):
    penalty: str = fastdg.setting("low", "100% a word")
    tau: int = 1
    lr: float = fastdg.setting(0.5, "its own rate")
    out: bool = False
    name: str = "odd"
    warmup: int = 0
    widths: tuple[int, ...] = (1,)

class Slip(fastdg.Method):
    where: str = "losses"

    def setup(self):
        if self.where == "refusal":
            raise ValueError("this needs more domains")
        if self.where == "setup":
            1 / 0

    def losses(self, batch, outputs):
        raise ValueError("a slip")
"""
NETWORK = """
from torch import nn
def build_feat_extract_net(dim_y, remove_last_layer):
    network = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    network[1].running_var.fill_({variance})
    return network
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, arrays):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", **arrays)
    Path("m.py").write_text(METHODS)


def run(command):
    return main(command.split())


def config(folder="run"):
    return json.loads(Path(folder, "results.json").read_text())["config"]


@pytest.mark.parametrize("command", RELEASED)
def test_every_released_flag_is_still_offered(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    offered = set(re.findall(r"\[?(--[\w-]+)", capsys.readouterr().out.partition("\n\n")[0]))
    assert set(RELEASED[command].split()) <= offered


def test_released_spellings_keep_their_values(arrays):
    np.savez("d.npz", **arrays | {"domain": np.repeat(["007", "null", "1e3"], 60)})
    flags = "--class-map cat=pet --class-map dog=pet --tag=null --lr .01 --batch-size=016 --average-weights --seed 08"
    assert run(f"{QUICK} --test-domains 007 {flags} --method dann --alternate --no-alternate --penalty 1e-2") == 0
    expected = {"test_domains": ["007"], "tag": "null", "lr": 0.01, "batch_size": 16, "average_weights": True}
    assert config().items() >= (expected | {"alternate": False, "penalty": 0.01, "seed": 8}).items()
    assert Predictor.load("run").blueprint.classes == ["elk", "pet"]
    assert run("train --config run/config.yaml --out again") == 0 and config("again") == config()


def test_a_setting_that_may_be_text_keeps_what_is_not_its_number(arrays):
    np.savez("d.npz", **arrays)
    Path("own.py").write_text("import fastdg\nclass Own(fastdg.Method):\n    at: int | str = 0\n")
    for typed, expected in (("1.5", "1.5"), ("null", "null"), ("2", 2)):
        assert run(f"{QUICK}-{typed} --method own.py:Own --at {typed}") == 0
        assert config(f"run-{typed}")["at"] == expected


@pytest.mark.parametrize("setting", ["clip_numbers", "crop_long_images"])
def test_a_run_is_not_resumed_on_inputs_that_are_encoded_otherwise(arrays, capsys, setting):
    np.savez("d.npz", **arrays)
    assert run(f"{QUICK} --method erm") == 0
    assert run(f"train --resume --out run --{setting.replace('_', '-')}") == 2
    assert f"{setting} (False there, True here)" in capsys.readouterr().err


def test_each_method_has_its_own_settings(capsys):
    with pytest.raises(SystemExit, match="0"):
        run("train --method m.py:Odd --help")
    assert "--method.lr X Odd: its own rate" in " ".join(capsys.readouterr().out.split())
    flags = "--penalty high --tau 2 --method.lr 3 --lr 0.1 --method.out --name x --warmup 4 --widths 5 6 --alpha 1"
    assert run(f"{QUICK} --method m.py:Odd {flags}") == 0
    assert "--alpha has no effect on Odd" in capsys.readouterr().err
    assert run("train --resume --out run") == 0
    expected = {"penalty": "high", "tau": 2, "method.lr": 3, "lr": 0.1, "out": True, "name": "x", "warmup": 4}
    assert config().items() >= (expected | {"widths": [5, 6]}).items()
    assert run("compare --data d.npz --test-domains art --methods coral m.py:Odd --penalty 2 --epochs 1 --seeds 1") == 0
    assert {config(path)["penalty"] for path in Path("runs").glob("*/*/art/seed-0")} == {2.0, "2"}


def test_a_bug_in_a_method_gets_a_traceback_and_a_refusal_a_line(capsys):
    assert run(f"{QUICK} --method m.py:Slip --where refusal") == 2 and "more domains" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        run(f"{QUICK} --method m.py:Slip --where setup")
    with pytest.raises(ValueError, match="a slip"):
        run(f"{QUICK} --method m.py:Slip --where losses")
    Path("bad.py").write_text("import fastdg\nfastdg.nothing")
    assert run("train --method bad.py:Mine") == 2 and "bad.py, line 2" in capsys.readouterr().err
    assert run("train --method m.py:math") == 2 and "subclass of fastdg.Method" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "said"), [(OSError, 1, "cannot write"), (KeyboardInterrupt, 130, "interrupted")]
)
def test_a_run_whose_first_checkpoint_fails_starts_afresh(error, status, said, monkeypatch, capsys):
    class Failing(io.BytesIO):
        def write(self, contents):
            if self.tell() > 5000:  # within torch's writer, which hides the cause behind an error of its own
                raise error
            return super().write(contents)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "write", lambda contents, file, write=checkpoint.write: write(contents, Failing()))
        assert run(f"{QUICK} --method erm --resume") == status and said in capsys.readouterr().err
    assert not list(Path("run").glob(".*partial"))
    assert run("train --resume --out run") == 0 and config()["method"] == "erm"


def test_nothing_is_guessed_from_a_files_weights(capsys):
    for variance in (1, 2):
        Path("net.py").write_text(NETWORK.format(variance=variance))
        assert run(f"{QUICK}{variance} --method erm --backbone net.py") == 0
        out, err = capsys.readouterr()
        assert "learning rate 0.0001 (0.003 for the head); inputs normalised by mean" in out and "--pretrained" in err
    assert config("run1") == config("run2")
    assert run(f"{QUICK} --method erm --backbone net.py --pretrained --lr 0.5 --mean 1 --std 2") == 0
    assert "rate 0.5, batch norm frozen; inputs normalised by mean 1 1 1 ... and std 2 2" in capsys.readouterr().out
    assert Predictor.load("run", trust_code=True).blueprint.normalisation["std"] == [2] * 8


@pytest.mark.not_repeated
@pytest.mark.parametrize(("flags", "fitted"), [("", True), ("--lr 1e-4", True), ("--lr 1e-4 --no-fit-head", False)])
def test_giving_a_rate_keeps_a_pretrained_networks_fitted_head(flags, fitted):
    Path("net.py").write_text(NETWORK.format(variance=1))
    assert run(f"{QUICK} --method erm --backbone net.py --pretrained {flags}") == 0
    assert config()["fit_head"] == fitted


@pytest.mark.not_repeated
def test_a_run_that_an_older_release_began_with_a_rate_gains_no_fitted_head():
    Path("net.py").write_text(NETWORK.format(variance=1))
    Path("old.yaml").write_text("format_version: 2\ndata: {encoding_version: 2}\n")
    assert run(f"{QUICK} --config old.yaml --method erm --backbone net.py --pretrained --lr 1e-4") == 0
    assert not config()["fit_head"]


def test_validation_at_chance_gets_a_warning(arrays, capsys):
    assert run(f"{QUICK} --method erm --epochs 4") == 0 and "chance" not in capsys.readouterr().err
    np.savez("d.npz", **arrays | {"x": arrays["x"] * 0})
    assert run(f"{QUICK}2 --method erm") == 0 and "warning: validation ended at chance" in capsys.readouterr().err


def test_a_name_that_the_console_lacks_is_escaped(arrays, monkeypatch):
    np.savez("d.npz", **arrays | {"domain": np.repeat(["東京", "photo", "sketch"], 60)})
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run(f"{QUICK} --method erm") == 0 and rb"\u6771\u4eac" in console.buffer.getvalue()


def test_training_outlives_its_reader(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert run(f"{QUICK} --method erm --epochs 2") == 0
    assert config()["epochs"] == 2


def test_many_domains_print_as_the_worst_few(capsys):
    x = torch.randn(800, 2, generator=torch.Generator().manual_seed(0)).numpy()
    labels = (x[:, 0] > 0) ^ (np.arange(800) // 8 == 77)
    np.savez("d.npz", x=x, y=labels.astype(int), domain=np.arange(800) // 8)
    assert run("train --data d.npz --method erm --epochs 2 --out run") == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 25 and lines[2].startswith("classifier 1: ")
    assert next(line for line in lines if line.startswith("train") and "(all" not in line).split()[1] == "77"
    assert len(json.loads(Path("run/results.json").read_text())["splits"]["train"]["domains"]) == 100
