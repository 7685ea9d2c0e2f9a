"""Fast domain generalization for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastdg import reference
from fastdg.augmenting import Augment
from fastdg.losses import coral, grad_reverse, infonce, irm_penalty, match_distance, match_infonce, vrex_penalty
from fastdg.matching import MatchedRows, match_balanced, match_nearest, match_objects, match_random
from fastdg.mixing import lisa_partners, mix_gather
from fastdg.nn import LISA, CORALLoss, InfoNCELoss, MatchInfoNCELoss, Mixup

if TYPE_CHECKING:
    from fastdg.data import DomainDataset, read_data
    from fastdg.models import HDUVA, Classifier
    from fastdg.train import CORAL, DANN, ERM, IBIRM, IRM, LISAMethod, MatchDG, MixupMethod, VREx, evaluate, fit, load

__all__ = [
    "CORAL",
    "DANN",
    "ERM",
    "HDUVA",
    "IBIRM",
    "IRM",
    "LISA",
    "Augment",
    "CORALLoss",
    "Classifier",
    "DomainDataset",
    "InfoNCELoss",
    "LISAMethod",
    "MatchDG",
    "MatchInfoNCELoss",
    "MatchedRows",
    "Mixup",
    "MixupMethod",
    "VREx",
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
    "mix_gather",
    "read_data",
    "reference",
    "vrex_penalty",
]


def __getattr__(name: str) -> Any:
    # The trainer loads on first use, so that a program that wants a loss imports nothing but torch.
    if name not in __all__:
        raise AttributeError(f"module 'fastdg' has no attribute {name!r}")
    package = {"DomainDataset": "data", "read_data": "data", "Classifier": "models", "HDUVA": "models"}.get(
        name, "train"
    )
    return getattr(import_module(f"fastdg.{package}"), name)


def __dir__() -> list[str]:
    return __all__
