"""`search`."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastdg import migrations
from fastdg._shared._errors import InputError
from fastdg._shared._settings import check_number
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config, layered
from fastdg.learners import LEARNERS
from fastdg.learners.folds import FORWARD, HELD_OUT, IN_DOMAIN, ORACLE
from fastdg.outputs import ANSWERS, BEST, EVIDENCE, HELD_OUT_ANSWERS
from fastdg.tuning.backbones import candidates_tried, choice, with_lora
from fastdg.tuning.budget import Budget
from fastdg.tuning.candidates import BLEND, FAMILIES, WITH_LORA, all_variants, families_in, usual_learners
from fastdg.tuning.outlines import Outline
from fastdg.tuning.pages import publish
from fastdg.tuning.scheduler import Scheduler
from fastdg.tuning.spaces import LINEAR, Methods, variants_of
from fastdg.tuning.study import Study, Tell, tell_losses
from fastdg.tuning.trials import is_small
from fastdg.tuning.verdict import final_run, summary_of, verdict_of

# MatchDG takes as long as four of the others, so it is not among the two that speak for the rest.
USUAL_METHODS = ["erm", "coral", "groupdro", "matchdg", "mixup", "vrex", "dann"]
TRIALS, MINUTES = 24, 3.0  # where no budget is given, whichever ends first
PATIENCE = 4  # tuned trials without a gain, for each `MINUTES`
MOST_JOBS = 8  # where `jobs` is left to the machine


def search(
    experiment: Experiment,
    out: str | os.PathLike[str],
    *,
    methods: Methods | None = None,
    learners: Sequence[str] | None = None,
    backbones: Sequence[str] | None = None,
    trials: int | None = None,
    minutes: float | None = None,
    selection: str | None = None,
    jobs: int | None = 1,
    slurm: Mapping[str, Any] | None = None,
    tell: Tell = tell_losses,
    started: float | None = None,
) -> dict[str, Any]:
    """Find the model that does best in held-out training domains, train it in `out/best`, and return `search.json`.

    A setting that `experiment` gives is fixed, and the others that declare a range are searched. The same call
    continues a search that was stopped, or gives it a larger budget.

    Args:
        methods: names, `"FILE.py:CLASS"`, mappings or methods, as `Experiment` takes them; or whole experiments by
            name. By default the experiment's own method, if it names one, and otherwise the usual ones.
        learners: some of "linear", "forest", "network" and "blend". By default all, unless you chose methods or a
            network to train.
        backbones: the frozen ones to choose among, from the cheapest, for image files or free text.
        trials, minutes: the budget. With neither it is 24 trials or 3 minutes, whichever ends first. The minutes are
            for the whole call, apart from embedding the data.
        selection: "held-out-domain", the default where two domains train; "forward"; or "in-domain".
        jobs: how many trials run at once, each in a process. None suits the machine.
        slurm: submitit's settings, such as `{"partition": "gpu", "gpus_per_node": 1}`, to run trials as Slurm jobs.
        tell: gets `("note", text)`, and `("trial", record)` as each ends.
            By default, what is left out is a warning.
        started: the `time.time()` from which the minutes count, if that is before this call.
    """
    started, folder = started or time.time(), Path(out).expanduser()
    _check(trials, minutes, selection, learners)
    patience = math.inf if trials else PATIENCE * max(1, (minutes or 0) / MINUTES)
    if trials is None and minutes is None:
        trials, minutes = TRIALS, MINUTES
    if learners is None and (methods is None or "learner" in experiment.model):
        learners = usual_learners(experiment)
    if methods is None:
        name = experiment.method.name
        methods = [name] if name else usual_methods(bool(experiment.data.unlabelled))
    asked = variants_of(experiment, methods)
    if "learner" in experiment.model:
        asked = {name: _without_learner(one) for name, one in asked.items()}
    experiment = _without_learner(experiment)
    jobs = jobs if jobs is not None or slurm is not None else _jobs_for(experiment)

    with closing(Scheduler(folder, "search", jobs, slurm)) as scheduler:
        before_embedding, notes, lora = time.time(), list[str](), Config()
        if old := migrations.kept_from(scheduler.agreed):
            learners = None
        stored = layered(old or {}, migrations.reading_of(scheduler.agreed))
        asked, experiment = {name: one.over(stored) for name, one in asked.items()}, experiment.over(stored)
        if sorted(begun := scheduler.agreed.get("methods", ())) == sorted(asked):  # It goes on in its own order.
            asked = {name: asked[name] for name in begun}
        scheduler.agree("methods", list(asked))
        scheduler.agree("learners", learners and sorted(learners))
        given = all_variants(experiment, asked, None)[0]
        scheduler.agree("variants", {name: one.without_incidentals() for name, one in given.items() if name != LINEAR})
        if not old:
            usual, notes = _backbone(scheduler, experiment, backbones, minutes)
            asked = {name: one if one.model.backbone else one.over(usual) for name, one in asked.items()}
            if "network" in (learners or ()) and "freeze_backbone" not in experiment.model:
                lora, advice = with_lora(scheduler.agreed["backbones"], usual, minutes or 0)
                notes += advice
            experiment = experiment.over(usual)
        for note in notes:
            tell("note", note)

        variants, erm = all_variants(experiment, asked, learners)
        if lora:
            variants[WITH_LORA] = Experiment(experiment.data, method="erm", training=experiment.training).over(lora)
        outline = scheduler.survey(variants, with_test=False)
        embedding = time.time() - before_embedding if scheduler.agreed.get("backbones") else 0.0
        names = [name for name in variants if name in (*asked, *FAMILIES)]
        if names and not any(name in outline.resolved for name in names):
            raise InputError(outline.refused[names[0]])
        rule, metric = outline.rule(selection), outline.metric()
        scheduler.agree("selection", rule)
        for note in outline.notes:
            tell("note", note)

        spent = time.time() - started - embedding
        output = scheduler.claim()
        budget = Budget(minutes, outline, scheduler.began - spent)
        linear_may_win = LINEAR in learners if learners else erm in asked and _linear_may_win(experiment, outline, erm)
        families = families_in(outline, names, erm, next(iter(asked))) if learners else []
        study = Study(
            variants=variants,
            methods=[*families, *(name for name in names if name in asked and name not in families)],
            outline=outline,
            rule=rule,
            seed=experiment.training.seed,
            most_trials=trials or math.inf,
            tell=tell,
            baselines=[name for name in (LINEAR, erm) if name in variants],
            also_may_win=[LINEAR] if linear_may_win else [],
            families=families,
            patience=patience if learners else math.inf,
            budget=budget,
            by_loss=outline.has_answers and not experiment.training.select,
            most_rows=budget.most_rows() if outline.has_answers and is_small(variants[LINEAR].model) else None,
            answers=folder / ANSWERS if outline.has_answers else None,
        )
        scheduler.carry_out([study.plan()])
        verdict = verdict_of(study, BLEND in (learners or ()), scheduler.executor)
        summary = summary_of(study, verdict, erm)
        run = scheduler.executor.alone(final_run(study, verdict, folder))
        if "parquet" in run:
            with output.together():
                output.write(HELD_OUT_ANSWERS, run["parquet"])
                output.write_json(EVIDENCE, run["evidence"])
        summary |= {
            "data": experiment.data.source,
            "budget": {"trials": trials, "minutes": minutes},
            "backbones": scheduler.agreed.get("backbones", []),
            "notes": notes + summary["notes"],
            "best": _of_best(run, metric, verdict.winner["score"]),
            "jobs": scheduler.executor.jobs,
            "seconds": time.time() - started,
        }
        return publish(output, summary)


def usual_methods(has_unlabelled: bool) -> list[str]:
    return ["erm", "mcc", "coral", "dann", "mmd", "cdann"] if has_unlabelled else USUAL_METHODS


def _check(trials: int | None, minutes: float | None, selection: str | None, learners: Sequence[str] | None) -> None:
    if trials is not None:
        check_number("--trials", trials, whole=True, at_least=1)
    if minutes is not None:
        check_number("--minutes", minutes, above=0)
    if selection == ORACLE:
        raise InputError("oracle selection looks at the test domains, so only compare has it")
    if selection not in (None, HELD_OUT, FORWARD, IN_DOMAIN):
        raise InputError(f"--selection must be {HELD_OUT}, {FORWARD} or {IN_DOMAIN}, got {selection!r}")
    if learners is not None and (not learners or not set(learners) <= LEARNERS.keys()):
        raise InputError(f"--learners takes some of {', '.join(LEARNERS)}, got {learners!r}")
    if set(learners or ()) == {BLEND}:
        raise InputError("a blend is of the other learners; name at least one of them too")


def _without_learner(experiment: Experiment) -> Experiment:
    model = {key: value for key, value in experiment.model.items() if key != "learner"}
    return Experiment(experiment.data, model, experiment.method, experiment.training)


def _backbone(
    scheduler: Scheduler, experiment: Experiment, names: Sequence[str] | None, minutes: float | None
) -> tuple[Config, list[str]]:
    """The candidates are tried once, so a search that goes on chooses as it did, unless its budget has grown."""
    scheduler.agree("asked backbones", names and list(names))
    is_new = "backbones" not in scheduler.agreed
    if is_new:
        work = partial(candidates_tried, experiment=experiment, names=names)
        scheduler.agreed["backbones"] = scheduler.executor.alone(work)
    is_given = bool(names or experiment.model.backbone or experiment.data.text_encoder)
    settings, notes = choice(scheduler.agreed["backbones"], minutes, is_given)
    return settings, notes if is_new else [note for note in notes if not note.startswith("embedding")]


def _jobs_for(experiment: Experiment) -> int:
    if torch.cuda.is_available() and experiment.training.device != "cpu":
        return torch.cuda.device_count() if experiment.training.device in (None, "cuda") else 1
    return min(torch.get_num_threads(), MOST_JOBS) if is_small(experiment.model) else 1


def _linear_may_win(experiment: Experiment, outline: Outline, erm: str) -> bool:
    """The linear model is ERM too, but it must not take the place of a network that the user chose."""
    if not {erm, LINEAR} <= outline.resolved.keys() or experiment.model.kind != "erm":
        return False
    frozen = outline.resolved[erm].model.freeze_backbone
    was_chosen = ("adapter" if frozen else "backbone") in experiment.model
    return not was_chosen and frozen == outline.resolved[LINEAR].model.freeze_backbone


def _of_best(run: dict[str, Any], metric: str, held_out_score: float) -> dict[str, Any]:
    results = run.get("results", {})
    scores = {name: results.get("splits", {}).get(name) for name in ("val", "test")}
    return {
        "folder": BEST,
        "error": run.get("reason"),
        **{f"{name}_score": split and split[metric] for name, split in scores.items()},
        **({"val_score": held_out_score} if results and not scores["val"] else {}),
        "test": scores["test"],
        "constant_guess": results.get("constant_guess", {}).get("test", {}).get(metric),
        "warnings": results.get("warnings", []),
    }
