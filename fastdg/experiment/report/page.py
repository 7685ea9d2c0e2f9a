"""The report's sections."""

from importlib.resources import files
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F

from fastdg._markup import Markup, table, tag
from fastdg._random import generator_for
from fastdg.data.task import Task
from fastdg.experiment.report import charts
from fastdg.objectives import OBJECTIVES
from fastdg.train.evaluation import Observed
from fastdg.train.run import Run

HEADLINE = {
    "test_accuracy": "test accuracy",
    "worst_group_accuracy": "worst test group",
    "val_accuracy": "validation accuracy",
    "train_accuracy": "training accuracy",
    "match_overlap": "matches that are the same object",
    "match_recall": "estimated recall of the search",
}
MEASURES = {
    "worst_group_accuracy": ("Worst-group accuracy", ".1%"),
    "ip_adp": ("IP_adp: how well the logits give the domain away (lower is more invariant)", ".1%"),
    "ip_adp_chance": ("The same for always guessing the largest domain", ".1%"),
    "ip_kl": ("IP_kl: divergence of a class's logits between domains (lower is more invariant)", ".3g"),
    "match_overlap": ("Match overlap: the nearest in the model's features is the same object", ".1%"),
    "top_10_overlap": ("Top-10 overlap: the same object is among the nearest ten", ".1%"),
    "mean_rank": ("Mean rank of the same object", ".1f"),
}
STAGES = {"contrastive": "Phase 1: contrastive", "classifier": "Classifier"}
MOST_CLASSES, POINTS = 30, 600  # in the confusion matrix; for each split in the view of the features


def render(run: Run, results: dict[str, Any], task: Task) -> str:
    config = results["config"]
    title = f"{config['method']} on {config['data']}" + (f" ({config['tag']})" if config["tag"] else "")
    metric, classifies = OBJECTIVES[run.data.objective].metrics[0], run.data.objective == "classification"
    headline = (
        HEADLINE if metric == "accuracy" else {f"{split}_{metric}": f"{split} {metric}" for split in run.observed}
    )
    figures = (
        tag("div", tag("b", written(key, results[key])), name)
        for key, name in headline.items()
        if results.get(key) is not None
    )
    split = list(run.observed)[-1]
    sections = {
        f"{'Accuracy' if metric == 'accuracy' else metric} by domain": [_by_domain(results, metric)],
        "Training": _curves(run.history, results["best_epoch"]),
        f"Confusion matrix ({split})": _confusion(run.observed[split]) if classifies else [],
        "Features": _features(run.observed) if classifies else [],
        **run.method.report(task.preprocessing),
        "Measures": [_measures(results)] if classifies else [],
        "Settings": [
            table(
                ["setting", "value"], ([k, str(v)] for k, v in (config | results["backends"]).items() if v is not None)
            )
        ],
    }
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        tag("style", Markup((files("fastdg.experiment.report") / "style.css").read_text(encoding="utf-8"))),
    ]
    body = (tag("section", tag("h2", name), parts) for name, parts in sections.items() if parts)
    page = tag(
        "html",
        tag("head", head),
        tag("body", tag("h1", title), tag("div", figures, class_="headline"), body),
        lang="en",
    )
    return f"<!doctype html>\n{page}\n"


def written(name: str, value: float | None) -> str:
    """A figure as people read it: a share in percent, and one that the data cannot support as a dash."""
    if value is None:
        return "-"
    return f"{value:.1%}" if name.endswith(("accuracy", "overlap", "recall")) else f"{value:.4g}"


def _by_domain(results: dict[str, Any], metric: str) -> Markup:
    def bar(value: float | None) -> str:
        return charts.bar(value) if metric == "accuracy" and value is not None else ""

    rows = (
        [split, domain, f"{score['samples']:,}", written(metric, score[metric]), bar(score[metric])]
        for split, scores in reversed(results["splits"].items())
        for domain, score in (scores["domains"].items() if scores else ())
    )
    return table(["split", "domain", "samples", metric, ""], rows)


