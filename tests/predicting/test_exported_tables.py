"""A table's ONNX file takes raw columns, and gives what `predict` gives."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from commands import predicted, run

import fastdg
from fastdg.encoding.category import CategoryEncoder

pytestmark = [pytest.mark.usefixtures("sample_files"), pytest.mark.filterwarnings("ignore:the column")]
PAGE = (Path(__file__).parents[2] / "docs/guides/export.md").read_text(encoding="utf-8")


def table(rows=400):
    rng = np.random.default_rng(0)
    age, kind = rng.integers(20, 80, rows).astype(float), rng.choice(["McKay", "b", "Ünï"], rows)
    frame = pd.DataFrame({"age (years)": age, "add": rng.lognormal(size=rows).round(2), "logits": kind})
    frame["smoker"], frame["zip"] = rng.choice(["yes", "no"], rows), rng.choice([10115, 80331, 50667], rows)
    frame["seen"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(20_000, size=rows), "h")
    frame["size"] = age / 20 + (kind == "b") + (frame["smoker"] == "yes") + (frame["zip"] == 10115) + frame["add"] / 3
    frame["size"] += frame["seen"].dt.month / 6
    frame.loc[::15, "age (years)"], frame.loc[3::40, "age (years)"] = np.nan, -9999
    return frame.assign(label=np.where(frame["size"] > 5, "ill", "well"), domain=np.resize([*"abcd"], rows))


def by_the_manual(frame):
    """The page's own function, which knows nothing of fastdg."""
    (source,) = (block for block in re.findall("```python\n(.*?)```", PAGE, re.DOTALL) if "def table_inputs" in block)
    exec(source, names := {})
    session = onnxruntime.InferenceSession("model.onnx")
    return session, session.run(None, names["table_inputs"](session, frame))


@pytest.mark.parametrize(("learner", "label"), [("network", "label"), ("forest", "size"), ("blend", "label")])
def test_raw_columns_with_gaps_and_strangers(learner, label):
    table().drop(columns={"size", "label"} - {label}).to_csv("t.csv", index=False)
    epochs = "--epochs 3" if learner == "network" else ""
    run(f"train --data t.csv --label-column {label} --learner {learner} --method erm {epochs} --out run")
    assert "200 rows of the training file" in run("export run --out model.onnx").out
    new = table(450)[-50:].astype({"zip": float})
    new["logits"] = np.resize(["MCKAY", "McKay", " b", "other", None, "ünï"], 50)
    new["smoker"], new.loc[::7, ["seen", "zip"]] = new["smoker"] == "yes", None
    session, outputs = by_the_manual(new)
    expected = fastdg.Predictor.load("run").predict(new, probabilities=True)
    np.testing.assert_allclose(outputs[-1], expected.filter(regex="probability_|size"), atol=1e-4)
    types = {one.name: one.type[7:-1] for one in session.get_inputs() if one.shape == ["batch"]}
    assert types == {"add": "double", "age (years)": "double", "seen": "double"} | dict.fromkeys(
        ["logits", "smoker", "zip"], "string"
    )
    assert [one.name for one in session.get_outputs()] == (
        ["output"] if label == "size" else ["logits_", "probabilities"]
    )


def test_texts_molecules_and_vectors_by_the_manual():
    pytest.importorskip("rdkit")
    frame, rng = pd.read_csv("texts.csv"), np.random.default_rng(0)
    frame["smiles"] = rng.choice(["CCO", "c1ccccc1N", "CC(=O)O"], len(frame))
    frame["spot"] = rng.normal(size=(len(frame), 3)).round(2).tolist()
    frame.to_parquet("t.parquet")
    run("train --data t.parquet --text-column text --text-encoder hf:bert --learner linear --out run")
    run("export run --out model.onnx")
    frame.loc[0, ["text", "smiles"]] = ""
    frame.to_parquet("new.parquet")
    session, (_, shares) = by_the_manual(frame)
    assert {one.name for one in session.get_inputs()} == {"text", "input_ids", "attention_mask", "smiles", "spot"}
    np.testing.assert_allclose(shares, predicted("run new.parquet --probabilities").iloc[:, 3:], atol=1e-3)


def test_a_file_that_misreads_a_category_is_not_kept(monkeypatch):
    fastdg.Experiment(table().drop(columns="size"), {"learner": "linear"}).run("run")
    assert fastdg.Predictor.load("run").export("model.pt2", data=table(50)).real_rows == 50
    monkeypatch.setattr(CategoryEncoder, "known_strings", lambda self: self.places | {"": 0})
    assert "differs from the model" in run("export run --out model.onnx", status=2).err
    assert not Path("model.onnx").exists()


def test_the_manual_takes_what_training_took():
    rng, frame = np.random.default_rng(1), table(200).drop(columns="size")
    frame["balance"] = [f"(${-one:,.2f})" if one < 0 else f"${one:,.2f}" for one in rng.normal(0, 2000, 200)]
    frame["crp"] = ["<5" if one < 5 else f"{one:.1f}".replace(".", ",") for one in rng.uniform(0, 30, 200)]
    frame["born"] = pd.date_range("1935-01-20", "2003-12-20", 200).strftime("%d/%m/%y")
    frame["seen"] = frame["seen"].dt.strftime("%Y-%m-%d %H:%M") + np.resize(["+10:00", "Z"], 200)
    frame["waited"] = pd.to_timedelta(rng.integers(10**6, size=200), "s")
    frame["tags"] = [rng.permutation(["gift", "Rush", "a b"])[: 1 + row % 3].tolist() for row in range(200)]
    frame.loc[::9, "born"], frame.loc[::11, ["balance", "waited", "tags"]] = "9 Aug 1973", None
    frame.to_parquet("t.parquet")
    run("train --data t.parquet --learner linear --text-encoder none --out run")
    run("export run --out model.onnx")
    session, outputs = by_the_manual(frame)
    assert {"balance", "crp", "born", "seen", "waited", "tags"} <= {one.name for one in session.get_inputs()}
    expected = fastdg.Predictor.load("run").predict(frame, probabilities=True)
    np.testing.assert_allclose(outputs[-1], expected.filter(regex="probability_"), atol=1e-4)
