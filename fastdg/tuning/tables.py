"""A comparison's tables, from `compare.json`: for a terminal, and in Markdown, CSV and LaTeX."""

import re
from collections.abc import Mapping
from typing import Any

from fastdg._shared._text import as_csv, markdown, markdown_text, printable
from fastdg.experiment.figures import figure, in_percent, signed
from fastdg.learners.folds import FORWARD, HELD_OUT, IN_DOMAIN, ORACLE
from fastdg.objectives import merit
from fastdg.reading.task import TEST_INPUTS
from fastdg.tuning.rules import LEVEL
from fastdg.tuning.standings import MEAN, Summary, overall

Table = list[list[str]]

VALIDATED_ON = {
    IN_DOMAIN: "validation data of the training domains",
    HELD_OUT: "held-out training domains",
    FORWARD: "later training domains",
    ORACLE: "the test domain itself",
}
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a row's end, a bracket or a star would be taken for its argument.
    "]": "{]}",
    "*": "{*}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}


def as_flags(settings: Mapping[str, Any]) -> str:
    def flag(key: str, value: Any) -> str:
        name = key.partition(".")[2].replace("_", "-")
        return f"--{'no-' * (not value)}{name}" if isinstance(value, bool) else f"--{name} {value}"

    return " ".join(flag(key, value) for key, value in settings.items())


def trial_name(trial: dict[str, Any]) -> str:
    return f"{trial['method']} {as_flags(trial['settings'])}".strip()


def files_of(summary: Summary) -> dict[str, str]:
    """By name. For several data sets, the table of them all is followed by each one's first."""
    tables = score_tables(summary)
    if summary["kind"] == "compare":
        tables |= settings_table(summary)
        records = {"compare.csv": _cell_records(summary), "runs.csv": _run_records(summary)}
    else:
        for name, one in summary["data_sets"].items():
            caption, table = next(iter(score_tables(one).items()))
            tables[f"{name}. {caption}"] = table
        records = {"compare.csv": _data_set_records(summary)}
    return {
        "compare.md": "\n".join(f"{markdown_text(text)}\n\n{markdown(rows, Best)}" for text, rows in tables.items()),
        "compare.tex": "\n".join(_latex(caption, table) for caption, table in tables.items()),
        **{name: as_csv([list(lines[0]), *(list(line.values()) for line in lines)]) for name, lines in records.items()},
    }


class Best(str):
    """A cell that a page or a paper shows in bold."""


def score_tables(summary: Summary) -> dict[str, Table]:
    """By caption: one for each metric, and the overview. Of several data sets, the one that has them all."""
    metrics = summary["metrics"]
    if summary["kind"] == "data sets":
        titles = ", ".join(f"{_title(metric)} for {name}" for name, metric in metrics.items())
        return _paper_table(summary, _title(metrics[MEAN]) if MEAN in metrics else titles, metrics)
    tables: dict[str, Table] = {}
    for metric in metrics:
        tables |= _paper_table(summary, _title(metric), dict.fromkeys(summary["rows"][0]["cells"], metric))
    return tables | _overview(summary)


def _paper_table(summary: Summary, title: str, metrics: Mapping[str, str]) -> dict[str, Table]:
    """`metrics` has each column's. The best of a column is among the rows that have all their seeds."""
    table, seeds = [[name_of(row["method"], summary)] for row in summary["rows"]], summary["seeds"]
    for column, metric in metrics.items():
        cells = [row["cells"][column] for row in summary["rows"]]
        means = [cell["test"][metric]["mean"] if cell["test"][metric]["seeds"] == seeds else None for cell in cells]
        best = figure(max(means, key=lambda mean: merit(metric, mean)), metric)
        for row, cell, mean in zip(table, cells, means, strict=True):
            text = _spread(cell, cell["test"][metric], metric, seeds)
            row.append(Best(text) if mean is not None and figure(mean, metric) == best else text)
    caption = f"Test {title}: mean ± standard error over {seeds} seed(s){_protocol(summary)}"
    return {caption: [["method", *metrics], *table]}


def name_of(method: str, summary: Summary) -> str:
    return str(summary.get("names", {}).get(method, method))


def _overview(summary: Summary) -> dict[str, Table]:
    metric, seeds = summary["metric"], summary["seeds"]
    table = []
    for method, cell in overall(summary).items():
        shown = {
            "method": name_of(method, summary),
            "validation": _spread(cell, cell["validation"], metric, seeds),
            "test": _spread(cell, cell["test"][metric], metric, seeds),
        }
        if summary["reference"]:
            shown[f"test minus ERM's ({LEVEL:.0%} interval)"] = _interval(cell["against_erm"][metric], metric)
        shown["seconds a run"] = _seconds(cell["seconds"])
        if summary["trials"]:
            shown["seconds a search"] = _seconds(cell["search_seconds"])
        table.append(list(shown.values()))
    caption = f"Validation beside test {_title(metric)}, validated on {VALIDATED_ON[summary['rule']]}"
    return {caption + _protocol(summary): [list(shown), *table]}


def settings_table(summary: Summary) -> dict[str, Table]:
    """Empty where nothing was searched."""
    if not summary["trials"]:
        return {}
    metric, table = summary["metric"], [["method", "held out", "seed", "validation", "test", "chosen settings"]]
    for run in summary["runs"]:
        if run["method"] != summary["baseline"]:
            scores = (figure(value, metric, "") for value in (run["validation"], run["test"][metric]))
            chosen = "failed" if run["error"] else as_flags(run["settings"]) or "defaults"
            table.append([name_of(run["method"], summary), run["held_out"], str(run["seed"]), *scores, chosen])
    return {f"Each run's settings and {_title(metric)}{_protocol(summary)}": table}


