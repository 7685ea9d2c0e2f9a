"""What a search or a comparison leaves for people: its summary, its `report.html`, its tables and its chart."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastdg.experiment.columns import profile_notes, profile_table
from fastdg.experiment.evidence import MISTAKES
from fastdg.experiment.figures import figure, in_percent, signed, title_of
from fastdg.experiment.report import charts
from fastdg.experiment.report.page import MOST_DOMAINS
from fastdg.experiment.report.rendering import render
from fastdg.learners.folds import IN_DOMAIN, ORACLE
from fastdg.objectives import OBJECTIVES, merit, metric_behind
from fastdg.outputs import COMPARED, EVIDENCE, REPORT, RESULTS, SEARCHED, OutputFolder, read_json
from fastdg.tuning.rules import COMPLETE
from fastdg.tuning.standings import Summary, overall
from fastdg.tuning.tables import VALIDATED_ON, alignment_of, files_of, name_of, score_tables, settings_table, trial_name

MOST_SHOWN = 40  # of a table's columns
MOST_COLUMNS = 6  # held-out domains whose calibration is drawn
RIVALS = {"erm": "ERM's defaults", "linear": "the linear baseline", "leader": "the leader"}  # of a search's winner


def publish(folder: OutputFolder, summary: Summary) -> Summary:
    """Write the summary and all that is drawn from it, at once. Returns what a reader of the summary will get."""
    with folder.together():
        summary = folder.write_json(SEARCHED if summary["kind"] == "search" else COMPARED, summary)
        folder.write(REPORT, _page(folder.path, summary))
        if summary["kind"] != "search":
            for name, text in files_of(summary).items():
                folder.write(name, text)
            each = summary.get("data_sets", {"": summary})
            panels = [([name, *alignment_of(one)], _methods_chart(one)) for name, one in each.items()]
            folder.write("compare.svg", charts.figure(panels))
    return summary


def _page(folder: Path, summary: Summary) -> str:
    if summary["kind"] == "data sets":
        each = {
            name: _of_a_comparison(folder / place, summary["data_sets"][name]) | {"folder": place}
            for name, place in summary["folders"].items()
        }
        title = f"Comparison on {', '.join(each)}"
        return render("data_sets.html", title=title, tables=score_tables(summary), each=each)
    values = _of_a_search(folder, summary) if summary["kind"] == "search" else _of_a_comparison(folder, summary)
    return render(f"{summary['kind']}.html", metric=summary["metric"], notes=summary["notes"], **values)


def leads_of(summary: Summary) -> Iterator[tuple[str, str, str, str]]:
    """In words, each rival that a search's winner is not: its name, its score, the winner's lead, and its interval."""
    for name, rival in RIVALS.items():
        if (margin := summary["margins"][name]) and margin["trial"] != summary["winner"]["trial"]:
            gain, low, high = (signed(margin[key], summary["metric"]) for key in ("gain", "low", "high"))
            yield rival, figure(margin["score"], summary["metric"]), gain, f"{low} to {high}"


def score_or_reason(trial: dict[str, Any], metric: str) -> str:
    if trial["status"] == COMPLETE:
        return figure(trial["score"], metric)
    return f"{trial['status']}: {trial['reason']}" if trial["reason"] else str(trial["status"])


def _of_a_search(folder: Path, summary: Summary) -> dict[str, Any]:
    metric, winner, expected, best = (summary[key] for key in ("metric", "winner", "expectation", "best"))
    headline = {
        "won": winner["method"],
        f"expected on {expected['on']}": figure(expected["value"], expected["metric"]),
    }
    if best["test"]:
        headline[f"test {title_of(metric)}"] = figure(best["test_score"], metric)
    plain = metric_behind(metric)
    columns = (read_json(folder / best["folder"] / RESULTS) or {}).get("columns", {})
    columns = dict(sorted(columns.items(), key=lambda item: -item[1].get("weight", item[1]["shift"]))[:MOST_SHOWN])
    folds = next(trial["folds"] for trial in summary["trials"] if trial["number"] == winner["trial"])
    scored = sorted((one for f in folds for one in f["domains"].items()), key=lambda one: merit(plain, one[1][plain]))
    domains = [[name, own["samples"], figure(own[plain], plain)] for name, own in scored[:MOST_DOMAINS]]
    heading = "domain, the worst first" if len(scored) > MOST_DOMAINS else "domain"
    trials = [
        [trial["number"], trial_name(trial), score_or_reason(trial, metric), f"{trial['seconds']:.1f}"]
        for trial in summary["trials"]
    ]
    return {
        "title": f"Search on {summary['data']}",
        "headline": headline,
        "warnings": [*best["warnings"], *filter(None, [best["error"]])],
        "winner": trial_name(winner),
        "backbone": winner["backbone"] if winner["frozen"] else None,
        "families": _families(summary),
        "ranked_by": summary["ranked_by"],
        "columns": columns and profile_table(columns, {name: about["read_as"] for name, about in columns.items()}),
        "column_notes": profile_notes(columns),
        "scored_on": VALIDATED_ON[summary["rule"]],
        "held_out": summary["rule"] != IN_DOMAIN,
        "margins": [["against", "its score", "the winner's lead", "95% interval"], *leads_of(summary)],
        "expected": expected,
        "training_domains": len(summary["train_domains"]),
        "domains": [[heading, "samples", title_of(plain)], *domains],
        "chart": _trials_chart(summary["trials"], metric),
        "evidence": read_json(folder / EVIDENCE) or read_json(folder / best["folder"] / EVIDENCE),
        "trials": [["trial", "method and settings", title_of(metric), "seconds"], *trials],
    }


def _families(summary: Summary) -> list[list[Any]]:
    metric, weights = summary["metric"], {one["trial"]: f"{one['weight']:.2f}" for one in summary["blend"]}
    rows = [
        [one["method"], figure(one["score"], metric), figure(one["loss"], "rmse"), weights.get(one["trial"], "")]
        for one in summary["families"]
    ]
    return [["best of its family", title_of(metric), "loss", "weight in the blend" if weights else ""], *rows]


def _trials_chart(trials: list[dict[str, Any]], metric: str) -> str:
    scale, scores, defaults = _scale(metric), dict[str, list[float]](), dict[str, float]()
    for trial in trials:
        if trial["status"] == COMPLETE:
            scores.setdefault(trial["method"], []).append(scale * trial["score"])
            if not trial["settings"]:
                defaults[trial["method"]] = scale * trial["score"]
    first = {name: values[0] for name, values in scores.items()}
    return charts.rows(scores, defaults or first, title_of(metric))


def _scale(metric: str) -> float:
    return 100 if in_percent(metric) else 1


def _of_a_comparison(folder: Path, summary: Summary) -> dict[str, Any]:
    metric, usual = summary["metric"], OBJECTIVES[summary["objective"]].metrics[0]
    cells = overall(summary)
    tested = {name: cell["test"][metric]["mean"] for name, cell in cells.items()}
    tested = {name: mean for name, mean in tested.items() if mean is not None}
    ranked = sorted(tested, key=lambda name: -merit(metric, tested[name]))

    evidence: dict[str, dict[str, Any]] = {}  # by method and held-out domain
    for run in summary["runs"]:
        if run["folder"] and run["seed"] == 0 and (found := read_json(folder / run["folder"] / EVIDENCE)):
            evidence.setdefault(run["method"], {})[run["held_out"]] = found
    groups = []
    for method, runs in evidence.items():
        own = [group for found in runs.values() for group in found["worst_groups"]]
        groups += [(method, group) for group in sorted(own, key=lambda group: merit(usual, group["value"]))[:3]]
    leader = next((name for name in ranked if name in evidence), None)
    leading = dict(list(evidence[leader].items())[:MOST_COLUMNS]) if leader else {}

    warnings = ["Settings were chosen on the test data (oracle), so these scores are too high."]
    return {
        "title": f"Comparison on {summary['data']}",
        "headline": {f"test {title_of(metric)} of {name}": figure(tested[name], metric) for name in ranked[:3]},
        "warnings": (warnings if summary["rule"] == ORACLE else []) + [f"{text}." for text in alignment_of(summary)],
        "verdict": _verdict(cells, ranked, summary),
        "chart": _methods_chart(summary),
        "tables": score_tables(summary) | settings_table(summary),
        "usual": usual,
        "groups": groups,
        "leader": leader,
        "leading": leading,
        "mistakes": [one for found in leading.values() for one in found["mistakes"][: MISTAKES // len(leading)]],
        "runs": summary["runs"],
    }


def _verdict(cells: dict[str, Any], ranked: list[str], summary: Summary) -> list[str]:
    if not ranked:
        return ["No method finished all its runs."]
    metric, first = summary["metric"], ranked[0]
    texts = [f"{first} has the best test {title_of(metric)}."]
    if (difference := cells[first]["against_erm"][metric]) and difference["low"] is not None:
        mean, low, high = (signed(difference[key], metric) for key in ("mean", "low", "high"))
        doubt = ", so these runs cannot tell the two apart" if difference["low"] <= 0 <= difference["high"] else ""
        texts[0] += f" It differs from ERM by {mean}, with a 95% interval of {low} to {high}{doubt}."
    validated = {name: cells[name]["validation"]["mean"] for name in ranked}
    chosen = max(validated, key=lambda name: merit(metric, validated[name]))
    if validated[chosen] is not None and summary["rule"] != ORACLE:
        texts.append(
            f"By validation alone you would have chosen {chosen}. To choose by the test scores is to tune on them: "
            "fastdg search chooses without them."
        )
    return texts


def _methods_chart(summary: Summary) -> str:
    """Each one's difference from ERM or, where there is none, its own score."""
    metric, cells = summary["metric"], overall(summary)
    differences = {name: one for name, cell in cells.items() if (one := cell["against_erm"][metric])}
    spans, means = dict[str, list[float]](), dict[str, float]()
    for method, one in (differences or {name: cell["test"][metric] for name, cell in cells.items()}).items():
        if (mean := one["mean"]) is not None:
            error, name = one.get("error") or 0, name_of(method, summary)
            ends = (one["low"], one["high"]) if differences else (mean - error, mean + error)
            spans[name] = [_scale(metric) * end for end in ends if end is not None] or [_scale(metric) * mean]
            means[name] = _scale(metric) * mean
    axis = f"test {title_of(metric)}" + (" minus ERM's, with 95% intervals" if differences else " ± standard error")
    return charts.rows(spans, means, axis, zero=bool(differences)) if spans else ""
