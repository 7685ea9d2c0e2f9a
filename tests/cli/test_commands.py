import csv
import io
import json
import statistics
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from steps import around_steps

import fastdg
from fastdg.cli import main

pytestmark = pytest.mark.sampled

NAMES = ("<script>alert(1)<", "=1+1")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, arrays):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", **arrays | {"domain": np.where(arrays["domain"] == "art", "=a|<b>", arrays["domain"])})


@pytest.fixture
def image_run(capsys):
    rng = np.random.default_rng(0)
    for domain in ("a", '"b', "c"):
        for label, name in enumerate(NAMES):
            Path("images", domain, name).mkdir(parents=True)
            for i in range(8):
                pixels = rng.integers(200, size=(9, 12, 3)) + 10 * label
                Image.fromarray(pixels.astype(np.uint8)).save(f"images/{domain}/{name}/{i}.png")
    assert (
        main(
            [
                "train",
                "--data",
                "images",
                "--test-domains",
                "c",
                "--backbone",
                "cnn",
                "--epochs",
                "2",
                "--contrastive-epochs",
                "2",
                "--out",
                "run",
            ]
        )
        == 0
    )
    capsys.readouterr()
    return json.loads(Path("run/results.json").read_text())


def predictions(capsys, *words):
    assert main(["predict", "run", *words]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_predictions_reproduce_the_test_accuracy_and_stay_text(image_run, capsys):
    rows = predictions(capsys, "images/c")
    right = [row["class"].removeprefix("'") == Path(row["name"]).parent.name for row in rows]
    assert len(rows) == 16 and statistics.mean(right) == image_run["test_accuracy"]
    assert {row["class"] for row in rows} <= {NAMES[0], "'=1+1"}

    model = fastdg.load("run")
    probability = model(model.preprocess(Image.open(rows[3]["name"]))[None]).softmax(1).max().item()
    assert model.classes == list(NAMES) and probability == pytest.approx(float(rows[3]["probability"]), abs=1e-5)
    Path("some.csv").write_text(f"path\n{rows[3]['name']}\n")
    assert (
        predictions(capsys, "some.csv")[0]["class"]
        == predictions(capsys, rows[3]["name"])[0]["class"]
        == rows[3]["class"]
    )

    Path(rows[0]["name"]).write_text("broken")
    assert main(["predict", "run", "images/c"]) == 2 and rows[0]["name"] in capsys.readouterr().err
    assert len(predictions(capsys, "images/c", "--skip-bad-images")) == 15


def test_predictions_for_arrays(arrays, capsys):
    assert (
        main(
            ["train", "--data", "d.npz", "--test-domains", "sketch", "--method", "erm", "--epochs", "1", "--out", "run"]
        )
        == 0
    )
    capsys.readouterr()
    right = np.array([row["class"] for row in predictions(capsys, "d.npz")]) == arrays["y"]
    assert right[120:].mean() == json.loads(Path("run/results.json").read_text())["test_accuracy"]
    np.save("narrow.npy", arrays["x"][:, :3])
    for words, message in (
        (["run", "narrow.npy"], "shape [8]"),
        (["run", "gone"], "gone"),
        ([".", "d.npz"], "not a finished run"),
    ):
        assert main(["predict", *words]) == 2 and message in capsys.readouterr().err


def test_the_report_has_each_part_stands_alone_and_keeps_names_as_text(image_run):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda name, attributes: tags.append((name, dict(attributes))),
        texts.append,
    )
    parser.feed(Path("run/report.html").read_text(encoding="utf-8"))
    parts = {
        "Phase 1: contrastive",
        "Classifier",
        "Accuracy by domain",
        "Confusion matrix (test)",
        "By class",
        "By domain",
        "Matched rows",
        "Measures",
        "Worst groups (test)",
        "Calibration (test)",
    }
    assert parts | {*NAMES, '"b', f"{image_run['test_accuracy']:.1%}"} <= set(texts)
    assert not {"script", "link"} & {name for name, _ in tags}
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    wrong = round(16 * (1 - image_run["test_accuracy"]))
    assert len(sources) == 24 + min(wrong, 12) and all(source.startswith("data:image/png") for source in sources)


def test_data_prints_counts(capsys):
    assert main(["data", "d.npz"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["cat", "20", "20", "20", "60"]


@pytest.mark.not_repeated
def test_compare_tabulates_skips_finished_runs_and_refuses_other_settings(capsys):
    command = [
        "compare",
        "--data",
        "d.npz",
        "--methods",
        "erm",
        "mixup --alpha 1",
        "--seeds",
        "2",
        "--out",
        "c",
        "--epochs",
        "1",
        "--batch-size",
        "99",
    ]
    assert main(command) == 0
    first = capsys.readouterr().out
    runs = [json.loads(path.read_text()) for path in Path("c").glob("mixup*/photo/*/results.json")]
    assert len(list(Path("c").rglob("results.json"))) == 12 and [run["config"]["alpha"] for run in runs] == [1, 1]
    rows = {
        (row["method"], row["held_out"]): row for row in csv.DictReader(Path("c/compare.csv").read_text().splitlines())
    }
    accuracies = [run["test_accuracy"] for run in runs]
    assert float(rows["mixup --alpha 1", "photo"]["test_accuracy_std"]) == pytest.approx(statistics.stdev(accuracies))
    assert ("erm", "'=a|<b>") in rows and "| =a\\|&lt;b&gt; |" in Path("c/compare.md").read_text(encoding="utf-8")
    assert f"{100 * statistics.mean(accuracies):.1f} ± " in first

    with around_steps(lambda *step: pytest.fail("a finished run trained again")):
        assert main(command) == 0 and capsys.readouterr().out == first
        assert main([*command, "--lr", "0.1"]) == 2 and "lr (0.003 there, 0.1 here)" in capsys.readouterr().err
