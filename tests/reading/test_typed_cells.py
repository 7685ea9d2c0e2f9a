"""Money, dates, durations, lists and workbooks: each test asserts the value that reaches the encoder."""

import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from commands import refused

import fastdg
from fastdg import migrations
from fastdg._shared._errors import InputError
from fastdg.encoding.encoder import Context, state_of
from fastdg.encoding.kinds import restored
from fastdg.reading.cells import number_in
from fastdg.reading.table_files import open_table
from fastdg.reading.task import Request

ROWS = 90
RNG = np.random.default_rng(0)
DAYS = pd.Timestamp("2023-01-02") + pd.to_timedelta(RNG.integers(300 * 24, size=ROWS), "h")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frame_of(cells, **more):
    return pd.DataFrame({"c": cells, "label": np.resize(["u", "v"], ROWS), "other": np.arange(ROWS) % 7 / 3, **more})


def encoder_of(source, **settings):
    return fastdg.read_data(source, text_encoder="none", **settings).encoder


def values(encoder, later, **settings):
    """Of the column c, from a file or from its cells alone."""
    context = Context(Request(**settings), later=True)
    inputs = later if isinstance(later, str | pd.DataFrame) else pd.DataFrame({"c": later, "other": 1.0})
    (column,) = (column for column in encoder.columns if column.name == "c")
    return column.values(encoder.read(inputs, context).x, context).numpy()


def seconds(*dates):
    return [pd.Timestamp(date).timestamp() for date in dates]


NUMBERS = {"-$1,250.40": -1250.4, "($1,250.40)": -1250.4, "$(3)": -3, "5.20-": -5.2, "₹500": 500, "1,23,456": 123456}
NUMBERS |= {"USD 7.5": 7.5, "CHF 1'200.50": 1200.5, "R$ 4": 4, "Rs. 500": 500, "12 kr": 12, "(5%)": -0.05, ".5": 0.5}


def test_amounts_in_either_locale():
    for text, number in NUMBERS.items():
        assert number_in(text, ".") == number, text
        assert number_in(text.translate(str.maketrans(".,", ",.")).replace("Rs,", "Rs."), ",") == number, text
    for text in ("12,5", "0,123", "1,2345", "V10", "ABC 5", "5-6", "(5", "-5-", "3+", "53 y", "1.2.3", "<5", "TOP10"):
        assert np.isnan(number_in(text, ".")), text


def test_a_ledger_and_a_laboratory_are_numbers_in_training_and_later():
    expected = NUMBERS | {"<5": 5, "> 1,000": 1000, "≤0.1": 0.1}
    frame_of(np.resize([*expected], ROWS)).to_csv("t.csv", index=False)
    encoder = encoder_of("t.csv", mix_currencies=True)
    np.testing.assert_array_equal(values(encoder, "t.csv"), np.resize([*expected.values()], ROWS))
    assert encoder_of(frame_of(np.resize(["<30", ">30", "NO"], ROWS))).in_words()["c"].startswith("3 categories")


def test_another_currency_is_refused_in_training_and_later():
    spellings = np.resize(["${}", "(USD {})", "{}", "US${}", "{} $", "EUR"], ROWS)  # The last is a word, and no amount.
    dollars = [spelling.format(row + 0.5) for row, spelling in enumerate(spellings)]
    frame_of([*dollars[:-1], "7 EUR"]).to_csv("t.csv", index=False)
    with pytest.raises(InputError, match=r"line 91 .* '7 EUR' for 'c', where line 2 .* has \$; .* --mix-currencies"):
        encoder_of("t.csv")
    with pytest.raises(InputError, match="'7 EUR' for 'c'"):
        encoder_of("t.csv", label_column="c", objective="regression", missing_values=["EUR"])
    encoder = encoder_of(frame_of(dollars))
    assert values(encoder, ["2", "USD 3"]).tolist() == [2, 3]
    for cell in ("€2", "2 EUR", "CA$2", "2 kr"):
        with pytest.raises(InputError, match=r"where training has \$; convert"):
            values(encoder, [cell])
    assert values(encoder_of(frame_of(np.arange(ROWS) / 7)), ["€2", "3 EUR"]).tolist() == [2, 3]
    older = state_of(encoder)
    del older["columns"][0]["currency"]
    assert values(restored(older), ["€2", "$3"]).tolist() == [2, 3]


