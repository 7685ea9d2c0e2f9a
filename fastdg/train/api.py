"""`fit` and `evaluate`."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fastdg.data import DomainDataset
from fastdg.data.loading import input_shape
from fastdg.models import Classifier
from fastdg.models.blueprint import Blueprint
from fastdg.train.checks import check_model_and_data
from fastdg.train.evaluation import observe
from fastdg.train.measures import measures as measure
from fastdg.train.ranks import Ranks
from fastdg.train.run import Record, Run
from fastdg.train.runtime import Runtime
from fastdg.train.settings import CHECKPOINT_MINUTES, EPOCHS, VAL_SHARE, MakeOptimizer, Selection, Settings, adamw
from fastdg.train.stage import Method


def fit(
    model: Classifier,
    data: DomainDataset,
    method: Method,
    epochs: int = EPOCHS,
    *,
    val: float | DomainDataset | None = VAL_SHARE,
    select: Selection = "accuracy",
    batch_size: int | None = None,
    optimizer: MakeOptimizer | None = None,
    max_grad_norm: float | None = None,
    freeze_batch_norm: bool = False,
    average_weights: bool = False,
    device: str | torch.device | None = None,
    precision: str = "auto",
    workers: int | None = None,
    memory_gib: float | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    checkpoint_minutes: float = CHECKPOINT_MINUTES,
) -> list[Record]:
    """Train `model` in place, leave it with the best epoch's weights, and return a record for each epoch.

    Under torchrun, or once a process group is started, every rank calls it with the same arguments and they share
    the work.

    Args:
        model: it is moved to `device` and stays there.
        data: the training domains.
        method: such as `ERM()` or `MatchDG()`.
        epochs: of the classifier. MatchDG's phase 1 has its own count.
        val: a share of `data` to hold out (by object where objects are known), or a data set. It picks the epoch.
            With 0 or None the last epoch is kept.
        select: the validation score that picks the epoch: "accuracy" or "worst_group_accuracy".
        batch_size: for each rank. Matched rows in MatchDG (by default 64 in phase 1 and 16 in phase 2), samples
            elsewhere (64).
        optimizer: a function of the parameters, called once for each stage. By default AdamW at 1e-3.
        max_grad_norm: scale down any step's gradient whose norm, over all parameters, is larger.
        freeze_batch_norm: keep batch norm layers on their running statistics, as suits pretrained ones.
        average_weights: validate and keep the mean of the weights over the last three quarters of the steps.
        device: by default a GPU if there is one.
        precision: "float32", or mixed "bfloat16" or "float16". "auto" is bfloat16 on GPUs that have it, else float32.
        workers: processes that read a lazy Dataset. By default up to 8 with a GPU, and none without.
        memory_gib: what a match update's embeddings may take, and its search as much again.
        seed: fixes the validation split, the batches, augmentation and dropout. The global random state is left alone.
        out: a folder for the model, checkpoints, metrics and results. One that holds a run is refused.
        resume: continue the run in `out`, or start it if there is none.
        checkpoint_minutes: the time between checkpoints within an epoch. There is one after every epoch.

    Raises:
        FloatingPointError: the loss became NaN or infinite for good. The model has its best weights up to then.
    """
    check_model_and_data(model, data)
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the run")
    settings = Settings(
        epochs=epochs, batch_size=batch_size, optimizer=optimizer or adamw, seed=seed, select=select,
        freeze_batch_norm=freeze_batch_norm, average_weights=average_weights, memory_gib=memory_gib,
        max_grad_norm=max_grad_norm, checkpoint_minutes=checkpoint_minutes,
    )  # fmt: skip
    runtime = Runtime.choose(model, device, precision, workers)
    with closing(Run(model, data, method, val, settings, runtime)) as run:
        if out is None:
            run.train()
        else:
            run.open(Path(out), resume)
            results = run.train_and_score(Blueprint(run.data.classes, input_shape(data)))
            run.write(lambda directory: directory.write_results(results))
    runtime.ranks.finished()
    return run.history


def evaluate(
    model: Classifier,
    data: DomainDataset,
    *,
    measures: bool = False,
    group: "dist.ProcessGroup | None" = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Score `model` on `data`, on the model's device, in eval mode and without autocast.

    Returns `{"accuracy", "worst_group_accuracy", "domains": {name: {"samples", "accuracy"}}}`, where a group is one
    class in one domain. `measures` adds those of invariance (`ip_adp`, `ip_kl`) and, where objects are known, of the
    features' matches (`match_overlap`, `top_10_overlap`, `mean_rank`). With `group`, its ranks share the samples, and
    each gets the whole result.
    """
    check_model_and_data(model, data)
    seen = observe(model, data, replace(Runtime.of(model, workers), ranks=Ranks.of(group)), measures)
    return seen.scores() | (measure(seen) if measures else {})
