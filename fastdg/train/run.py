"""A whole run: its stages in turn, the choice of the epoch, checkpoints and results."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastdg import _backends
from fastdg._random import generator_for
from fastdg.data import DomainDataset
from fastdg.data.holdout import hold_out
from fastdg.models import Classifier
from fastdg.models.blueprint import Blueprint
from fastdg.models.storage import encode_model
from fastdg.train import checkpoint
from fastdg.train.classes import output_classes, with_classes
from fastdg.train.evaluation import Observed, observe
from fastdg.train.inference import first_output
from fastdg.train.loop import Loop
from fastdg.train.measures import measures
from fastdg.train.methods import METHODS
from fastdg.train.ranks import SharedClock
from fastdg.train.rundir import MODEL, RunDirectory
from fastdg.train.runtime import Runtime
from fastdg.train.settings import Settings
from fastdg.train.stage import ClassifierStage, Method
from fastdg.train.trials import try_kernels

Record = dict[str, Any]


class Run:
    """Making one raises for any mistake in the arguments, and trains and writes nothing."""

    def __init__(
        self,
        model: Classifier,
        data: DomainDataset,
        method: Method,
        val: float | DomainDataset | None,
        settings: Settings,
        runtime: Runtime,
    ) -> None:
        if isinstance(method, type) or not isinstance(method, Method):
            raise TypeError(f"method must be a method object such as fastdg.MatchDG(), got {method!r}")
        if not any(p.requires_grad for p in model.parameters()):
            raise ValueError("the model has no parameters to train")
        self.model, self.settings, self.runtime, self.ranks = model.to(runtime.device), settings, runtime, runtime.ranks
        self.history: list[Record] = []
        self.best: Record | None = None
        self.path: Path | None = None
        self.directory: RunDirectory | None = None  # on the first rank
        self.observed: dict[str, Observed] = {}

        _backends.used.clear()
        with runtime.seeded(settings.seed, "set-up"):
            classes = output_classes(model, data, runtime)
            self.data, self.val = _split_validation(with_classes(data, classes), val, settings.seed)
            model.classes = classes
            self.config = {
                "method": next((name for name, kind in METHODS.items() if type(method) is kind), type(method).__name__),
                **(asdict(method) if is_dataclass(method) else {}),
                **settings.config(),
                "val": "given" if isinstance(val, DomainDataset) else val,
                "train_domains": data.present_domains(),
                "device": str(runtime.device),
                "precision": str(runtime.precision).removeprefix("torch."),
                "ranks": self.ranks.world,
            }
            if self.ranks.world > 1:
                first, *others = self.ranks.gather(self._identity())
                for rank, other in enumerate(others, 1):
                    checkpoint.require_same(other, first, f"rank {rank}")
                self.ranks.copy_first(model)
            self.stages = deque(method.stages(model, self.data, settings.epochs))
        self.state = self.stages[-1].state
        self.ops = ("mix_gather", *getattr(method, "ops", ()))
        self.kernel_checks: dict[str, str] = {}
        self.loop: Loop | None = None
        self.position, self.saved_at = 0, time.monotonic()
        self.clock = SharedClock(self.ranks)
        self.best_weights = _snapshot(model)

    def _identity(self) -> dict[str, Any]:
        return checkpoint.identity(self.config, self.model, {"training": self.data, "validation": self.val})

    def open(self, path: Path, resume: bool) -> None:
        """Claim the folder and, with `resume`, go to where its checkpoint is. `close` gives the folder up."""

        def claim() -> dict[str, Any] | None:
            self.directory = RunDirectory(path, resume)
            if saved := self.directory.read_checkpoint() if resume else None:
                checkpoint.require_same(saved["identity"], self.identity)
            return saved

        self.path, self.identity = path, self._identity()
        if (saved := self.ranks.on_first(claim)) is None:
            return
        for _ in range(saved["stage"]):
            self.stages.popleft()
        self.position, self.loop = saved["stage"], self._next_loop()
        self.loop.load_state_dict(saved["loop"])
        self.model.load_state_dict(saved["model"])
        self.history, self.best, self.best_weights = saved["history"], saved["best"], saved["best_weights"]
        _backends.used.update(saved["backends"])
        self.write(lambda directory: directory.write_history(self.history))

    def close(self) -> None:
        self.runtime.loader.close()
        if self.directory is not None:
            self.directory.close()

    def write(self, action: Callable[[RunDirectory], object]) -> None:
        def act() -> None:
            assert self.directory is not None
            action(self.directory)

        if self.path is not None:
            self.ranks.on_first(act)

    def train(self, verbose: bool = False) -> None:
        """Train every stage. However that ends, the model has the best weights so far."""
        try:
            self._prepare_device()
            while self.loop or self.stages:
                if self.loop is None:
                    self.loop = self._next_loop()
                    self.loop.begin()
                while self.loop.epoch < self.loop.stage.epochs:
                    self._epoch(self.loop, verbose and not self.ranks.rank)
                self.position, self.loop = self.position + 1, None  # A finished stage's modules are freed.
        finally:
            self.loop = None
            self.model.load_state_dict(self.best_weights)

    def _prepare_device(self) -> None:
        runtime = self.runtime
        if runtime.device.type != "cuda":
            return
        if runtime.loader.dtype != torch.float64:  # which no kernel serves
            features = first_output(self.model.featurizer, self.data, runtime, runtime.precision)
            self.kernel_checks = try_kernels(self.ops, runtime.device, features.dtype, features.numel(), self.ranks)
        for part in (self.data, self.val):
            if part is not None:
                runtime.loader.keep_on_device(part)

    def _next_loop(self) -> Loop:
        return Loop(self.stages.popleft(), self.settings, self.runtime, self.path)

    def _epoch(self, loop: Loop, verbose: bool) -> None:
        figures = loop.next_epoch(lambda: self._save_if_due(loop))
        record: Record = {"stage": loop.stage.name, "epoch": loop.epoch, **figures}
        if isinstance(loop.stage, ClassifierStage) and self._is_best(loop.model(), record):
            self.best, self.best_weights = record, _snapshot(loop.model())
        self.history.append(record)
        self._save(loop)
        self.write(lambda directory: directory.write_history(self.history))
        if verbose:
            shown = (f"{key} {value:.4f}" for key, value in record.items() if isinstance(value, float))
            tqdm.write(f"{loop.stage.name} {loop.epoch}/{loop.stage.epochs}  {'  '.join(shown)}")

    def _is_best(self, model: Classifier, record: Record) -> bool:
        """Add the validation scores to `record`. A tie goes to the later epoch, which has more of any penalty."""
        if self.val is None:
            return True
        scores = self._observe(model, self.val, detail=False).scores()
        record |= {f"val_{key}": scores[key] for key in ("accuracy", self.settings.select)}
        key = f"val_{self.settings.select}"
        return self.best is None or bool(record[key] >= self.best[key])

    def _observe(self, model: Classifier, data: DomainDataset, detail: bool) -> Observed:
        with self.runtime.seeded(self.settings.seed, "evaluation"):
            return observe(model, data, self.runtime.for_evaluation(), detail)

    def _save_if_due(self, loop: Loop) -> None:
        if self.path is not None and self.clock.has_passed(self.saved_at + 60 * self.settings.checkpoint_minutes):
            self._save(loop)

    def _save(self, loop: Loop) -> None:
        if self.path is None:
            return
        contents = {
            "identity": self.identity,
            "stage": self.position,
            "loop": loop.state_dict(),
            "model": self.model.state_dict(),
            "history": self.history,
            "best": self.best,
            "best_weights": self.best_weights,
            "backends": dict(_backends.used),
        }
        self.write(lambda directory: directory.write_checkpoint(contents))
        self.saved_at = time.monotonic()

    def train_and_score(
        self, blueprint: Blueprint, test: DomainDataset | None = None, verbose: bool = False
    ) -> dict[str, Any]:
        """Train, write the model and return the results. `test` is first read once the model is on disk."""
        try:
            self.train(verbose)
        except BaseException:
            if self.best is not None and self.directory is not None:  # A run that is stopped keeps what it had.
                with suppress(OSError):  # The first error is the one to report.
                    self.directory.write(MODEL, encode_model(self.model, blueprint))
            raise
        self.write(lambda directory: directory.write(MODEL, encode_model(self.model, blueprint)))
        assert self.best is not None
        parts = {"train": self.data, "val": self.val, "test": test}
        self.observed = {name: self._observe(self.model, part, detail=True) for name, part in parts.items() if part}
        splits = {name: self.observed[name].scores() if part else None for name, part in parts.items()}
        return {
            "config": self.config,
            "classes": self.model.classes,
            "backends": dict(_backends.used),
            "kernel_checks": self.kernel_checks,
            "best_epoch": self.best["epoch"],
            **{f"{name}_accuracy": scores and scores["accuracy"] for name, scores in splits.items()},
            "worst_group_accuracy": splits["test"] and splits["test"]["worst_group_accuracy"],
            **{key: self.best[key] for key in ("match_overlap", "match_recall") if key in self.best},
            "splits": splits,
            "measures": self.ranks.on_first(lambda: {name: measures(seen) for name, seen in self.observed.items()}),
        }


def _split_validation(
    data: DomainDataset, val: float | DomainDataset | None, seed: int
) -> tuple[DomainDataset, DomainDataset | None]:
    if isinstance(val, DomainDataset):
        if not len(val):
            raise ValueError("val has no samples")
        return data, with_classes(val, data.classes)
    if val is not None and not (isinstance(val, int | float) and 0 <= val < 1):
        raise ValueError(f"val must be a share in [0, 1) or a DomainDataset, got {val!r}")
    return hold_out(data, val, generator_for(seed, "hold-out")) if val else (data, None)


def _snapshot(model: Classifier) -> dict[str, Any]:
    weights = model.state_dict()  # filled in place, to keep the module versions that it carries
    weights.update({key: value.to("cpu", copy=True) for key, value in weights.items() if isinstance(value, Tensor)})
    return weights
