"""Numbers keep their digits until they are centred and scaled, in `predict` and in an export."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from commands import predicted, run, stored

import fastdg
from fastdg._shared._errors import InputError
from fastdg.adapting.source import as_the_model_saw, training_of
from fastdg.encoding import array, frozen
from fastdg.encoding.fast_copy import Route
from fastdg.encoding.number import NumberEncoder
from fastdg.predicting.predictor import InputWarning

pytestmark = [pytest.mark.usefixtures("sample_files"), pytest.mark.filterwarnings("ignore:the column")]
PAGE = (Path(__file__).parents[2] / "docs/guides/export.md").read_text(encoding="utf-8")
CODES = [123456789012345670 + last for last in range(4)]
COLUMNS = {
    "income": lambda rng, n, digits: rng.lognormal(12, 1, n).round(digits),
    "reading": lambda rng, n, digits: rng.normal(size=n).round(digits),
    "time": lambda rng, n, digits: 1.7e9 + rng.uniform(0, 900, n).round(digits),
    "sensor": lambda rng, n, digits: np.where(rng.random(n) < 0.1, -999.9, rng.normal(15, 3, n)).astype(np.float32),
    "branch": lambda rng, n, digits: rng.choice([123456781, 123456782, 123456783], n),
    "code": lambda rng, n, digits: rng.choice(CODES, n),
}


def generated(seed, rows, digits):
    """The seed chooses the columns, each of which has a say in the label."""
    names, rng = np.random.default_rng(seed).permutation([*COLUMNS])[:5], np.random.default_rng([seed, rows])
    frame = pd.DataFrame({name: COLUMNS[name](rng, rows, digits) for name in names})
    return frame.assign(label=frame.rank(pct=True).sum(axis=1) + rng.normal(0, 0.01, rows))


def trained(source, learner="linear", out="run", **data):
    if isinstance(source, pd.DataFrame):
        source = source.assign(domain=np.resize([*"abc"], len(source)))
    model = {"learner": learner} | ({"trees": 20} if learner == "forest" else {})
    training = {"epochs": 2} if learner == "network" else {}
    fastdg.Experiment({"source": source, **data}, model, method="erm", training=training).run(out)
    return fastdg.Predictor.load(out)


def exported(predictor, frame):
    """By the page's own function, which knows nothing of fastdg."""
    predictor.export("model.onnx")
    (source,) = (block for block in re.findall("```python\n(.*?)```", PAGE, re.DOTALL) if "def table_inputs" in block)
    exec(source, names := {})
    session = onnxruntime.InferenceSession("model.onnx")
    return session.run(None, names["table_inputs"](session, frame))[-1]


@pytest.mark.not_repeated
@pytest.mark.parametrize(("seed", "learner"), [*enumerate(["forest", "blend", "linear"])])
def test_an_export_gives_the_answers_of_predict(seed, learner):
    old, new = generated(seed, 400, digits=1), generated(seed, 300, digits=2)
    predictor = trained(old.assign(label=old.label + 1.7e9 if seed % 2 else old.label > 2.5), learner)
    expected = predictor.predict(new, probabilities=True).filter(regex="probability_|label")
    assert expected.std().min() > 0.1
    np.testing.assert_allclose(exported(predictor, new), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("seed", "learner"), [*enumerate(["linear", "forest", "network"])])
def test_a_large_constant_changes_nothing(seed, learner):
    def rows(n, shift):
        rng = np.random.default_rng([seed, n])
        x, tail, spot = rng.normal(size=n), rng.lognormal(size=n), rng.normal(size=(n, 3))
        label = x + np.log(tail) + spot[:, 0]
        return pd.DataFrame({"x": x + shift, "tail": tail + shift, "spot": [*spot + shift], "label": label + shift})

    plain, far = (trained(rows(300, s), learner, f"run{s}").predict(rows(50, s))["label"] - s for s in (0, 1.7e9))
    np.testing.assert_allclose(far, plain, atol=1e-3)
    scores = [pd.json_normalize(stored(f"run{s}/results.json")).filter(regex="rmse$").iloc[0] for s in (0, 1.7e9)]
    assert len(scores[0])
    np.testing.assert_allclose(*(score.astype(float) for score in scores), atol=1e-3)


@pytest.mark.parametrize("shape", [(3,), (2, 4, 4)])
def test_arrays_far_from_zero_and_their_printed_answers(shape):
    x = np.random.default_rng(0).normal(size=(300, *shape))
    y = x.reshape(300, -1)[:, 0]
    np.savez("d.npz", x=x + 1.7e9, y=y + 1.7e9, domain=np.arange(300) % 3)
    assert trained("d.npz").export("model.pt2").real_rows
    np.testing.assert_allclose(predicted("run d.npz").iloc[:, 1] - 1.7e9, y, atol=0.1)


