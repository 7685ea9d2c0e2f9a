"""Ids and near-copies are found by their evidence, and nothing is dropped in silence."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import run, stored

import fastdg
from fastdg.adapting.rehearsal import cases_for
from fastdg.data import copies
from fastdg.experiment.config import stored_config
from fastdg.experiment.job import prepare
from fastdg.learners.folds import HELD_OUT, folds_of
from fastdg.reading.sources import read
from fastdg.reading.task import Request
from fastdg.train.held_out import held_out_masks

pytestmark = [
    pytest.mark.usefixtures("sample_files"),
    pytest.mark.filterwarnings("ignore::fastdg._shared._errors.InputWarning"),
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def visits(rng, patients=120, each=6, width=6, noise=0.05, domains=3, spanning=False):
    """The labels are the patients' own, and nothing can be learnt of them."""
    who = rng.permutation(np.repeat(np.arange(patients), each))
    x = rng.normal(size=(patients, width))[who] + rng.normal(0, noise, (len(who), width))
    domain = rng.integers(domains, size=len(who)) if spanning else who % domains
    label = rng.integers(2, size=patients)[who]
    return pd.DataFrame(x).add_prefix("x").assign(domain=domain, label=label), who


def as_read(frame, **settings):
    frame.to_csv("t.csv", index=False)
    return read(Request(source="t.csv", **settings))


def assert_together(task, who):
    pairs = pd.DataFrame({"unit": task.train.units, "who": who[task.train.positions]}).drop_duplicates()
    assert pairs.who.is_unique and pairs.unit.nunique() > 0.9 * len(pairs)


@pytest.mark.parametrize("spanning", [False, True])
@pytest.mark.parametrize("noise", [0, 0.05, 0.4])
@pytest.mark.parametrize("spelling", [lambda who: 1000 + 7 * who, "R-{}".format, "Pat Doe{}".format])
def test_an_id_is_found_whatever_its_name(rng, spelling, noise, spanning):
    frame, who = visits(rng, noise=noise, spanning=spanning)
    task = as_read(frame.assign(record_no=[*map(spelling, who)], age=rng.integers(20, 90, 120)[who]))
    assert task.train.x.headers == [*frame.columns[:6], "age"]
    assert_together(task, who)


@pytest.mark.parametrize(
    "shape", [{}, {"each": 2}, {"width": 3, "noise": 0.005}, {"width": 40, "noise": 0.3}, {"patients": 30, "each": 40}]
)
def test_near_copies_need_no_id(rng, shape):
    frame, who = visits(rng, **shape)
    assert_together(as_read(frame.assign(visit=rng.integers(4, size=len(who)))), who)
    np.savez("t.npz", x=frame.filter(like="x").to_numpy(np.float32), y=frame.label, domain=frame.domain)
    assert_together(read(Request(source="t.npz")), who)


def test_near_copies_may_differ_in_a_column_and_be_a_minority(rng):
    frame, who = visits(rng, patients=1000, each=2, width=8, noise=0.02)
    kept = (who < 200) | ~pd.Series(who).duplicated().to_numpy()
    assert_together(as_read(frame.assign(day=rng.integers(365, size=2000))[kept]), who[kept])


def test_many_rows_are_searched_in_cells(rng, monkeypatch):
    monkeypatch.setattr(copies, "WHOLE", 100)
    monkeypatch.setattr(copies, "CELL", 200)
    frame, who = visits(rng, patients=300, noise=0.02)
    assert_together(as_read(frame), who)


