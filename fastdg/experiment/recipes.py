"""The defaults that depend on the data and the backbone. Each function fills in only what an experiment leaves out."""

import math
import re
from pathlib import Path
from typing import Any, TypeVar

import torch

from fastdg._shared._digest import cached
from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset, NameOrIndex
from fastdg.data.loading import Loader
from fastdg.encoding.kinds import ENCODERS, Encoded
from fastdg.encoding.statistics import MAX_SAMPLES
from fastdg.encoding.text import FOR_ENGLISH, encoder_for
from fastdg.experiment import match_cost
from fastdg.experiment.members import USUAL_MEMBERS
from fastdg.experiment.method_choice import DEFAULT_METHOD, setting_key
from fastdg.experiment.schema import Training
from fastdg.experiment.section import Section, options_of
from fastdg.experiment.setup import Setup
from fastdg.learners import LEARNERS
from fastdg.methods import MatchDG, MixupMethod
from fastdg.methods.matchdg.rows import WIDEST_ROW
from fastdg.models.backbones import has_weights
from fastdg.models.hduva import HDUVASettings
from fastdg.models.huggingface import is_hugging_face
from fastdg.models.linear import gain_of_curves
from fastdg.models.small import BUILT_IN, DIRECTLY_FITTED, WIDE
from fastdg.objectives import has_rare_classes
from fastdg.reading.task import Task
from fastdg.train.head import FOLDS
from fastdg.train.held_out import held_out_masks
from fastdg.train.settings import USUAL_BATCH

FINE_TUNING_RATE, LORA_RATE, NEW_HEAD_RATE = 1e-4, 3e-4, 3e-3
TRANSFORMER_RATE, TRANSFORMERS = 1e-5, re.compile("vit|deit|beit|swin|eva")  # as timm and torchvision name them
CLEAR_GAIN = 0.05  # of curved features over a linear fit, in held-out domains
LARGE = 50_000  # samples, of which a small network needs fewer epochs
MOST_FOR_A_DIRECT_FIT = 1000  # classes; the sample that it takes would have too few of each

S = TypeVar("S", bound=Setup)


def before_encoding(experiment: S, task: Task) -> S:
    """Images and text get their backbone first, since it decides their size or their tokens."""
    encoder = ENCODERS[task.kind]
    if task.kind in ("text", "table"):
        experiment = _for_text(experiment, task)
    if encoder.searched_backbones and not experiment.model.backbone:
        experiment = experiment.updated(model={"backbone": encoder.searched_backbones[0]})
    if not experiment.data.image_size and (usual := encoder.usual_data(experiment.model.backbone)):
        experiment = experiment.updated(data=usual)
    own = LEARNERS[experiment.model.learner].model_for(experiment.model)
    if experiment.model.learner == "linear" and len(task.train.classes) > MOST_FOR_A_DIRECT_FIT:
        own |= {"learner": "network"}  # Steps must then fit it.
        experiment = experiment if experiment.method.name else experiment.updated(method="erm")
    return experiment.updated(model=own) if own else experiment