def _curves(history: list[dict[str, Any]], kept: int) -> list[Markup]:
    parts = [tag("p", f"The ring marks epoch {kept}, whose weights were kept.")]
    for stage, records in ((stage, list(run)) for stage, run in groupby(history, lambda record: record["stage"])):
        parts.append(tag("h3", STAGES.get(stage, stage)))
        names = dict.fromkeys(
            name for record in records for name in record if name not in ("stage", "epoch", "val_domains")
        )
        curves = {name: {r["epoch"]: r[name] for r in records if r.get(name) is not None} for name in names}
        for name, points in curves.items():
            repeats = name == "loss" and list(curves.values()).count(points) > 1  # It has only one term.
            fixed = stage == "classifier" and name in ("match_overlap", "match_recall")
            if points and not (repeats or fixed):
                parts.append(charts.curve(name.replace("_", " "), points, kept if stage == "classifier" else None))
    return parts


def _confusion(seen: Observed) -> list[Markup]:
    classes, labels, predicted = seen.data.classes, seen.data.labels, seen.predictions[:, 0].long()
    valid = predicted >= 0
    totals, errors = (some.bincount(minlength=len(classes)) for some in (labels, labels[predicted != labels]))
    shown = errors.argsort(descending=True, stable=True)[:MOST_CLASSES].sort().values.tolist()
    rows = [tag("tr", tag("th"), (tag("th", classes[j]) for j in shown))]
    for i in shown:
        counts = predicted[valid & (labels == i)].bincount(minlength=len(classes))[shown].tolist()
        shares = [count / max(int(totals[i]), 1) for count in counts]
        cells = (
            tag("td", count or "", style=f"background:rgba(31,119,180,{share:.2f})" + ";color:#fff" * (share > 0.6))
            for count, share in zip(counts, shares, strict=True)
        )
        rows.append(tag("tr", tag("th", classes[i]), cells))
    cut = f" These are the {len(shown)} of {len(classes)} classes with the most errors." * (len(shown) < len(classes))
    kind = "confusion" + " short" * all(len(str(classes[i])) <= 4 for i in shown)
    return [tag("p", f"Rows are true classes, and columns predictions.{cut}"), tag("table", rows, class_=kind)]


def _features(observed: dict[str, Observed]) -> list[Markup]:
    parts = [
        (seen, torch.randperm(len(seen.sample), generator=generator_for("view"))[:POINTS]) for seen in observed.values()
    ]
    features, labels, domains = (
        torch.cat([column(seen)[some] for seen, some in parts])
        for column in (lambda s: s.features, lambda s: s.sample.labels, lambda s: s.sample.domains)
    )
    if not features.shape[1] or not features.isfinite().all():
        return []
    left, sizes, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    order = torch.randperm(len(labels), generator=generator_for("layers"))  # No split is painted over the others.
    points, data = F.pad(left[:, :2], (0, 2 - left[:, :2].shape[1]))[order], parts[0][0].data
    tested = set(observed["test"].data.present_domains()) - set(data.present_domains()) if "test" in observed else set()
    names = [f"{name}{' (unseen)' * (name in tested)}" for name in data.domain_names]
    share = float(sizes[:2].square().sum() / sizes.square().sum().clamp(min=1e-30))
    return [
        tag(
            "p",
            f"Two principal components of {len(points):,} samples' features, with {share:.0%} of their variance.",
        ),
        charts.scatter("By class", points, labels[order], data.classes),
        charts.scatter("By domain", points, domains[order], names),
    ]


def _measures(results: dict[str, Any]) -> Markup:
    splits = {name: results["splits"][name] | figures for name, figures in results["measures"].items()}
    rows = (
        [title, *(format(figures[key], form) if key in figures else "" for figures in splits.values())]
        for key, (title, form) in MEASURES.items()
        if any(key in figures for figures in splits.values())
    )
    return table(["", *splits], rows)
