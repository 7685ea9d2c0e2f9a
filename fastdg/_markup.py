"""HTML in which whatever is not `Markup` is text."""

import html
from collections.abc import Iterable

from fastdg._text import printable


class Markup(str):
    """Already HTML."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """A list or a generator stands for its items. `class_` is written as class, and `text_anchor` as text-anchor."""

    def text(value: object) -> str:
        if isinstance(value, Markup):
            return value
        if isinstance(value, Iterable) and not isinstance(value, str):
            return "".join(map(text, value))
        return html.escape(printable(value))

    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{text(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{written}>" if name in ("img", "meta") else f"<{name}{written}>{text(children)}</{name}>")


def table(head: Iterable[object], rows: Iterable[Iterable[object]]) -> Markup:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", (tag("th", cell) for cell in head)), body)
