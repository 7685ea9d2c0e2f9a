"""Write the reference pages from the code: `python -m tools.reference`."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import fastdg
from fastdg.experiment.schema import SCHEMAS
from fastdg.experiment.section import options_of
from fastdg.methods import METHODS

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by `python -m tools.reference`. Edit the code, not this page. -->"
# Settings and members that only fastdg itself uses. Listing one would make it a promise.
INTERNAL = ("Experiment.without_incidentals", "Predictor.whole")


def settings_table(schema: Any) -> str:
    lines = ["| Setting | Default | Meaning | Searched |", "| --- | --- | --- | --- |"]
    for name, option in options_of(schema).items():
        if name in INTERNAL:
            continue
        about = option.field.metadata
        space: Any = about.get("search") or ""
        searched = f"{space.low:g} to {space.high:g}" if hasattr(space, "low") else ", ".join(map(str, space))
        meaning = about.get("help", "").replace("|", "\\|").replace("<", "&lt;")
        default = f"{option.default:g}" if isinstance(option.default, float) else option.default
        lines.append(f"| `{name}` | `{default}` | {meaning} | {searched} |")
    return "\n".join(lines) if lines[2:] else "It has no settings."


def settings_page() -> list[str]:
    return [
        "# Settings",
        "Each is a key of a [config file](cli.md#config-files), and with hyphens a flag. Those of `training` are also\n"
        "keywords of `fit`, apart from `steps`, `val_share`, `tensorboard` and `tag`.\n"
        "On the command line, a [recipe for the data](backbones.md#vectors) may replace a default.",
        *(f"## `{name}`\n\n{settings_table(schema)}" for name, schema in SCHEMAS.items()),
        *(f"## Method `{flag}`\n\n{settings_table(kind)}" for flag, kind in METHODS.items()),
    ]


def signature(name: str, function: Any) -> str:
    """Without annotations, whose text differs between versions of Python."""
    parameters = [
        p.replace(annotation=p.empty, default=... if inspect.isfunction(p.default) else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    line = f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...")
    return f"```text\n{textwrap.fill(line, 100, subsequent_indent='    ', break_on_hyphens=False)}\n```"


def description(thing: Any) -> str:
    """A docstring as Markdown, with its arguments and attributes as lists and its examples as code."""
    paragraphs = []
    for text in inspect.cleandoc(thing.__doc__ or "").split("\n\n"):
        if text.startswith(("Args:\n", "Attributes:\n")):
            items = re.sub(r"(?m)^    (\w[\w, *]*): ", r"- `\1`: ", text.partition("\n")[2])
            paragraphs.append(re.sub(r"(?m)^ +", "  ", items))
        elif text.startswith(">>>"):
            paragraphs.append(f"```pycon\n{text}\n```")
        else:
            paragraphs.append(text)
    return "\n\n".join(paragraphs)


def public_functions(kind: type) -> dict[str, Any]:
    """A class's own, and those that it inherits from a class of fastdg's that has no entry to list them."""
    unlisted = [b for b in kind.__mro__[1:] if b.__module__.startswith("fastdg.") and b.__name__ not in fastdg.__all__]
    names = dict.fromkeys(key for owner in (kind, *unlisted) for key in vars(owner) if not key.startswith("_"))
    return {key: member for key in names if inspect.isfunction(member := getattr(kind, key))}


def entry(name: str) -> list[str]:
    thing = getattr(fastdg, name)
    has_signature = callable(thing) and thing is not fastdg.Predictor  # Only `load` makes one.
    parts = [f"## `{name}`", *([signature(name, thing)] if has_signature else []), description(thing)]
    for key, member in public_functions(thing).items() if inspect.isclass(thing) else ():
        if f"{name}.{key}" in INTERNAL:
            continue
        if key == "forward" or (member.__doc__ and thing not in METHODS.values()):
            parts += [signature(f"{name}.{key}", member), description(member)]
    return parts


def pages() -> dict[Path, str]:
    names = sorted(fastdg.__all__, key=str.lower)
    reference = ["# Python reference", *(part for name in names for part in entry(name))]
    return {
        DOCS / "reference" / name: "\n\n".join([NOTICE, *filter(None, parts)]) + "\n"
        for name, parts in (("settings.md", settings_page()), ("python.md", reference))
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
