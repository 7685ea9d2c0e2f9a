"""`fastdg predict`."""

import argparse
import sys
import warnings
from pathlib import Path

from fastdg._shared._text import as_csv, printable
from fastdg.cli.console import note, say
from fastdg.outputs import is_table_of, replacing, require_replaceable, with_parents
from fastdg.predicting.predictor import InputWarning, Predictor
from fastdg.reading.cells import as_text


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN_OR_SEARCH", help="a folder that fastdg train or search wrote")
    parser.add_argument("--trust-code", action="store_true", help="execute the backbone's Python file that it holds")


def add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data-dir", metavar="DIR", help="where a list's or table's paths start")
    add("--path-column", metavar="NAME", help="a table's header for the path")
    add("--skip-bad-images", action="store_true", help="leave out, and count, images that cannot be decoded")
    add("--text-column", metavar="NAME", help="a table's header for the text, if not as in training")
    add("--smiles-column", metavar="NAME", help="the same for molecules")
    add("--skip-bad-molecules", action="store_true", help="leave out, and count, SMILES that do not parse")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a table's decimal mark (default: as in training)")
    add("--day-first", action=argparse.BooleanOptionalAction, help="whether 01/02/2024 is in February")
    add("--encoding", metavar="E", help="of a table or a list, such as cp1252 (default: UTF-8, or as detected)")
    add("--no-cache", dest="cache", action="store_false", help="neither look up nor keep a frozen backbone's features")
    add("--cache-dir", metavar="DIR", help="where they are (default: FASTDG_CACHE_DIR, or your user's cache folder)")


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_run(parser)
    add = parser.add_argument
    add(
        "path",
        type=Path,
        metavar="PATH",
        help="an image, a folder of them, a list, a table, shards, or an .npz or .npy",
    )
    add("--probabilities", action="store_true", help="add a column with each class's probability")
    add(
        "--coverage", type=float, metavar="P", help="such as 0.9: add the set or interval that holds the truth so often"
    )
    add("--keep-columns", nargs="+", default=(), metavar="C", help="copy these columns of a table")
    add("--out", type=Path, metavar="FILE", help="write the CSV here, and not to the terminal")
    add_reading(parser)
    add("--device", metavar="D", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--workers", type=int, metavar="N", help="processes that decode images (default: up to 8 with a GPU)")
    flags = vars(parser.parse_args(words))
    path, out = flags.pop("path").expanduser(), (out := flags.pop("out")) and out.expanduser()
    predictor = Predictor.load(flags.pop("run"), flags.pop("trust_code"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InputWarning)
        answers = predictor.predict(path, **flags, warn_unfamiliar=True)
    note((str(one.message) for one in caught), "warning")

    goal = predictor.blueprint.goal
    digits = ".6f" if goal.has_classes else ".15g" if goal.has_units else ".9g"
    own = answers.shape[1] - len(flags["keep_columns"])
    rows = [
        [
            *(float(f"{cell:{digits}}") if isinstance(cell, float) else cell for cell in row[:own]),
            *map(as_text, row[own:]),
        ]
        for row in answers.itertuples(index=False)
    ]
    columns = list(map(str, answers.columns))
    text = as_csv([columns, *rows])
    if out is None:
        sys.stdout.write(text)
        return 0
    is_input = path.exists() and out.exists() and out.samefile(path)  # A pattern is no file.
    require_replaceable(out, "answers with these columns", lambda f: not is_input and is_table_of(columns, f))
    with with_parents(out), replacing(out) as file:
        file.write(text.encode())
    say(f"wrote {printable(out)}: {len(rows)} row(s)", sys.stderr)
    return 0
