"""The tables of the results files other than the ops'."""

import re
import statistics
from typing import Any

from bench.report import methods

File = dict[str, Any]
TITLES = {
    "val_accuracy": "Validation",
    "test_accuracy": "Test",
    "worst_group_accuracy": "Worst test group",
    "match_overlap": "Match overlap",
    "ip_adp": "IP_adp",
    "ip_kl": "IP_kl",
}


def table(head: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *lines]) if lines else ""


def _spread(values: list[float], figure: str = "") -> str:
    scale, digits = (1, 3) if figure == "ip_kl" else (100, 1)
    parts = [statistics.mean(values)] if values else []
    parts += [statistics.stdev(values)] if values[1:] else []
    return " ± ".join(f"{scale * part:.{digits}f}" for part in parts)


def _where(file: File) -> str:
    return f"{file['hardware']}, torch {file['versions']['torch']}"


def accuracy(file: File) -> str:
    runs = file["runs"]
    held_out = list(dict.fromkeys(run["held_out"] for run in runs))
    lines = []
    for variant in dict.fromkeys(run["variant"] for run in runs):
        own = [run for run in runs if run["variant"] == variant]
        if held_out == [""]:
            cells = [_spread([run[figure] for run in own if figure in run], figure) for figure in file["figures"]]
        else:
            cells = [_spread([run["test_accuracy"] for run in own if run["held_out"] == name]) for name in held_out]
            seeds = sorted({run["seed"] for run in own})
            cells.append(_spread([statistics.mean(r["test_accuracy"] for r in own if r["seed"] == s) for s in seeds]))
        lines.append([f"`{variant}`", *cells, f"{statistics.median(run['seconds'] for run in own):.0f} s"])
    head = [TITLES[figure] for figure in file["figures"]] if held_out == [""] else [*held_out, "Mean"]
    return f"{table(['Method', *head, 'A run'], lines)}\n\n{_where(file)}."


def scale(file: File) -> str:
    parts = {
        "contrastive": "Phase 1 epoch",
        "embedding": "Embedding",
        "search": "Search",
        "classifier": "Phase 2 epoch",
    }
    lines = [
        [
            f"{run['samples']:,}",
            *(f"{run['seconds'][part]:.2f} s" for part in parts),
            f"{run['private_bytes'] / 2**30:.2f} GiB",
        ]
        for run in file["runs"]
    ]
    return f"{table(['Samples', *parts.values(), 'Peak private memory'], lines)}\n\n{_where(file)}."


def job_line(line: dict[str, Any]) -> list[str]:
    def amount(value: float) -> str:
        if line["unit"] == "rows":
            return f"{value:,} rows"
        return f"{value:.1f}%" if line["unit"] == "%" else f"{float(f'{value:.3g}'):g} {line['unit']}"

    ours, theirs = line["ours"], line["theirs"]
    gain = f"{ours - theirs:+.1f} points" if line["unit"] == "%" else f"{theirs / ours:.2f}x"
    return [line["work"], f"**{amount(ours)}**", line["against"], amount(theirs), gain]


def jobs(file: File) -> str:
    head = ["Work", "fastdg", "Against", "That way", "Our gain"]
    return f"{table(head, list(map(job_line, file['lines'])))}\n\n{_where(file)}."


def grid(file: File) -> str:
    return f"{table(file['head'], file['rows'])}\n\n{_where(file)}."


def steps(file: File) -> str:
    head = ["Flag", "What it does", "Objectives", "Source", "Cost", "Differs from DomainBed's"]
    cost = f"Cost is the time for each image, in ERM steps: {file['work']}; {_where(file)}."
    return f"{table(head, methods.lines(file['costs']))}\n\n{cost}"


def tuned(file: File) -> str:
    """Of `compare.md`, the table that has validation beside test."""
    caption, overview = re.findall(r"(Validation beside .*)\n\n((?:\|.*\n?)+)", file["table"])[0]
    return f"{caption}:\n\n{overview.strip()}\n\n{_where(file)}."


def images(file: File) -> str:
    speed, scores = file["speed"], file["accuracy"]
    seconds = [f"{speed['seconds'][side]:.1f} s" for side in ("files", "array")]
    shares = [f"{scores[side]:.1%}" for side in ("ours", "pillow")]
    error = f"{100 * scores['difference']:.1f} ± {100 * scores['standard_error_over_seeds']:.1f} points"
    lines = [
        [
            speed["work"],
            seconds[0],
            "a uint8 array",
            seconds[1],
            f"{speed['ratio']:.2f}x",
        ],
        [f"Accuracy on the PACS sample after {scores['work']}", shares[0], "Pillow", shares[1], error],
    ]
    return f"{table(['Work', 'fastdg', 'Against', 'That way', 'Gap'], lines)}\n\n{_where(speed)}."


def frozen(file: File) -> str:
    head = ["Images", "Passes through the backbone: fine-tuned", "Frozen", "Frozen, a second table"]
    counts = [f"{file[key]:,}" for key in ("images", "seen_unfrozen", "seen_frozen", "seen_frozen_again")]
    return f"{table(head, [counts])}\n\nFor `compare {file['table']}`."


def backbones(file: File) -> str:
    head = ["Work", "Precision", "fastdg, a second", "Against", "That way", "Our gain", "Least cosine"]
    parts = []
    for where in dict.fromkeys(map(_where, file["rows"].values())):
        lines, starts = [], []
        for row in (row for row in file["rows"].values() if _where(row) == where):
            (_, ours), *peers = row["rates"].items()
            for place, (name, rate) in enumerate(peers):
                own = [row["work"], row["precision"], f"{ours:,.1f}"]
                ends = [f"{row['cosine']:.4f}" if "cosine" in row else ""]
                own, ends = ([""] * 3, [""]) if place else (own, ends)
                lines.append([*own, name, f"{rate:,.1f}", f"{ours / rate:.2f}x", *ends])
            if first := row.get("first_seconds"):
                each = ", ".join(f"{seconds:.1f} s with {name}" for name, seconds in first.items())
                starts.append(f" {row['work'].partition(',')[0]}, once loaded, gives its first features after {each}.")
        parts.append(f"{table(head, lines)}\n\n{where}.{''.join(starts)}")
    return "\n\n".join(parts)


def domainlab(file: File) -> str:
    lines = [
        [name, f"{run['train_accuracy']:.1%}", f"{run['test_accuracy']:.1%}", f"{run['seconds']:.1f} s"]
        for name, run in file["runs"].items()
    ]
    return f"{table(['Command', 'Training images', 'Test', 'Wall time'], lines)}\n\n{_where(file)}."
