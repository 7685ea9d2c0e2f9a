"""The `report.html` of a search or a comparison."""

from pathlib import Path
from typing import Any


def write_page(folder: Path, summary: dict[str, Any]) -> None:
    """`summary` is `search.json` or `compare.json`, as its `kind` says. That file and the runs are in `folder`."""
