"""The best and the worst matched rows, so that a user sees what was matched with what."""

from markupsafe import Markup
from torch import Tensor

from fastdg._shared._text import printable
from fastdg.data import DomainDataset
from fastdg.data.previews import holds_pictures, name_of, picture_of
from fastdg.methods.matchdg.rows import base_columns

ROWS, MOST_COLUMNS = 6, 10


def matched_rows(
    matches: Tensor, distances: Tensor, data: DomainDataset, strata: Tensor, pixel_max: float | None
) -> list[Markup]:
    others = (matches >= 0).sum(1) - 1
    order = (distances.sum(1) / others).argsort(stable=True)
    order, domains, tables = order[others[order] > 0], data.present_domains(), []
    count = min(ROWS, -(-len(order) // 2))
    for title, chosen in {"best": order[:count], "worst": order[count:][-ROWS:].flip(0)}.items():
        rows, grid = matches[chosen], list[list[object]]()
        columns = (rows >= 0).sum(0).argsort(descending=True, stable=True)[:MOST_COLUMNS].sort().values.tolist()
        bases = rows.gather(1, base_columns(rows, data, strata))[:, 0].tolist()
        for row, far, base in zip(rows.tolist(), distances[chosen].tolist(), bases, strict=True):
            cells = [_cell(data, row[k], base, far[k], pixel_max) if row[k] >= 0 else "none" for k in columns]
            named = data.classes[int(data.labels[base])] if data.goal.has_classes else f"stratum {int(strata[base])}"
            grid.append([named, *cells])
        head: list[object] = [f"{title}: class"]
        for k in columns:  # A column may hold several domains.
            own = data.domains[rows[:, k][rows[:, k] >= 0]].unique().tolist()
            head.append(data.domain_names[own[0]] if len(own) == 1 and len(domains) == matches.shape[1] else "")
        tables += [_table(head, grid)] if grid else []
    key = " Green is the same object, and dashed red another." * (data.objects is not None and holds_pictures(data))
    about = (
        f"The best and the worst of the {len(matches):,} rows, by their samples' cosine distance from the base sample. "
        f"matches.parquet has them all.{key}"
    )
    return [Markup("<p>{}</p>").format(about), Markup('<div class="matches">{}</div>').format(Markup().join(tables))]


def _cell(data: DomainDataset, sample: int, base: int, distance: float, pixel_max: float | None) -> Markup:
    kind = "base" if sample == base else ""
    if not kind and data.objects is not None and data.objects[[sample, base]].min() >= 0:
        kind = "same" if data.objects[sample] == data.objects[base] else "other"
    name, far = printable(name_of(data, sample)), "base" if sample == base else f"{distance:.3g}"
    if not holds_pictures(data):
        return Markup("{}<br>{}").format(name, far + f", {kind} object" * (kind in ("same", "other")))
    return Markup('<img src="{}" class="{}" alt="{}">{}').format(picture_of(data, sample, pixel_max), kind, name, far)


def _table(head: list[object], rows: list[list[object]]) -> Markup:
    def line(kind: str, cells: list[object]) -> Markup:
        texts = (cell if isinstance(cell, Markup) else printable(cell) for cell in cells)
        return Markup("<tr>{}</tr>").format(Markup().join(Markup(f"<{kind}>{{}}</{kind}>").format(t) for t in texts))

    return Markup("<table>{}</table>").format(Markup().join([line("th", head), *(line("td", row) for row in rows)]))
