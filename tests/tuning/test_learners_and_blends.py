"""The default search: every learner, their blend, and the held-out answers that all else is fitted on."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import predicted, refused, run, stored
from safetensors.torch import load_file
from scipy.special import expit
from sklearn.metrics import log_loss

import fastdg
from fastdg.learners.boosting import Arrays, Boosters, ForestParts
from fastdg.learners.folds import FORWARD, folds_of
from fastdg.models.trees import Trees
from fastdg.tuning import backbones
from fastdg.tuning.budget import Budget
from fastdg.tuning.outlines import Outline

pytestmark = pytest.mark.filterwarnings("ignore::fastdg.predicting.predictor.InputWarning")
SEARCH = "search --data t.csv --test-domains d --jobs 1 --device cpu"


@pytest.fixture
def rng(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return np.random.default_rng(0)


def save(x, label, domains=None):
    frame = pd.DataFrame(x.round(4)).add_prefix("x").assign(label=label)
    frame["domain"] = np.repeat([*"abcd"], len(x) // 4) if domains is None else domains
    frame.to_csv("t.csv", index=False)
    return frame


def steps_and_a_slope(rng):
    """Trees find the checkerboard, and only a line the sum of many columns."""
    x = rng.normal(size=(1600, 14))
    return save(x, 2 * np.sign(x[:, 0] - 0.3) * (x[:, 1] > 0) + x[:, 2:].sum(1) / 2 + rng.normal(size=1600) / 4)


@pytest.mark.parametrize(
    "objective, outputs", [("classification", 2), ("classification", 4), ("regression", 2), ("multilabel", 3)]
)
def test_the_tensors_give_lightgbms_own_answers(rng, objective, outputs, monkeypatch):
    x = rng.normal(size=(500, 6)).round(1).astype(np.float32)
    targets = x[:, :outputs] * x[:, 1 : outputs + 1]
    targets = {"classification": targets.argmax(1), "regression": targets, "multilabel": (targets > 0) * 1.0}[objective]
    if objective == "multilabel":
        targets[::3, 0], targets[:, 2] = np.nan, 0
    boosters = Boosters(Arrays(x, targets), None, objective, outputs, ForestParts(leaf_rows=3, leaves=60), 0)
    boosters.grow(12)
    (trees := Trees(outputs)).plant(*boosters.tensors(9))
    theirs = np.column_stack([one.predict(x, raw_score=True, num_iteration=9) for one in boosters.each])
    for backend in ("auto", "torch"):
        monkeypatch.setenv("FASTDG_BACKEND", backend)
        np.testing.assert_allclose(trees(torch.from_numpy(x))[:, -theirs.shape[1] :], theirs, atol=1e-4)
        with pytest.raises((IndexError, RuntimeError)):
            trees(torch.from_numpy(x[:, :1]))


def test_a_forest_stops_on_held_out_domains_and_not_on_a_random_split(rng):
    x, domain = rng.normal(size=(2000, 3)), np.repeat(np.arange(8), 250)

    def trees(label):
        save(x + np.outer(domain, [9, 0, 0]), label, domain)
        return fastdg.Experiment("t.csv", {"learner": "forest"}).run(f"run{label.sum()}")["learnt"]["trees"]

    assert trees(x[:, 1] * (-1) ** domain > 0) <= 10 < 30 <= trees(x[:, 1] * x[:, 2] > 0)


def test_a_blend_wins_where_it_is_better_and_all_comes_from_held_out_answers(rng, read_page):
    frame = steps_and_a_slope(rng)
    said = run(f"{SEARCH} --learners linear forest blend --trials 2 --out s").out
    summary, answers = stored("s/search.json"), pd.read_parquet("s/held_out.parquet")
    scores = {one["method"]: one["score"] for one in summary["families"]}
    assert summary["winner"]["method"] == "blend" and "winner: blend" in said
    assert scores["blend"] < 0.97 * min(scores["linear"], scores["forest"])
    assert answers["name"].tolist() == [*range(1200)] and (answers.groupby("domain")["fold"].nunique() == 1).all()
    np.testing.assert_allclose(answers["true_label"], frame["label"][:1200], atol=1e-5)
    error = np.sqrt(np.square(answers["predicted_label"] - answers["true_label"]).mean())
    assert summary["expectation"]["value"] == pytest.approx(error, rel=0.05)
    assert stored("s/evidence.json")["overall"]["value"] == pytest.approx(error, rel=1e-4)

    best = stored("s/best/results.json")
    assert best["training_samples"] == 1200 and best["test_rmse"] < error
    found = predicted("s t.csv")["label"]
    assert np.sqrt(np.square(found - frame["label"])[1200:].mean()) == pytest.approx(best["test_rmse"], rel=1e-4)
    text = read_page("s/report.html")[1]
    assert "weight in the blend" in text and "Worst groups (held-out domains)" in text
    assert max(best["columns"], key=lambda name: best["columns"][name]["weight"]) in ("x0", "x1")

    run("train --config s/best/config.yaml --out again")
    np.testing.assert_allclose(predicted("again t.csv")["label"], found, atol=1e-4)


def test_a_line_wins_where_nothing_is_better_and_the_search_ends_early(rng):
    x = rng.normal(size=(800, 5))
    save(x, x.sum(1) + rng.normal(size=800))
    run(f"{SEARCH} --out s")
    summary = stored("s/search.json")
    assert summary["winner"]["method"] == "linear" and summary["ranked_by"] == "loss"
    assert len(summary["trials"]) < 20 and not summary["out_of_time"]


def test_a_network_that_falls_behind_is_stopped_and_a_begun_search_keeps_its_order(rng):
    x = rng.normal(size=(400, 3))
    experiment = fastdg.Experiment(save(x, x[:, 0] * x[:, 1]), training={"epochs": 3, "lr": 0.01, "weight_decay": 0.0})
    methods = {
        "erm": experiment.updated(method="erm"),
        "slow": experiment.updated(method="erm", training={"lr": 1e-6}),
        "longer": experiment.updated(method="erm", training={"epochs": 12}),
    }
    found = fastdg.search(experiment, "found", methods=methods, learners=["network"])
    folds = {trial["method"]: (trial["status"], len(trial["folds"])) for trial in found["trials"]}
    assert (folds["slow"], folds["longer"]) == (("stopped early", 1), ("complete", 4))
    again = fastdg.search(experiment, "found", methods=dict(reversed(methods.items())), learners=["network"])
    assert again["trials"] == found["trials"]
    counted = fastdg.search(experiment, "counted", methods=methods, learners=["network"], trials=3)
    assert [trial["status"] for trial in counted["trials"] if trial["method"] == "slow"] == ["complete"]


def test_a_family_that_only_knows_the_training_domains_loses(rng):
    """Each domain has an effect of its own, which x2 gives away. A random split would pick the trees that learn it."""
    x, domain = rng.normal(size=(1500, 3)), np.repeat(np.arange(20), 75)
    label = rng.random(1500) < expit(2 * x[:, 0] + 2 * (-1) ** domain)
    x[:, 2] = domain + x[:, 2] / 10
    save(x, label, domain)
    run("search --data t.csv --jobs 1 --learners linear forest --trials 1 --selection in-domain --out inside")
    assert stored("inside/search.json")["winner"]["method"] == "forest"
    run("search --data t.csv --jobs 1 --learners linear forest --trials 1 --out held")
    assert stored("held/search.json")["winner"]["method"] == "linear"


def test_probabilities_and_a_rare_class_threshold_are_fitted_on_held_out_answers(rng):
    x = rng.normal(size=(4000, 3))
    label = (rng.random(4000) < expit(2 * x[:, 0] - 4)) * 1
    save(x, label)
    run(f"{SEARCH} --learners network --methods erm --backbone mlp --epochs 6 --lr 0.01 --trials 1 --out s")
    config, answers = stored("s/best/results.json")["config"], pd.read_parquet("s/held_out.parquet")
    assert config["calibration"] != 1 and 0.02 < config["threshold"] < 0.2
    assert ((answers["probability_1"] > config["threshold"]) == answers["class"]).all()
    found = predicted("s t.csv --probabilities")[3000:]
    assert ((found["probability_1"] > config["threshold"]) == found["class"]).all()
    assert log_loss(label[3000:], found["probability_1"]) < 1.1 * log_loss(label[3000:], expit(2 * x[3000:, 0] - 4))


def test_past_its_defaults_a_killed_search_ends_as_a_whole_one(rng):
    steps_and_a_slope(rng)
    experiment = fastdg.Experiment(
        {"source": "t.csv", "test_domains": ["d"]}, {"tree_rate": 0.5}, training={"device": "cpu"}
    )
    options, ended = {"learners": ["linear", "forest", "blend"], "trials": 8}, []

    def kill_once(kind, trial):
        ended.extend([trial] if kind == "trial" else [])
        if kind == "trial" and len(ended) == 5:
            raise KeyboardInterrupt

    whole = fastdg.search(experiment, "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        fastdg.search(experiment, "s", **options, tell=kill_once)
    resumed = fastdg.search(experiment, "s", **options, tell=kill_once)
    assert len(ended) == 9 and sum(bool(trial["settings"]) for trial in whole["trials"]) == 6
    assert (resumed["winner"], resumed["blend"]) == (whole["winner"], whole["blend"])
    torch.testing.assert_close(*(load_file(f"{out}/best/model.safetensors") for out in ("s", "whole")), rtol=0, atol=0)


def test_forward_folds_train_only_on_earlier_domains(rng):
    weeks = np.repeat([f"week {number}" for number in range(1, 13)], 20)
    save(rng.normal(size=(240, 2)), rng.integers(2, size=240), weeks)
    numbers = [
        [[int(name.split()[1]) for name in data.present_domains()] for data in (part.train, scored)]
        for part, scored in folds_of(fastdg.read_data("t.csv"), FORWARD)
    ]
    assert all(sorted(before) == [*range(1, min(scored))] for before, scored in numbers)
    assert sorted(number for _, scored in numbers for number in scored) == [*range(5, 13)]
    run("search --data t.csv --selection forward --learners linear --jobs 1 --out s")
    assert len(pd.read_parquet("s/held_out.parquet")) == 160


def test_the_budget_leaves_time_for_the_final_fit_and_thins_large_data():
    budget = Budget(1, Outline({}, {}, {}, [], "regression", {}, {}, [], 200_000, 30, True), time.time())
    quick, slow = ({"method": "forest", "folds": [{"seconds": s, "trained_on": 20_000}]} for s in (1, 40))
    assert budget.most_rows() == 20_000
    assert budget.began + 60 > budget.deadline([]) > budget.deadline([quick]) > budget.deadline([slow]) > budget.began
    assert budget.affordable([quick, slow, quick]) == [quick, quick] and budget.affordable([slow]) == [slow]


def test_compare_has_a_row_for_each_learner(rng):
    steps_and_a_slope(rng)
    run("compare --data t.csv --test-domains d --learners forest blend --seeds 1 --out c")
    assert [
        stored(f"c/{one['folder']}/results.json")["config"]["learner"] for one in stored("c/compare.json")["runs"][:2]
    ] == ["forest", "blend"]
    assert "--learners takes" in refused(f"{SEARCH} --learners trees --out s")
    assert "neither" in refused(f"{SEARCH} --backbones resnet18 --out s")


BACKBONE = """
import torch
def build_feat_extract_net(dim_y, remove_last_layer):
    return torch.nn.Sequential({}, torch.nn.Flatten())
