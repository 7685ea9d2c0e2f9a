import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastdg import ERM, Predictor, evaluate, read_data
from fastdg.cli import main
from fastdg.methods import METHODS

pytestmark = pytest.mark.sampled


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, arrays):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", **arrays)


def train(flags):
    assert main(["train", *flags.split(), "--out", "run"]) == 0
    return json.loads(Path("run/results.json").read_text())


@pytest.mark.not_repeated
def test_the_default_data_trains_and_prints_each_domain(capsys):
    results = train("--epochs 1 --contrastive-epochs 1 --image-size 8")
    assert list(results["splits"]["test"]["domains"]) == ["0", "90"]
    assert results["val_accuracy"] > 0.5
    assert results["match_overlap"] > 0.02  # twice chance, after a single epoch at a quarter of the pixels
    assert {"match_infonce", "match_distance"} <= results["backends"].keys()
    assert f"{results['splits']['test']['domains']['90']['accuracy']:.1%}" in capsys.readouterr().out


def test_the_saved_model_gives_the_reported_accuracy():
    flags = "--epochs 3 --contrastive-epochs 1 --max-grad-norm 5 --precision float32"  # as `evaluate` computes
    results = train(f"--data d.npz --test-domains sketch {flags}")
    assert results["config"]["max_grad_norm"] == 5
    predictor = Predictor.load("run")
    assert (predictor.blueprint.backbone, predictor.blueprint.classes) == ("adapter", ["cat", "dog", "elk"])
    model, test = predictor.module.to(results["config"]["device"]), read_data("d.npz", test_domains=["sketch"]).test
    assert evaluate(model, test) == results["splits"]["test"]


def test_test_domains_steer_nothing(arrays):
    arrays["x"][arrays["domain"] == "sketch"] *= -100
    np.savez("changed.npz", **arrays)
    for name in ("d", "changed"):
        main(f"train --data {name}.npz --test-domains sketch --epochs 2 --contrastive-epochs 1 --device cpu".split())
    first, second = (Path(f"runs/{name}-matchdg-1/metrics.jsonl").read_text() for name in ("d", "changed"))
    assert first == second


def test_an_image_folder_trains_with_timms_normalisation():
    pytest.importorskip("timm")
    for domain in "abc":
        for colour in ("red", "blue"):
            Path("images", domain, colour).mkdir(parents=True)
            for i in range(3):
                Image.new("RGB", (20, 30), colour).save(f"images/{domain}/{colour}/{i}.jpg")
    results = train(
        "--data images --test-domains c --backbone test_resnet --no-pretrained --image-size 32 "
        "--epochs 1 --contrastive-epochs 1"
    )
    blueprint = Predictor.load("run").blueprint
    assert results["classes"] == ["blue", "red"]
    assert blueprint.input_shape == [3, 32, 32]
    assert blueprint.normalisation["mean"] == blueprint.normalisation["std"] == [127.5] * 3


def test_runs_get_folders_of_their_own(capsys):
    flags = ["train", "--data", "d.npz", "--method", "erm", "--epochs", "1"]
    assert [main(flags), main(flags), main([*flags, "--out", "runs/d-erm-1"])] == [0, 0, 2]
    assert "already holds a run" in capsys.readouterr().err
    assert json.loads(Path("runs/d-erm-2/results.json").read_text())["test_accuracy"] is None


def test_a_registered_method_gets_its_flags(monkeypatch, capsys):
    @dataclass(frozen=True)
    class Mine(ERM, flag="mine"):
        warm_up: int = field(default=1, metadata={"help": "steps"})

    monkeypatch.setitem(METHODS, "mine", Mine)
    config = train("--data d.npz --method mine --warm-up 7 --tau 0.1 --epochs 1")["config"]
    assert (config["method"], config["warm_up"]) == ("mine", 7)
    assert "--tau has no effect on mine" in capsys.readouterr().err


def test_a_flag_is_a_number_or_null_only_where_its_setting_takes_one():
    config = train("--data d.npz --method erm --epochs 1 --lr 1e-3 --head-lr null --tag null")["config"]
    assert [config[key] for key in ("lr", "head_lr", "tag")] == [0.001, None, "null"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data nowhere", "rotated-digits"),
        ("--data pickled.npz", "pickle"),
        ("--data partial.npz", "lacks y"),
        ("--data nan.npz", "NaN"),
        ("--data text.npz", "not an .npz"),
        ("--data . --backbone cnn", "no images"),
        ("--data d.npz --test-domains cartoon", "art, photo, sketch"),
        ("--data d.npz --train-domains art --method matchdg", "two training domains"),
        ("--data d.npz --backbone cnn", "takes images"),
        ("--data d.npz --backbone resnet18", "pip install timm"),
        ("--data d.npz --image-size 8", "--image-size"),
        ("--epochs 1.5", "--epochs"),
        ("--epo 1", "--epo"),
        ("--schedule steep", "cosine"),
        ("--average-weights often", "swad"),
        ("--data d.npz --select rmse", "balanced_accuracy"),
        ("--data d.npz --val-domains cartoon", "art, photo, sketch"),
        ("--data d.npz --val-domains art --test-domains art", "both a validation and a test"),
        ("--data d.npz --mean 1 2", "1 or 8"),
        ("--std 0", "--std"),
        ("--tensorboard", "fastdg[tensorboard]"),
        ("--method absent.py:Mine", "absent.py"),
        ("--config absent.yaml", "absent.yaml"),
        ("--data d.npz --device abacus", "abacus"),
        ("--tau 0", "tau"),
        ("--epochs 0", "--epochs"),
        ("--lr nan", "--lr"),
        ("--method best", "matchdg"),
        ("--resume", "--out"),
        ("--data d.npz --method mixup --layer nowhere", "featurizer.backbone"),
        ("--data d.npz --class-map cow=elk", "cat, dog, elk"),
        ("--data d.npz --digits 5", "--digits"),
        ("--data d.npz --backbone absent.py", "absent.py"),
        ("--data d.npz --model hduva --zy-dim 0", "--zy-dim"),
        ("--data wilds:imagenet --backbone cnn", "camelyon17"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(arrays, capsys, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    np.savez("pickled.npz", **arrays | {"y": arrays["y"].astype(object)})
    np.savez("partial.npz", x=arrays["x"], domain=arrays["domain"])
    np.savez("nan.npz", **arrays | {"x": arrays["x"] * np.nan})
    Path("text.npz").write_text("x,y,domain")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["train", *flags.split()]))
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()
