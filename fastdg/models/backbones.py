"""Featurizers by name: built in, timm's, torchvision's, Hugging Face's, or from the user's own file."""

import inspect
import runpy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastdg._shared._errors import InputError
from fastdg.data.framing import Framing
from fastdg.models.huggingface import Files, build_encoder, describe, image_settings, is_hugging_face
from fastdg.models.processors import About, of_timm
from fastdg.models.small import BUILT_IN, FOR_VECTORS

BUILDER = "build_feat_extract_net"  # DomainLab's name for it


def is_file(name: str) -> bool:
    return name.endswith(".py") and not is_hugging_face(name)


def about(name: str, plain: bool = False) -> About:
    """`plain` is the setting `plain_preprocessing`."""
    if name in BUILT_IN:
        return About(32)
    if is_hugging_face(name):
        return image_settings(name, plain)
    if is_file(name):
        config = getattr(_from_file(name, 2, pretrained=False), "pretrained_cfg", None)  # A timm model has one.
        return of_timm(config) if config else About(224)
    if _library(name) == "timm":
        try:
            config = import_module("timm").get_pretrained_cfg(name) or import_module("timm.models").PretrainedCfg()
        except RuntimeError as error:
            raise InputError(f"unknown backbone {name!r}: {error}") from error
        return of_timm(config.to_dict())
    weights = import_module("torchvision.models").get_model_weights(name.removeprefix("torchvision:"))
    steps = weights.DEFAULT.transforms()
    size, resample = steps.crop_size[0], getattr(steps.interpolation, "value", steps.interpolation)
    framing = Framing(resample, max(1, steps.resize_size[0] / size), keeps_shape=True, rounds_to_even=True)
    return About(size, steps.mean, steps.std, framing)


def has_weights(name: str) -> bool | None:
    """Whether the backbone can be asked for pretrained weights. None for a file that does as it likes."""
    if not is_file(name):
        return name not in BUILT_IN
    return True if "pretrained" in inspect.signature(_builder(name)).parameters else None


def build_backbone(
    name: str, shape: Sequence[int], classes: int, pretrained: bool, files: Files | None = None
) -> nn.Module:
    """The featurizer `name` for inputs of `shape`, which is empty for text. The built-in ones have no pretrained
    weights. `files` describe a Hugging Face model, so that it need not be looked up."""
    if is_hugging_face(name):
        if len(shape) not in (0, 3):
            raise InputError(f"the backbone {name!r} takes images or text, but each input has shape {list(shape)}")
        return build_encoder(name, files or describe(name, text=not shape), text=not shape, pretrained=pretrained)
    if is_file(name):
        return _from_file(name, classes, pretrained)
    library = None if name in BUILT_IN else _library(name)
    if name not in FOR_VECTORS and len(shape) != 3:
        raise InputError(f"the backbone {name!r} takes images, but each input has shape {list(shape)}; use mlp")
    if library is None:
        return BUILT_IN[name](shape)
    build = _from_timm if library == "timm" else _from_torchvision
    with _fetching(name) if pretrained else nullcontext():
        network = build(name, shape, pretrained)
    return network.to(memory_format=torch.channels_last)


def _library(name: str) -> str:
    """timm where both have the name, unless it starts with "torchvision:"."""
    built_in = ", ".join(BUILT_IN)

    def imported(library: str) -> Any:
        """Without timm, a name that it might have must not quietly mean another network."""
        try:
            return import_module(library)
        except ImportError as error:
            need = f"the backbone {name!r} needs {library} (pip install {library})"
            raise ImportError(f"{need}; built in are {built_in}") from error

    if not name.startswith("torchvision:") and imported("timm").is_model(name):
        return "timm"
    models = imported("torchvision").models
    if name.removeprefix("torchvision:") in models.list_models(models):
        return "torchvision"
    raise InputError(f"unknown backbone {name!r}; use {built_in}, a timm or torchvision name, hf:NAME or a .py file")


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client, its HTTP library and timm each raise their own kinds.
        reason = str(error).partition("\n")[0]
        raise OSError(f"cannot get the weights of {name} ({reason}); --no-pretrained starts without them") from error


@contextmanager
def _blamed_on(code: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{code} raised {type(error).__name__}: {error}") from error


def _from_timm(name: str, shape: Sequence[int], pretrained: bool) -> nn.Module:
    timm = import_module("timm")
    config = timm.get_pretrained_cfg(name)
    size: dict[str, Any] = {"img_size": tuple(shape[1:])} if config and config.fixed_input_size else {}
    network: nn.Module = timm.create_model(name, pretrained=pretrained, num_classes=0, in_chans=shape[0], **size)
    return network


def _from_torchvision(name: str, shape: Sequence[int], pretrained: bool) -> nn.Module:
    models, short = import_module("torchvision.models"), name.removeprefix("torchvision:")
    # These are built for one size. Their weights would set it, but a saved model is built again without them.
    sizes: dict[str, Any] = {"vit": {"image_size": shape[1]}, "maxvit": {"input_size": tuple(shape[1:])}}
    if pretrained:
        network: nn.Module = models.get_model(short, weights="DEFAULT")
    else:
        try:
            network = models.get_model(short, weights=None, **sizes.get(short.split("_")[0], {}))
        except (AssertionError, ValueError) as error:
            raise InputError(f"{name} cannot take inputs of shape {list(shape)}: {error}") from error
    if hasattr(network, "aux_logits"):  # Inception's extra heads go, and its input step must not depend on the weights.
        for part in ("aux1", "aux2", "AuxLogits"):
            setattr(network, part, None)
        vars(network).update(aux_logits=False, transform_input=True)
    if linears := [part for part, module in network.named_modules() if isinstance(module, nn.Linear)]:
        network.set_submodule(linears[-1], nn.Identity())
    return network


def _builder(path: str) -> Callable[..., Any]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"the backbone's file {path} does not exist")
    with _blamed_on(path):
        function: Callable[..., Any] | None = runpy.run_path(path).get(BUILDER)
    if not callable(function):
        raise InputError(f"{path} must define {BUILDER}(dim_y, remove_last_layer)")
    return function


def _from_file(path: str, classes: int, pretrained: bool) -> nn.Module:
    """`pretrained` is passed on only if the file's function takes it."""
    function = _builder(path)
    options = {"pretrained": pretrained} if "pretrained" in inspect.signature(function).parameters else {}
    with _fetching(path) if options.get("pretrained") else _blamed_on(f"{BUILDER} in {path}"):
        network = function(classes, True, **options)
    if not isinstance(network, nn.Module):
        raise InputError(f"{BUILDER} in {path} must return an nn.Module, got {type(network).__name__}")
    return network
