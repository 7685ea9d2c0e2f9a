"""What a run's page shows."""

from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F

from fastdg._shared._random import generator_for
from fastdg.encoding.encoder import state_of
from fastdg.experiment.columns import profile_notes, profile_table
from fastdg.experiment.evidence import wilson
from fastdg.experiment.figures import beside_the_guess, title_of, written
from fastdg.experiment.report.rendering import render
from fastdg.learners import Learner
from fastdg.objectives import merit
from fastdg.train.evaluation import Observed

SPLITS = {"test": "test", "val": "validation", "train": "training"}
HEADLINE = {
    "worst_group_accuracy": "worst test group",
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
MOST_CLASSES, MOST_DOMAINS, POINTS = 30, 12, 600  # in the confusion matrix; of each split; the same, in the features


def run_page(
    learner: Learner, observed: dict[str, Observed], results: dict[str, Any], evidence: dict[str, Any], seen: Observed
) -> str:
    config, task, trainer = results["config"], learner.task, learner.trainer
    classifies, metric = task.train.goal.has_classes, task.train.goal.metrics[0]
    select, guesses = config["select"], results["constant_guess"]
    headline = {
        f"{word} {title_of(select)}{beside_the_guess(guesses[split].get(select), select)}": written(value, select)
        for split, word in SPLITS.items()
        if (value := results[f"{split}_{select}"]) is not None
    }
    return render(
        "run.html",
        title=f"{config['method'] if trainer else learner.title} on {config['data']}"
        + (f" ({config['tag']})" if config["tag"] else ""),
        headline=headline
        | {name: written(results[key], key) for key, name in HEADLINE.items() if results.get(key) is not None},
        columns=results["columns"] and profile_table(results["columns"], task.columns),
        notes=profile_notes(results["columns"]),
        warnings=results["warnings"],
        metric=metric,
        domains={
            split: _domains(scores, metric, classifies) for split in SPLITS if (scores := results["splits"][split])
        },
        evidence=evidence,
        kept=results["best_epoch"],
        stages=trainer and _curves(trainer.history, results["best_epoch"]),
        confusion=_confusion(seen) if classifies else None,
        features=_features(observed) if classifies else None,
        sections=trainer.method.report(state_of(task.encoder)) if trainer else {},
        measures=_measures(results) if classifies else None,
        settings={name: value for name, value in (config | results["backends"]).items() if value is not None},
    )


def _domains(scores: dict[str, Any], metric: str, classifies: bool) -> dict[str, Any]:
    """Of many, only the worst."""
    rows = [{"name": name, "samples": own["samples"], "value": own[metric]} for name, own in scores["domains"].items()]
    if len(rows) > MOST_DOMAINS:
        rows = sorted(rows, key=lambda row: (row["value"] is None, merit(metric, row["value"])))[:MOST_DOMAINS]
    for row in rows:
        has_interval = classifies and row["value"] is not None
        row["low"], row["high"] = wilson(row["value"], row["samples"]) if has_interval else (None, None)
    return {"rows": rows, "others": len(scores["domains"]) - len(rows)}


def _curves(history: list[dict[str, Any]], kept: int) -> dict[str, list[dict[str, Any]]]:
    stages: dict[str, list[dict[str, Any]]] = {}
    for stage, group in groupby(history, lambda record: record["stage"]):
        records, is_last = list(group), stage == history[-1]["stage"]
        names = dict.fromkeys(name for r in records for name in r if name not in ("stage", "epoch", "val_domains"))
        curves = {name: {r["epoch"]: r[name] for r in records if r.get(name) is not None} for name in names}
        shown = stages.setdefault(STAGES.get(stage, stage), [])
        for name, points in curves.items():
            repeats = name == "loss" and list(curves.values()).count(points) > 1  # It has only one term.
            fixed = is_last and name in ("match_overlap", "match_recall")
            if points and not (repeats or fixed):
                shown.append({"name": name.replace("_", " "), "points": points, "marked": kept if is_last else None})
    return stages


def _confusion(seen: Observed) -> dict[str, Any]:
    classes, labels, predicted = seen.data.classes, seen.data.labels, seen.predictions[:, 0].long()
    totals, errors = (some.bincount(minlength=len(classes)) for some in (labels, labels[predicted != labels]))
    shown = errors.argsort(descending=True, stable=True)[:MOST_CLASSES].sort().values.tolist()
    rows = []
    for i in shown:
        counts = predicted[(predicted >= 0) & (labels == i)].bincount(minlength=len(classes))[shown].tolist()
        rows.append((classes[i], [(count, count / max(int(totals[i]), 1)) for count in counts]))
    return {"rows": rows, "classes": len(classes), "short": all(len(str(classes[i])) <= 4 for i in shown)}


def _features(observed: dict[str, Observed]) -> dict[str, Any] | None:
    parts = [
        (seen, torch.randperm(len(seen.sample), generator=generator_for("view"))[:POINTS]) for seen in observed.values()
    ]
    features = torch.cat([seen.features[some] for seen, some in parts])
    if not features.shape[1] or not features.isfinite().all():
        return None
    labels = torch.cat([seen.sample.labels[some] for seen, some in parts])
    domains = torch.cat([seen.sample.domains[some] for seen, some in parts])
    centred = features.double() - features.double().mean(0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        left, sizes, _ = torch.svd_lowrank(centred, min(8, *centred.shape), niter=4)
    order = torch.randperm(len(labels), generator=generator_for("layers"))  # No split is painted over the others.
    data = parts[0][0].data
    tested = set(observed["test"].data.present_domains()) - set(data.present_domains()) if "test" in observed else set()
    names = [f"{name} (unseen)" if name in tested else name for name in data.domain_names]
    return {
        "points": F.pad(left[:, :2], (0, 2 - left[:, :2].shape[1]))[order].tolist(),
        "share": float(sizes[:2].square().sum() / centred.square().sum().clamp(min=1e-30)),
        "views": {"By class": (labels[order].tolist(), data.classes), "By domain": (domains[order].tolist(), names)},
    }


def _measures(results: dict[str, Any]) -> list[list[str]]:
    splits = {name: results["splits"][name] | figures for name, figures in results["measures"].items()}
    rows = [
        [title, *(format(figures[key], form) if key in figures else "" for figures in splits.values())]
        for key, (title, form) in MEASURES.items()
        if any(key in figures for figures in splits.values())
    ]
    return [["", *splits], *rows]
