import csv
import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fastdg
from fastdg.cli import main
from fastdg.learners.folds import folds_of


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    age, ward = rng.normal(1500, 400, 90).round(2), rng.choice(["caf\u00e9", "east, upper", "west"], 90)
    frame = pd.DataFrame({"age": age, "ward": ward, "smoker": rng.random(90) < 0.5})
    frame.loc[[3, 70], "age"] = np.nan
    frame = frame.assign(label=np.where(age > 1500, "ill", "well"), domain=np.repeat(["a", "b", "c"], 30))
    frame.to_csv("t.csv", index=False)
    return frame


def read(name="t.csv", **options):
    return fastdg.read_data(name, **{"test_domains": ["c"]} | options)


def run(command):
    return main(command.split())


def predicted(capsys, words):
    capsys.readouterr()
    assert run(f"predict run {words}") == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def with_thousands(frame, marks):
    spelled = frame["age"].map(lambda age: "" if np.isnan(age) else f"{age:,.2f}".translate(str.maketrans(",.", marks)))
    return frame.assign(age=spelled)


def workbook(frame, name):
    with pd.ExcelWriter(name) as book:
        pd.DataFrame([["Read me"]]).to_excel(book, sheet_name="about", header=False, index=False)
        frame.to_excel(book, sheet_name="patients", index=False, startrow=2, startcol=1)


def typed_on_two_keyboards(frame, name):
    """Every other row has full-width digits and letters, and accents apart from their letters."""
    mixed = frame.astype({"age": str}).fillna("")
    mixed.loc[::2, "age"] = mixed["age"].str.replace("1", "\uff11")
    mixed.loc[::2, "ward"] = mixed["ward"].str.normalize("NFD").str.replace("w", "\uff57")
    mixed.to_csv(name, index=False)