def _for_text(experiment: S, task: Task) -> S:
    """Text alone goes to a backbone of its own, if one is asked for. Beside other columns, that is a frozen encoder."""
    model, train = experiment.model, getattr(task, "raw", task).train
    if task.kind == "table" and model.backbone and is_hugging_face(model.backbone):
        if model.get("freeze_backbone") is False or model.lora:
            raise InputError(
                "only text alone can be fine-tuned; give its column as --text-column and --feature-columns"
            )
        experiment = experiment.updated(data={"text_encoder": model.backbone})
        return experiment.updated(model={"backbone": None, "freeze_backbone": False, "pretrained": None})
    if task.kind == "table" or model.backbone:
        return experiment
    if not {"freeze_backbone", "adapter", "pretrained", "lora"} & model.keys() and experiment.data.tailor_defaults:
        return experiment.updated(model={"backbone": "adapter" if model.learner == "network" else "linear"})
    backbone = encoder_for(train.x.columns[0].at(train.positions.numpy()[:: 1 + len(train) // 500]).texts())
    backbone = backbone if experiment.data.tailor_defaults else FOR_ENGLISH
    return experiment.updated(model={"freeze_backbone": not model.lora} | dict(model) | {"backbone": backbone})


def resolve(experiment: S, task: Encoded) -> S:
    """With every setting given. None stays where it means a rule, such as the method's own batch size."""
    model = _model(experiment.model, task)
    takes_methods = LEARNERS[experiment.model.learner].takes_methods
    if not takes_methods and (experiment.method.name not in (None, "erm") or experiment.model.kind != "erm"):
        raise InputError(f"--learner {experiment.model.learner} takes no method or HDUVA; --backbone linear does")
    if not experiment.method.name and not experiment.method.settings and task.unlabelled and takes_methods:
        experiment = experiment.updated(method="coral")
    if not experiment.method.name and not experiment.method.settings and (nothing_to_match(task) or not takes_methods):
        experiment = experiment.updated(method="erm")
    name, options = experiment.method.name or DEFAULT_METHOD, options_of(experiment.method.kind)
    usual = dict(task.defaults.get(name, {}))
    if _trained_network(model) == "linear" and "contrastive_epochs" in options:  # It has no features to learn.
        usual["contrastive_epochs"] = 0
    if not task.encoder.shape and issubclass(experiment.method.kind, MixupMethod):  # Tokens and graphs cannot be mixed.
        usual["layer"] = "featurizer"
    training = _training(experiment.training, model, task)
    is_by_size = (
        training["batch_size"] and "batch_size" not in experiment.training and "batch_size" not in task.defaults
    )
    if (
        issubclass(experiment.method.kind, MatchDG) and is_by_size
    ):  # Its batch is of rows, with a sample of each domain.
        rows = training["batch_size"] // min(len(task.train.domains.unique()), WIDEST_ROW)
        training["batch_size"] = rows if rows > 16 else None
        if rows > 16:  # The contrastive loss takes time as the square of its rows.
            usual = {"contrastive_batch_size": min(max(64, rows), 128)} | usual
        if len(task.train) > LARGE:
            usual = {"contrastive_epochs": 2} | usual
    if experiment.method.kind is MatchDG and _balances(experiment, task, model, training["batch_size"] or 16):
        usual = {"matching": "balanced"} | usual
    method = experiment.method.settings.complete() | usual | dict(experiment.method.settings)
    return experiment.updated(
        data=_data(experiment.data, task),
        model=model,
        method={"name": name, **{setting_key(key): method[key] for key in options}},
        training=training,
    )


def _balances(experiment: Setup, task: Encoded, model: dict[str, Any], rows_a_step: int) -> bool:
    """Balanced matching is mostly the better, and takes several searches' time."""
    settings = experiment.method.settings
    if settings.approximate or settings.candidates or not experiment.data.tailor_defaults:
        return False
    if len(task.train) <= LARGE:
        return True
    shape, device = list(task.encoder.shape), task.context.runtime.device
    return match_cost.is_cheap(task.train, _trained_network(model), shape, rows_a_step, device)


def nothing_to_match(task: Encoded) -> bool:
    return len(task.train.domains.unique()) < 2 or task.train.strata is None


def _data(data: Section, task: Encoded) -> dict[str, Any]:
    values = data.complete()
    for key, part in (("train_domains", task.train), ("test_domains", task.test)):
        if any(isinstance(name, NameOrIndex) for name in values[key] or ()):  # A file cannot tell an index from a name.
            values[key] = part.present_domains()
    return values


def _model(model: Section, task: Encoded) -> dict[str, Any]:
    values = model.complete()
    for key in ("backbone", "topic_backbone", "domain_backbone") if model.kind == "hduva" else ("backbone",):
        if not values[key]:
            small = task.encoder.usual_backbone()
            if small == "tabular" and model.kind == "erm" and _curves_help(task):
                small = "table"
            values[key] = task.defaults.get("backbone", "mlp" if model.kind == "hduva" and small != "cnn" else small)
    if model.learner == "blend" and not values["members"]:
        values["members"] = USUAL_MEMBERS
    if values["pretrained"] is None and has_weights(values["backbone"]):
        values["pretrained"] = True
    return values


def _training(training: Section, model: dict[str, Any], task: Encoded) -> dict[str, Any]:
    usual = {name: value for name, value in task.defaults.items() if name in options_of(Training)}
    pretrained = False if model["backbone"] in BUILT_IN or model["freeze_backbone"] else model["pretrained"]
    fits_head = (
        pretrained
        and model["kind"] == "erm"
        and not task.train.goal.has_positions
        and len(task.train.classes) <= MOST_FOR_A_DIRECT_FIT
        and "head_lr" not in training
        and training.get("fit_head", True)
    )
    # Of a file that does not say, the lower rate is the safe one: it only slows new weights, and the higher ruins old.
    if pretrained is not False and "lr" not in training:
        usual["lr"] = _fine_tuning_rate(model, task)
        usual |= {"fit_head": True} if fits_head else {"head_lr": NEW_HEAD_RATE}
    elif fits_head and task.context.request.tailor_defaults:
        usual["fit_head"] = True
    if model["kind"] != "hduva":
        usual = _for_vectors(_trained_network(model), task) | usual
    if "lr" in training and "fit_head" in usual:  # The user's rate is for the head too, as it is in `fit`.
        usual.pop("head_lr", None)
    if LEARNERS[model["learner"]].module:
        usual = {"epochs": 1}
    values = training.complete() | {"freeze_batch_norm": bool(pretrained)} | usual | dict(training)
    if values["steps"] and "epochs" not in training:
        in_a_step = (values["batch_size"] or USUAL_BATCH) * task.context.runtime.ranks.world
        in_an_epoch = len(task.train) * (1 if task.val else 1 - values["val_share"])
        values["epochs"] = max(1, round(values["steps"] / math.ceil(in_an_epoch / in_a_step)))
    return values | {"select": values["select"] or usual_metric(task)}


def _fine_tuning_rate(model: dict[str, Any], task: Encoded) -> float:
    """At a convolutional network's rate, a few steps ruin a vision transformer's features."""
    if model["lora"]:
        return LORA_RATE
    is_transformer = is_hugging_face(model["backbone"]) or TRANSFORMERS.search(Path(model["backbone"]).name)
    is_gentle = is_transformer and len(task.encoder.shape) == 3 and task.context.request.tailor_defaults
    return TRANSFORMER_RATE if is_gentle else FINE_TUNING_RATE


def usual_metric(task: Encoded) -> str:
    """One that always guessing the commonest class cannot win."""
    train = task.train
    if train.goal.has_classes and has_rare_classes(train.labels) and task.context.request.tailor_defaults:
        return "balanced_accuracy"
    return train.goal.metrics[0]


def _trained_network(model: dict[str, Any]) -> str:
    return str(model["adapter"] if model["freeze_backbone"] else model["backbone"])


def _for_vectors(backbone: str, task: Encoded) -> dict[str, Any]:
    """Both start as the best linear model that can be found directly. A linear one then hardly moves."""
    if len(task.train.classes) > MOST_FOR_A_DIRECT_FIT:
        return {"average_weights": True} if backbone in DIRECTLY_FITTED else {}
    if backbone == "linear":
        return {"fit_head": True, "epochs": 1, "lr": 1e-6}
    start: dict[str, Any] = {"fit_head": True, "average_weights": True}
    if backbone == "table":
        epochs = 5 if len(task.train) > LARGE else 10
        return start | {"lr": 3e-3, "batch_size": _batch_size(task, steps=50), "epochs": epochs}
    if backbone not in ("adapter", "tabular"):
        return {}
    if (backbone == "tabular" or math.prod(task.encoder.shape) < WIDE) and _gain(
        task.train, by_pieces=False
    ) > CLEAR_GAIN:
        return start | {"lr": 3e-3}
    # The direct fit is hard to better, and steps on the head would only undo its shrinkage.
    recipe = start | {"lr": 3e-4, "head_lr": 1e-6, "epochs": 5}
    if (size := _batch_size(task, steps=100)) > 64 and task.context.request.tailor_defaults:
        recipe |= {"batch_size": size, "lr": round(3e-4 * (size / 64) ** 0.5, 5)}
    return recipe


def _batch_size(task: Encoded, steps: int) -> int:
    """For about so many steps in an epoch."""
    return int(min(1024, max(64, 2 ** round(math.log2(len(task.train) / steps)))))


def _curves_help(task: Encoded) -> bool:
    if not task.context.request.tailor_defaults or len(task.train.classes) > MOST_FOR_A_DIRECT_FIT:
        return False
    return _gain(task.train, by_pieces=True) > 0 or _gain(task.train, by_pieces=False) > 0


def _gain(data: DomainDataset, by_pieces: bool) -> float:
    sample = data.subset(torch.randperm(len(data), generator=generator_for("curved"))[:MAX_SAMPLES])
    x = torch.cat(list(Loader().in_order(sample, MAX_SAMPLES))).flatten(1).float()
    targets = data.goal.ideal_answers(sample.labels, len(data.classes))
    if not data.goal.has_classes:
        targets = (targets - targets.nanmean(0)).nan_to_num()
        targets = targets / targets.std(0, correction=0).clamp(min=1e-12)
    folds = held_out_masks(sample, FOLDS)
    return cached(
        lambda: gain_of_curves(x, targets, folds, by_pieces), "curved", by_pieces, x, targets, *sum(folds, ())
    )


def hduva_settings(model: Section) -> dict[str, Any] | None:
    return {name: model[name] for name in options_of(HDUVASettings)} if model.kind == "hduva" else None


def model_notes(model: Section) -> list[str]:
    """What the user should know about a resolved experiment's model."""
    notes = []
    if model.kind != "hduva":
        changed = [name for name, option in options_of(HDUVASettings).items() if model[name] != option.default]
        notes += [f"--{name.replace('_', '-')} has no effect without --model hduva" for name in changed]
    if not model.freeze_backbone and model.adapter != "adapter":
        notes.append("--adapter has no effect without --freeze-backbone")
    if not model.pretrained and not model.freeze_backbone and has_weights(model.backbone) is None:
        if model.pretrained is None:
            notes.append(
                f"{model.backbone} does not say whether its weights are pretrained; "
                "--pretrained or --no-pretrained picks the rate and the batch norm that suit them"
            )
        else:
            notes.append(f"--no-pretrained sets only the recipe: {model.backbone} has no argument `pretrained`")
    return notes
