"""One table from the comparisons of several data sets."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdg._shared._errors import InputError
from fastdg._shared._text import as_csv
from fastdg.outputs import COMPARED, OutputFolder
from fastdg.tuning.standings import MEAN, RunRecord, rows_of
from fastdg.tuning.tables import (
    Summary,
    Table,
    caption_of,
    name_of,
    paper_table,
    score_tables,
    title_in_table,
    write_for_papers,
)

JOB, SCORE = "comparison of data sets", "score"


def named(sources: Sequence[str]) -> dict[str, str]:
    """Each by its file's or its folder's name, or by its whole path where those clash."""
    if len(set(sources)) < len(sources):
        raise InputError("--data names the same data twice")
    short = [Path(source).name.partition(".")[0] for source in sources]
    return {
        one if one and short.count(one) == 1 and one != MEAN else source: source
        for one, source in zip(short, sources, strict=True)
    }


def joined(summaries: Mapping[str, Summary], folders: Mapping[str, str]) -> Summary:
    """A data set's score for a seed is the mean over its held-out domains, in the first of its `metrics`."""
    first, runs = next(iter(summaries.values())), list[RunRecord]()
    for name, summary in summaries.items():
        by_seed: dict[tuple[str, int], list[float | None]] = {}
        for run in summary["runs"]:
            by_seed.setdefault((run["method"], run["seed"]), []).append(run["test"][summary["metrics"][0]])
        for (method, seed), scores in by_seed.items():
            known = [score for score in scores if score is not None]
            test = {SCORE: statistics.fmean(known) if len(known) == len(scores) else None}
            runs.append({"method": method, "held_out": name, "seed": seed, "error": not known, "test": test})
    metrics = {name: summary["metrics"][0] for name, summary in summaries.items()}
    if len(set(metrics.values())) == 1 < len(metrics):  # A mean of different metrics would say nothing.
        metrics[MEAN] = first["metrics"][0]
    rows = rows_of(
        [run | dict.fromkeys(("validation", "seconds", "search_seconds")) for run in runs],
        list(summaries),
        [SCORE],
        None,
    )
    for row in rows:
        cells = row["cells"]
        row["cells"] = {
            name: {"runs": cells[name]["runs"], "test": {metric: cells[name]["test"][SCORE]}}
            for name, metric in metrics.items()
        }
    return {
        "kind": "data sets",
        **{key: first[key] for key in ("seeds", "trials", "rule", "methods", "names")},
        "metrics": metrics,
        "rows": rows,
        "folders": dict(folders),
        "data_sets": dict(summaries),
    }


def table_of(summary: Summary) -> dict[str, Table]:
    metrics: dict[str, str] = summary["metrics"]
    titles = [f"{title_in_table(metric)} for {name}" for name, metric in metrics.items()]
    title = title_in_table(metrics[MEAN]) if MEAN in metrics else ", ".join(titles)
    return {caption_of(title, summary): paper_table(summary, metrics)}


def write(folder: OutputFolder, summary: Summary) -> Summary:
    """The table of them all, and then each one's first."""
    tables = table_of(summary)
    for name, one in summary["data_sets"].items():
        caption, table = next(iter(score_tables(one).items()))
        tables[f"{name}. {caption}"] = table
    write_for_papers(folder, tables)
    lines: list[list[Any]] = [["method", "data", "name", "metric", "mean", "std", "error", "seeds"]]
    for row in summary["rows"]:
        for name, metric in summary["metrics"].items():
            scores = row["cells"][name]["test"][metric]
            lines.append(
                [row["method"], name, name_of(row["method"], summary), metric, *(scores[key] for key in lines[0][4:])]
            )
    folder.write("compare.csv", as_csv(lines))
    return folder.write_json(COMPARED, summary)
