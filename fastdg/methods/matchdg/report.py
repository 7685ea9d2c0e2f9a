"""A grid of matched rows, so that a user sees what was matched with what."""

import torch
from markupsafe import Markup
from torch import Tensor

from fastdg._shared._random import generator_for
from fastdg._shared._text import printable
from fastdg.data import DomainDataset
from fastdg.data.previews import holds_pictures, picture_of
from fastdg.methods.matchdg.overlap import base_columns

ROWS, MOST_COLUMNS = 12, 10


def matched_rows(matches: Tensor, data: DomainDataset, strata: Tensor, pixel_max: float | None) -> list[Markup]:
    """Nothing unless the inputs are images."""
    if not holds_pictures(data):
        return []
    rows = matches[torch.randperm(len(matches), generator=generator_for("report"))[:ROWS].sort().values]
    columns = (rows >= 0).sum(0).argsort(descending=True, stable=True)[:MOST_COLUMNS].sort().values.tolist()
    grid: list[list[object]] = []
    for row, base in zip(rows.tolist(), base_columns(rows, data, strata)[:, 0].tolist(), strict=True):
        cells = [_cell(data, row[k], row[base], pixel_max) if row[k] >= 0 else "none" for k in columns]
        named = data.classes[int(data.labels[row[base]])] if data.goal.has_classes else None
        grid.append([f"stratum {int(strata[row[base]])}" if named is None else named, *cells])
    domains, half = data.present_domains(), -(-len(grid) // 2)
    head: list[object] = ["class", *(domains[k] if len(domains) == matches.shape[1] else "" for k in columns)]
    key = " Green is the same object, and dashed red another." * (data.objects is not None)
    about = f"{len(rows)} random rows of the {len(matches):,} in the table. Blue marks the base sample.{key}"
    tables = Markup().join(_table(head, part) for part in (grid[:half], grid[half:]) if part)
    return [Markup("<p>{}</p>").format(about), Markup('<div class="matches">{}</div>').format(tables)]


def _cell(data: DomainDataset, sample: int, base: int, pixel_max: float | None) -> Markup:
    kind = "base" if sample == base else ""
    if not kind and data.objects is not None and data.objects[[sample, base]].min() >= 0:
        kind = "same" if data.objects[sample] == data.objects[base] else "other"
    picture, name = picture_of(data, sample, pixel_max), f"sample {int(data.positions[sample])}"
    return Markup('<img src="{}" class="{}" alt="{}">').format(picture, kind, name)


def _table(head: list[object], rows: list[list[object]]) -> Markup:
    def line(kind: str, cells: list[object]) -> Markup:
        texts = (cell if isinstance(cell, Markup) else printable(cell) for cell in cells)
        return Markup("<tr>{}</tr>").format(Markup().join(Markup(f"<{kind}>{{}}</{kind}>").format(t) for t in texts))

    return Markup("<table>{}</table>").format(Markup().join([line("th", head), *(line("td", row) for row in rows)]))
