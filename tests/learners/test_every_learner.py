"""One suite for every learner."""

import numpy as np
import pandas as pd
import pytest
import torch
from commands import refused, run, stored
from safetensors.torch import load_file

import fastdg
from fastdg.learners import LEARNERS

pytestmark = [pytest.mark.usefixtures("sample_files"), pytest.mark.parametrize("learner", LEARNERS)]
LABELS = {"classification": ["kind"], "regression": ["size"], "multilabel": ["high", "wide"]}


def table(seed=0):
    rng = np.random.default_rng(seed)
    u, v, noise = rng.normal(size=(3, 900))
    labels = {"kind": np.array([*"pqr"])[np.digitize(u + noise / 3, [-0.5, 0.5])], "size": 100 + 5 * u + 3 * v + noise}
    labels |= {"high": (u + noise / 3 > 0).astype(int), "wide": (v + noise / 3 > 0).astype(int)}
    return pd.DataFrame({"u": u, "v": v, "domain": np.repeat([*"abc"], 300), **labels})


def trained(learner, objective, frame, out="run"):
    data = {"source": frame, "label_column": LABELS[objective], "feature_columns": ["u", "v"], "test_domains": ["c"]}
    return fastdg.Experiment(data, {"learner": learner}, "erm", {"device": "cpu"}).run(out)


@pytest.mark.parametrize("objective", LABELS)
def test_it_comes_near_the_best_possible_and_its_file_gives_its_scores(learner, objective):
    from sklearn.metrics import accuracy_score, roc_auc_score, root_mean_squared_error

    results, test = trained(learner, objective, table()), table().query("domain == 'c'")
    predictor, true = fastdg.Predictor.load("run"), test[LABELS[objective]]
    answers = predictor.predict(test)
    if objective == "classification":
        best = accuracy_score(true, np.array([*"pqr"])[np.digitize(test["u"], [-0.5, 0.5])])
        assert best - 0.04 < results["test_accuracy"] == pytest.approx(accuracy_score(true, answers["class"]))
    elif objective == "regression":
        assert 1.5 > results["test_rmse"] == pytest.approx(root_mean_squared_error(true, answers["size"]), rel=1e-4)
    else:
        best = roc_auc_score(true, test[["u", "v"]])
        assert best - 0.02 < results["test_auroc"] == pytest.approx(roc_auc_score(true, answers[true.columns]))
    assert predictor.export("model.pt2").difference < 1e-3


def test_the_test_domain_changes_no_weight(learner):
    other = pd.concat([table()[:600], table(seed=1)[600:]])
    scores = [trained(learner, "classification", frame, out) for frame, out in ((table(), "one"), (other, "other"))]
    assert scores[0]["splits"]["test"] != scores[1]["splits"]["test"]
    torch.testing.assert_close(*(load_file(f"{out}/model.safetensors") for out in ("one", "other")), rtol=0, atol=0)


def test_a_finished_run_resumes_to_itself_and_to_no_other_learner(learner):
    command = "train --data clock.npz --test-domains c --method erm --backbone linear --out run --resume"
    run(f"{command} --learner {learner}")
    first, weights = stored("run/results.json"), load_file("run/model.safetensors")
    run(command)
    assert stored("run/results.json")["splits"] == first["splits"] and first["config"]["learner"] == learner
    torch.testing.assert_close(load_file("run/model.safetensors"), weights, rtol=0, atol=0)
    other = next(name for name in LEARNERS if name != learner)
    assert "learner" in refused(f"{command} --learner {other}")
