"""The tables of the ops' speed, memory and floors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import results
from bench.report.tables import table


def _time(seconds: dict[str, float]) -> str:
    scale, unit = (1, "s") if seconds["median"] >= 1 else (1e3, "ms") if seconds["median"] >= 1e-3 else (1e6, "µs")
    q1, median, q3 = (f"{float(f'{seconds[key] * scale:.3g}'):g}" for key in ("q1", "median", "q3"))
    return f"{median} {unit} ({q1} to {q3})"


def _wrong(row: dict[str, Any], side: str) -> str:
    """To follow the side's time. Nothing where it was exact."""
    share = row.get("wrong_rows", {}).get(side)
    return f", {share:.2%} of rows wrong" if share else ""


def _time_of(row: dict[str, Any], side: str) -> str:
    return _time(row["seconds"][side]) + _wrong(row, side)


def forms(baseline: str, by_side: dict[str, Any]) -> dict[str, Any]:
    return {side: figure for side, figure in by_side.items() if side.split("/")[0] == baseline}


def speed_ups(row: dict[str, Any]) -> dict[str, float]:
    """Over the faster form of each baseline that ran, from the strongest."""
    seconds = {side: figures["median"] for side, figures in row.get("seconds", {}).items()}
    each = (forms(baseline, seconds) for baseline in row["goals"])
    sides = sorted((min(some, key=seconds.__getitem__) for some in each if some), key=seconds.__getitem__)
    return {side: seconds[side] / seconds["fastdg"] for side in sides}


def in_brief(row: dict[str, Any]) -> str:
    """One line, for whoever watches a run."""
    parts = [f"{side} {1e3 * own['median']:.3g} ms{_wrong(row, side)}" for side, own in row.get("seconds", {}).items()]
    parts += [f"{side} {size / 2**20:,.0f} MiB" for side, size in row.get("extra_bytes", {}).items()]
    ratios = [
        f"{ratio:.2f}x {side} (goal {row['goals'][side.split('/')[0]] or 'none'})"
        for side, ratio in speed_ups(row).items()
    ]
    return f"[{row['backend']}] {', '.join(parts)}. {', '.join(ratios)}"


def _speed_lines(row: dict[str, Any]) -> Iterator[list[str]]:
    """Only the first names the op."""
    start = [f"`{row['op']}`", row["shape"], row["backend"], _time(row["seconds"]["fastdg"])]
    ends = [
        [side.replace("/", ", "), _time_of(row, side), f"**{ratio:.{2 if ratio < 10 else 0}f}x**"]
        for side, ratio in speed_ups(row).items()
    ]
    ends += [[side.replace("/", ", "), f"not run: {why}", ""] for side, why in row["baselines_not_run"].items()]
    for end in ends:
        yield [*start, *end]
        start = [""] * len(start)


def _memory_line(row: dict[str, Any]) -> list[str]:
    sizes = {side: f"{size / 2**20:,.0f} MiB" for side, size in row["extra_bytes"].items()}
    ours = sizes.pop("fastdg")
    theirs = "; ".join(f"{side.replace('/', ', ')}: {size}" for side, size in sizes.items())
    return [f"`{row['op']}`", row["shape"], ours, theirs]


def _floor_line(row: dict[str, Any]) -> list[str]:
    floor = row["floor"]
    bounds = {kind: floor[kind] / floor[f"{kind}_per_second"] for kind in ("bytes", "operations")}
    least, inside = max(bounds.values()), floor.get("share_in_extension")
    return [
        f"`{row['op']}`", row["shape"], _time(dict.fromkeys(("q1", "median", "q3"), least)).partition(" (")[0],
        max(bounds, key=bounds.__getitem__), f"{row['seconds']['fastdg']['median'] / least:.2f}",
        "" if inside is None else f"{1 - inside:.0%}",
    ]  # fmt: skip


def floors(rows: list[dict[str, Any]]) -> str:
    if not (rows := [row for row in rows if "floor" in row]):
        return ""
    rates = {
        f"{r['floor']['bytes_per_second'] / 1e9:.0f} GB/s and {r['floor']['operations_per_second'] / 1e9:.0f} GFLOP/s"
        for r in rows
    }
    head = ["Op", "Shape", "Floor", "Set by", "Our time over it", "Python's share"]
    return f"Floors, at the measured {', or '.join(sorted(rates))}:\n\n{table(head, list(map(_floor_line, rows)))}"


def fastest(row: dict[str, Any], figure: str = "seconds") -> Any:
    """The best baseline's median, or its least memory."""
    theirs = [value for side, value in row[figure].items() if side != "fastdg"]
    return min(value["median"] for value in theirs) if figure == "seconds" else min(theirs)


def _sweep(rows: list[dict[str, Any]]) -> str:
    sizes = sorted({row["sweep"][0] for row in rows})
    ratios = {(row["op"], *row["sweep"]): f"{fastest(row) / row['seconds']['fastdg']['median']:.2f}" for row in rows}
    lines = [
        [f"`{op}`", f"{width:,}", *(ratios.get((op, size, width), "") for size in sizes)]
        for op, width in sorted({(op, width) for op, _, width in ratios})
    ]
    return table(["Op", "D", *(f"N = {size:,}" for size in sizes)], lines)


def _run(row: dict[str, Any]) -> str:
    commit = f" at commit {row['commit']}" if row.get("commit") else ""
    return f"{row['date']}{commit} with " + ", ".join(map(" ".join, row["versions"].items()))


def section(path: Path) -> str:
    file = results.load(path)
    measured = [row for row in file["rows"].values() if row["status"] == "measured"]
    if not measured:
        return ""
    runs = set(map(_run, measured))
    swept, measured = [row for row in measured if "sweep" in row], [row for row in measured if "sweep" not in row]
    speed = [line for row in measured if "seconds" in row for line in _speed_lines(row)]
    memory = [_memory_line(row) for row in measured if "extra_bytes" in row]
    others = [
        f"- `{row_id}`: {row['status']} ({row['reason'].splitlines()[0]})"
        for row_id, row in file["rows"].items()
        if row["status"] != "measured"
    ]
    parts = [
        f"### {file['hardware']}",
        f"Measured on {'; and on '.join(sorted(runs))}: [{path.name}](../../bench/results/{path.name}).",
        file.get("note", ""),
        table(["Op", "Shape", "Back end", "fastdg", "Baseline", "Its time", "Speed-up"], speed),
        table(["Op", "Shape", "Extra memory", "Baselines"], memory),
        "\n".join(others),
        "The sweep, as speed-ups over the dense baseline:" * bool(swept),
        _sweep(swept),
        f"![Time and memory against batch size](../charts/{path.stem}.svg)" * bool(swept),
    ]
    return "\n\n".join(filter(None, parts))


def paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("ops-*.json")) + sorted(folder.glob("gpu-check-*.json"))
