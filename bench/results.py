"""The results files: their format, and how a run joins an earlier one. Needs only the standard library.

Format 1 is an object with `format_version`, `hardware`, and `rows` by id. A row has `op`, `shape`, `goals`,
`memory_goal`, `date`, `versions` and a `status`: "measured", or "failed" or "not run" with a `reason`. A measured
row has `backend`, `baselines_not_run`, and for each side `seconds` (quartiles), `extra_bytes` or both. It may have
`floor` (the work, the machine's rates and the share of time in the extension) or `sweep` (its N and D).
`bench.gpu_check` adds `date`, `versions`, `steps`, `faiss_gpu` and `source_sha256` at the top, and `commit` to each
step and row.
"""

import json
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "bench" / "results"


def today() -> str:
    return datetime.now(timezone.utc).date().isoformat()


def slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))


def without_paths(text: str) -> str:
    """Results are published, so messages keep the names of files but not this machine's folders."""
    return re.sub(r"(?<![\w.])/(?:[\w.+@-]+/)+", ".../", text.replace(f"{ROOT}/", ""))


def load(path: Path) -> dict[str, Any]:
    results: dict[str, Any] = json.loads(path.read_text())
    if (version := results.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{path.name} has format version {version}; this code reads {FORMAT_VERSION}")
    return results


def save(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")  # a run may be killed at any moment
    partial.write_text(json.dumps({"format_version": FORMAT_VERSION} | results, indent=1) + "\n")
    partial.replace(path)


def add_row(folder: Path, hardware: str, row_id: str, record: dict[str, Any]) -> None:
    """Put a row in this hardware's file. The other rows stay, and so does a measurement that could not be repeated."""
    path = folder / f"ops-{slug(hardware)}.json"
    results: dict[str, Any] = load(path) if path.exists() else {"hardware": hardware, "rows": {}}
    if record["status"] != "not run" or results["rows"].get(row_id, {}).get("status") != "measured":
        results["rows"][row_id] = record
    save(path, results)