def reviews(rng, who, alphabet="abcdefghijklmnopqrstuvwxyz", space=" "):
    """Each is its author's sentence of twelve words, with one word put in."""
    words = ["".join(letters) for letters in rng.choice([*alphabet], (500, 5))]
    sentences = rng.choice(words, (who.max() + 1, 12))
    texts = [space.join(np.insert(sentences[one], rng.integers(13), rng.choice(words))) for one in who]
    return pd.DataFrame({"review": texts, "domain": np.arange(len(who)) // 7 % 3, "label": who % 2})


@pytest.mark.parametrize("script", [{}, {"alphabet": [*map(chr, range(0x4E00, 0x4F00))], "space": ""}])
def test_near_copies_of_texts_stay_together(rng, script):
    who = rng.permutation(np.repeat(np.arange(60), 4))
    assert_together(as_read(frame := reviews(rng, who, **script)), who)
    task = as_read(frame, test_domains=[2])
    is_seen = np.isin(who[task.test.positions], who[task.train.positions])
    assert np.array_equal(torch.isin(task.test.units, task.train.units), is_seen)
    assert as_read(frame, text_column="review", find_ids="header").train.units is None


def test_ordinary_texts_and_those_of_one_template_are_not_glued(rng):
    frame = reviews(rng, np.arange(300))
    assert as_read(frame).train.units is None
    filled = [f"The patient was seen in the clinic today, and reported {text[:11]}." for text in frame.review]
    assert as_read(frame.assign(review=filled)).train.units is None


ORDINARY = {
    "few levels": lambda rng, t: rng.integers(4, size=(len(t), 4)),
    "whole numbers": lambda rng, t: rng.integers([12, 60], size=(len(t), 2)),
    "levels and a number": lambda rng, t: np.c_[rng.integers(12, size=(len(t), 2)), rng.lognormal(0, 3, len(t))],
    "smooth": lambda rng, t: np.sin(t[:, None] / [50, 83, 171]),
    "a circle": lambda rng, t: np.c_[np.sin(t / 300), np.cos(t / 300)],
    "walks": lambda rng, t: rng.normal(size=(len(t), 8)).cumsum(0),
    "hours": lambda rng, t: np.c_[t % 24, np.sin(t % 24 / 4), np.cos(t % 24 / 4), rng.normal(size=len(t))],
    "days": lambda rng, t: np.sin(t[:, None] % 365 / 58 + np.arange(5)),
    "tight classes": lambda rng, t: rng.normal(size=(30, 8))[t % 30] + rng.normal(0, 0.01, (len(t), 8)),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_rows_are_not_glued(rng, kind):
    t = np.arange(1500)
    frame = pd.DataFrame(ORDINARY[kind](rng, t)).add_prefix("x")
    task = as_read(frame.assign(domain=t // 500, label=t % (30 if kind == "tight classes" else 2)))
    assert task.train.units is None and task.train.x.headers == [*frame]


@pytest.mark.parametrize("domains", [1, 3])
def test_no_split_parts_near_copies(rng, domains):
    frame, who = visits(rng, domains=domains, spanning=True)
    job = prepare(fastdg.Experiment({"source": frame}, method="erm"))
    train = job.task.train
    splits = [(job.run.data.positions, job.run.val.positions)]
    splits += [(part.train.positions, held.positions) for part, held in folds_of(job.task, HELD_OUT)]
    splits += [(train.positions[first], train.positions[second]) for first, second in held_out_masks(train, 3)]
    for first, second in splits:
        assert len(first) and len(second) and not set(who[first]) & set(who[second])


def test_a_rehearsal_scores_no_near_copy_of_a_labelled_row(rng):
    experiment = fastdg.Experiment({"source": visits(rng, noise=0.001)[0]}, {"learner": "linear"})
    cases = cases_for(experiment, prepare(experiment).task, rows=200, labels=20)
    assert cases
    for case in cases:
        assert torch.cdist(case.shown.points[case.shown.labelled], case.scored.points).min() > 0.1


def test_test_rows_near_training_rows_are_not_scored(rng):
    frame, who = visits(rng, noise=0.01)
    frame.loc[(who < 30) & ~pd.Series(who).duplicated(), "domain"] = 2
    task = prepare(fastdg.Experiment({"source": frame, "test_domains": [2]}, method="erm")).task
    assert sorted(who[task.test.positions]) == sorted(who[who % 3 == 2])


def test_the_flag_settles_it(rng):
    frame, who = visits(rng, noise=3)
    assert as_read(frame.assign(k=who)).train.units is None
    assert "the rows" not in run("data t.csv").out and "rows stay together" in run("data t.csv --id-column k").out
    task = fastdg.read_data("t.csv", id_column="k")
    assert task.encoder.shape == [6]
    assert_together(task, who)


def test_a_counter_is_a_feature_only_if_it_measures_something(rng):
    t, x = np.arange(200), rng.normal(size=200)

    def is_used(label, counter=t):
        return "n" in as_read(pd.DataFrame({"n": counter, "x": x, "label": label})).train.x.headers

    assert is_used(3.5 * t) and is_used(np.sin(t / 40) + x / 5) and is_used(x, 1820 + t)
    assert not is_used(x) and not is_used(np.sort(x)) and not is_used(t // 70)


def test_precise_numbers_with_decimal_commas_are_numbers(rng):
    x = rng.normal(size=300)
    frame = pd.DataFrame({"x": x, "domain": np.arange(300) % 3, "label": (x > 0) * 1})
    frame.to_csv("t.csv", sep=";", decimal=",", index=False)
    train = fastdg.read_data("t.csv").train
    assert np.corrcoef(train.x[:, 0], x)[0, 1] > 0.99


def test_an_estimator_uses_a_year_and_passes_on_its_notes(rng):
    X = pd.DataFrame({"year": np.arange(1900, 2020), "same": 1, "who": np.arange(120) // 2})
    model = fastdg.DomainRegressor(trials=1, learners=["linear"], id_column="who")
    with pytest.warns(UserWarning, match="'same' has one value"):
        model.fit(X, 2.5 * X.year, groups=np.arange(120) // 2 % 3)
    assert model.score(X, 2.5 * X.year) > 0.99 and model.predictor_.encoder.headers() == ["year"]


@pytest.mark.parametrize(
    "interface",
    [
        lambda experiment: fastdg.read_data("t.csv"),
        lambda experiment: experiment.run("out"),
        lambda experiment: fastdg.search(experiment, "out", trials=1),
    ],
)
def test_python_warns_of_a_dropped_column(rng, interface):
    as_read(visits(rng, each=1)[0].assign(row=range(120)))
    with pytest.warns(UserWarning, match="'row' looks like an id"):
        interface(fastdg.Experiment("t.csv", {"learner": "linear"}))


def test_an_older_run_keeps_its_columns_and_splits(rng):
    frame, who = visits(rng)
    as_read(frame.assign(record_no=who))
    run("train --data t.csv --learner linear --find-ids header --clip-numbers --crop-long-images --out run")
    config = Path("run/config.yaml")
    lines = [line for line in config.read_text().splitlines()[1:] if "find_ids" not in line and "id_col" not in line]
    config.write_text("\n".join(["format_version: 2", *lines]))
    task = read(Request(**stored_config(Path("run"))["data"]))
    assert "record_no" in task.train.x.headers and task.train.units is None
    before = stored("run/results.json")["splits"]
    run("train --resume --out run")
    assert stored("run/results.json")["splits"] == before