def _title(metric: str) -> str:
    words = metric.replace("worst_", "worst-").replace("_", " ")
    return f"{words} in percent" if in_percent(metric) else words


def alignment_of(summary: Summary) -> list[str]:
    """Which methods saw the test inputs, and in which of several data sets."""
    places: dict[str, list[str]] = {}
    for place, one in (each := summary.get("data_sets", {"": summary})).items():
        if one["aligned"]:
            places.setdefault(", ".join(name_of(method, one) for method in one["aligned"]), []).append(place)
    return [
        f"{names} aligned to each held-out domain's unlabelled inputs"
        + f" in {', '.join(some)}" * (len(some) < len(each))
        for names, some in places.items()
    ]


def _alignment_cell(method: str, summary: Summary, data_set: str | None = None) -> dict[str, str]:
    """For a line of a CSV, which has that column only where some method is aligned."""
    own = summary.get("data_sets", {}).get(data_set, summary)
    return {"unlabelled": TEST_INPUTS if method in own["aligned"] else ""} if summary["aligned"] else {}


def _protocol(summary: Summary) -> str:
    aligned = "".join(f"; {text}" for text in alignment_of(summary))
    if not summary["trials"]:
        return aligned
    warning = ", which chose on the test data" if summary["rule"] == ORACLE else ""
    return f"; best of {summary['trials']} trial(s) by {summary['rule']} selection{warning}{aligned}"


def _spread(cell: dict[str, Any], values: dict[str, Any], metric: str, seeds: int) -> str:
    if values["mean"] is None:
        return "-" if cell["runs"] else "failed"
    text = figure(values["mean"], metric, "")
    if values["error"] is not None:
        text += f" ± {figure(values['error'], metric, '')}"
    return text if values["seeds"] == seeds else f"{text} ({values['seeds']} of {seeds})"


def _interval(difference: dict[str, Any] | None, metric: str) -> str:
    if difference is None:
        return "-"
    mean = signed(difference["mean"], metric)
    if difference["low"] is None:
        return mean
    return f"{mean} ({signed(difference['low'], metric)} to {signed(difference['high'], metric)})"


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _heading(metric: str) -> str:
    return metric if metric == "worst_group_accuracy" else f"test_{metric}"


def _cell_records(summary: Summary) -> list[dict[str, Any]]:
    metric, records = summary["metric"], []
    finished = [run for run in summary["runs"] if not run["error"]]
    for row in summary["rows"]:
        for column, cell in row["cells"].items():
            record = {"method": row["method"], "held_out": column, "runs": cell["runs"]}
            for name, values in cell["test"].items():
                record |= {f"{_heading(name)}_{part}": values[part] for part in ("mean", "std")}
            difference = cell["against_erm"][metric] or {}
            runs = (run for run in finished if (run["method"], run["held_out"]) == (row["method"], column))
            record |= {
                **{f"val_{metric}_{part}": cell["validation"][part] for part in ("mean", "std")},
                **{f"difference_from_erm_{part}": difference.get(part) for part in ("mean", "low", "high")},
                "seconds": cell["seconds"],
                "search_seconds": cell["search_seconds"],
                "selection": summary["rule"],
                "settings": "; ".join(f"seed {run['seed']}: {as_flags(run['settings']) or 'defaults'}" for run in runs),
                **{f"{_heading(name)}_error": values["error"] for name, values in cell["test"].items()},
            }
            records.append(record | _alignment_cell(row["method"], summary))
    return records


def _data_set_records(summary: Summary) -> list[dict[str, Any]]:
    records = []
    for row in summary["rows"]:
        for name, metric in summary["metrics"].items():
            record = {"method": row["method"], "data": name, "name": name_of(row["method"], summary), "metric": metric}
            aligned = _alignment_cell(row["method"], summary, data_set=name)
            records.append(record | row["cells"][name]["test"][metric] | aligned)
    return records


def _run_records(summary: Summary) -> list[dict[str, Any]]:
    return [
        {
            **{key: run[key] for key in ("method", "held_out", "seed")},
            "selection": summary["rule"],
            f"val_{summary['metric']}": run["validation"],
            **{_heading(metric): value for metric, value in run["test"].items()},
            **{key: run[key] for key in ("seconds", "search_seconds", "folder", "error")},
            "settings": " ".join(f"{key}={value}" for key, value in run["settings"].items()),
            **_alignment_cell(run["method"], summary),
        }
        for run in summary["runs"]
    ]


def _latex(caption: str, table: Table) -> str:
    """It needs the package booktabs."""
    head, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in table)
    tabular = [rf"\begin{{tabular}}{{l{'c' * (len(table[0]) - 1)}}}", r"\toprule", head, r"\midrule", *body]
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{_latex_text(caption)}}}", *tabular, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])


def _latex_cell(text: str) -> str:
    escaped = re.sub(r"^\(", "{(}", _latex_text(text))  # After a rule, it could be taken for an argument.
    return rf"\textbf{{{escaped}}}" if isinstance(text, Best) else escaped


def _latex_text(text: str) -> str:
    escaped = "".join(LATEX.get(character, character) for character in printable(text))
    return re.sub(r"-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.
