"""`model.safetensors`: the weights, with the blueprint and the encoder as metadata. Python files are kept beside it."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from fastdg import migrations
from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg.encoding.array import ArrayEncoder
from fastdg.encoding.encoder import Encoder, state_of
from fastdg.encoding.kinds import restored
from fastdg.models.backbones import is_file
from fastdg.models.blueprint import Blueprint
from fastdg.models.classifier import Classifier
from fastdg.models.small import BUILT_IN
from fastdg.outputs import require_version

FORMAT_VERSION = 3
ENCODERS_OWN = "encoder."  # starts the names of its tensors
TYPES: dict[str, Any] = {"classes": list, "input_shape": list, "backbone": str | None, "preprocessing": dict | None}
MOST_INPUTS = 1 << 24


def python_files(blueprint: Blueprint, encoder: Encoder) -> dict[str, bytes]:
    """What must lie beside the model's file, by name."""
    files: dict[str, bytes] = {}
    _with_files(_described(blueprint, encoder), lambda copy, path: files.setdefault(copy, Path(path).read_bytes()))
    return files


def model_bytes(model: Classifier, blueprint: Blueprint, encoder: Encoder | None) -> bytes:
    """The file's contents. Its tensors are `model.state_dict()` and any of the encoder's, and its metadata is JSON."""
    weights = model.state_dict() | nn.ModuleList(encoder.networks() if encoder else []).state_dict(prefix=ENCODERS_OWN)
    # safetensors refuses tied and channels-last tensors, so each gets plain storage of its own.
    weights = {k: v.to("cpu", memory_format=torch.contiguous_format, copy=True) for k, v in weights.items()}
    described = _with_files(_described(blueprint, encoder), lambda copy, path: copy)
    metadata = {key: json.dumps(value) for key, value in described.items()}
    return save(weights, metadata | {"checksum": json.dumps(_checksum(metadata, weights))})


def read_model(path: Path, trust_code: bool, model: Classifier | None = None) -> tuple[Encoder, Classifier, Blueprint]:
    """The weights go into `model`, or into one that is built from the blueprint. It is left in eval mode."""

    def beside(copy: str, _: str) -> str:
        if not trust_code:
            raise InputError(
                f"loading {path} would execute {path.with_name(copy)}; if you trust that file, give --trust-code "
                "(trust_code=True)"
            )
        return str(path.with_name(copy))

    described, weights = _checked_contents(path)
    own = {key.removeprefix(ENCODERS_OWN): weights.pop(key) for key in list(weights) if _is_encoders(key, described)}
    try:
        described = _with_files(described, beside)
        state = described.pop("preprocessing") or state_of(ArrayEncoder(shape=described["input_shape"]))
        normalisation = {key: state.pop(key) for key in ("mean", "std", "hellinger") if key in state}
        encoder, blueprint = restored(state), Blueprint(**described, normalisation=normalisation)
        with torch.random.fork_rng(devices=[]):
            networks = nn.ModuleList(encoder.networks())
            model = _built(blueprint, path) if model is None else model
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: its preprocessing or its blueprint is not whole ({error})") from error
    try:
        networks.load_state_dict(own)
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the weights in {path} do not fit the model: {' '.join(str(error).split())[:300]}") from error
    model.classes = list(blueprint.classes)
    return encoder, model.eval(), blueprint


def _described(blueprint: Blueprint, encoder: Encoder | None) -> dict[str, Any]:
    described = {"format_version": FORMAT_VERSION, **asdict(blueprint)}
    normalisation = described.pop("normalisation")
    return described | {"preprocessing": encoder and state_of(encoder) | normalisation}


def _is_encoders(key: str, described: dict[str, Any]) -> bool:
    """A model of `fit` has no encoder, and may have a part of that name."""
    return key.startswith(ENCODERS_OWN) and described["preprocessing"] is not None


def _with_files(described: dict[str, Any], replace: Callable[[str, str], object]) -> dict[str, Any]:
    """Each backbone that is a Python file replaced by `replace(the name of its copy, its path)`."""
    result = dict(described)
    for key, value in described.items():
        if isinstance(value, dict):
            result[key] = _with_files(value, replace)
        elif key in ("backbone", "topic_backbone", "domain_backbone") and isinstance(value, str) and is_file(value):
            result[key] = replace(f"model.{key}.py", value)
    return result


def _checksum(metadata: dict[str, str], weights: dict[str, Tensor]) -> str:
    return digest(metadata, *(part for name in sorted(weights) for part in (name, weights[name])))


def _checked_contents(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            weights = {name: file.get_tensor(name) for name in names}
        checksum = json.loads(metadata.pop("checksum", "null"))
        described = {key: json.loads(value) for key, value in metadata.items()}
    except (SafetensorError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    require_version(path, described.get("format_version"), FORMAT_VERSION)
    if (checksum or described["format_version"] > 1) and checksum != _checksum(metadata, weights):
        raise InputError(f"{path} is damaged: its contents do not match its checksum")
    for key, types in TYPES.items():
        if not isinstance(described.get(key, ...), types):
            raise InputError(f"{path} is damaged: its {key} is {described.get(key, 'missing')!r:.60}")
    shape = described["input_shape"]
    if not all(type(side) is int and side >= 0 for side in shape) or (
        described["backbone"] and math.prod(shape) > MOST_INPUTS
    ):
        raise InputError(f"{path} has the input_shape {shape!r:.60}; the limit is {MOST_INPUTS:,} numbers")
    described, weights = migrations.model(described, weights)
    del described["format_version"]
    return described, weights


def _built(blueprint: Blueprint, path: Path) -> Classifier:
    """Some built-in layers grow with the input, so a false shape could take all the memory before it showed."""
    if blueprint.backbone in BUILT_IN and math.prod(blueprint.input_shape) > 1 << 17:
        with torch.device("meta"):
            needed = sum(weight.numel() for weight in blueprint.build(pretrained=False).parameters())
        if needed > path.stat().st_size:
            raise InputError(f"{path} is damaged: it has too few weights for the input_shape {blueprint.input_shape}")
    return blueprint.build(pretrained=False)
