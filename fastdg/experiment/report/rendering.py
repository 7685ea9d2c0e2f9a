"""Filling in a page's template. Whatever is not `Markup` stays text."""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from fastdg._shared._text import printable
from fastdg.experiment.figures import figure, in_digits, signed, title_of
from fastdg.experiment.report import charts


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"figure": figure, "signed": signed, "in_words": title_of, "count": "{:,}".format}
    environment.filters["in_digits"] = in_digits
    environment.globals["charts"] = charts
    return environment
