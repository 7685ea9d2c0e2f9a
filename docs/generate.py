"""MkDocs hooks: the pages that come from the code, and the files outside docs/ that pages link to."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

import fastdg
from fastdg.experiment.experiment import SCHEMAS
from fastdg.experiment.section import options_of
from fastdg.methods import METHODS

ROOT = Path(__file__).parents[1]
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)\)")


def settings_table(schema: Any) -> str:
    lines = ["| Setting | Default | Meaning | Searched |", "| --- | --- | --- | --- |"]
    for name, option in options_of(schema).items():
        about, space = option.field.metadata, option.field.metadata.get("search") or ""
        searched = f"{space.low:g} to {space.high:g}" if hasattr(space, "low") else ", ".join(map(str, space))
        meaning = about.get("help", "").replace("|", "\\|").replace("<", "&lt;")
        lines.append(f"| `{name}` | `{option.default}` | {meaning} | {searched} |")
    return "\n".join(lines) if lines[2:] else "It has no settings."


def settings_page() -> str:
    parts = ["# Settings", "Each is a key of a [config file](cli.md#config-files), and with hyphens a flag."]
    parts += [f"## `{name}`\n\n{settings_table(schema)}" for name, schema in SCHEMAS.items()]
    parts += [f"## `--method {flag}`\n\n{settings_table(kind)}" for flag, kind in METHODS.items()]
    return "\n\n".join(parts)


def on_files(files: Any, config: Any) -> None:
    linked = {path for page in files.documentation_pages() for path in OUTSIDE.findall(page.content_string)}
    for path in sorted(linked):
        files.append(File.generated(config, path, content=(ROOT / path).read_bytes()))
    pages = {
        "index.md": (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "]("),
        "settings.md": settings_page(),
        "reference.md": "\n\n".join(["# Python reference", *(f"::: fastdg.{name}" for name in fastdg.__all__)]),
    }
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return OUTSIDE.sub(r"](\1)", markdown)
