"""Choosing the frozen backbone: each candidate is scored and timed on a sample, and only one embeds all the data."""

import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset, unlabelled
from fastdg.data.images import ImageFiles
from fastdg.encoding.kinds import ENCODERS, Encoded
from fastdg.encoding.sentences import NONE
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config
from fastdg.experiment.figures import figure, title_of
from fastdg.experiment.job import encode, runtime_for
from fastdg.experiment.recipes import usual_metric
from fastdg.learners.folds import usual_rule
from fastdg.models.huggingface import is_hugging_face
from fastdg.models.lora import is_transformer
from fastdg.reading.table import Table
from fastdg.reading.task import Task
from fastdg.train.settings import USUAL_BATCH
from fastdg.tuning import rules
from fastdg.tuning.spaces import LINEAR, with_learner
from fastdg.tuning.tasks import Tasks
from fastdg.tuning.trials import TrialWork

MINUTES = 10  # that embedding all the data may take, unless the search was given more
FEWEST, EACH_CLASS, MOST, TIMED = 160, 12, 600, 16  # samples
LORA: Config = {"model": {"freeze_backbone": False, "lora": 8}, "training": {"epochs": 3}}
PASSES_A_STEP, MOST_RUNS = 3, 5  # a step's cost, in forward passes; the folds and the last run, in whole training sets
MOST_CHARACTERS = 2000  # about what an encoder reads of a text
AS_GOOD = 0.03  # of the loss; within it, the cheaper wins

# Its `name` and `settings`; then an `error`, or its `metric`, `score`, `loss` and `seconds` for all the data.
Candidate = dict[str, Any]


def candidates_tried(tasks: Tasks, experiment: Experiment, names: Sequence[str] | None) -> list[Candidate]:
    """Empty where the data needs no frozen backbone. One that the user chose is only timed."""
    raw, model = tasks.raw(experiment), experiment.model
    usual = ENCODERS[raw.kind].searched_backbones
    if names and (model.backbone or experiment.data.text_encoder):
        raise InputError("--backbones names the candidates, so --backbone and --text-encoder cannot be given too")
    if raw.train.collate is not None and not isinstance(raw.train.x, Table):
        return []
    wanted: dict[str, Config] = {}
    if model.freeze_backbone and model.backbone:
        wanted = {model.backbone: {}} if isinstance(raw.train.x, Table | ImageFiles) else {}
    elif usual and not model.backbone and model.pretrained is not False:
        if model.kind != "erm" or model.get("freeze_backbone") is False or model.lora:
            return []
        wanted = {name: {"model": {"backbone": name, "freeze_backbone": True}} for name in names or usual}
    elif isinstance(raw.train.x, Table) and not (model.backbone and is_hugging_face(model.backbone)):
        wanted = _for_text(experiment, raw, names)
    if names and not wanted:
        raise InputError("--backbones is for image files and free text, and this data has neither")
    found = {name: _tried(experiment.updated(**settings), raw) for name, settings in wanted.items()}
    return [one | {"name": one.get("name", name), "settings": wanted[name]} for name, one in found.items() if one]


def _for_text(experiment: Experiment, raw: Task, names: Sequence[str] | None) -> dict[str, Config]:
    if raw.kind == "molecule" or experiment.data.text_encoder == NONE or "freeze_backbone" in experiment.model:
        return {}
    if experiment.model.lora:
        return {}
    if all(column.is_numeric for column in raw.train.x.columns):
        return {}
    plain = with_learner(experiment, LINEAR).updated(data={"text_encoder": NONE})
    try:
        encoder = encode(plain, _sample(raw, MOST), runtime_for(experiment.training)).encoder
    except InputError:  # Of so few rows, no column may serve.
        return {}
    if not any(column.is_free_text() for column in encoder.column_encoders()):
        return {}
    return {name: {"data": {"text_encoder": name}} for name in names} if names else {"": {}}


def _sample(raw: Task, size: int) -> Task:
    """With inputs of its own, so that nothing else is decoded or embedded."""
    some = raw.train.subset(torch.randperm(len(raw.train), generator=generator_for("backbones"))[:size].sort().values)
    some = some.with_inputs(_inputs_at(some.x, some.positions.tolist()))
    some.positions = torch.arange(len(some))
    return replace(raw, train=some, val=None, test=some.subset(torch.arange(0)))


def _inputs_at(x: Any, rows: list[int]) -> Any:
    return x.at(rows) if isinstance(x, Table) else x.some(rows)


def _tried(experiment: Experiment, raw: Task) -> Candidate:
    linear, is_text = with_learner(experiment, LINEAR), isinstance(raw.train.x, Table)
    size = MOST if is_text else min(MOST, max(FEWEST, EACH_CLASS * len(raw.train.classes)))
    try:
        task = encode(linear, _sample(raw, size), runtime_for(experiment.training))
        if not (frozen := _frozen_in(task)):
            return {}
        each = _seconds_each(task)
        seconds = each * _lacking(task, raw)
    except (InputError, OSError, ImportError) as error:
        return {"error": str(error)}
    metric = experiment.training.select or usual_metric(task)
    trial = TrialWork(linear, usual_rule(task), metric).on(task)
    scores = {
        "score": rules.score(trial, metric),
        "loss": rules.loss(trial) if trial["status"] == rules.COMPLETE else None,
    }
    if (raw.kind == "text" or not is_text) and any(map(is_transformer, task.encoder.networks())):
        runs = min(len(raw.train.domains.unique()), MOST_RUNS) + (len(raw.train.domains.unique()) < 2)
        a_step = PASSES_A_STEP * (_padding(task.raw.train.x.columns[0].texts()) if is_text else 1)
        scores["lora_seconds"] = each * len(raw.train) * runs * (1 + a_step * LORA["training"]["epochs"])
    return {"name": frozen, "metric": metric, "samples": len(task.train), "seconds": seconds, **scores}


