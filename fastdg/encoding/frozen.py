"""A frozen backbone, whose features stand for the inputs."""

import copy
import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg._shared._threads import held
from fastdg.data.dataset import DomainDataset
from fastdg.data.runtime import is_large
from fastdg.encoding.encoder import Context, Encoder, with_given
from fastdg.encoding.fast_copy import FastCopy, routes_on
from fastdg.encoding.feature_store import FeatureStore, found_in
from fastdg.encoding.features import backbone_digest, features_of, keys_of, plain_files
from fastdg.models.backbones import about
from fastdg.models.blueprint import Blueprint
from fastdg.models.classifier import Classifier
from fastdg.models.processors import About
from fastdg.models.small import BUILT_IN
from fastdg.reading.new_inputs import NewInputs

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# By network, and then by device and exactness. They are kept out of the encoder, which must pickle.
FAST_COPIES: WeakKeyDictionary[nn.Module, dict[tuple[torch.device, bool], FastCopy]] = WeakKeyDictionary()


@dataclass(kw_only=True)
class FrozenEncoder(Encoder):
    kind = "frozen"

    inputs: Encoder
    blueprint: Blueprint
    shape: list[int]
    may_round: bool = True  # to bfloat16

    @cached_property
    def network(self) -> nn.Module:
        """Of an encoder that was stored, until its weights are loaded, it has random ones."""
        return self.blueprint.build_frozen(pretrained=False)[0]

    @cached_property
    def digest(self) -> str:
        with held(self.network):
            return backbone_digest(self.network, self.blueprint, self.inputs)

    @classmethod
    def above(cls, inputs: Encoder, train: DomainDataset, model: Any, context: Context) -> "FrozenEncoder":
        """`model` has an experiment's settings. The features must not depend on which domains train."""
        if model.backbone is None:
            raise InputError("say which backbone to freeze, with --backbone")
        plain, notes = context.request.plain_preprocessing, context.notes
        inputs = inputs if plain else inputs.unaugmented()
        usual = _usual_normalisation(inputs, about(model.backbone, plain)) if inputs.shape else {}
        normalisation = with_given(usual, inputs, model.mean, model.std)
        blueprint = Blueprint.of(train.classes, inputs.shape, model.backbone, normalisation, plain)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # Random weights are the same for every seed, and share a cache.
            network, width = blueprint.build_frozen(pretrained=model.pretrained is not False)
        if (model.pretrained is False or model.backbone in BUILT_IN) and list(network.parameters()):
            notes.append(f"{model.backbone} is frozen without pretrained weights, so its features are random ones")
        encoder = cls(inputs=inputs, blueprint=blueprint, shape=[width], may_round=context.request.round_features)
        encoder.network = network
        return encoder

    def read(self, inputs: Any, context: Context) -> NewInputs:
        return self.inputs.read(inputs, context)

    def prepare(self, samples: DomainDataset, context: Context) -> DomainDataset:
        """A GPU does not wait for all the files to be decoded first: embedding them names a damaged one."""
        runtime = context.runtime
        checks_first = runtime.device.type != "cuda" or runtime.ranks.world > 1 or context.request.skip_bad_images
        if checks_first or not plain_files(samples.x, samples.positions):
            return self.inputs.prepare(samples, context)
        prepared = self.inputs.prepare(samples, replace(context, opens_images=False))
        prepared.x.cache = None
        return prepared

    @property
    def exact(self) -> bool:
        """Whether bfloat16 is ruled out, for this process or for this model."""
        if (asked := os.environ.get("FASTDG_FEATURES") or "auto") not in ("auto", "float32"):
            raise InputError(f"FASTDG_FEATURES must be auto or float32, got {asked!r}")
        return asked == "float32" or not self.may_round

    def store(self, context: Context) -> FeatureStore:
        """Features that must be float32's are kept apart from those that may be rounded."""
        cache = context.request.the_cache
        return FeatureStore(cache, digest(self.digest, self.exact or context.exact) if cache else "", context.notes)

    def lacking(self, prepared: DomainDataset, context: Context) -> int:
        """How many distinct samples `embed` would have to compute, since the cache does not hold them."""
        keys = set(keys_of(prepared, context.runtime))
        return len(keys) - len(found_in(self.store(context).entries(), keys))

    def unembedded(self, samples: DomainDataset, context: Context) -> int:
        return self.lacking(self.prepare(samples, context), context)

    def embed(self, prepared: DomainDataset, context: Context) -> DomainDataset:
        device, network = context.runtime.device, self.network
        large = len(self.inputs.shape) != 1 and is_large(network)
        exact = self.exact or context.exact
        unused = FastCopy(device, routes_on(device, exact) if large else [])
        fast = FAST_COPIES.setdefault(network, {}).setdefault((device, exact), unused)
        try:
            rows = features_of(prepared, network, fast, self.store(context), context, large)
        finally:
            if device.type != "cpu" and not context.later:  # Training needs the device's memory.
                FAST_COPIES.pop(network, None)
                network.cpu()
        if len(bad := np.flatnonzero(~np.isfinite(rows).all(1))):
            sample = int(prepared.positions[bad[0]])
            raise InputError(f"{self.blueprint.backbone} gives NaN or infinity for sample {sample}")
        features = np.zeros((len(prepared.x), rows.shape[1]), np.float32)  # Rows that no part has stay untouched.
        features[prepared.positions.numpy()] = rows
        return prepared.with_inputs(features)

    def of_inputs(self) -> Encoder:
        return self.inputs

    def first_network(self, blueprint: Blueprint) -> Blueprint:
        return self.blueprint

    def before(self, model: Classifier) -> Classifier:
        whole = copy.deepcopy(model)
        whole.featurizer = nn.Sequential(OrderedDict(frozen=self.network, top=whole.featurizer)).eval()
        return whole

    def networks(self) -> list[nn.Module]:
        return [self.network]

    def normalisation(self, backbone: str, train: DomainDataset, roots: bool, plain: bool) -> dict[str, Any]:
        """One scale for all the features, whatever is above them."""
        return super().normalisation("adapter", train, backbone == "adapter", plain)


def _usual_normalisation(inputs: Encoder, own: About) -> dict[str, Any]:
    """The backbone's own or else ImageNet's, for pixels of a known range. Other inputs stay as they are."""
    channels, scale = inputs.shape[0], inputs.pixel_max
    if not scale:
        return {"mean": [0.0] * channels, "std": [1.0] * channels}

    def scaled(values: Sequence[float]) -> list[float]:
        return [scale * value for value in (values if len(values) == channels else [fmean(values)] * channels)]

    mean, std = (own.mean, own.std) if own.mean and own.std else IMAGENET
    return {"mean": scaled(mean), "std": scaled(std)}
