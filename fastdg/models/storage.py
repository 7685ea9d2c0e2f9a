"""`model.safetensors`: the weights, with the blueprint as metadata. A backbone's Python file is kept beside it."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from fastdg.models.backbones import is_file
from fastdg.models.blueprint import Blueprint
from fastdg.models.classifier import Classifier
from fastdg.models.small import BUILT_IN

FORMAT_VERSION = 1
ONLY_IF_SET = ("hugging_face", "adapter")
LATER_KEYS = ("objective", "hduva", *ONLY_IF_SET)
KINDS: dict[str, Any] = {"classes": list, "input_shape": list, "backbone": str | None, "objective": str}
KINDS |= dict.fromkeys(("preprocessing", "hduva", *ONLY_IF_SET), dict | None)
MOST_INPUTS = 1 << 24


def _copy_name(role: str) -> str:
    return f"model.{role}.py"


def backbone_files(blueprint: Blueprint) -> dict[str, bytes]:
    """What must lie beside the model's file, by name."""
    files = {}

    def read(role: str, name: str) -> str:
        if is_file(name):
            files[_copy_name(role)] = Path(name).read_bytes()
        return name

    blueprint.with_backbones(read)
    return files


def encode_model(model: Classifier, blueprint: Blueprint, frozen: Mapping[str, Tensor] | None = None) -> bytes:
    """The file's contents. Its tensors are `model.state_dict()`, and each blueprint field is a JSON metadata entry.

    With `frozen`, the weights of a frozen backbone, `model` is the part above it, and the file holds both.
    """
    weights = model.state_dict()
    if frozen is not None:
        weights = {re.sub(r"^featurizer\.", "featurizer.top.", key): value for key, value in weights.items()}
        weights |= {f"featurizer.frozen.{key}": value for key, value in frozen.items()}
    # safetensors refuses tied and channels-last tensors, so each gets plain storage of its own.
    weights = {k: v.to("cpu", memory_format=torch.contiguous_format, copy=True) for k, v in weights.items()}
    blueprint = blueprint.with_backbones(lambda role, name: _copy_name(role) if is_file(name) else name)
    entries = {"format_version": FORMAT_VERSION, **asdict(blueprint)}
    entries = {key: value for key, value in entries.items() if value or key not in ONLY_IF_SET}
    return save(weights, {key: json.dumps(value) for key, value in entries.items()})


def read_blueprint(path: Path) -> Blueprint:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
        raise ValueError(f"{path} has format version {version}; this release of fastdg reads {FORMAT_VERSION}")
    values: dict[str, Any] = {}
    for key, kinds in KINDS.items():
        if key not in metadata and key in LATER_KEYS:
            continue
        try:
            values[key] = json.loads(metadata[key])
        except (KeyError, ValueError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: its {key} is missing or is not JSON") from error
        if not isinstance(values[key], kinds):
            raise ValueError(f"{path} is damaged: its {key} is {values[key]!r:.60}")
    shape, steps = values["input_shape"], values["preprocessing"] or {}
    if not all(type(side) is int and side >= 0 for side in shape) or (
        values["backbone"] and math.prod(shape) > MOST_INPUTS
    ):
        raise ValueError(f"{path} has the input_shape {shape!r:.60}; the limit is {MOST_INPUTS:,} numbers")
    for key in ("mean", "std") if values["backbone"] and shape else ():
        if not isinstance(steps.get(key), list):
            raise ValueError(f"{path} is damaged: its preprocessing has no {key}")
    return Blueprint(**values)


def _require_weights_for(blueprint: Blueprint, path: Path) -> None:
    """Some built-in layers grow with the input, so a false shape could take all the memory before it showed."""
    if blueprint.backbone in BUILT_IN and math.prod(blueprint.input_shape) > 1 << 17:
        with torch.device("meta"):
            needed = sum(weight.numel() for weight in blueprint.build(pretrained=False).parameters())
        if needed > path.stat().st_size:
            raise ValueError(f"{path} is damaged: it has too few weights for the input_shape {blueprint.input_shape}")


def _beside(path: Path, blueprint: Blueprint) -> Blueprint:
    return blueprint.with_backbones(lambda role, name: str(path.with_name(_copy_name(role))) if is_file(name) else name)


def executed_files(path: Path) -> list[str]:
    """The Python files that building the model in `path` runs."""
    blueprint = _beside(path, read_blueprint(path))
    others = [name for role, name in (blueprint.hduva or {}).items() if role.endswith("_backbone")]
    return [name for name in (blueprint.backbone, *others) if name and is_file(name)]


def read_model(path: Path, model: Classifier | None = None) -> tuple[Classifier, Blueprint]:
    """Load the weights into `model`, or into one built from the file's blueprint, and put it in eval mode."""
    blueprint = read_blueprint(path)
    if model is None:
        try:
            with torch.random.fork_rng(devices=[]):
                _require_weights_for(blueprint, path)
                model = _beside(path, blueprint).build(pretrained=False)
        except KeyError as error:
            raise ValueError(f"{path} is damaged: its description lacks {error}") from error
    try:
        model.load_state_dict(load_file(path))
    except RuntimeError as error:
        raise ValueError(f"the weights in {path} do not fit the model: {' '.join(str(error).split())[:300]}") from error
    model.classes = list(blueprint.classes)
    return model.eval(), blueprint
