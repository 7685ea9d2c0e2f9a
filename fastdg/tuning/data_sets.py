"""A comparison's data sets: the settings of each, and one table and one report of them all."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdg._shared._errors import InputError
from fastdg._shared._text import as_csv
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config, layered, read_config
from fastdg.outputs import COMPARED, REPORT, OutputFolder
from fastdg.tuning.pages import figure_of, page_of_data_sets
from fastdg.tuning.spaces import OTHER_LEARNERS, with_learner
from fastdg.tuning.standings import MEAN, RunRecord, rows_of
from fastdg.tuning.tables import (
    Summary,
    Table,
    alignment_cell,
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


def is_config(source: str) -> bool:
    return source.lower().endswith((".yaml", ".yml"))


def settings_of(source: str, defaults: Config) -> Config:
    own = read_config(source) if is_config(source) else {"data": {"source": source}}
    if not own.get("data", {}).get("source"):
        raise InputError(f"{source} stands for a data set, so it must have data.source")
    return layered(defaults, own)


def on_data_set(experiment: Experiment, settings: Config) -> Experiment:
    """What the experiment gives comes first, apart from its source."""
    own = experiment.over(settings).updated(data={"source": settings["data"]["source"]})
    return with_learner(own, own.model.learner) if experiment.model.learner in OTHER_LEARNERS else own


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
        "aligned": [name for name in first["methods"] if any(name in one["aligned"] for one in summaries.values())],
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
    folder.write(REPORT, page_of_data_sets(folder.path, summary, tables))
    folder.write("compare.svg", figure_of(summary["data_sets"]))
    for name, one in summary["data_sets"].items():
        caption, table = next(iter(score_tables(one).items()))
        tables[f"{name}. {caption}"] = table
    write_for_papers(folder, tables)
    lines: list[dict[str, Any]] = []
    for row in summary["rows"]:
        for name, metric in summary["metrics"].items():
            line = {"method": row["method"], "data": name, "name": name_of(row["method"], summary), "metric": metric}
            aligned = alignment_cell(row["method"], summary)
            if row["method"] not in summary["data_sets"].get(name, summary)["aligned"]:
                aligned = dict.fromkeys(aligned, "")
            lines.append(line | row["cells"][name]["test"][metric] | aligned)
    folder.write("compare.csv", as_csv([list(lines[0]), *(list(line.values()) for line in lines)]))
    return folder.write_json(COMPARED, summary)
