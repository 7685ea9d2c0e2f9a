"""`predict`, on files that are not quite like the training file."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import RELEASED, predicted, refused, run
from PIL import Image

import fastdg
from fastdg.predicting.predictor import InputWarning

pytestmark = pytest.mark.usefixtures("sample_files")

QUICK = "--learner linear --device cpu"


def patients():
    rng = np.random.default_rng(0)
    age, fat, smokes = rng.integers(30, 80, 200), rng.uniform(5, 40, 200).round(1), rng.choice(["yes", "no"], 200)
    label = np.where(age / 20 + fat / 10 + 2 * (smokes == "yes") + rng.normal(size=200) > 6, "ill", "well")
    return pd.DataFrame({"age": age, "fat": fat, "smokes": smokes, "label": label, "domain": [*"ab"] * 100})


@pytest.fixture
def model():
    patients().to_csv("t.csv", index=False)
    run(f"train --data t.csv {QUICK} --out run")


def later(text):
    Path("later.csv").write_text(text)
    return "run later.csv"


def test_a_rows_number_does_not_depend_on_its_neighbours():
    rng = np.random.default_rng(0)
    rows = zip(rng.integers(1000, 9000, 200), rng.uniform(1, 9, 200).round(1), strict=True)
    lines = [f"{a:,};{b};{a / 100 + b:.2f}".translate(str.maketrans(",.", ".,")) for a, b in rows]
    Path("t.csv").write_text("\n".join(["a;b;label", *lines]))
    run(f"train --data t.csv {QUICK} --out run")
    alone, beside = (predicted(later(text))["label"][0] for text in ("a;b\n4.500;5", "a;b\n4.500;5\n2.000;3,5"))
    assert alone == pytest.approx(beside) and alone == pytest.approx(50, abs=1)
    assert predicted(later("a,b\n4500,5.0"))["label"][0] == pytest.approx(alone)  # as another program saves it


def test_every_row_is_answered_under_its_own_number(model):
    answers = predicted(later("age,fat,smokes\n70,30,yes\n,,\n\n?,NA,\n35,8,no\n"))
    assert answers["name"].tolist() == [0, 1, 2, 3] and answers["class"][[0, 3]].tolist() == ["ill", "well"]
    assert answers["probability"][1] == answers["probability"][2]


def test_an_empty_text_is_answered():
    Path("later.csv").write_text('text\ngood film\n""\nbad film\n')
    assert predicted(f"{RELEASED / 'frozen-text'} later.csv")["name"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("yes, no", [("TRUE", "FALSE"), ("Y", "n"), ("1", "0"), ("1.0", "0.0"), ("t", "f")])
def test_a_flag_is_known_in_any_spelling(model, yes, no):
    expected = predicted(later("age,fat,smokes\n55,20,yes\n55,20,no"))
    assert expected["class"].tolist() == ["ill", "well"]
    pd.testing.assert_frame_equal(predicted(later(f"age,fat,smokes\n55,20,{yes}\n55,20,{no}")), expected)


@pytest.mark.parametrize(
    "rows, cause",
    [
        ("50,12.5%,no\n60,20%,no", "line 2 of later.csv has '12.5%' for 'fat'"),
        ("53.0 y,12,no\n61.0 y,20,no", "line 2 of later.csv has '53.0 y' for 'age'"),
        ("years,%,\n" + "50,12,no\n" * 30, "line 2 of later.csv has 'years' for 'age'"),
        ("50,12,no\n60,20", "line 3 of later.csv is cut short"),
    ],
)
def test_other_units_and_broken_rows_are_refused_by_column_or_line(model, rows, cause):
    assert cause in refused("predict " + later(f"age,fat,smokes\n{rows}"))


def test_a_shifted_column_is_answered_with_both_ranges(model):
    printed = run("predict " + later("age,fat,smokes\n600,,no\n840,,yes"))
    assert len(printed.out.splitlines()) == 3
    assert "'age' runs from 600 to 840; in training it ran from 30 to 79" in printed.err
    assert "'fat' is empty throughout" in printed.err
    assert run("predict run t.csv").err == ""


@pytest.mark.parametrize("classes", [("007", "010"), ("very\xa0ill", "well"), ("1.5a", "+1")])
def test_classes_are_spelled_as_in_the_training_file(classes):
    patients().replace({"ill": classes[0], "well": classes[1]}).to_csv("t.csv", index=False)
    run(f"train --data t.csv {QUICK} --out run")
    assert set(predicted("run t.csv", dtype=str)["class"]) == set(classes)


def test_probabilities_kept_columns_and_a_file(model):
    run("predict run t.csv --probabilities --keep-columns domain age --out answers/all.csv")
    answers = pd.read_csv("answers/all.csv")
    assert list(answers) == ["name", "class", "probability", "probability_ill", "probability_well", "domain", "age"]
    assert answers["age"].tolist() == patients()["age"].tolist()
    np.testing.assert_allclose(answers["probability_ill"] + answers["probability_well"], 1, atol=1e-5)
    assert "holds something else" in refused("predict run t.csv --out t.csv")
    assert "holds something else" in refused("predict run t.csv --out run/results.json")


def test_a_search_stands_for_its_best_run():
    folder = RELEASED / "search-table"
    pd.testing.assert_frame_equal(predicted(f"{folder} table.csv"), predicted(f"{folder / 'best'} table.csv"))


def test_a_frame_trains_the_model_that_its_file_does_and_keeps_its_index(model):
    frame = patients().set_axis(range(900, 700, -1))
    fastdg.Experiment({"source": frame}, {"learner": "linear"}, training={"device": "cpu"}).run("framed")
    answers = fastdg.Predictor.load("framed").predict(frame, keep_columns=["age"])
    assert answers.index.equals(frame.index) and answers["age"].equals(frame["age"])
    np.testing.assert_allclose(answers["probability"], predicted("run t.csv")["probability"], atol=1e-5)
    with pytest.warns(InputWarning, match="'age' runs from"):
        fastdg.Predictor.load("framed").predict(frame.assign(age=frame["age"] * 12))
    assert "give it again" in refused("train --resume --out framed")


def test_strings_images_and_arrays_need_no_file():
    def from_python(name, inputs):
        found = fastdg.Predictor.load(RELEASED / name, trust_code=True).predict(inputs)
        expected = pd.read_csv(RELEASED / f"{name}.predicted.csv")
        np.testing.assert_allclose(found["probability"], expected["probability"], atol=1e-3)

    files = sorted(Path("photos").rglob("*.jpg"))
    from_python("images", files)
    from_python("frozen-images", [Image.open(file) for file in files])
    from_python("text", pd.read_csv("texts.csv")["text"].tolist())
    if find_spec("rdkit"):
        from_python("molecules", pd.read_csv("molecules.csv")["smiles"])
    from_python("clock", np.load("clock.npz")["x"])


@pytest.mark.parametrize("command", ["predict {} photos", "export {} --out m.pt2"])
@pytest.mark.parametrize("name", ["images", "frozen-images"])
def test_a_runs_python_is_not_executed_unless_it_is_trusted(name, command):
    assert "--trust-code" in refused(command.format(RELEASED / name))
    with pytest.raises(ValueError, match="trust_code"):
        fastdg.load(RELEASED / name)


def test_a_model_with_zeros_for_its_end_is_refused():
    run("train --data clock.npz --method erm --backbone mlp --epochs 1 --out run")
    file = Path("run/model.safetensors")
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    assert "checksum" in refused("predict run clock.npz")