def test_precise_numbers_with_decimal_commas():
    frame_of(x := RNG.normal(size=ROWS), domain=np.resize([*"abc"], ROWS)).to_csv(
        "t.csv", sep=";", decimal=",", index=False
    )
    np.testing.assert_array_equal(values(encoder_of("t.csv"), "t.csv"), x)


def test_typed_numbers_take_no_locale_from_the_text_beside_them():
    beside = dict.fromkeys(["a", "b", "d"], np.resize(["1,5", "2,25", "3,5"], ROWS))
    frame = frame_of([Decimal(1001 + 7 * row) / 1000 for row in range(ROWS)], **beside)
    frame.to_parquet("t.parquet")
    frame.astype({"c": float}).to_excel("t.xlsx", index=False)
    for name in ("t.parquet", "t.xlsx"):
        assert values(encoder_of(name), name)[:2].tolist() == [1.001, 1.008]


@pytest.mark.parametrize("longest", [80_000, 900_000])
def test_durations_are_seconds(longest):
    spans = RNG.integers(longest, size=ROWS)
    (frame := frame_of(pd.to_timedelta(spans, "s"))).to_csv("t.csv", index=False)
    sheet = (book := openpyxl.Workbook()).active
    for row in [frame.columns, *frame.to_numpy()]:
        sheet.append(list(row))
    book.save("t.xlsx")
    for source in (frame, "t.csv", "t.xlsx"):
        encoder = encoder_of(source)
        for later in (frame, "t.csv", "t.xlsx"):
            np.testing.assert_allclose(values(encoder, later), spans, atol=1e-3)


def test_lists_give_their_tags_from_any_file():
    frame = frame_of([RNG.permutation(["a b", "it's", "c,d", "e"])[: 1 + row % 3].tolist() for row in range(ROWS)])
    frame.to_csv("t.csv", index=False), frame.to_parquet("t.parquet")
    terms = np.array([*(encoder := encoder_of("t.parquet")).columns[0].terms, ""])
    for later in (frame, "t.csv", "t.parquet"):
        assert [set(terms[row]) - {""} for row in values(encoder, later)] == [*map(set, frame.c)]


@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M "])
def test_a_time_is_local_with_a_zone_or_without(form):
    encoder = encoder_of(frame_of(DAYS.strftime(form) + np.resize(["+01:00", "-0500", "Z"], ROWS)))
    for later in (DAYS.strftime(form) + "+10:00", DAYS, DAYS.tz_localize("Asia/Tokyo")):
        assert values(encoder, later).tolist() == seconds(*DAYS)


@pytest.mark.parametrize("first, last", [(1935, 2003), (1921, 1964), (1930, 2022), (2015, 2034)])
def test_two_digits_get_the_century_that_the_column_bears_out(first, last):
    days = pd.date_range(f"{first}-01-20", f"{last}-12-20", ROWS).normalize()
    frame = frame_of(days.strftime("%d/%m/%y"))
    assert values(encoder_of(frame), frame).tolist() == seconds(*days)


def test_later_dates_may_have_any_format_that_is_not_ambiguous():
    encoder = encoder_of(frame_of(DAYS.strftime("%Y-%m-%d")))
    for text in (
        "9 Aug 2023",
        "August 9, 2023",
        "09.08.2023",
        "2023/08/09",
        "09-Aug-23",
        "Wed, 09 Aug 2023 00:00:00 GMT",
    ):
        assert values(encoder, [text]).tolist() == seconds("2023-08-09"), text
    with pytest.raises(ValueError, match=r"'c' has dates such as '09/08/2023'.*--day-first"):
        values(encoder, ["09/08/2023"])
    assert values(encoder, ["09/08/2023"], day_first=True).tolist() == seconds("2023-08-09")
    frame_of([f"{1 + row % 12}/{1 + row % 7}/2023" for row in range(ROWS)]).to_csv("t.csv", index=False)
    assert "--day-first" in refused("data t.csv")
    assert values(encoder_of("t.csv", day_first=False), "t.csv")[7] == seconds("2023-08-01")[0]