def _padding(texts: list[str]) -> float:
    """How many times their size they take in training, where each is as long as the longest in its batch."""
    lengths = torch.tensor([min(len(text) + 1.0, MOST_CHARACTERS) for text in texts])
    return float(sum(batch.max() * len(batch) for batch in lengths.split(USUAL_BATCH)) / lengths.sum())


def _frozen_in(task: Encoded) -> str | None:
    parts = [task.encoder, *(getattr(column, "inputs", None) for column in getattr(task.encoder, "columns", ()))]
    return next((part.blueprint.backbone for part in parts if hasattr(part, "blueprint")), None)  # type: ignore[union-attr]


def _lacking(task: Encoded, raw: Task) -> int:
    wanted = torch.cat([part.positions for part in raw.parts().values()]).unique()
    context = replace(task.context, notes=[], opens_images=False)
    return task.encoder.unembedded(unlabelled(raw.train.x).subset(wanted), context)


def _seconds_each(task: Encoded) -> float:
    x, request = task.raw.train.x, replace(task.context.request, cache=False, skip_bad_images=False)
    context = replace(task.context, notes=[], opens_images=False, request=request, later=False)
    count, seconds = min(len(task.train), TIMED * (8 if isinstance(x, Table) else 1)), 0.0
    for size in (2, count):  # The first may have to warm up.
        few, started = unlabelled(_inputs_at(x, task.train.positions[:size].tolist())), time.perf_counter()
        _embed(task, few, context)
        seconds = time.perf_counter() - started
    return seconds / count


def _embed(task: Encoded, samples: DomainDataset, context: Any) -> None:
    if isinstance(samples.x, Table) and hasattr(task.encoder, "columns"):
        for column in (column for column in task.encoder.columns if hasattr(column, "inputs")):
            column.values(samples.x, context)
    else:
        task.encoder.embed(task.encoder.prepare(samples, context), context)


def choice(candidates: Sequence[Candidate], minutes: float | None, is_given: bool) -> tuple[Config, list[str]]:
    """The settings of the best that can be afforded, and what the user should know."""
    notes = [f"{one['name']} is passed over: {one['error']}" for one in candidates if "error" in one]
    if not (usable := [one for one in candidates if "error" not in one]):
        if candidates:
            raise InputError("; ".join(notes))
        return {}, []
    limit = 60 * max(MINUTES, minutes or 0)
    affordable = [one for one in usable if one["seconds"] <= limit]
    if not affordable and not is_given and "model" not in usable[0]["settings"]:
        needs = min(usable, key=lambda one: one["seconds"])
        return {"data": {"text_encoder": NONE}}, [*notes, f"text is read as TF-IDF alone; {_advice(needs)}"]
    chosen, best = _best(affordable or [min(usable, key=lambda one: one["seconds"])]), _best(usable)
    if len(usable) > 1:
        scores = ", ".join(f"{one['name']} {figure(one['score'], one['metric'])}" for one in usable)
        notes.append(f"held-out {title_of(chosen['metric'])} on {chosen['samples']} samples: {scores}")
    if best is not chosen:
        notes.append(f"{_advice(best)}, which did better")
    took = f"will take about {_in_words(chosen['seconds'])}, on top of the budget" if chosen["seconds"] else "is cached"
    return chosen["settings"], [*notes, f"embedding the data with {chosen['name']} {took}"]


def with_lora(candidates: Sequence[Candidate], settings: Config, minutes: float) -> tuple[Config, list[str]]:
    """The settings that fine-tune the chosen backbone, if that takes under half the minutes, and what to say of it."""
    chosen = next((one for one in candidates if one["settings"] == settings and "lora_seconds" in one), None)
    if chosen is None:
        return {}, []
    if (needed := int(chosen["lora_seconds"] // 30) + 1) > minutes:
        return {}, [f"--minutes {needed} would also try fine-tuning {chosen['name']} with LoRA"]
    if not find_spec("peft"):
        return {}, ["there is time to try LoRA, which needs pip install 'fastdg[lora]'"]
    return LORA | {"model": LORA["model"] | {"backbone": chosen["name"]}}, []


def _best(candidates: Sequence[Candidate]) -> Candidate:
    """They are listed from the cheapest. Their times cannot say that, since some may be cached."""
    least = min((one["loss"] for one in candidates if one["loss"] is not None), default=None)
    if least is None:  # The sample was too small to score.
        return candidates[-1]
    return next(one for one in candidates if one["loss"] is not None and one["loss"] <= least * (1 + AS_GOOD))


def _advice(candidate: Candidate) -> str:
    return f"--minutes {int(candidate['seconds'] // 60) + 1} would buy {candidate['name']}"


def _in_words(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} minutes"
