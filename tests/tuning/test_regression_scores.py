"""A search on a regression: one score for each model, and no wild answers for unusual rows."""

import re

import numpy as np
import pandas as pd
import pytest
from commands import predicted, run, stored

from fastdg.tuning import rules

pytestmark = pytest.mark.usefixtures("sample_files")
SEARCH = "search --data t.csv --jobs 1 --device cpu --trials 1 --out s"
NETWORK = "--learners network --methods erm --backbone mlp --epochs 30 --lr 0.01"


def save(x, label, domain):
    pd.DataFrame({"x": x, "label": label, "domain": domain}).to_csv("t.csv", index=False)


def test_each_model_has_one_score_and_a_lead_is_their_difference(read_page):
    """Each domain has a level of its own, so calibration changes every model's score."""
    rng, domain = np.random.default_rng(0), np.repeat(np.arange(4), 150)
    x = rng.normal(size=600) + 3 * domain
    save(x, 1e5 * (np.sin(2 * x) + np.array([0, 3, -2, 1])[domain] + np.sign(x - 3 * domain)) + 1e6, domain)
    said = run(f"{SEARCH} --learners linear forest blend").out
    summary = stored("s/search.json")
    trials = {trial["number"]: trial["score"] for trial in summary["trials"]}
    assert all(one["score"] == pytest.approx(trials[one["trial"]]) for one in summary["families"])
    linear = summary["margins"]["linear"]
    assert linear["score"] == pytest.approx(trials[0])
    assert linear["gain"] == pytest.approx(trials[0] - summary["winner"]["score"], abs=1e-3)
    assert f"at {summary['winner']['score']:.0f} RMSE" in said
    assert not re.search(r"\de[+-]\d", said + read_page("s/report.html")[1])


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_network_passes_the_labels_range_only_where_held_out_rows_do(goes_on):
    x = np.sort(np.random.default_rng(0).uniform(0, 10, 600))
    save(x, 3 * x if goes_on else np.abs(x - 5), np.arange(600) // 150 if goes_on else np.arange(600) % 4)
    run(f"{SEARCH} {NETWORK}")
    pd.DataFrame({"x": [13.0]}).to_csv("far.csv", index=False)
    (answer,) = predicted("s far.csv")["label"]
    assert answer > 34 if goes_on else 4 < answer < 5.6
    run("export s --out model.pt2")


def test_of_level_trials_the_steadier_wins():
    def trial(complexity, score, unusual_loss):
        folds = [
            {"score": score + step, "resamples": [score, score]} for step in (0, 0.1 * complexity, -0.1 * complexity)
        ]
        return {"status": "complete", "complexity": complexity, "folds": folds, "unusual_loss": unusual_loss}

    wild, steady, worse = trial(1, 1.0, 9.0), trial(2, 1.01, 2.0), trial(3, 3.0, 0.5)
    assert rules.simplest_as_good([wild, steady, worse], "rmse") is steady
    assert rules.simplest_as_good([wild | {"unusual_loss": 2.1}, steady], "rmse")["complexity"] == 1


@pytest.mark.parametrize("folds, gain, winner", [(3, 0.02, 0), (3, 0.1, 2), (5, 0.02, 2)])
def test_few_domains_bear_out_no_small_lead(folds, gain, winner):
    def trial(complexity, loss):
        return {"status": "complete", "complexity": complexity, "folds": [{"loss": loss, "loss_resamples": []}] * folds}

    assert rules.simplest_as_good([trial(0, 1.0), trial(2, 1 - gain)], rules.BY_LOSS)["complexity"] == winner


@pytest.mark.parametrize(
    "leads, displaces", [([0.5, 0.5, -0.01], False), ([0.1] * 3, True), ([0.5] * 4 + [-0.01], True)]
)
def test_on_few_domains_only_a_lead_in_each_displaces_erm(leads, displaces):
    def trial(gains):
        return {
            "folds": [{"score": 0.4 + gain, "loss": 1 - gain, "resamples": [], "loss_resamples": []} for gain in gains]
        }

    assert rules.displaces(trial(leads), trial([0] * len(leads)), "accuracy") == displaces
