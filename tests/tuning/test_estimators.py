"""The search behind scikit-learn's interface."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from commands import predicted
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastdg

pytestmark = [
    pytest.mark.usefixtures("sample_files"),
    pytest.mark.filterwarnings("ignore:fit got no groups", "ignore:the column"),
]
QUICK = {"trials": 1, "learners": ["linear"]}


def problem():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"u": rng.normal(size=240), "split": rng.choice(["train", "test"], 240)}).rename_axis("row")
    return x, x["u"] + 2 * (x["split"] == "test") + rng.normal(size=240) / 4, np.repeat([*"abcd"], 60)


@parametrize_with_checks([fastdg.DomainClassifier(**QUICK), fastdg.DomainRegressor(**QUICK)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_predict_gives_the_likeliest_class_unless_a_threshold_is_asked_for():
    x = np.random.default_rng(0).normal(size=(800, 2))
    y = x[:, 0] + np.random.default_rng(1).normal(size=800) > 2
    model = fastdg.DomainClassifier(**QUICK).fit(x, y, np.arange(800) % 4)
    shares = model.predict_proba(x)
    assert (model.predict(x) == shares.argmax(1)).all()
    assert (model.set_params(threshold=0.2).predict(x) == (shares[:, 1] >= 0.2)).all()
    assert model.set_params(threshold="auto").predict(x).sum() > 3 * shares.argmax(1).sum()
    with pytest.raises(ValueError, match="threshold must be"):
        model.set_params(threshold=2.0).fit(x, y)


def test_routing_gives_each_fold_its_own_domains():
    x, y, domains = problem()
    model = make_pipeline(StandardScaler(), fastdg.DomainRegressor(**QUICK))
    with sklearn.config_context(enable_metadata_routing=True):
        found = cross_validate(
            model, pd.get_dummies(x), y, cv=GroupKFold(2), params={"groups": domains}, return_estimator=True
        )
    assert found["test_score"].min() > 0.9
    assert [fitted[-1].search_["rule"] for fitted in found["estimator"]] == ["held-out-domain"] * 2


@pytest.mark.parametrize("names", [["10", "9"], [False, True], [-1.0, 1.0], ["yes", "no"]])
def test_labels_come_back_as_they_were_given_by_every_route(names, monkeypatch):
    polars = pytest.importorskip("polars")
    monkeypatch.setenv("FASTDG_CACHE_DIR", "cache")
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    (x, y, domains), before = problem(), set(Path().rglob("*"))
    y = np.array(names)[(y > 1).astype(int)]
    model = fastdg.DomainClassifier(**QUICK).fit(polars.from_pandas(x), polars.Series(y), polars.Series(domains))
    shares = pickle.loads(pickle.dumps(model)).predict_proba(x)
    assert model.score(x, y) > 0.9 and (model.classes_[shares.argmax(1)] == model.predict(x)).all()
    assert set(Path().rglob("*")) == before

    model.save("run")
    x.to_csv("new.csv")
    np.testing.assert_allclose(predicted("run new.csv")["probability"], shares.max(1), atol=1e-3)
    Path("config.yaml").write_text("mine")
    for folder in ("run", "."):
        with pytest.raises(FileExistsError):
            model.save(folder)


def test_the_default_learners_find_what_a_line_cannot():
    x, _, domains = problem()
    assert fastdg.DomainRegressor(trials=3).fit(x, x["u"].abs(), domains).score(x, x["u"].abs()) > 0.8


def test_a_short_budget_is_one_warning_for_all_that_it_left_out():
    x = np.random.default_rng(0).normal(size=(90, 3))
    with pytest.warns(UserWarning) as caught:
        fastdg.DomainClassifier(trials=2).fit(x, x[:, 0] > 0, groups=np.arange(90) % 3)
    (remark,) = (str(one.message) for one in caught if "--trials" in str(one.message))
    assert "coral" in remark and "groupdro" in remark
