"""Charts as inline SVG, drawn by leather. Titles and keys are left to the page, where they can wrap."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

import leather
import numpy as np
from markupsafe import Markup

from fastdg._shared._text import printable
from fastdg.experiment.figures import in_digits
from fastdg.reading.colored import TAB10

BLUE, RED, GREY = "#1f77b4", "#d62728", "#9aa5b1"
LARGEST = 1e15  # leather cannot round the ticks of an axis that goes far beyond this.
MOST_CHARACTERS = 60  # of a row's name

Point = tuple[float | None, float | None]  # A line breaks at (None, None).


class _Dots(leather.Dots):
    def legend_to_svg(self, *_: Any) -> list[Any]:
        return []


class _Line(leather.Line):
    def legend_to_svg(self, *_: Any) -> list[Any]:
        return []


def colour(index: int) -> str:
    return f"#{TAB10.split()[index]}" if index < 10 else f"hsl({index * 137.5 % 360:.0f} 60% {35 + index % 3 * 15}%)"


def curve(points: Mapping[int, float], marked: int | None = None) -> Markup:
    """A figure by epoch, with a red dot at the epoch `marked`."""
    pairs = [(epoch, _drawable(value)) for epoch, value in points.items()]
    chart = _chart(points, [value for _, value in pairs])
    chart.add_x_axis(list(points)[:: math.ceil(len(points) / 6)], name="epoch")
    chart.add_series(leather.Series(pairs), _Line(BLUE))
    dots = _Dots(lambda dot: RED if dot.x == marked else BLUE, lambda dot: 5 if dot.x == marked else 3)
    chart.add_series(leather.Series(pairs), dots)
    return _svg(chart, 310, 210)


def scatter(points: Sequence[Sequence[float]], ids: Sequence[int]) -> Markup:
    """It has no axes. With leather, its dots would be a fifth of a small run's time."""
    centred = np.array(points) - (np.max(points, 0) + np.min(points, 0)) / 2
    places = 225 + centred / np.ptp(points, 0).clip(min=1e-12) * [410, -410]
    dots = "".join(
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour(own)}"></circle>'
        for (x, y), own in zip(places.tolist(), ids, strict=True)
    )
    ground = '<rect width="450" height="450" fill="#f9f9f9"></rect>'
    return Markup(f'<svg viewBox="0 0 450 450" width="450">{ground}{dots}</svg>')


def reliability(bins: Sequence[Mapping[str, float]], said: str, found: str) -> Markup:
    """What was predicted against what was observed, beside the diagonal on which they agree."""
    pairs = [tuple(_drawable(one[key]) for key in ("predicted", "observed")) for one in bins]
    values = [value for pair in pairs for value in pair]
    chart = _chart(values, values)
    chart.add_x_axis(tick_formatter=_short, name=said)
    chart.add_y_axis(tick_formatter=_short, name=found)
    chart.add_series(leather.Series([(min(values),) * 2, (max(values),) * 2]), _Line(GREY, 1, "4 3"))
    chart.add_series(leather.Series(pairs), _Line(BLUE))
    chart.add_series(leather.Series(pairs), _Dots(BLUE, 3.5))
    return _svg(chart, 400, 340)


def rows(spans: Mapping[str, Sequence[float]], marks: Mapping[str, float], axis: str, zero: bool = False) -> Markup:
    """A row for each name: a line through its `spans`, a small dot at each, and a large one at its mark."""
    height = {name: len(spans) - place for place, name in enumerate(spans)}
    names = {level: printable(name) for name, level in height.items()}
    dots = [(_drawable(value), height[name]) for name in spans for value in spans[name]]
    lines: list[Point] = []
    for level in names:
        lines += [*(dot for dot in dots if dot[1] == level), (None, None)]
    chart = _chart([value for value, _ in dots] + [0] * zero, [0, len(spans) + 1])
    chart.add_x_axis(tick_formatter=_short, name=axis)
    chart.add_y_axis(list(names), lambda level, *_: _cut(names[level]))
    chart.add_series(leather.Series(lines), _Line(GREY))
    chart.add_series(leather.Series(dots), _Dots(GREY, 3))
    chart.add_series(leather.Series([(_drawable(v), height[name]) for name, v in marks.items()]), _Dots(BLUE, 5))
    return _svg(chart, max(680, 450 + 8 * max(map(len, map(_cut, names.values())), default=0)), 130 + 26 * len(spans))


def figure(panels: Sequence[tuple[Sequence[str], str]]) -> str:
    """A file of its own: each chart below its lines of text. An empty chart had nothing to show."""
    root, width, height = ElementTree.Element("svg", {"class": "fastdg"}), 680, 0
    for lines, chart in panels:
        for line in map(printable, filter(None, [*lines, "" if chart else "no method finished"])):
            width, height = max(width, 20 + 7 * len(line)), height + 20
            ElementTree.SubElement(root, "text", x="10", y=str(height)).text = line
        if chart:
            drawn = ElementTree.fromstring(chart)
            ElementTree.SubElement(root, "g", transform=f"translate(0 {height})").extend(drawn)
            width, height = max(width, int(drawn.attrib["width"])), height + int(drawn.attrib["viewBox"].split()[-1])
    for text in root.iter("text"):
        text.attrib |= {"font-family": "Helvetica, Arial, sans-serif", "font-size": "13", "fill": "#1d2430"}
    for ground in root.iter("rect"):
        ground.set("fill", "none")
    size = {"viewBox": f"0 0 {width} {height + 5}", "width": str(width), "height": str(height + 5)}
    root.attrib |= {"xmlns": "http://www.w3.org/2000/svg", **size}
    return ElementTree.tostring(root, "unicode") + "\n"


def _chart(xs: Iterable[float], ys: Iterable[float]) -> Any:
    chart = leather.Chart()
    add: Callable[[float, float], None]
    for add, values in ((chart.add_x_scale, list(xs)), (chart.add_y_scale, list(ys))):
        low, high = min(values), max(values)
        room = max(abs(high) / 100, 1e-6) if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-9) else 0
        add(low - room, high + room)
    chart.add_y_axis(tick_formatter=_short)
    return chart


def _drawable(value: float) -> float:
    return min(max(value, -LARGEST), LARGEST)


def _short(value: Any, *_: int) -> str:
    return in_digits(float(value), 5)


def _cut(name: str) -> str:
    return name if len(name) <= MOST_CHARACTERS else f"{name[: MOST_CHARACTERS - 3]}..."


def _svg(chart: Any, width: int, height: int) -> Markup:
    root = ElementTree.Element("svg", viewBox=f"0 0 {width} {height}", width=str(width))
    root.append(chart.to_svg_group(width, height))
    for element in root.iter():  # leather's coordinates have 28 digits.
        element.attrib = {key: re.sub(r"(\.\d)\d+", r"\1", value) for key, value in element.attrib.items()}
    return Markup(ElementTree.tostring(root, "unicode", short_empty_elements=False))
