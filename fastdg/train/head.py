"""Starting the head from a direct fit to the features, in place of random weights."""

from time import perf_counter

import torch
from torch import nn

from fastdg._shared._digest import cached
from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data import DomainDataset
from fastdg.data.runtime import Runtime
from fastdg.models import Classifier
from fastdg.models.linear import Head, fit_head
from fastdg.objectives import OBJECTIVES
from fastdg.train.evaluation import first_output
from fastdg.train.inference import infer

MOST_SAMPLES, MOST_VALUES = 20_000, 1 << 27


def check_head(model: Classifier, data: DomainDataset) -> None:
    if not isinstance(model.head, nn.Linear) or model.head.bias is None or data.objective == "tokens":
        raise InputError("fit_head needs a head that is one nn.Linear with a bias, and one output for each sample")


def start_head(model: Classifier, data: DomainDataset, runtime: Runtime) -> float:
    """Returns the seconds that it saved, if an earlier run had made the same fit."""
    most = min(
        MOST_SAMPLES, MOST_VALUES // max(first_output(model.featurizer, data, runtime).numel(), 5 * len(data.classes))
    )
    sample = data.subset(torch.randperm(len(data), generator=generator_for("head"))[:most])
    features = runtime.ranks.joined(torch.cat(list(infer(model.featurizer, sample, runtime)))).cpu().float()
    if not features.isfinite().all():
        raise FloatingPointError("the features hold NaN or infinity before any training; look for NaN in the inputs")
    objective, width = OBJECTIVES[data.objective], features.shape[1]
    taken = getattr(getattr(model.featurizer, "backbone", None), "linear_width", width)
    columns = features[:, :taken].contiguous(), objective.targets(sample.labels), sample.inner_folds()

    def fitted() -> tuple[Head, float]:
        with torch.enable_grad():
            return fit_head(*columns, len(data.classes), objective), perf_counter() - started

    depends_on = "head", data.objective, len(data.classes), torch.initial_seed(), *columns
    started = perf_counter()
    (weight, bias), seconds = runtime.ranks.on_first(lambda: cached(fitted, *depends_on))
    model.head.load_state_dict({"weight": nn.functional.pad(weight, (0, width - taken)), "bias": bias})
    return max(0, seconds - (perf_counter() - started))
