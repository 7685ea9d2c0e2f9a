"""Who won a search, and what `search.json` says of that."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fastdg._shared._errors import InputError
from fastdg.experiment import Experiment
from fastdg.experiment.members import as_member
from fastdg.models.small import WIDE
from fastdg.objectives import merit
from fastdg.tuning import rules
from fastdg.tuning.budget import Budget
from fastdg.tuning.candidates import BLEND
from fastdg.tuning.final import judged, on_all_rows
from fastdg.tuning.records import is_calibrated
from fastdg.tuning.rules import COMPLETE, Trial
from fastdg.tuning.spaces import LINEAR, with_learner
from fastdg.tuning.study import Study, published
from fastdg.tuning.trials import OUT_OF_TIME, REFUSED


class Verdict(NamedTuple):
    winner: Trial
    leader: Trial
    experiment: Experiment  # the winner's, for all the training domains
    parts: list[tuple[Trial, float]]  # whose held-out answers make its own, with their weights; none if none were kept
    finalists: list[Trial]  # as they were compared, the blend among them


def verdict_of(study: Study, budget: Budget, may_blend: bool, alone: Callable[..., Any]) -> Verdict:
    if not (finalists := study.finalists()):
        first = next(trial for trial in study.trials if trial["method"] != LINEAR or len(study.trials) == 1)
        raise InputError(f"no trial finished; {first['method']}: {first['status']} ({first['reason']})")
    if study.answers is None or not may_blend:
        best = rules.leader(*study.ranked([trial for trial in study.trials if study.may_win(trial)]))
        finalists = [study.trials[trial["number"]] for trial in (*finalists, best) if trial]
    if study.answers is None:
        return Verdict(finalists[0], finalists[-1], study.experiments[finalists[0]["number"]], [], finalists[:1])

    finalists = list({trial["number"]: trial for trial in finalists}.values())
    finals = {trial["number"]: _on_all_rows(study, trial) for trial in finalists}
    texts = {t["number"]: as_member(finals[t["number"]], study.outline.resolved[t["method"]]) for t in finalists}
    members = (
        budget.affordable(sorted((t for t in finalists if texts[t["number"]]), key=rules.loss)) if may_blend else []
    )
    groups = [[place] for place in range(len(finalists))]
    groups += [list(map(finalists.index, members))] if len(members) > 1 else []
    files = [study.files[trial["number"]] for trial in finalists]
    work = partial(judged, experiment=finals[finalists[0]["number"]], files=files, groups=groups, metric=study.metric)
    results = alone(work)

    blend = {"number": len(study.trials), "method": BLEND, "settings": {}, "complexity": 9, "status": COMPLETE}
    blend |= {"reason": None, "seconds": 0.0}
    compared = [trial | result for trial, result in zip([*finalists, blend], results, strict=False)]
    compared = [trial | {"score": rules.score(trial, study.metric)} for trial in compared]
    compared = [trial for trial in compared if trial["method"] != BLEND or sum(map(bool, trial["weights"])) > 1]
    by_number = {trial["number"]: trial for trial in compared}
    winner, leader = (
        by_number[(choose(*study.ranked(compared)) or {})["number"]]
        for choose in (rules.simplest_as_good, rules.leader)
    )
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


def _on_all_rows(study: Study, trial: Trial) -> Experiment:
    return on_all_rows(study.experiments[trial["number"]], study.outline.resolved[trial["method"]], trial)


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
    lacking = [name for name in study.methods if name not in firsts] if study.used() >= study.budget else []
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
        "out_of_time": any(trial["status"] == OUT_OF_TIME for trial in study.trials),
        "trials": [published(trial) for trial in trials if trial["status"] != OUT_OF_TIME or trial["seconds"]],
        "notes": study.outline.notes + ([f"--trials left no room for {', '.join(lacking)}"] if lacking else []),
    }