SAVERS = {
    "keyboards.csv": typed_on_two_keyboards,
    "german.csv": lambda f, n: f.to_csv(n, index=False, sep=";", decimal=",", encoding="cp1252", lineterminator="\r\n"),
    "german thousands.csv": lambda f, n: with_thousands(f, ".,").to_csv(n, index=False, sep=";"),
    "french.csv": lambda f, n: with_thousands(f, "\u202f,").to_csv(n, index=False, sep=";", encoding="utf-8-sig"),
    "american.csv": lambda f, n: with_thousands(f, ",.").to_csv(n, index=False, quoting=csv.QUOTE_ALL),
    "unicode.tsv": lambda f, n: f.to_csv(n, index=False, sep="\t", encoding="utf-16"),
    "question marks.csv": lambda f, n: f.to_csv(n, index=False, na_rep="?"),
    "r.csv": lambda f, n: f.to_csv(n, na_rep="NA"),
    "errors.csv": lambda f, n: f.assign(ward=f["ward"].str.upper()).to_csv(n, index=False, na_rep="#N/A"),
    "book.xlsx": workbook,
    "t.parquet": lambda f, n: f.astype({"ward": "category"}).to_parquet(n),
    "t.jsonl": lambda f, n: f.to_json(n, orient="records", lines=True),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_table_as_people_save_it_gives_the_clean_ones_data(frame, name):
    SAVERS[name](frame, name)
    clean, other = read(), read(name)
    np.testing.assert_array_equal(other.train.x, clean.train.x)
    assert other.train.classes == ["ill", "well"] and torch.equal(other.train.labels, clean.train.labels)
    assert any("is not UTF-8" in note for note in other.notes) == (name in ("german.csv", "unicode.tsv"))
    assert other.columns["ward"] == clean.columns["ward"]


def test_fills_scales_and_categories_come_from_the_training_domains_alone(frame):
    frame.loc[60:, "age"] *= 100
    frame.loc[80, "ward"] = "new wing"
    frame.to_csv("t.csv", index=False)
    task = read()
    ages = frame["age"].fillna(frame["age"][:60].median())
    known = frame["age"][:60]
    np.testing.assert_allclose(task.train.x[:60, 0], (ages[:60] - known.mean()) / known.std(ddof=0), rtol=1e-5)
    assert task.train.x[:, -3:].sum(1).tolist() == [row != 80 for row in range(90)]
    assert task.notes[1:] == ["the column 'ward' has 1 value(s) that count as unknown, such as 'new wing'"]
    for part, scored in folds_of(task, "held-out-domain"):
        assert abs(part.train.x[part.train.positions, 0].mean()) < 5e-3 and scored.x is part.train.x


def test_odd_columns_are_named_and_timestamps_keep_their_seconds(frame):
    odd = {
        "patient_id": np.arange(90) * 7,
        "weight": ["heavy", *(60.5 + np.arange(89))],
        "a clock": 1.7e9 + np.arange(90) % 2,
    }
    frame.assign(**odd).to_csv("t.csv", index=False)
    task = read()
    for name, word in (("patient_id", "an id"), ("weight", "'heavy' on line 2")):
        assert any(repr(name) in note and word in note for note in task.notes)
    assert task.train.x[:2, 0].tolist() == [-1, 1] and task.train.x.shape[1] == 8
    assert read(ignore_columns=["A Clock", "weight"]).train.x.shape[1] == 6


def test_a_model_predicts_and_exports_for_a_new_table_by_its_columns_names(frame, capsys):
    assert run("train --data t.csv --test-domains c --out run") == 0
    new = frame[60:][["smoker", "ward", "age"]]
    new.to_csv("new.csv", index=False, sep=";", decimal=",")
    found = predicted(capsys, "new.csv")
    accuracy = json.loads(Path("run/results.json").read_text())["test_accuracy"]
    assert (found["class"].to_numpy() == frame["label"][60:]).mean() == accuracy > 0.85
    new.drop(columns="ward").to_csv("less.csv", index=False)
    assert run("predict run less.csv") == 2 and "no 'ward' column" in capsys.readouterr().err

    assert run("export run --out m.onnx") == 0
    session, types = onnxruntime.InferenceSession("m.onnx"), {"tensor(double)": np.float64, "tensor(string)": str}
    inputs = {one.name: new[one.name].to_numpy().astype(types[one.type]) for one in session.get_inputs()}
    np.testing.assert_allclose(session.run(None, inputs)[1].max(1), found["probability"], atol=1e-5)


def test_the_test_domains_rows_change_no_weight(frame):
    assert run("train --data t.csv --test-domains c --epochs 1 --out first") == 0
    frame.astype({"age": object}).assign(
        age=[*frame["age"][:60], *["old"] * 30], ward=[*frame["ward"][:60], *"xy" * 15]
    ).to_csv("t.csv", index=False)
    assert run("train --data t.csv --test-domains c --epochs 1 --out second") == 0
    torch.testing.assert_close(
        load_file("first/model.safetensors"), load_file("second/model.safetensors"), rtol=0, atol=0
    )


@pytest.mark.parametrize("method", ["", "--method c-mixup"])
def test_a_regression_goes_from_a_table_to_predictions_in_its_own_units(frame, method, capsys):
    frame.assign(cost=5000 + 2 * frame["age"]).drop(columns="label").to_csv("t.csv", index=False)
    assert run(f"train --data t.csv --label-column cost --test-domains c {method} --out run") == 0
    assert "skipped 2 (no target): line 5 of t.csv" in capsys.readouterr().err
    assert "Largest errors" in Path("run/report.html").read_text()
    frame[:3].to_csv("new.csv", index=False)
    np.testing.assert_allclose(predicted(capsys, "new.csv")["cost"], 5000 + 2 * frame["age"][:3], rtol=0.03)


def test_several_labels_with_gaps_are_searched_compared_and_predicted(frame, capsys):
    labels = {
        "old": np.where(frame["age"].isna(), "", np.where(frame["age"] > 1500, "yes", "no")),
        "west": frame["ward"].eq("west") * 1.0,
    }
    frame.drop(columns="label").assign(**labels).to_csv("t.csv", index=False)
    data = "--data t.csv --label-column old west --test-domains c --epochs 1 --jobs 1"
    assert run(f"search {data} --methods erm matchdg --trials 1 --out s") == 0
    summary = json.loads(Path("s/search.json").read_text())
    assert summary["best"]["test_score"] > 0.95 and "strata" in summary["passed_over"]["matchdg"]
    assert run(f"compare {data} --methods vrex --seeds 1 --out c") == 0 and "auroc" in Path("c/compare.md").read_text()
    Path("s/best").rename("run")
    found = predicted(capsys, "t.csv")
    assert list(found) == ["name", "old", "west"] and ((found["west"] > 0.5) == labels["west"]).all()
    frame.assign(old=2, west=1).to_csv("t.csv", index=False)
    with pytest.raises(ValueError, match=r"line 2 of t\.csv has '2' for 'old'"):
        read(columns={"label": ["old", "west"]}, objective="multilabel")


def test_with_no_domain_column_the_data_is_one_domain_and_erm_trains(frame, capsys):
    frame.drop(columns="domain").to_csv("t.csv", index=False)
    assert run("train --data t.csv --epochs 1 --out run") == 0
    said = capsys.readouterr().err
    assert "the data is one domain" in said and "the method is erm" in said


def test_text_keeps_its_quotes_and_line_breaks(frame):
    texts = ['He said "no",\nand left', "", "NA", "plain"]
    pd.DataFrame({"id": range(4), "text": texts, "label": [0, 1] * 2, "domain": [*"aacc"]}).to_csv("t.csv", index=False)
    assert fastdg.reading.sources.read(fastdg.reading.task.Request(source="t.csv")).train.x["text"].texts() == texts


def test_molecules_become_sparse_fingerprints_and_their_scaffolds_the_domains(frame, capsys):
    chem = pytest.importorskip("rdkit.Chem.rdFingerprintGenerator")
    smiles = [core + tail for core in ("c1ccccc1", "C1CCCCC1", "CC") for tail in ("O", "CO", "CCO", "N", "CN", "CCN")]
    table = pd.DataFrame({"SMILES": [*smiles, "C1CC"], "label": [text[-1] for text in [*smiles, "N"]]})
    table.to_csv("t.csv", index=False)
    assert run("train --data t.csv") == 2 and "line 20 of t.csv has 'C1CC'" in capsys.readouterr().err
    task = read(test_domains=None, skip_bad_molecules=True)
    assert task.train.present_domains() == ["C1CCCCC1", "c1ccccc1", "no ring"] and len(task.train) == 18
    molecule = pytest.importorskip("rdkit.Chem").MolFromSmiles(smiles[4])
    expected = chem.GetMorganGenerator(radius=2, fpSize=2048).GetFingerprintAsNumPy(molecule)
    assert (task.train.x[4] == expected).all() and task.train.x.array.nnz < 500
    assert run("train --data t.csv --skip-bad-molecules --backbone linear --out run") == 0
    table[::-1][["SMILES"]].to_csv("new.csv", index=False)
    found = predicted(capsys, "new.csv --skip-bad-molecules")
    assert (
        found["name"].tolist() == [*range(1, 19)] and (found["class"] == table["label"][17::-1].to_numpy()).mean() > 0.8
    )
