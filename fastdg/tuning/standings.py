"""A comparison's rows, as pure functions of its runs' records."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastdg.tuning.rules import mean_interval

MEAN = "mean of all"

RunRecord = dict[str, Any]
Summary = dict[str, Any]  # `compare.json` or `search.json`


def rows_of(
    runs: Sequence[RunRecord], columns: Sequence[str], metrics: Sequence[str], reference: str | None
) -> list[dict[str, Any]]:
    """For each method, a cell for each column and, if there are several, one for their mean."""
    finished: dict[str, dict[tuple[str, int], RunRecord]] = {run["method"]: {} for run in runs}
    for run in runs:
        if not run["error"]:
            finished[run["method"]][run["held_out"], run["seed"]] = run
    spans = {column: [column] for column in columns} | ({MEAN: list(columns)} if len(columns) > 1 else {})
    rows = []
    for method, own in finished.items():
        theirs = finished[reference] if reference not in (None, method) else {}
        cells = {title: _cell(own, theirs, span, metrics) for title, span in spans.items()}
        rows.append({"method": method, "cells": cells})
    return rows


def overall(summary: Summary) -> dict[str, Any]:
    """Each method's cell for all the held-out domains."""
    column = MEAN if len(summary["columns"]) > 1 else summary["columns"][0]
    return {row["method"]: row["cells"][column] for row in summary["rows"]}


def joined(summaries: Mapping[str, Summary], folders: Mapping[str, str]) -> Summary:
    """Of several data sets. Each one's score for a seed is the mean over its held-out domains, in its first metric."""
    first, metrics = next(iter(summaries.values())), {name: one["metrics"][0] for name, one in summaries.items()}
    scores: dict[str, dict[int, dict[str, list[Any]]]] = {}  # by method, seed and data set
    for name, summary in summaries.items():
        for run in summary["runs"]:
            of_seed = scores.setdefault(run["method"], {}).setdefault(run["seed"], {})
            of_seed.setdefault(name, []).append(run["test"][metrics[name]])
    spans = {name: [name] for name in summaries}
    if len(set(metrics.values())) == 1 < len(metrics):  # A mean of different metrics would say nothing.
        metrics[MEAN], spans[MEAN] = first["metrics"][0], list(summaries)

    def cell(method: str, column: str) -> dict[str, Any]:
        seeds = [[of_seed.get(name, [None]) for name in spans[column]] for of_seed in scores[method].values()]
        ran = [seed for seed in seeds if all(set(some) != {None} for some in seed)]
        means = ([None if None in some else statistics.fmean(some) for some in seed] for seed in ran)
        return {"runs": len(ran), "test": {metrics[column]: _over_seeds(means)}}

    return {
        "kind": "data sets",
        **{key: first[key] for key in ("seeds", "trials", "rule", "methods", "names")},
        "metrics": metrics,
        "aligned": [name for name in first["methods"] if any(name in one["aligned"] for one in summaries.values())],
        "rows": [{"method": method, "cells": {column: cell(method, column) for column in spans}} for method in scores],
        "folders": dict(folders),
        "data_sets": dict(summaries),
    }


def _cell(
    own: dict[tuple[str, int], RunRecord],
    theirs: dict[tuple[str, int], RunRecord],
    span: list[str],
    metrics: Sequence[str],
) -> dict[str, Any]:
    """Its spread is over seeds, each of which must have every column of the span. Differences pair single runs."""
    seeds = sorted({seed for _, seed in own})
    whole = [[own[column, seed] for column in span] for seed in seeds if all((c, seed) in own for c in span)]
    pairs = [(run, theirs[key]) for key, run in own.items() if key[0] in span and key in theirs]

    def difference(metric: str) -> dict[str, Any] | None:
        values = ((ours["test"][metric], other["test"][metric]) for ours, other in pairs)
        known = [ours - other for ours, other in values if ours is not None and other is not None]
        return mean_interval(known) if known else None

    return {
        "runs": len(whole),
        "validation": _over_seeds([run["validation"] for run in seed] for seed in whole),
        "test": {name: _over_seeds([run["test"][name] for run in seed] for seed in whole) for name in metrics},
        "against_erm": {name: difference(name) for name in metrics},
        "seconds": _over_seeds([run["seconds"] for run in seed] for seed in whole)["mean"],
        "search_seconds": _over_seeds([run["search_seconds"] for run in seed] for seed in whole)["mean"],
    }


def _over_seeds(seeds: Iterable[list[Any]]) -> dict[str, Any]:
    means = [statistics.mean(values) for values in seeds if None not in values]
    return {
        "mean": statistics.mean(means) if means else None,
        "std": statistics.stdev(means) if len(means) > 1 else None,
        "error": statistics.pstdev(means) / len(means) ** 0.5 if len(means) > 1 else None,  # as DomainBed has it
        "seeds": len(means),
    }
