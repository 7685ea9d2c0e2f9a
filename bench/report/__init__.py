"""Redraw the docs' tables and charts from the files in bench/results/: `python -m bench.report`.

A page marks a table's place with `<!-- NAME: start -->` and `<!-- NAME: end -->`, where NAME is a results file's, or
one of `SUMMARIES`.
"""

import re
from collections.abc import Callable
from pathlib import Path

from bench import results
from bench.report import charts, goals, gpu, headline, ops, tables

SUMMARIES: dict[str, Callable[[Path], str]] = {
    "tables": lambda folder: "\n\n".join(filter(None, map(ops.section, ops.paths(folder)))),
    "speed": headline.speed,
    "gpu-speed": gpu.speed,
    "gpu-runs": gpu.runs,
    "quality": headline.quality,
    "goals": goals.text,
}


def redraw(page: Path, folder: Path) -> None:
    def drawn(marks: re.Match[str]) -> str:
        name, path = marks[1], folder / f"{marks[1]}.json"
        if name in SUMMARIES:
            text = SUMMARIES[name](folder)
        else:
            text = getattr(tables, name.partition("-")[0])(results.load(path)) if path.exists() else ""
        return f"<!-- {name}: start -->\n\n{text or 'No run is recorded.'}\n\n<!-- {name}: end -->"

    text = page.read_text(encoding="utf-8")
    page.write_text(re.sub(r"<!-- ([\w-]+): start -->.*?<!-- \1: end -->", drawn, text, flags=re.S), encoding="utf-8")


def pages() -> list[Path]:
    return [results.ROOT / "README.md", *sorted((results.ROOT / "docs").rglob("*.md"))]


def main() -> None:
    for page in pages():
        redraw(page, results.FOLDER)
    for path in ops.paths(results.FOLDER):
        charts.draw(path, results.ROOT / "docs" / "charts")
    print("Redrew the tables and charts in docs/")
