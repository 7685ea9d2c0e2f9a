"""Data on which a score could flatter a model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import predicted, refused, run, stored
from scipy.special import expit

import fastdg
from fastdg.experiment.job import prepare
from fastdg.learners.folds import folds_of
from fastdg.tuning import rules

pytestmark = pytest.mark.usefixtures("sample_files")

TRAIN = "train --data t.csv --method erm --test-domains c --out run"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def save(rows, **columns):
    frame = pd.DataFrame({"domain": np.repeat(["a", "b", "c"], rows // 3)} | columns)
    frame.to_csv("t.csv", index=False)
    return frame


@pytest.mark.parametrize("header, spelling", [("patient_id", int), ("Subject", str), ("who", "P{}x".format)])
def test_a_repeated_id_is_no_feature_and_stays_on_one_side(rng, header, spelling):
    patient = np.repeat(np.arange(120), 15)
    own = rng.normal(size=120)[patient] + rng.normal(0, 0.01, 1800)
    save(1800, **{header: list(map(spelling, patient))}, x=own, label=rng.integers(2, size=120)[patient])
    job = prepare(fastdg.Experiment({"source": "t.csv", "test_domains": ["c"]}, method="erm"))
    assert job.task.encoder.shape == [1]
    assert not set(patient[job.run.data.positions]) & set(patient[job.run.val.positions])


def test_an_id_in_several_domains_is_never_scored_where_it_was_learnt(rng):
    patient = rng.integers(150, size=900)
    save(900, patient_id=patient, x=rng.normal(size=900), label=patient % 2)
    for part, scored in folds_of(fastdg.read_data("t.csv"), rules.HELD_OUT):
        assert len(scored) and not set(patient[part.train.positions]) & set(patient[scored.positions])


def test_test_rows_that_are_training_rows_are_counted_and_left_out(rng):
    x, label = rng.normal(size=(150, 20)), rng.integers(2, size=150)
    x, label = np.vstack([x, x, x[:100], rng.normal(size=(50, 20))]), np.tile(label, 3)
    save(450, **{f"x{i}": column for i, column in enumerate(x.T)}, label=label)
    assert "the score leaves out 100 test samples that are also training samples" in run(TRAIN).err
    assert stored("run/results.json")["splits"]["test"]["domains"]["c"]["samples"] == 50


def test_a_rare_class_is_found_and_its_probability_stays_calibrated(rng):
    x = rng.normal(size=6000)
    label = rng.random(6000) < expit(2 * x - 5.5)
    save(6000, x=x, label=label.astype(int))
    assert "a constant guess: 50.0%" in run(f"{TRAIN} --epochs 1").out
    assert stored("run/results.json")["config"]["select"] == "balanced_accuracy"
    answers = predicted("run t.csv --probabilities")
    assert answers["class"][label].mean() > 0.7 and answers["class"][~label].mean() < 0.3
    assert answers["probability_1"].mean() == pytest.approx(label.mean(), rel=0.3)


def test_one_class_is_refused_and_a_leak_is_named(rng):
    x, label = rng.normal(size=300), rng.integers(2, size=300)
    save(300, x=x, label=np.arange(300) >= 250)
    assert "the training domains have only one class" in refused(TRAIN)
    save(300, x=x, outcome=np.where(label, "sent home", "kept"), label=label)
    warned = run(f"{TRAIN} --epochs 1").err
    assert "'outcome' alone gives the label away" in warned and "'x' alone" not in warned
    assert (
        "gives the label away" in Path("run/report.html").read_text()
        and "gives the label away" in run("data t.csv").out
    )


def test_chance_goes_by_the_selecting_metric(rng):
    x = rng.normal(size=3000)
    save(3000, x=x, label=rng.random(3000) < expit(1.5 * x + 2.3))
    assert "at chance" not in run(f"{TRAIN} --epochs 1 --select auroc").err
    save(3000, x=x, label=rng.random(3000) < 0.5)
    warning = run(f"{TRAIN}2 --epochs 1").err.splitlines()[-1]
    assert "at chance" in warning and warning.index("fastdg data") < warning.index("--lr")


@pytest.mark.parametrize("domains", [4, 29])
def test_an_expected_error_is_borne_out_by_lopsided_domains(rng, domains):
    draws = rng.lognormal(10, 0.8, (400, domains + 1))
    spans = [rules.next_value(row[1:].tolist(), "rmse") for row in draws]
    assert np.mean([low < row[0] < high for (low, high), row in zip(spans, draws, strict=True)]) == pytest.approx(
        0.8, abs=0.06
    )
    assert all(low > (0 if domains < 9 else row[1:].min()) for (low, _), row in zip(spans, draws, strict=True))


def test_each_column_is_shown_with_its_gaps_and_shift(rng):
    domain = np.repeat(["a", "b", "c", "d"], 150)
    columns = {
        "steady": np.where(np.arange(600) % 4, rng.normal(size=600), np.nan),
        "moved": rng.normal(size=600) + 3 * (domain == "a"),
    }
    columns |= {
        "cholesterol": rng.normal(200, 30, 600) * (domain != "b"),
        "slope": np.where(domain == "d", np.nan, rng.random(600)),
    }
    save(600, domain=domain, **columns, label=rng.integers(2, size=600))
    run(f"{TRAIN} --epochs 1")
    shown = stored("run/results.json")["columns"]
    assert shown["steady"]["gaps"] == 0.25 and shown["steady"]["shift"] < 0.05 < 0.2 < shown["moved"]["shift"]
    for text in (run("data t.csv").out, Path("run/report.html").read_text()):
        assert "is constant throughout b" in text and "is empty throughout d" in text and "25%" in text
