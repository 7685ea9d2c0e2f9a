"""Tables in which users' names stay text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

Rows = Sequence[Sequence[object]]
# Control characters and marks of direction would act on a terminal. A file name's undecodable bytes cannot be written.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
FORMULA = re.compile(r"\s*(?![+-]?\d+([.,]\d+)?\Z)[=+\-@]")


def printable(value: object) -> str:
    return UNPRINTABLE.sub(_escaped, str(value))


def _escaped(character: re.Match[str]) -> str:
    return ascii(character[0])[1:-1]


def aligned(rows: Rows, left: int = 1) -> str:
    """For a terminal: the first `left` columns to the left, and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = ([c.ljust(widths[i]) if i < left else c.rjust(widths[i]) for i, c in enumerate(row)] for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def markdown(rows: Rows, bold: type | tuple[()] = ()) -> str:
    """Cells of the type `bold` are."""

    def text(cell: object) -> str:
        return f"**{markdown_text(cell)}**" if isinstance(cell, bold) else markdown_text(cell)

    head, *body = ([*map(text, row)] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def markdown_text(value: object) -> str:
    return re.sub(r"([\\`*_\[\]|~$!])", r"\\\1", _entities(printable(value)))


def _entities(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        kept = UNPRINTABLE.sub(lambda found: found[0] if found[0] in "\t\n" else _escaped(found), value)
        return f"'{kept}" if FORMULA.match(value) else kept

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([cell(value) for value in row] for row in rows)
    return text.getvalue()