def test_an_encoder_of_50fe503_reads_as_it_did():
    def as_stored(cells):
        state = state_of(encoder_of(frame_of(cells)))
        new = "notation", "local", "last_year", "other_formats"
        state["columns"] = [{k: v for k, v in column.items() if k not in new} for column in state["columns"]]
        stored = {"format_version": 2, "backbone": "linear", "preprocessing": state}
        return restored(migrations.model(stored, {})[0]["preprocessing"])

    found = values(as_stored(RNG.normal(size=ROWS)), ["-$5", "<5", "1,23,456", *["$-1,250.40"] * 20])
    np.testing.assert_array_equal(found[:4], [np.nan, np.nan, np.nan, -1250.4])
    dates = as_stored(DAYS.strftime("%d/%m/%y"))
    assert values(dates, ["14/08/52", "2023-01-01T12:00+10:00"]).tolist() == seconds("2052-08-14", "2023-01-01 02:00")


def ods_cell(value, attributes=""):
    if isinstance(value, str):
        return f'<table:table-cell {attributes} office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
    return f'<table:table-cell {attributes} office:value-type="float" office:value="{value}"/>'


def write_ods(rows):
    """Each is its attributes and its cells."""
    body = "".join(f"<table:table-row {attributes}>{''.join(cells)}</table:table-row>" for attributes, cells in rows)
    names = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    with zipfile.ZipFile("t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        table = f'<table:table table:name="s">{body}</table:table>'
        archive.writestr("content.xml", f"<office:body {names}>{table}</office:body>")


def test_an_ods_is_read():
    frame = frame_of(RNG.normal(size=ROWS))
    write_ods(("", map(ods_cell, row)) for row in [frame, *frame.to_numpy()])
    np.testing.assert_array_equal(values(encoder_of("t.ods"), "t.ods"), frame.c)


def test_a_merged_cell_of_an_ods_fills_its_rows():
    twice, covered = ods_cell(1, 'table:number-columns-repeated="2"'), "<table:covered-table-cell/>"
    write_ods(
        [
            ("", map(ods_cell, "abc")),
            ('table:number-rows-repeated="2"', [twice, ods_cell("north")]),
            ("", [twice, ods_cell("south", 'table:number-rows-spanned="2"')]),
            ("", [twice, covered]),
            ("", [twice]),
        ]
    )
    assert open_table(Path("t.ods"), ["c"], Request())["c"].texts() == ["north", "north", "south", "south", ""]


@pytest.mark.parametrize("absurd", [1e15, -1e15])
def test_a_hidden_sheet_is_passed_over_and_an_absurd_duration_is_named(absurd):
    with pd.ExcelWriter("t.xlsx") as writer:
        frame_of(np.arange(ROWS) % 5 + 0.5).to_excel(writer, sheet_name="old", index=False)
        frame_of(np.arange(ROWS) % 5 + 7.5).to_excel(writer, sheet_name="new", index=False)
        writer.book["old"].sheet_state, writer.book.active = "hidden", 1
    assert values(encoder_of("t.xlsx"), "t.xlsx")[0] == 7.5
    cell = (book := openpyxl.load_workbook("t.xlsx"))["new"]["A5"]
    cell.value, cell.number_format = absurd, "[h]:mm:ss"
    book.save("t.xlsx")
    assert "a duration is out of range" in refused("data t.xlsx")


def test_a_label_in_full_width_letters_is_pointed_out():
    frame = frame_of(RNG.normal(size=ROWS))
    frame.loc[0, "label"] = "\uff55"
    assert any("look alike" in note for note in fastdg.read_data(frame).notes)
