"""`adapt` on made-up shifts whose right answer is known."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import RELEASED, contents, predicted, refused, run, stored

import fastdg

pytestmark = pytest.mark.filterwarnings("ignore::fastdg.predicting.predictor.InputWarning")
TRAIN = "train --learner linear --device cpu --out run --data"


@pytest.fixture
def rng(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return np.random.default_rng(0)


def clusters(rng, rows, spread):
    """Three tight classes, each of which moves in its own way in each domain."""
    labels, centres = rng.integers(3, size=rows), 3 * np.eye(3, 12) + spread * rng.normal(size=(3, 12))
    return (centres[labels] + rng.normal(size=(rows, 12)) * 0.9).astype(np.float32), labels


def train_on_clusters(rng, spread):
    x, y = map(np.concatenate, zip(*(clusters(rng, 240, spread) for _ in range(8)), strict=True))
    np.savez("old.npz", x=x, y=y, domain=np.repeat(np.arange(8), 240))
    run(f"{TRAIN} old.npz")


def accuracy(folder, x, y):
    return (fastdg.Predictor.load(folder).predict(x)["class"] == y).mean()


def test_it_gains_on_rows_that_it_was_not_shown_and_is_an_ordinary_run(rng, read_page):
    train_on_clusters(rng, 0.8)
    before, gains = contents("run"), []
    for number in range(4):
        x, y = clusters(rng, 600, 0.8)
        np.savez("new.npz", x=x[:300])
        said = run(f"adapt run new.npz --out adapted{number}").out
        gains.append(accuracy(f"adapted{number}", x[300:], y[300:]) - accuracy("run", x[300:], y[300:]))
    summary, predictor = stored("adapted3/adapt.json"), fastdg.Predictor.load("adapted3")
    assert np.mean(gains) > 0.03 and contents("run") == before
    assert all(step["gain"] > 0 for step in summary["steps"]) and summary["steps"]
    assert summary["estimate"]["low"] < summary["estimate"]["value"] <= summary["estimate"]["high"]
    assert "change in what the inputs mean" in said and "holds no row" in said
    assert "Steps" in read_page("adapted3/report.html")[1]
    assert predictor.predict(x[:1])["probability"][0] == pytest.approx(predictor.predict(x)["probability"][0], abs=1e-5)
    assert predictor.export("model.pt2").difference < 1e-3
    assert pd.read_csv("adapted3/to_label.csv")["name"].is_unique
    one_class = fastdg.adapt("run", x[y == 0], "one class")["passed_over"]
    assert [step["name"] for step in one_class if "lack" in step["reason"]] == ["self-training", "smoothing"]
    assert "adapted already" in refused("adapt adapted3 new.npz --out again")


def test_with_no_shift_it_does_nothing_and_says_so(rng):
    train_on_clusters(rng, 0)
    x, y = clusters(rng, 900, 0)
    np.save("new.npy", x[y == 1])
    assert "nothing is changed" in run("adapt run new.npy --out adapted").out
    pd.testing.assert_frame_equal(predicted("adapted new.npy"), predicted("run new.npy"))
    assert max(stored("adapted/adapt.json")["shift"]["classes"], key=lambda one: one["new"])["name"] == 1


def test_a_step_that_helps_only_while_the_classes_are_even_is_passed_over(rng):
    """Each domain is moved along the line between the classes. Centring undoes that, and ruins a single class."""
    y = rng.integers(2, size=1800)
    x = rng.normal(size=(1800, 2)) + np.outer(1.5 * y + np.repeat(np.linspace(-1.5, 1.5, 6), 300), [1, 0])
    np.savez("old.npz", x=x, y=y, domain=np.repeat(np.arange(6), 300))
    run(f"{TRAIN} old.npz")
    new = rng.normal(size=(300, 2)) + np.array([1.5, 0])
    summary = fastdg.adapt("run", new, "adapted")
    centring = next(step for step in summary["passed_over"] if step["name"] == "centring")
    assert centring["gain"] > 0.03 and centring["skewed_gain"] < -0.1
    assert accuracy("adapted", new, 1) > accuracy("run", new, 1) - 0.01


def sites(rng, names, rows, sign=1):
    frames = []
    for name in names:
        age, ward = rng.normal(50, 10, rows), rng.choice(["east", "west"], rows)
        cost = 1000 + sign * 8 * age + 50 * (ward == "east") + rng.normal(0, 60) + rng.normal(0, 20, rows)
        frames.append(pd.DataFrame({"age": age.round(1), "ward": ward, "label": cost.round(1), "domain": name}))
    return pd.concat(frames, ignore_index=True)


def test_a_few_labels_mend_a_regression_and_its_intervals_cover(rng):
    sites(rng, range(12), 100).to_csv("old.csv", index=False)
    run(f"{TRAIN} old.csv")
    new = sites(rng, ["new"], 500).assign(label=lambda frame: frame["label"] + 150, ward="east")
    new.assign(label=new["label"].where(new.index < 10)).drop(columns="domain").to_csv("new.csv", index=False)
    run("adapt run new.csv --out adapted")
    summary, errors = (
        stored("adapted/adapt.json"),
        [(predicted(f"{f} new.csv")["label"] - new["label"]).abs().mean() for f in ("run", "adapted")],
    )
    assert (
        summary["labels"] == 10
        and "labels" in [step["name"] for step in summary["steps"]]
        and errors[1] < 0.8 * errors[0]
    )
    assert summary["shift"]["columns"][0]["name"] == "ward" and pd.read_csv("adapted/to_label.csv")["name"].min() >= 10

    new[:200].to_csv("new.csv", index=False)
    assert fastdg.adapt("run", "new.csv", "adapted")["coverage_from"] == "the new data's labels"
    answers = fastdg.Predictor.load("adapted").predict(new[200:], coverage=0.9)
    assert new["label"][200:].between(answers["low"], answers["high"]).mean() == pytest.approx(0.9, abs=0.06)


def test_labels_show_a_change_of_meaning_that_no_rehearsal_could(rng):
    x, y = clusters(rng, 900, 0)
    train_on_clusters(rng, 0)
    swapped = (y + 1) % 3
    summary = fastdg.adapt("run", x[:600], "adapted", labels=[*swapped[:200], *[None] * 400])
    assert accuracy("adapted", x[600:], swapped[600:]) == pytest.approx(summary["estimate"]["value"], abs=0.06)
    assert summary["estimate"]["value"] > 0.85


def test_the_labels_that_it_asks_for_are_used_and_its_interval_holds(rng):
    """Each of them is the only label of its cluster, so cross-validation alone would find them useless."""
    train_on_clusters(rng, 0)
    held = []
    for _ in range(3):
        centres, cluster = 4 * rng.normal(size=(12, 12)), rng.integers(12, size=360)
        x, y = (centres[cluster] + 0.2 * rng.normal(size=(360, 12))).astype(np.float32), cluster % 3
        fastdg.adapt("run", x, "adapted")
        asked = set(pd.read_csv("adapted/to_label.csv")["name"][:12])
        labels = [label if row in asked else None for row, label in enumerate(y)]
        estimate, truth = fastdg.adapt("run", x, "adapted", labels=labels)["estimate"], accuracy("adapted", x, y)
        held.append((estimate["low"] <= truth <= estimate["high"], truth - accuracy("run", x, y)))
    assert all(holds for holds, _ in held) and max(gain for _, gain in held) > 0.4


def test_a_searchs_sets_cover_in_new_domains(rng):
    x, y = map(np.concatenate, zip(*(clusters(rng, 150, 0.9) for _ in range(40)), strict=True))
    np.savez("old.npz", x=x[:3000], y=y[:3000], domain=np.repeat(np.arange(20), 150))
    np.save("new.npy", x[3000:])
    run("search --data old.npz --learners linear --jobs 1 --out found")
    for coverage in (0.9, 0.99):
        sets = predicted(f"found new.npy --coverage {coverage}", dtype=str)["set"].str.split("|")
        assert np.mean([str(true) in some for true, some in zip(y[3000:], sets, strict=True)]) == pytest.approx(
            coverage, abs=0.05
        )
    assert 1.2 < sets.map(len).mean() < 3
    run(f"{TRAIN} old.npz")
    assert "no answers from held-out domains" in refused("predict run new.npy --coverage 0.9")
    run(f"{TRAIN} old.npz --val-domains 1 2 --out other")
    assert "set" in predicted("other new.npy --coverage 0.9")


@pytest.mark.parametrize(
    "flags, new",
    [
        ("photos --image-size 8 --backbone cnn --method erm --epochs 1 --learner network", "photos/c"),
        ("texts.csv --backbone hf:bert --freeze-backbone", "texts.csv"),
    ],
)
def test_images_and_text_are_adapted_with_their_labels(rng, flags, new, monkeypatch):
    for name in ("photos", "bert", "texts.csv"):
        (shutil.copytree if (RELEASED / name).is_dir() else shutil.copy)(RELEASED / name, name)
    monkeypatch.setattr(
        "fastdg.adapting.rehearsal._judged", lambda *_: {"gain": 1, "skewed_gain": 1, "applied": True, "reason": None}
    )
    run(f"{TRAIN} {flags} --test-domains c")
    run(f"adapt run {new} --out adapted")
    summary = stored("adapted/adapt.json")
    assert summary["labels"] == summary["samples"]
    assert not predicted(f"adapted {new}")["probability"].equals(predicted(f"run {new}")["probability"])
    assert fastdg.Predictor.load("adapted").export("model.pt2").difference < 1e-3


def test_what_cannot_be_adapted_is_named_and_nothing_is_written(rng):
    old = sites(rng, "abc", 60).assign(label=lambda frame: np.where(frame["age"] > 50, "ill", "well"))
    old.to_csv("old.csv", index=False)
    run(f"{TRAIN} old.csv")
    command = "adapt run new.csv --out adapted"
    for new, cause in (
        (old[:0], "is empty"),
        (old.drop(columns="age"), "no 'age' column"),
        (old.assign(label="dead"), "line 2 of new.csv has the class 'dead'"),
    ):
        new.to_csv("new.csv", index=False)
        assert cause in refused(command)
    old.to_csv("new.csv", index=False)
    assert "choose another" in refused("adapt run new.csv --out run")
    Path("old.csv").rename("moved.csv")
    assert "--data" in refused(command)
    old.assign(age=old["age"] + 1).to_csv("old.csv", index=False)
    assert "training data has changed" in refused(command) and not Path("adapted").exists()
    run(f"{command} --data moved.csv")


def test_new_labels_are_renamed_as_trainings_were_and_one_domain_still_gives_an_interval(rng):
    x = rng.normal(size=600)
    frame = pd.DataFrame({"x": x, "label": (x + rng.normal(size=600) / 4 > 0).astype(int)})
    frame[:400].to_csv("old.csv", index=False)
    run(f"{TRAIN} old.csv --class-map 0=1 1=0 --select balanced_accuracy")
    for new in (frame[400:], frame[400:].drop(columns="label")):
        summary = fastdg.adapt("run", new, "adapted")
        assert 0.8 < summary["estimate"]["low"] < summary["estimate"]["high"] - 0.02 and not summary["steps"]