def test_adapt_encodes_the_training_rows_as_the_model_did(monkeypatch):
    """The model is fitted as 0.2.0 fitted it, with no offset for a column such as a year."""
    x = np.random.default_rng(0).normal(size=(300, 2))
    np.savez("d.npz", x=x + 2000, y=x[:, 0] + 1.7e9, domain=np.arange(300) % 3)
    with monkeypatch.context() as patch:
        patch.setattr(array, "FAR_FROM_ZERO", 1e4)
        own = trained("d.npz").encoder
    _, task = training_of(Path("run"), None, "d.npz", False)
    assert task.encoder.offset and not own.offset
    np.testing.assert_allclose(as_the_model_saw(task, own).train.x, x + 2000, atol=1e-3)
    run("adapt run d.npz --out adapted")
    np.testing.assert_allclose(predicted("adapted d.npz").iloc[:, 1] - 1.7e9, x[:, 0], atol=0.1)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_long_codes_stay_apart_beside_gaps(suffix):
    codes = pd.array([*CODES, None] * 40, "Int64")
    frame = pd.DataFrame({"shop": codes, "label": [*"pqpqq"] * 40, "domain": np.resize([*"abc"], 200)})
    if suffix == "jsonl":
        frame.astype(object).to_json("t.jsonl", orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(f"t.{suffix}", index=False)
    predictor = trained(f"t.{suffix}", missing_values=["-1"])
    assert predictor.predict(frame)["class"].tolist() == frame["label"].tolist()
    assert predictor.predict(pd.DataFrame({"shop": CODES}))["class"].tolist() == [*"pqpq"]


@pytest.mark.parametrize("given", [{}, {"missing_values": ["-999.9"]}])
def test_a_mark_in_float32_is_a_gap(given):
    x = np.random.default_rng(0).normal(15, 3, 200)
    frame = pd.DataFrame({"x": x, "label": 2 * x}, dtype=np.float32)
    frame.loc[::8, "x"] = frame.loc[1::8, "label"] = np.float32(-999.9)
    answers = trained(frame, **given).predict(pd.DataFrame({"x": [np.float32(-999.9), -999.9, np.nan, 18]}))["label"]
    np.testing.assert_allclose(answers, [30, 30, 30, 36], atol=1.5)


def test_a_line_goes_on_and_only_the_absurd_is_clipped():
    x = np.random.default_rng(0).uniform(0, 200, 300)
    predictor = trained(pd.DataFrame({"x": x, "z": x[::-1], "label": 3 * x}))
    with pytest.warns(InputWarning, match=r"'x' .*; 1 value\(s\) far out are clipped"):
        answers = predictor.predict(pd.DataFrame({"x": [290, -400, 1500, 1e12], "z": 100}))["label"]
    np.testing.assert_allclose(answers, [870, -1200, 4500, 750], rtol=0.02)
    gap = predictor.predict(pd.DataFrame({"x": [np.nan], "z": 100}))["label"].item()
    for cell in ("inf", "-Infinity", "1e999", "pending", np.inf):
        assert predictor.predict(pd.DataFrame({"x": [cell], "z": 100}))["label"].item() == gap


@pytest.mark.not_repeated
def test_a_file_that_rounds_its_numbers_is_not_kept(monkeypatch):
    """No training file is there to check on, so only the rows beside the splits can show it."""
    x = np.random.default_rng(0).normal(size=400)
    predictor, own = trained(pd.DataFrame({"x": x, "label": x**3}), "forest"), NumberEncoder.in_graph
    monkeypatch.setattr(NumberEncoder, "in_graph", lambda self, x: own(self, x * (1 + 1e-5)))
    with pytest.raises(InputError, match="differs from the model"):
        predictor.export("model.pt2")


@pytest.mark.not_repeated
def test_a_text_model_is_checked_in_float32(monkeypatch):
    predictor = trained("texts.csv", text_column="text", text_encoder="hf:bert")
    monkeypatch.setattr(frozen, "is_large", lambda network: True)
    monkeypatch.setattr(frozen, "routes_on", lambda device, exact: [] if exact else [Route("", torch.bfloat16)])
    assert predictor.export("model.pt2").difference < 1e-5


@pytest.mark.not_repeated
def test_the_manual_reads_what_predict_reads():
    rng = np.random.default_rng(0)
    days, cost = pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(25_000, size=300), "D"), rng.normal(size=300)
    born = [day.strftime("%d/%m/%y" if row % 3 else "%Y-%m-%d") for row, day in enumerate(days)]
    old = pd.DataFrame({"born": born, "cost": 2000 * cost, "wait": pd.to_timedelta(rng.integers(9999, size=300), "s")})
    old["tags"], old["kind"] = [[*"abc"][: row % 4] for row in range(300)], rng.choice(["McKay", "3"], 300)
    predictor = trained(old.assign(label=days.year / 20 + days.hour + cost + old["wait"].dt.seconds / 3000))
    new = old[:8].assign(kind=["mCkAy ", "3.00", None, "new"] * 2).rename(columns={"wait": "Wait"})
    new["born"] = ["14/08/52", "1999-02-03", "9 Aug 2003", "2001-05-06T23:00+10:00", None, "Aug 9, 1983", "?", born[1]]
    new["cost"] = ["-$1,250.40", "($1,250.40)", "5.20-", "$500", "12,345", "<5", "inf", "USD 7"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        np.testing.assert_allclose(exported(predictor, new)[:, 0], predictor.predict(new)["label"], rtol=0, atol=1e-4)
