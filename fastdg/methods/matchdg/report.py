"""A grid of matched rows, so that a user sees what was matched with what."""

import base64
import io

import torch
from PIL import Image
from torch import Tensor

from fastdg._markup import Markup, table, tag
from fastdg._random import generator_for
from fastdg.data import DomainDataset
from fastdg.data.loading import Loader, Pick, input_shape
from fastdg.methods.matchdg.overlap import base_columns

ROWS, MOST_COLUMNS, SIDE = 12, 10, 96


def matched_rows(matches: Tensor, data: DomainDataset, strata: Tensor, white: float | None) -> list[Markup]:
    """Nothing unless the inputs are images."""
    if len(shape := input_shape(data)) != 3 or shape[0] not in (1, 3):
        return []
    rows = matches[torch.randperm(len(matches), generator=generator_for("report"))[:ROWS].sort().values]
    columns = (rows >= 0).sum(0).argsort(descending=True, stable=True)[:MOST_COLUMNS].sort().values.tolist()
    grid = []
    for row, base in zip(rows.tolist(), base_columns(rows, data, strata)[:, 0].tolist(), strict=True):
        cells = [_cell(data, row[k], row[base], white) if row[k] >= 0 else "none" for k in columns]
        named = data.classes[int(data.labels[row[base]])] if data.objective == "classification" else None
        grid.append([f"stratum {int(strata[row[base]])}" if named is None else named, *cells])
    head, half = ["class", *(data.present_domains()[k] for k in columns)], -(-len(grid) // 2)
    key = " Green is the same object, and dashed red another." * (data.objects is not None)
    return [
        tag("p", f"{len(rows)} random rows of the {len(matches):,} in the table. Blue marks the base sample.{key}"),
        tag("div", (table(head, part) for part in (grid[:half], grid[half:]) if part), class_="matches"),
    ]


def _cell(data: DomainDataset, sample: int, base: int, white: float | None) -> Markup:
    x = next(Loader().load(data, [Pick(torch.tensor([sample]))]))[0].float()
    x = x / white if white else (x - x.min()) / (x.max() - x.min()).clamp(min=1e-12)
    image = Image.fromarray((255 * x.clamp(0, 1)).byte().expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
    image.thumbnail((SIDE, SIDE))
    image.save(file := io.BytesIO(), "PNG")
    kind = "base" if sample == base else ""
    if not kind and data.objects is not None and data.objects[[sample, base]].min() >= 0:
        kind = "same" if data.objects[sample] == data.objects[base] else "other"
    source = Markup(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    return tag("img", src=source, class_=kind, alt=f"sample {int(data.positions[sample])}")
