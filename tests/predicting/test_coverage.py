"""Sets and intervals hold the truth as often as was asked."""

import warnings

import numpy as np
import pandas as pd
import pytest
from commands import run

import fastdg
from fastdg.predicting.predictor import InputWarning


@pytest.fixture
def rng(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return np.random.default_rng(0)


def trained(frame, **data):
    frame = frame.assign(domain=np.resize(list("abcd"), len(frame)))
    fastdg.Experiment({"source": frame, "val_domains": ["d"], **data}, {"learner": "linear"}).run("run")
    return fastdg.Predictor.load("run")


def covered(truth, sets):
    return np.mean([str(true) in some.split("|") for true, some in zip(truth, sets, strict=True)])


@pytest.mark.parametrize("rare", [0.08, 0.12, 0.15, 0.2])
def test_rows_that_tie_with_the_limit_are_covered(rng, rare):
    group = rng.integers(2, size=2000)
    frame = pd.DataFrame({"group": np.array(["u", "v"])[group], "label": group ^ (rng.random(2000) < rare)})
    assert covered(frame["label"], trained(frame).predict(frame, coverage=0.97)["set"]) >= 0.97


def test_a_label_with_few_known_values_is_refused_by_its_true_count(rng):
    frame = pd.DataFrame(rng.normal(size=(800, 2)), columns=["u", "v"])
    frame = frame.assign(common=1.0 * (frame["u"] + rng.normal(size=800) > 0), scarce=1.0 * (frame["v"] > 0))
    frame.loc[48:, "scarce"] = np.nan
    model = trained(frame, label_column=["common", "scarce"])
    with pytest.raises(ValueError, match="12 held-out answers for 'scarce'"):
        model.predict(frame, coverage=0.95)
    sets = model.predict(frame, coverage=0.9)["set_common"]
    assert covered(frame["common"].astype(int), sets) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("sign", [1, -1])
def test_widths_follow_the_error_and_ends_keep_the_labels_sign(rng, sign):
    x = rng.normal(size=5000)
    frame = pd.DataFrame({"size": np.exp(0.9 * x), "label": sign * np.exp(12 + 0.9 * x + rng.normal(0, 0.25, 5000))})
    new = frame[3000:]
    answers = trained(frame[:3000]).predict(new, coverage=0.9)
    inside, widths = new["label"].between(answers["low"], answers["high"]), answers["high"] - answers["low"]
    dearest = new["size"] > new["size"].quantile(0.9)
    assert inside.mean() == pytest.approx(0.9, abs=0.03) and inside[dearest].mean() > 0.8
    assert widths[dearest].mean() > 3 * widths[~dearest].mean()
    assert (sign * answers[["low", "high"]] >= 0).all(axis=None)


def test_an_interval_stops_at_zero_only_if_the_labels_do(rng):
    x = rng.random(800)
    frame = pd.DataFrame({"x": x, "label": (x + rng.normal(0, 0.3, 800)).clip(0)})
    assert trained(frame).predict(frame, coverage=0.9)["low"].min() == 0


def test_sets_widen_for_drifted_rows_alone_and_predict_counts_them(rng):
    centres = 1.3 * np.eye(4, 10)

    def rows(count, drift):
        labels = rng.integers(4, size=count)
        x = centres[labels] + 0.6 * rng.normal(size=(count, 10)) + drift * np.r_[0.5, [0] * 3, [0.6] * 6]
        return pd.DataFrame(x).add_prefix("x").assign(label=labels)

    model, usual, drifted = trained(rows(2000, 0)), rows(1000, 0), rows(300, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", InputWarning)
        sets = model.predict(usual, coverage=0.9)["set"]
    assert covered(usual["label"], sets) == pytest.approx(0.9, abs=0.04)
    with pytest.warns(InputWarning, match="300 of 300 row.s. are unlike"):
        answers = model.predict(drifted, coverage=0.9)
    assert (answers["class"].astype(int) == drifted["label"]).mean() < 0.5
    assert covered(drifted["label"], answers["set"]) > 0.85
    with pytest.warns(InputWarning, match="unlike"):
        mixed = model.predict(pd.concat([usual[:20], drifted[:20]]), coverage=0.9)["set"]
    assert list(mixed) == [*sets[:20], *answers["set"][:20]]
    drifted.to_csv("drifted.csv", index=False)
    assert "300 of 300 row(s) are unlike" in run("predict run drifted.csv").err


def test_a_less_familiar_row_allows_for_how_much_held_out_domains_differed(rng):
    frame = pd.DataFrame({"x": rng.normal(size=4000), "z": rng.normal(size=4000)})
    frame["label"] = frame["x"] + np.resize([1, 1, 0.2, 1], 4000) * rng.normal(size=4000)

    def widths(domains):
        data = {"source": frame.assign(domain=np.resize(list(domains), 4000)), "val_domains": ["c", "d"]}
        fastdg.Experiment(data, {"learner": "linear"}).run(domains)
        answers = fastdg.Predictor.load(domains).predict(frame, coverage=0.9)
        return answers["high"] - answers["low"]

    ratios = widths("abcd") / widths("abcdabdc")  # The same held-out errors, sorted by domain or mixed.
    assert ratios.quantile(0.25) == pytest.approx(1, abs=0.01) and ratios.quantile(0.9) > 1.1


@pytest.mark.parametrize("far_noise, widens", [(2.0, True), (0.1, False)])
def test_a_moderate_distance_counts_only_if_far_domains_were_hard(rng, far_noise, widens):
    frame = pd.DataFrame(rng.normal(size=(2000, 8))).add_prefix("x").assign(domain=np.resize(list("abcd"), 2000))
    is_far = frame["domain"] == "d"
    frame.loc[is_far, "x7"] += 4
    frame["label"] = frame["x0"] + np.where(is_far, far_noise, 1) * rng.normal(size=2000)
    fastdg.search(fastdg.Experiment({"source": frame}), "found", learners=["linear"])
    answers = fastdg.Predictor.load("found").predict(frame.assign(x0=0.0), coverage=0.9)
    widths = answers["high"] - answers["low"]
    assert (widths.quantile(0.95) > 1.1 * widths.quantile(0.25)) == widens
