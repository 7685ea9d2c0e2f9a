"""Charts as inline SVG."""

import math
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from fastdg._markup import Markup, tag
from fastdg.data.colored import TAB10

WIDTH, HEIGHT, LEFT, BOTTOM, PAD = 300, 190, 52, 34, 10
MOST_IN_LEGEND = 20


def colour(index: int) -> str:
    return f"#{TAB10.split()[index]}" if index < 10 else f"hsl({index * 137.5 % 360:.0f} 60% {35 + index % 3 * 15}%)"


def _scale(values: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    low, high = min(values), max(values)
    return lambda value: round(start + (end - start) * ((value - low) / (high - low) if high > low else 0.5), 1)


def _ticks(values: Sequence[float], smallest_step: float = 0) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values), max(values)
    rough = max((high - low) / 4, abs(high) / 1000, smallest_step) or 1
    step = next(s for m in (1, 2, 5, 10) if (s := m * 10 ** math.floor(math.log10(rough))) >= rough)
    return [i * step for i in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def curve(title: str, points: Mapping[int, float], marked: int | None = None) -> Markup:
    """A figure by epoch, with a ring at the epoch `marked`."""
    ticks, epochs = _ticks(list(points.values())), list(points)
    x, y = _scale(epochs, LEFT + 4, WIDTH - PAD), _scale(ticks, HEIGHT - BOTTOM, PAD)
    marks = [tag("line", x1=LEFT, x2=WIDTH - PAD, y1=y(t), y2=y(t), class_="grid") for t in ticks]
    marks += [tag("text", f"{t:.4g}", x=LEFT - 5, y=y(t) + 4, text_anchor="end") for t in ticks]
    shown = [e for e in _ticks(epochs, smallest_step=1) if epochs[0] <= e <= epochs[-1]]
    marks += [tag("text", f"{e:g}", x=x(e), y=HEIGHT - BOTTOM + 15, text_anchor="middle") for e in shown]
    marks.append(tag("text", "epoch", x=(LEFT + WIDTH) / 2, y=HEIGHT - 4, text_anchor="middle"))
    marks.append(tag("polyline", points=" ".join(f"{x(e)},{y(v)}" for e, v in points.items()), class_="curve"))
    for epoch, value in points.items():
        kind, radius = ("kept", 5) if epoch == marked else ("dot", 2.5)
        marks.append(
            tag("circle", tag("title", f"epoch {epoch}: {value:.4g}"), cx=x(epoch), cy=y(value), r=radius, class_=kind)
        )
    return tag("figure", tag("figcaption", title), tag("svg", marks, viewBox=f"0 0 {WIDTH} {HEIGHT}", width=WIDTH))


def scatter(title: str, points: Tensor, ids: Tensor, names: Sequence[object], size: int = 440) -> Markup:
    xs, ys = points.T.tolist()
    x, y = _scale(xs, PAD, size - PAD), _scale(ys, size - PAD, PAD)
    dots = (
        tag("circle", cx=x(a), cy=y(b), r=2.5, fill=colour(i)) for a, b, i in zip(xs, ys, ids.tolist(), strict=True)
    )
    present = ids.unique().tolist()
    keys: list[object] = [
        tag("span", tag("i", style=f"background:{colour(i)}"), names[i]) for i in present[:MOST_IN_LEGEND]
    ]
    keys += [f"and {len(present) - MOST_IN_LEGEND} more"] * (len(present) > MOST_IN_LEGEND)
    picture = tag("svg", tag("g", dots, opacity=0.7), viewBox=f"0 0 {size} {size}", width=size, class_="framed")
    return tag(
        "figure", tag("figcaption", title), picture, tag("div", keys, class_="legend", style=f"max-width:{size}px")
    )


def bar(share: float) -> Markup:
    return tag("span", tag("span", style=f"width:{share:.1%}"), class_="bar")
