"""`fit` and `evaluate`."""

import inspect
import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fastdg._shared._errors import InputError
from fastdg.data import DomainDataset
from fastdg.data.dataset import unlabelled as as_unlabelled
from fastdg.data.loading import input_shape
from fastdg.data.ranks import Ranks
from fastdg.data.runtime import Runtime
from fastdg.models import Classifier
from fastdg.models.blueprint import Blueprint
from fastdg.train.checkpoint import SharedFolder
from fastdg.train.evaluation import observe
from fastdg.train.method import Method
from fastdg.train.run import Run
from fastdg.train.settings import EPOCHS, VAL_SHARE, Settings
from fastdg.train.storage import model_bytes
from fastdg.train.timing import advice
from fastdg.train.trainer import Callback, Record, Trainer


def fit(
    model: Classifier,
    data: DomainDataset,
    method: Method,
    epochs: int = EPOCHS,
    *,
    val: float | DomainDataset | None = VAL_SHARE,
    unlabelled: Any = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    workers: int | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callbacks: Iterable[Callback] = (),
    **settings: Any,
) -> list[Record]:
    """Train `model` in place, leave it with the best epoch's weights, and return a record for each epoch.

    Under torchrun, or once a process group is started, every rank calls it with the same arguments and they share
    the work. The global random state is left alone. If the loss becomes NaN or infinite for good, it raises
    FloatingPointError, and the model has its best weights up to then. With `out`, SIGTERM writes a checkpoint at the
    next step and raises SystemExit.

    Args:
        model: it is moved to `device` and stays there.
        data: the training domains.
        method: a `fastdg.Method`, such as one from `fastdg.method(name)`.
        val: a share of `data` to hold out (by object where objects are known), or a data set. It picks the epoch.
            With 0 or None the last epoch is kept.
        unlabelled: inputs of the new domain, as `data` has its own, to which some methods align. Of a data set, only
            the inputs are read.
        device: by default a GPU if there is one.
        precision: "float32", or mixed "bfloat16" or "float16". "auto" is bfloat16 for a featurizer of a million
            weights or more, on a device that has it, unless the inputs are vectors. A resumed run keeps its own.
        workers: processes that read a lazy Dataset. By default up to 8 with a GPU, and none without.
        out: a folder for the model, checkpoints, metrics and results. One that holds a run is refused.
        resume: continue the run in `out`, or start it if there is none.
        callbacks: functions that get each record as it is made, on the first rank.
    """
    _refuse_sharded(model)
    _check_model_and_data(model, data)
    if resume and out is None:
        raise InputError("resume needs out, the folder of the run")
    chosen = Settings(epochs=epochs, **settings)
    runtime = Runtime.choose(model, device, precision, workers)
    new = None if unlabelled is None else _inputs_alone(unlabelled, data)
    with closing(runtime.loader):
        run = Run(model, data, method, val, chosen, runtime, unlabelled=new)
        trainer = Trainer(run, method, callbacks)
        if new is not None and not method.aligns:
            warnings.warn(f"{method.flag} cannot use unlabelled data, and trains without it", UserWarning, stacklevel=2)
        for message in trainer.method.context.warnings:
            warnings.warn(message, UserWarning, stacklevel=2)
        if out is None:
            trainer.train()
        else:
            _train_in(Path(out), resume, run, trainer)
    for message in advice(run.timing.so_far()):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    runtime.ranks.finished()
    return trainer.history


def _train_in(path: Path, resume: bool, run: Run, trainer: Trainer) -> None:
    blueprint = Blueprint(run.data.classes, input_shape(run.data), objective=run.data.objective)
    with closing(SharedFolder(path, "fit", resume, run.ranks)) as shared:
        trainer.keep_in(shared, resume)
        with shared.saving_model(lambda: model_bytes(run.model, blueprint, None), lambda: trainer.best):
            trainer.train()
        observed = run.observed_splits(lambda part: run.observe(run.model, part, detail=True))
        results = run.results(observed, trainer.results())
        shared.write(lambda folder: folder.write_results(results))


def _refuse_sharded(model: object) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Slow to import, and loaded by whoever uses it.
    kinds = (fsdp.FullyShardedDataParallel, fsdp.FSDPModule) if fsdp else ()
    if isinstance(model, torch.nn.Module) and any(isinstance(part, kinds) for part in model.modules()):
        raise InputError("fit keeps a whole model on each rank, so it takes none under FSDP; pass it unwrapped")


def _inputs_alone(inputs: Any, like: DomainDataset) -> DomainDataset:
    if isinstance(inputs, DomainDataset):
        new = as_unlabelled(inputs.x, like.collate).subset(inputs.positions)
    else:
        blank = [0] * _length(inputs)
        new = DomainDataset(inputs, blank, blank, collate=like.collate)
    if like.collate is None and input_shape(new) != input_shape(like):
        raise InputError(f"unlabelled has inputs of shape {input_shape(new)}, and the data of {input_shape(like)}")
    return new


def _length(inputs: Any) -> int:
    first = next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs
    if not (length := first.shape[0] if hasattr(first, "shape") else len(first)):
        raise InputError("unlabelled has no samples")
    return int(length)


def _spell_out_settings(function: Any) -> None:
    """Show each of `Settings` in the function's signature and docstring, as the argument that it is."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    more = [one for one in fields(Settings) if one.name not in signature.parameters]
    keywords = [inspect.Parameter(one.name, inspect.Parameter.KEYWORD_ONLY, default=one.default) for one in more]
    function.__signature__ = signature.replace(parameters=[*named, *keywords])
    lines = [f"    {one.name}: {one.metadata['help']}." for one in fields(Settings)]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", *lines])


_spell_out_settings(fit)


def evaluate(
    model: Classifier,
    data: DomainDataset,
    *,
    measures: bool = False,
    group: "dist.ProcessGroup | None" = None,
    workers: int | None = None,
    micro_batch: int | None = None,
) -> dict[str, Any]:
    """Score `model` on `data`, on the model's device, in eval mode and without autocast.

    Returns each of the objective's metrics, its `worst_domain_<metric>`, and `"domains": {name: {"samples", metric}}`.
    A metric that the data cannot support is None. Classification also has `worst_group_accuracy`, where a group is
    one class in one domain, and `measures` adds those of invariance (`ip_adp`, `ip_kl`) and, where objects are known,
    of how the features rank them. With `group`, its ranks share the samples, and each gets the whole result.
    `micro_batch` bounds the inputs in the network at once.
    """
    _check_model_and_data(model, data)
    Settings(micro_batch=micro_batch)  # which checks it
    runtime = replace(Runtime.of(model, workers), ranks=Ranks.of(group), micro_batch=micro_batch)
    seen = observe(model, data, runtime, measures)
    return seen.scores() | (seen.measures() if measures else {})


def _check_model_and_data(model: object, data: object) -> None:
    if not isinstance(model, Classifier):
        raise TypeError(f"model must be a fastdg.Classifier(featurizer, head), got {type(model).__name__}")
    if not isinstance(data, DomainDataset):
        raise TypeError(f"data must be a fastdg.DomainDataset, got {type(data).__name__}")
    if not len(data):
        raise InputError("data has no samples")
