"""Columns as people really have them. Each test has labels that only the right reading can learn."""

import tempfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from commands import refused, run
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdg
from fastdg.encoding.encoder import state_of

pytestmark = pytest.mark.filterwarnings("ignore::fastdg.predicting.predictor.InputWarning")
ROWS = 600
DOMAINS = np.repeat(["a", "b", "c"], ROWS // 3)


@pytest.fixture
def rng(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return np.random.default_rng(0)


def saved(name="t.csv", sep=",", **columns):
    frame = pd.DataFrame({"domain": DOMAINS} | columns)
    frame.to_parquet(name) if name.endswith(".parquet") else frame.to_csv(name, index=False, sep=sep)
    return name


def read(name="t.csv", **settings):
    return fastdg.read_data(name, test_domains=["c"], text_encoder="none", **settings)


def scores(name="t.csv", **settings):
    data = {"source": name, "test_domains": ["c"], "text_encoder": "none"} | settings
    with tempfile.TemporaryDirectory() as folder:
        return fastdg.Experiment(data, {"learner": "linear"}).run(folder)["splits"]["test"]


def values(task, header):
    (column,) = (column for column in task.encoder.columns if column.name == header)
    return column.values(task.raw.train.x, task.context).numpy()


@pytest.mark.parametrize("slip", [99999, 123456.7, -40000])
def test_one_wild_cell_costs_nothing(rng, slip):
    x = rng.normal(100, 5, ROWS)
    assert scores(saved(x=[slip, *x[1:]], label=x > 100))["accuracy"] > 0.96


def test_long_tails_are_learnt(rng):
    logs = rng.normal(0, 2.5, (2, ROWS))
    assert scores(saved(u=np.exp(logs[0]), v=np.exp(logs[1]), label=logs[0] > logs[1]))["accuracy"] > 0.94


def test_a_value_far_outside_training_gives_no_extreme_answer(rng):
    x = rng.normal(0, 1, ROWS)
    run(f"train --data {saved(x=x, label=3 * x)} --learner linear --out run")
    answers = fastdg.Predictor.load("run").predict(pd.DataFrame({"x": [1e12, -1e7]}))["label"]
    assert 6 < answers[0] < 20 and -20 < answers[1] < -6


def test_marks_for_gaps_are_gaps_unless_the_user_says_otherwise(rng):
    x = rng.normal(20, 4, ROWS)
    saved(x=np.where(np.arange(ROWS) % 30 == 0, -9999, x), label=np.where(np.arange(ROWS) % 30 == 1, -9999, x + 0.5))
    task = read()
    assert scores()["rmse"] < 1.5 and len(task.skipped["no target"]) == 20
    assert sum("-9999 in 20 row(s), taken as gaps" in note for note in task.notes) == 2
    assert not np.isnan(values(read(missing_values=[""]), "x")).any()
    saved(x=np.where(np.arange(ROWS) < 9, 21, x), label=x)
    assert np.isnan(values(read(missing_values=[21]), "x")).sum() == 9


def test_thousands_are_told_from_decimals_by_the_column_or_refused(rng):
    counts = rng.integers(1000, 200_000, ROWS)
    texts, label = [f"{count:,}" for count in counts], counts > 1e5
    assert values(read(saved("t.tsv", "\t", n=["950", *texts[1:]], label=label)), "n")[1] == counts[1]
    assert "--decimal" in refused(f"data {saved('t.tsv', chr(9), n=texts, label=label)}")
    assert values(read("t.tsv", decimal=","), "n")[1] == pytest.approx(counts[1] / 1000)


@pytest.mark.parametrize(
    "name, header, codes, flags",
    [
        ("t.csv", "c", ["0117", "117", "V10", "250", "401", "428", "E88", "599"], {}),
        ("t.parquet", "c", [str(code) for code in range(100, 500, 10)], {}),
        ("t.csv", "postcode", list(range(98001, 98041)), {}),
        ("t.csv", "c", [10000 + 997 * code for code in range(40)], {}),
        ("t.csv", "c", [code / 2 for code in range(40)], {"categorical_columns": ["c"]}),
    ],
)
def test_codes_are_categories(rng, name, header, codes, flags):
    picks = rng.integers(len(codes), size=ROWS)
    assert scores(saved(name, **{header: np.array(codes, object)[picks]}, label=picks % 2), **flags)["accuracy"] > 0.99


def test_a_typo_does_not_cost_a_column_its_categories(rng):
    thal = rng.choice([3.0, 6.0, 7.0], ROWS)
    assert scores(saved(thal=[-9.2, *thal[1:]], label=thal == 6))["accuracy"] == 1


def test_a_flag_is_one_in_any_spelling(rng):
    on = rng.random(ROWS) < 0.5
    spelled = np.where(on, rng.choice(["yes", "Y", "TRUE"], ROWS), rng.choice(["no", "N", "false"], ROWS))
    assert read(saved(smoker=spelled, label=on)).columns["smoker"].startswith("2 categories")


def test_names_that_look_like_gaps_or_like_each_other_are_kept(rng):
    region = rng.choice(["NA", "EU", ""], ROWS)
    assert scores(saved(region=region, label=region == "NA"))["accuracy"] == 1
    assert read(saved(x=rng.random(ROWS), label=rng.choice(["CO", "Co", "Ni"], ROWS))).train.classes == [
        "CO",
        "Co",
        "Ni",
    ]
    assert "--class-map" in refused(f"data {saved(x=rng.random(ROWS), label=rng.choice(['Cat', 'cat', 'dog'], ROWS))}")


@pytest.mark.parametrize("mark", ["?", "n/a", "N/A"])
@pytest.mark.parametrize("role", ["label", "domain"])
def test_a_mark_is_no_class_and_no_domain(rng, mark, role):
    columns = {"x": rng.random(ROWS), "label": rng.choice(["u", "v"], ROWS), "domain": DOMAINS}
    assert f"line 2 of t.csv has {mark} for its {role}" in refused(
        f"data {saved(**columns | {role: [mark, *columns[role][1:]]})}"
    )


def test_a_measured_target_is_never_taken_for_classes(rng):
    x = rng.normal(50, 12, ROWS).round(1)
    assert "'<10' for 'label'" in refused(f"data {saved(x=x, label=np.where(np.arange(ROWS) % 16 == 0, '<10', x))}")
    assert read(saved(x=x, label=rng.poisson(np.abs(x) / 3))).train.objective == "regression"
    assert read(saved(x=x, label=rng.integers(30, size=ROWS))).train.objective == "classification"


def test_a_guessed_role_is_announced_and_must_fit(rng):
    x, flag = rng.random(ROWS), rng.integers(2, size=ROWS)
    assert "both 'y' and 'target'" in refused(f"data {saved(x=x, y=x, target=flag)}")
    task = read(saved(split=flag, object=1 - flag, x=x, label=flag))
    assert task.val is None and task.train.objects is None and task.columns["split"].startswith("a number")
    assert "of the columns, 'label' is the label, 'domain' is the domain" in task.notes


def test_a_workbook_is_read_as_it_looks(rng):
    sheet = (book := openpyxl.Workbook()).active
    sheet.append(["domain", "seen", "label"])
    for row in range(60):
        sheet.append(["abc"[row // 20] if row % 20 == 0 else None, 45000 + row * 7 % 60, row % 2])
        sheet.cell(row + 2, 2).number_format = "yyyy-mm-dd"
    for first in (2, 22, 42):
        sheet.merge_cells(f"A{first}:A{first + 19}")
    book.save("t.xlsx")
    task = read("t.xlsx")
    assert len(task.train) == 40 and values(task, "seen")[0] == pd.Timestamp("2023-03-15").timestamp()
    book.create_sheet("notes")["CV1000000"] = "stray"
    book.save("t.xlsx")
    assert "the sheet 'notes' of t.xlsx reaches to CV1000000" in refused("data t.xlsx")


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%Y%m%dT000000", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y %H:%M"])
def test_a_date_gives_its_season(rng, form):
    days = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(1500, size=ROWS), "D")
    assert scores(saved(day=days.strftime(form), label=days.month.isin([6, 7, 8])))["accuracy"] > 0.93


def test_all_kinds_of_column_are_used_together(rng):
    rows = 4500
    parts = rng.choice([-1, 1], (5, rows))
    code = 2 * rng.integers(150, size=rows) + (parts[2] > 0)
    mood, filler = np.where(parts[1] > 0, "lovely", "awful"), rng.choice([f"w{i}" for i in range(60)], (rows, 4))
    saved(
        "t.parquet",
        domain=np.repeat(["a", "b", "c"], rows // 3),
        number=parts[0] + rng.normal(0, 0.05, rows),
        remark=[" ".join([one, *more]) for one, more in zip(mood, filler, strict=True)],
        diagnosis=[f"D{one}" for one in code],
        embedding=(parts[3][:, None] + rng.normal(0, 0.1, (rows, 16))).tolist(),
        seen=pd.Timestamp("2020-06-01") + pd.to_timedelta(40 * parts[4] + rng.integers(3, size=rows), "D"),
        label=parts.sum(0) + rng.normal(0, 0.01, rows),
    )
    assert scores("t.parquet")["r2"] > 0.9  # Each column holds a fifth of the variance.
    assert scores("t.parquet", text_column="remark")["r2"] > 0.9


@pytest.mark.parametrize(
    "encoding, classes",
    [
        ("cp1251", ["болен", "здоров"]),
        ("cp1252", ["Tromsø", "à jeun"]),
        ("cp1250", ["mężczyzna", "Łódź"]),
        ("cp932", ["大阪", "東京"]),
    ],
)
def test_older_encodings_are_read(rng, encoding, classes):
    Path("t.csv").write_bytes(Path(saved(x=rng.random(ROWS), label=classes * 300)).read_text("utf-8").encode(encoding))
    assert read().train.classes == classes


def test_an_encoding_that_is_not_detected_can_be_named(rng):
    Path("t.csv").write_bytes(("domain,x,label\n" + "a,1,男\na,2,女\nc,1,男\n" * 9).encode("gbk"))
    assert any("--encoding" in note for note in read().notes)
    assert read(encoding="gbk").train.classes == ["女", "男"]
    assert "--encoding" in refused("data t.csv --encoding utf-8") and "nosuch" in refused(
        "data t.csv --encoding nosuch"
    )
    run("train --data t.csv --encoding gbk --learner linear --out run")
    assert "男" in run("predict run t.csv --encoding gbk --keep-columns label").out.splitlines()[1].split(",")[-1]


@pytest.mark.parametrize("odd", ["", "a,1,2,3,4,5,\n\n", 'a,1,2,3,4,"two\nlines",u\n', "a,1,2,3,4, padded ,u\n"])
def test_a_large_file_is_read_as_a_small_one_is(rng, monkeypatch, odd):
    x, code = (
        np.where(np.arange(ROWS) % 9, rng.normal(size=ROWS).round(3), np.nan),
        rng.choice(["0117", "117", "250"], ROWS),
    )
    saved(
        x=x,
        n=rng.integers(5, size=ROWS),
        code=code,
        lost=["none", *x[1:]],
        ward=rng.choice(["a, b", "NA", ""], ROWS),
        label=["u", "v"] * 300,
    )
    Path("t.csv").write_text(Path("t.csv").read_text() + odd.replace(",\n\n", ",u\n\n" + "a,2,2,3,4,5,v\n"))
    small = read()
    monkeypatch.setattr("fastdg.reading.arrow_csv.FEWEST_ROWS", 0)
    large = read()
    assert large.raw.train.x["x"].is_numeric == (odd.count("\n") < 2)
    assert (state_of(large.encoder), large.notes) == (state_of(small.encoder), small.notes)
    np.testing.assert_array_equal(large.train.x, small.train.x)


def zipped(frame, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__MACOSX/._t.csv", "litter")
        archive.writestr("export/t.csv", frame.to_csv(index=False))


FORMATS = {
    "t.txt": lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "t.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "t.tsv.xz": lambda frame, path: frame.to_csv(path, index=False, sep="\t", decimal=","),
    "de.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1252"),
    "t.zip": zipped,
    "t.json": lambda frame, path: frame.to_json(path, orient="records"),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


def any_table(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": (rng.lognormal(0, 2, 90) * 10.0 ** rng.integers(-1, 4)).round(2),
            "hour": rng.integers(3, size=90),
            "ward": rng.choice(["crème", "east, upper", "west"], 90),
            "smoker": rng.random(90) < 0.5,
            "seen": (pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=90), "D")).astype(str),
            "remark": [" ".join(words) for words in rng.choice([*"abcdefghijkl"], (90, 5))],
        }
    )
    frame = frame.mask(rng.random(frame.shape) < 0.05)
    return frame.assign(label=rng.choice(["ill", "well"], 90), domain=np.repeat(["a", "b", "c"], 30))


def trained(path, folder):
    data = {"source": path, "test_domains": ["c"], "text_encoder": "none"}
    fastdg.Experiment(data, {"learner": "linear"}).run(folder)
    return fastdg.Predictor.load(folder)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=3)
@given(seed=st.integers(0, 1000), order=st.permutations(range(8)), row=st.integers(0, 89))
def test_no_format_locale_order_or_neighbour_changes_an_answer(name, seed, order, row):
    frame = any_table(seed)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        frame.to_csv(folder / "clean.csv", index=False)
        FORMATS[name](frame.iloc[:, order], folder / name)
        clean, other = trained(folder / "clean.csv", folder / "clean"), trained(folder / name, folder / "other")
        expected = clean.predict(folder / "clean.csv", probabilities=True)["probability_ill"]
        np.testing.assert_allclose(other.predict(folder / name, True)["probability_ill"], expected, atol=1e-6)
        FORMATS[name](frame.iloc[[row]], folder / name)
        assert other.predict(folder / name, True)["probability_ill"][0] == pytest.approx(expected[row], abs=1e-5)