"""


def test_the_backbone_that_scores_best_on_a_sample_embeds_the_rest(rng, monkeypatch):
    from PIL import Image

    for number in range(90):
        Path(folder := f"photos/{'abc'[number % 3]}/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(100, size=(8, 8, 3))
        pixels[:, :4] += 50 * (number % 2)
        pixels[:, 4:] += 50 * (1 - number % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/{number}.png")
    for name, side in (("blind.py", 1), ("seeing.py", 2)):
        Path(name).write_text(BACKBONE.format(f"torch.nn.AdaptiveAvgPool2d({side})"))
    monkeypatch.setattr(backbones, "FEWEST", 30)
    command = (
        "search --data photos --test-domains c --image-size 8 --backbones blind.py seeing.py gone.py --learners linear"
    )
    said = run(f"{command} --jobs 1 --out s").err
    summary = stored("s/search.json")
    assert summary["winner"]["backbone"] == "seeing.py" and summary["best"]["test_score"] == 1
    assert "embedding the data with seeing.py will take about" in said and "gone.py is passed over" in said
    assert [one.get("samples") for one in summary["backbones"]] == [30, 30, None]


def test_a_backbone_that_cannot_be_afforded_is_named_with_its_price():
    def candidate(name, loss, seconds):
        about = {"metric": "accuracy", "score": 1 - loss, "loss": loss, "seconds": seconds, "samples": 160}
        return {"name": name, "settings": {"model": {"backbone": name}}} | about

    candidates = [candidate("small", 0.5, 60), candidate("large", 0.1, 1500)]
    settings, notes = backbones.choice(candidates, None, False)
    assert settings["model"]["backbone"] == "small" and "--minutes 26 would buy large" in notes[1]
    assert backbones.choice(candidates, 26, False)[0]["model"]["backbone"] == "large"
