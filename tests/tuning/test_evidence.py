import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

import fastdg
from fastdg.encoding.array import ArrayEncoder
from fastdg.experiment.evidence import evidence_of
from fastdg.experiment.report import charts
from fastdg.train.evaluation import Observed


def test_a_runs_evidence_is_what_its_saved_model_does_on_the_test_data(experiment, arrays):
    experiment.updated(method="erm", training={"epochs": 1}).run("run")
    evidence, model = json.loads(Path("run/evidence.json").read_text()), fastdg.load("run")
    confidence, guesses = model(torch.from_numpy(arrays["x"][360:])).detach().softmax(1).max(1)
    right = np.array(model.classes)[guesses] == arrays["y"][360:]

    surest = (confidence * torch.from_numpy(~right)).argsort(descending=True)[: min(12, (~right).sum())]
    assert [one["input"] for one in evidence["mistakes"]] == [f"row {360 + i}" for i in surest.tolist()] != []
    worst = evidence["worst_groups"][0]
    own = right[arrays["y"][360:] == worst["class"]]
    assert (worst["samples"], worst["value"]) == (len(own), own.mean()) and worst["value"] <= right.mean()
    wilson = stats.binomtest(int(own.sum()), len(own)).proportion_ci(method="wilson")
    assert (worst["low"], worst["high"]) == pytest.approx(wilson, abs=1e-4)
    least_sure = confidence.argsort()[:12]
    expected = {"predicted": float(confidence[least_sure].mean()), "observed": right[least_sure].mean(), "samples": 12}
    assert evidence["calibration"][0] == pytest.approx(expected, abs=1e-5)


def test_a_regressions_interval_is_as_wide_as_theory_says():
    errors = torch.randn(5000, 1, generator=torch.Generator().manual_seed(0))
    data = fastdg.DomainDataset(torch.zeros(5000, 1), torch.zeros(5000), [0] * 5000, objective="regression")
    seen = Observed(data, errors, 0.0, data, errors, errors)
    evidence = evidence_of(seen, "test", seen.scores(), SimpleNamespace(prepared=data, encoder=ArrayEncoder(shape=[1])))
    assert evidence["overall"]["high"] - evidence["overall"]["low"] == pytest.approx(2 * 1.96 / 100, rel=0.2)
    assert evidence["mistakes"][0]["input"] == f"row {int(errors.abs().argmax())}"


@pytest.mark.parametrize("values", [[0.0], [0.0, 0.0], [3.0, 3.0 + 1e-13], [1e-30, 1e30], [-5.0, 1e-9], [1e-12, 3e-12]])
def test_a_curve_of_any_finite_values_is_drawn(values):
    assert charts.curve(dict(enumerate(values, 1)), 1).count("<circle") == len(values)
    assert charts.scatter([[0, 5], [2, 5]], [0, 1]).count('cx="430.0" cy="225.0" r="2.5" fill="#ff7f0e"') == 1
