"""Fast domain generalization for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastdg import reference
    from fastdg._shared._pieces import micro_batched
    from fastdg._shared._settings import setting
    from fastdg.adapting import adapt
    from fastdg.augmenting import Augment
    from fastdg.data import DomainDataset
    from fastdg.estimators import DomainClassifier, DomainRegressor
    from fastdg.experiment import Experiment, read_data
    from fastdg.losses.coral import coral
    from fastdg.losses.grad_reverse import grad_reverse
    from fastdg.losses.infonce import infonce
    from fastdg.losses.match_distance import match_distance
    from fastdg.losses.match_infonce import match_infonce
    from fastdg.losses.mmd import mmd
    from fastdg.losses.risks import irm_penalty, vrex_penalty
    from fastdg.losses.supcon import supcon
    from fastdg.matching import (
        MatchedRows,
        match_balanced,
        match_nearest,
        match_objects,
        match_random,
        neighbours,
        take_rows,
    )
    from fastdg.methods import CORAL, DANN, ERM, IBIRM, IRM, LISAMethod, MatchDG, MixupMethod, VREx, method
    from fastdg.mixing import lisa_partners, mix_gather
    from fastdg.models import HDUVA, Classifier, Outputs
    from fastdg.nn import LISA, CORALLoss, InfoNCELoss, MatchInfoNCELoss, Mixup, MMDLoss, SupConLoss
    from fastdg.predicting import Predictor, load
    from fastdg.train import Batch, Draw, Method, Stage, Step, evaluate, fit
    from fastdg.tuning import compare, search

__all__ = [
    "CORAL",
    "DANN",
    "ERM",
    "HDUVA",
    "IBIRM",
    "IRM",
    "LISA",
    "Augment",
    "Batch",
    "CORALLoss",
    "Classifier",
    "DomainClassifier",
    "DomainDataset",
    "DomainRegressor",
    "Draw",
    "Experiment",
    "InfoNCELoss",
    "LISAMethod",
    "MMDLoss",
    "MatchDG",
    "MatchInfoNCELoss",
    "MatchedRows",
    "Method",
    "Mixup",
    "MixupMethod",
    "Outputs",
    "Predictor",
    "Stage",
    "Step",
    "SupConLoss",
    "VREx",
    "adapt",
    "compare",
    "coral",
    "evaluate",
    "fit",
    "grad_reverse",
    "infonce",
    "irm_penalty",
    "lisa_partners",
    "load",
    "match_balanced",
    "match_distance",
    "match_infonce",
    "match_nearest",
    "match_objects",
    "match_random",
    "method",
    "micro_batched",
    "mix_gather",
    "mmd",
    "neighbours",
    "read_data",
    "reference",
    "search",
    "setting",
    "supcon",
    "take_rows",
    "vrex_penalty",
]

# All load on first use, so that a program that wants a loss imports nothing but torch, and `--help` not even that.
_MODULES = ("reference", "nn", "losses", "matching", "mixing", "augmenting")
_LAZY = {
    "_shared._pieces": ("micro_batched",),
    "_shared._settings": ("setting",),
    "augmenting": ("Augment",),
    "losses.coral": ("coral",),
    "losses.grad_reverse": ("grad_reverse",),
    "losses.infonce": ("infonce",),
    "losses.match_distance": ("match_distance",),
    "losses.match_infonce": ("match_infonce",),
    "losses.mmd": ("mmd",),
    "losses.risks": ("irm_penalty", "vrex_penalty"),
    "losses.supcon": ("supcon",),
    "matching": (
        "MatchedRows",
        "match_balanced",
        "match_nearest",
        "match_objects",
        "match_random",
        "neighbours",
        "take_rows",
    ),
    "mixing": ("lisa_partners", "mix_gather"),
    "nn": ("LISA", "CORALLoss", "InfoNCELoss", "MatchInfoNCELoss", "Mixup", "MMDLoss", "SupConLoss"),
    "adapting": ("adapt",),
    "estimators": ("DomainClassifier", "DomainRegressor"),
    "tuning": ("compare", "search"),
    "experiment": ("Experiment", "read_data"),
    "data": ("DomainDataset",),
    "predicting": ("Predictor", "load"),
    "models": ("HDUVA", "Classifier", "Outputs"),
    "train": ("Batch", "Draw", "Method", "Stage", "Step", "evaluate", "fit"),
    "methods": ("CORAL", "DANN", "ERM", "IBIRM", "IRM", "LISAMethod", "MatchDG", "MixupMethod", "VREx", "method"),
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"fastdg.{name}")
    for package, names in _LAZY.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"fastdg.{package}"), name))
    raise AttributeError(f"module 'fastdg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
