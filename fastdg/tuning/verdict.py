"""The end of a search: the best of each family against their blend, the winner's run, and what `search.json` says."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg.experiment import Experiment
from fastdg.experiment.evidence import evidence_of
from fastdg.experiment.members import as_member
from fastdg.learners.calibration import class_offsets
from fastdg.learners.learner import inputs_of
from fastdg.models.small import WIDE
from fastdg.objectives import has_rare_classes, merit
from fastdg.outputs import BEST
from fastdg.train.held_out import HeldOut
from fastdg.tuning import rules
from fastdg.tuning.answers import as_parquet, is_calibrated, read_answers, scored_folds
from fastdg.tuning.candidates import BLEND
from fastdg.tuning.executors import Executor
from fastdg.tuning.rules import COMPLETE, Trial
from fastdg.tuning.runs import SUPERSEDED, train
from fastdg.tuning.spaces import LINEAR, with_learner
from fastdg.tuning.study import Study, published
from fastdg.tuning.tasks import Tasks
from fastdg.tuning.trials import OUT_OF_TIME, REFUSED

UNUSUAL_SHARE, FEWEST_UNUSUAL = 0.02, 10  # of the held-out rows
MOST_VALUES = 1 << 24  # of the inputs among which those are sought


class Verdict(NamedTuple):
    winner: Trial
    leader: Trial
    experiment: Experiment  # the winner's, for all the training domains
    parts: list[tuple[Trial, float]]  # whose held-out answers make its own, with their weights; none if none were kept
    finalists: list[Trial]  # as they were compared, the blend among them


def verdict_of(study: Study, may_blend: bool, executor: Executor) -> Verdict:
    finalists, leader = study.finalists(), rules.leader([*filter(study.may_win, study.trials)], study.ranked_by)
    if leader is None:
        first = next(trial for trial in study.trials if trial["method"] != LINEAR or len(study.trials) == 1)
        raise InputError(f"no trial finished; {first['method']}: {first['status']} ({first['reason']})")
    if study.answers is None:
        return Verdict(finalists[0], leader, study.experiments[finalists[0]["number"]], [], finalists[:1])
    if not may_blend and leader not in finalists:
        finalists.append(leader)

    finals = {trial["number"]: _on_all_rows(study, trial) for trial in finalists}
    texts = {t["number"]: as_member(finals[t["number"]], study.outline.resolved[t["method"]]) for t in finalists}
    members = sorted((trial for trial in finalists if may_blend and texts[trial["number"]]), key=rules.loss)
    members = study.budget.affordable(members) if study.budget else members
    groups = [[place] for place in range(len(finalists))]
    groups += [list(map(finalists.index, members))] if len(members) > 1 else []
    files = [study.files[trial["number"]] for trial in finalists]
    work = partial(_judged, experiment=finals[finalists[0]["number"]], files=files, groups=groups, metric=study.metric)

    blend = {"number": len(study.trials), "method": BLEND, "settings": {}, "complexity": 9, "status": COMPLETE}
    blend |= {"reason": None, "seconds": 0.0}
    compared = [trial | result for trial, result in zip([*finalists, blend], executor.alone(work), strict=False)]
    compared = [trial for trial in compared if trial["method"] != BLEND or sum(map(bool, trial["weights"])) > 1]
    leader = max(compared, key=lambda trial: rules.merit_of(trial, study.ranked_by))
    winner = rules.simplest_as_good(compared, study.ranked_by)
    usual = next((trial for trial in compared if trial["method"] == "erm" and not trial["settings"]), None)
    if usual and study.by_loss and study.outline.width >= WIDE and not rules.displaces(winner, usual, study.metric):
        winner = usual  # On many features, a few domains say less than the recipe that many data sets have chosen.
    if winner["method"] != BLEND:
        (weight,), experiment = winner["weights"], finals[winner["number"]]
        if not is_calibrated(experiment, study.outline.width):
            return Verdict(winner, leader, experiment, [(winner, 1.0)], compared)
        return Verdict(winner, leader, experiment.updated(model={"calibration": weight}), [(winner, weight)], compared)
    parts = [(trial, weight) for trial, weight in zip(members, winner["weights"], strict=True) if weight]
    model = {"members": [texts[trial["number"]] for trial, _ in parts], "weights": [weight for _, weight in parts]}
    experiment = with_learner(study.variants[LINEAR], BLEND).updated(model=model, training={"val_share": 0.0})
    return Verdict(winner, leader, experiment, parts, compared)


def _judged(
    tasks: Tasks, experiment: Experiment, files: Sequence[Path], groups: Sequence[list[int]], metric: str
) -> list[dict[str, Any]]:
    """For each group of the trials whose answers are in `files`: its `weights`, `folds` and `score`.

    A regression's `unusual_loss` is on the rows that are least like those that their models trained on.
    """
    task = tasks(experiment, False)
    whole, results = read_answers(task, files), list[dict[str, Any]]()
    has_outliers = task.train.goal.has_units and len(task.encoder.shape) == 1 and not experiment.data.clip_numbers
    unusual = _most_unusual(whole, task.encoder.shape[0]) if has_outliers else None
    for group in groups:
        held = whole._replace(outputs=whole.outputs[group])
        folds, losses = scored_folds(task, experiment, held, metric)
        result: dict[str, Any] = {"weights": held.weights().tolist(), "folds": folds}
        if unusual is not None:
            result["unusual_loss"] = float(losses[unusual].mean())
        results.append(result | {"score": rules.score(result, metric)})
    return results


def _most_unusual(held: HeldOut, width: int) -> Tensor:
    """By how far they lie beyond the range of the other folds' rows, and then from their mean."""
    rows = torch.arange(0, len(held.data), 1 + len(held.data) * width // MOST_VALUES)
    x, folds = inputs_of(held.data.subset(rows)).float(), held.folds[rows]
    x, oddness = (x - x.mean(0)) / x.std(0, correction=0).clamp(min=1e-6), torch.zeros(len(rows))
    for number in folds.unique():
        own, others = x[folds == number], x[folds != number] if (folds != number).any() else x
        beyond = own - own.clamp(*others.aminmax(dim=0))
        oddness[folds == number] = beyond.norm(dim=1) + 0.01 * (own - others.mean(0)).norm(dim=1)
    return rows[oddness.argsort(descending=True, stable=True)[: max(FEWEST_UNUSUAL, round(UNUSUAL_SHARE * len(rows)))]]


def _on_all_rows(study: Study, trial: Trial) -> Experiment:
    """With what its folds learnt in place of validation data, unless its settings need some."""
    experiment, training = study.experiments[trial["number"]], study.outline.resolved[trial["method"]].training
    folds, learnt = trial["folds"], trial["folds"][0]["learnt"]
    if "overshoot" in learnt:
        experiment = experiment.updated(model={"overshoot": learnt["overshoot"]})
    if training.patience or training.average_weights == "swad" or experiment.training.get("val_share"):
        return experiment
    changes: dict[str, Any] = {"val_share": 0.0}
    picks_an_epoch = folds[0]["best_epoch"] and not training.average_weights and training.keep == "best"
    if picks_an_epoch and "epochs" not in experiment.training:
        changes["epochs"] = statistics.median_high(fold["best_epoch"] for fold in folds)
    model = {"trees": round(1.1 * learnt["trees"])} if "trees" in learnt else {}  # It has more rows to learn from.
    return experiment.updated(model=model, training=changes)


def final_run(study: Study, verdict: Verdict, folder: Path) -> Callable[[Tasks], dict[str, Any]]:
    places: dict[str, Any] = {"folder": folder / BEST, "superseded": folder / SUPERSEDED}
    if not verdict.parts:
        return partial(train, experiment=verdict.experiment, tuned=True, **places)
    files = [study.files[trial["number"]] for trial, _ in verdict.parts]
    weights = [weight for _, weight in verdict.parts]
    return partial(_deliver, winner=verdict.experiment, files=files, weights=weights, metric=study.metric, **places)


def _deliver(
    tasks: Tasks, winner: Experiment, files: Sequence[Path], weights: list[float], metric: str, **places: Any
) -> dict[str, Any]:
    """As `train`, with the `parquet` and the `evidence` of its held-out answers."""
    task = tasks(winner, False)
    held = read_answers(task, files)
    shares = torch.tensor(weights, dtype=torch.float64)
    has_a_rare_class = held.data.goal.has_classes and len(held.data.classes) == 2 and has_rare_classes(held.data.labels)
    if has_a_rare_class and metric == "balanced_accuracy" and not winner.model.threshold:
        winner = winner.updated(model={"threshold": held.threshold(shares, task.train)})
    outputs: Tensor = held.joined(shares)
    seen = held.observed(outputs, class_offsets(task.train, metric, winner.model.threshold))
    evidence = evidence_of(seen, "held_out", seen.scores(), task)
    held_out = {"parquet": as_parquet(task, seen, outputs, held.folds), "evidence": evidence}
    return train(tasks, winner, tuned=True, held_out=seen, **places) | held_out


def summary_of(study: Study, verdict: Verdict, erm: str) -> dict[str, Any]:
    metric, winner = study.metric, verdict.winner

    def compared_with(other: Trial | None) -> dict[str, Any] | None:
        if other is None or other["status"] != COMPLETE:
            return None
        return {"trial": other["number"], "score": other["score"], **rules.margin(winner, other, metric)}

    as_judged = {trial["number"]: trial for trial in verdict.finalists}
    firsts = {trial["method"]: as_judged.get(trial["number"], trial) for trial in reversed(study.trials)}
    model = study.outline.resolved[verdict.parts[0][0]["method"] if verdict.parts else winner["method"]].model
    is_blend = winner["method"] == BLEND
    trials = [trial | {"may_win": study.may_win(trial)} for trial in study.trials]
    trials += [trial | {"may_win": True} for trial in verdict.finalists if trial["method"] == BLEND]
    lacking = [name for name in study.methods if name not in firsts] if study.used() >= study.most_trials else []
    return {
        "kind": "search",
        "objective": study.outline.objective,
        "metric": metric,
        "higher_is_better": merit(metric, 1) > 0,
        "ranked_by": "loss" if study.by_loss else metric,
        "rule": study.rule,
        "train_domains": study.outline.domains,
        "methods": study.methods,
        "winner": {
            "trial": winner["number"],
            **{key: winner[key] for key in ("method", "settings", "score")},
            "backbone": None if is_blend and not model.freeze_backbone else model.backbone,
            "frozen": model.freeze_backbone,
        },
        "families": [
            {
                "trial": t["number"],
                "method": t["method"],
                "score": t["score"],
                "loss": rules.loss(t) if study.answers else None,
            }
            for t in verdict.finalists
        ],
        "blend": [{"trial": t["number"], "method": t["method"], "weight": w} for t, w in verdict.parts if is_blend],
        "margins": {
            name: compared_with(trial)
            for name, trial in (("erm", firsts.get(erm)), (LINEAR, firsts[LINEAR]), ("leader", verdict.leader))
        },
        "expectation": rules.expectation(winner, metric, study.rule),
        "passed_over": {name: firsts[name]["reason"] for name in reversed(firsts) if firsts[name]["status"] == REFUSED},
        "out_of_time": study.out_of_time(),
        "trials": [published(trial) for trial in trials if trial["status"] != OUT_OF_TIME or trial["seconds"]],
        "notes": study.outline.notes + ([f"--trials left no room for {', '.join(lacking)}"] if lacking else []),
    }
