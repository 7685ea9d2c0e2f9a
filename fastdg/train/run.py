"""A whole run: its stages in turn, the choice of the epoch, checkpoints and results."""

import copy
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastdg import identity, migrations
from fastdg._shared import _backends
from fastdg._shared._digest import plain
from fastdg._shared._errors import InputError
from fastdg._shared._settings import defaults_of
from fastdg._shared._trials import try_kernels
from fastdg.data.dataset import DomainDataset, with_classes
from fastdg.data.loading import is_rendered, require_divisible
from fastdg.data.runtime import PRECISIONS, Runtime
from fastdg.encoding.encoder import Encoder
from fastdg.models import Classifier
from fastdg.models.averaging import SWAD, TailAverage
from fastdg.models.blueprint import Blueprint
from fastdg.models.speed import plain_convolutions, set_layout, takes_channels_last
from fastdg.outputs import MODEL, RESULTS
from fastdg.train.checkpoint import RunFolder, read_checkpoint
from fastdg.train.evaluation import Observed, constant_guess, first_output, fixed_sample, output_classes
from fastdg.train.head import check_head, start_head
from fastdg.train.loop import Loop, leaves_parameters_unused
from fastdg.train.method import Context, Method, stages_of, start
from fastdg.train.selection import Record, Selection
from fastdg.train.settings import Settings
from fastdg.train.stopping import Alarm, Terminated
from fastdg.train.storage import model_bytes
from fastdg.train.timing import Timing

Callback = Callable[[Record], object]
COMPARED_BY_RANKS = 256  # inputs, which is enough to show that one was given other data


class Run:
    """Making one raises for any mistake in the arguments, and trains and writes nothing.

    `described` is more for the run's `config`, such as where its data came from.
    """

    job = "fit"  # which says what its folder will hold

    def __init__(
        self,
        model: Classifier,
        data: DomainDataset,
        method: Method,
        val: float | DomainDataset | None,
        settings: Settings,
        runtime: Runtime,
        callbacks: Iterable[Callback] = (),
        described: dict[str, Any] | None = None,
        unlabelled: DomainDataset | None = None,
    ) -> None:
        if not isinstance(method, Method):
            raise TypeError(f"method must be a method object, such as fastdg.method(name) gives, got {method!r}")
        settings = method.training_settings(settings)
        if not any(p.requires_grad for p in model.parameters()):
            raise InputError("the model has no parameters to train")
        self.callbacks = list(callbacks)
        if not all(map(callable, self.callbacks)):
            raise TypeError("callbacks must be functions of a record")
        runtime = replace(runtime.suited_to(model.featurizer, data), micro_batch=settings.micro_batch)
        self.model, self.runtime, self.ranks = model.to(runtime.device), runtime, runtime.ranks
        self.unlabelled = unlabelled if method.aligns else None
        self.history: list[Record] = []
        self.best: Record | None = None
        self.path: Path | None = None
        self.directory: RunFolder | None = None  # on the first rank
        self.observed: dict[str, Observed] = {}
        self.kernel_checks: dict[str, str] = {}
        self.captured: dict[str, dict[str, Any]] = {}  # by stage
        self.compiled: dict[str, str] = {}  # for each stage, "yes" or why not
        self.timing = Timing()

        _backends.used.clear()
        with runtime.seeded(settings.seed, "set-up"):
            classes = output_classes(model, data, runtime)
            self.selection = Selection(with_classes(data, classes), val, settings, runtime)
            self.data, self.val = self.selection.data, self.selection.val
            self.settings = replace(settings, select=self.selection.select)
            model.classes = classes
            trained_on = _standardised(self.data, model) if data.objective == "regression" else self.data
            self._describe(method, val, described or {})
            if self.ranks.world > 1:
                thinned = self.data.subset(torch.arange(0, len(self.data), 1 + len(self.data) // COMPARED_BY_RANKS))
                digests = identity.of_data(self._parts(), inputs=False) | identity.of_data({"sampled": thinned})
                first, *others = self.ranks.gather(self.chosen | identity.of_layers(model) | digests)
                for rank, other in enumerate(others, 1):
                    identity.require_same(other, first, f"rank {rank}")
                self.ranks.copy_first(model)
            self.selection.check_support(model)
            if settings.fit_head:
                check_head(model, data)
            self.method = start(method, model, Context(self.settings, runtime, trained_on, unlabelled=self.unlabelled))
            self.stages = deque(stages_of(self.method))
            if settings.micro_batch:
                require_divisible(self.data)
            probe = partial(leaves_parameters_unused, model, self._first_outputs)
            self.search_for_unused = self.ranks.world > 1 and probe()
            # A user's own optimiser might `view` the weights.
            runtime.loader.channels_last = True  # for the probe
            self.channels_last = settings.optimizer is None and takes_channels_last(model, probe)
            runtime.loader.channels_last = self.channels_last
        self.relaid: list[torch.nn.Parameter] = []  # the model's weights that are channels-last while it trains
        self.loop: Loop | None = None
        self.position, self.alarm = 0, Alarm()
        self.best_weights = _snapshot(model)

    def _describe(self, method: Method, val: object, described: dict[str, Any]) -> None:
        common = {
            **self.settings.config(),
            "objective": self.data.objective,
            "val": "given" if isinstance(val, DomainDataset) else val,
            "train_domains": self.data.present_domains(),
            "device": str(self.runtime.device),
            "precision": str(self.runtime.precision).removeprefix("torch."),
            "ranks": self.ranks.world,
            **described,
        }
        keys = {f.name: f"method.{f.name}" if f.name in ("method", *common) else f.name for f in fields(method)}
        self.config = {"method": method.flag, **{key: getattr(method, name) for name, key in keys.items()}, **common}
        self.chosen = plain({k: v for k, v in self.config.items() if k not in identity.INCIDENTAL or k not in common})
        self.defaults = plain(
            {keys[name]: value for name, value in defaults_of(method).items()} | defaults_of(Settings)
        )

    def _parts(self) -> dict[str, DomainDataset | None]:
        return {"training": self.data, "validation": self.val, "unlabelled": self.unlabelled}

    @cached_property
    def digests(self) -> identity.Identity:
        """With the settings that were `chosen`, they are the run's identity."""
        return identity.of_layers(self.model) | identity.of_data(self._parts())

    def require_continues(self, saved: identity.Identity, where: str) -> None:
        """A setting that `saved` lacks had its default there."""
        now = self.chosen | self.digests | migrations.as_it_would_record(saved, self.model, self._parts())
        if self.runtime.automatic:  # `open` takes the precision that was saved.
            del now["precision"]
        identity.require_resumable(self.defaults | saved, now, where)

    def _first_outputs(self) -> list[Tensor]:
        batch = self.method.context.first_batch()
        outputs = self.model.training_outputs(batch.x, batch.labels, 1.0)
        return [outputs.logits, *outputs.losses.values()]

    def open(self, path: Path, resume: bool) -> None:
        """Claim the folder and, with `resume`, go to where its checkpoint is. `close` gives the folder up."""

        def claim() -> dict[str, Any] | None:
            self.directory = RunFolder(path, self.job, resume)
            if saved := read_checkpoint(path) if resume else None:
                self.require_continues(saved["identity"], "the checkpoint")
            return saved

        self.path = self.method.context.folder = path
        self.digests = self.ranks.on_first(lambda: self.digests)  # Only the first reads all the data for them.
        if (saved := self.ranks.on_first(claim)) is None or saved["loop"] is None:
            return
        if self.runtime.automatic:
            self._use_precision(saved["identity"]["precision"])
        for _ in range(saved["stage"]):
            self.stages.popleft()
        self.position, self.loop = saved["stage"], self._next_loop()
        if saved["identity"]["ranks"] != self.ranks.world:  # The batches differ, so the epoch starts again.
            saved["loop"] |= {"step": 0, "random": None, "losses": (0, {})}
            saved["loop"]["groups"] = [
                {k: v for k, v in group.items() if k != "lr"} for group in saved["loop"]["groups"]
            ]
        self.loop.load_state_dict(saved["loop"])
        self.model.load_state_dict(saved["model"])
        self.history, self.best, self.best_weights = saved["history"], saved["best"], saved["best_weights"]
        _backends.used.update(saved["backends"])
        self.timing.parts |= saved["timing"]
        self.compiled = saved.get("compiled", {})
        self.write(lambda directory: directory.write_history(self.history))
        if saved["identity"]["epochs"] < self.settings.epochs:  # It is no longer finished.
            self.write(lambda directory: directory.remove(RESULTS))

    def _use_precision(self, name: str) -> None:
        self.runtime = self.method.context.runtime = replace(self.runtime, precision=PRECISIONS[name])
        self.selection.runtime = self.runtime.for_evaluation()
        self.config["precision"] = self.chosen["precision"] = name

    def close(self) -> None:
        self.runtime.loader.close()
        if self.directory is not None:
            self.directory.close()

    def write(self, action: Callable[[RunFolder], object]) -> None:
        def act() -> None:
            assert self.directory is not None
            action(self.directory)

        if self.path is not None:
            self.ranks.on_first(act)

    def train(self) -> None:
        """Train every stage. However that ends, the model has the best weights so far."""
        try:
            with self.timing.of("warming_up"):
                self._prepare_device()
            if self.settings.fit_head and self.loop is None:  # A resumed run has its head.
                with self.runtime.seeded(self.settings.seed, "head"):
                    self.timing.parts["borrowed"] = start_head(
                        self.model, self.method.data, self.runtime.for_evaluation()
                    )
            with nullcontext() if self.path is None else self.alarm.listening(self.ranks):
                self._train_stages()
        except torch.OutOfMemoryError as error:
            advice = "--micro-batch N (micro_batch=N) bounds the inputs in the network at once, with the same gradient"
            raise torch.OutOfMemoryError(f"{self.runtime.device} is out of memory; {advice}") from error
        finally:
            self.loop = None
            set_layout(self.relaid, torch.contiguous_format)
            self.model.load_state_dict(self.best_weights)
        with self.runtime.seeded(self.settings.seed, "after training"):
            self.method.after_training()

    def _train_stages(self) -> None:
        while self.loop or self.stages:
            if self.loop is None:
                self.loop = self._next_loop()
                self.loop.begin()
            while self.loop.epoch < self.loop.stage.epochs and not self._stops_early(self.loop):
                self._epoch(self.loop)
            self.position, self.loop = self.position + 1, None  # A finished stage's modules are freed.

    def _prepare_device(self) -> None:
        runtime = self.runtime
        if runtime.device.type != "cuda":
            return
        if runtime.loader.dtype != torch.float64:  # which no kernel serves
            ops, dtype, width = self.method.ops(), torch.float32, 0
            if ops:
                features = first_output(self.model.featurizer, self.data, runtime, runtime.precision)
                dtype, width = features.dtype, features.numel()
            loading = "augment" if is_rendered(self.data) else "mix_gather"
            self.kernel_checks = try_kernels((loading, *ops), runtime.device, dtype, width, self.ranks.gather)
        for part in filter(None, self._parts().values()):
            runtime.loader.keep_on_device(part)

    def _next_loop(self) -> Loop:
        stage, average = self.stages.popleft(), None
        if self.channels_last:
            self.relaid = [] if self.stages else plain_convolutions([self.model])
            set_layout(plain_convolutions(stage.modules.values()) if self.stages else self.relaid, torch.channels_last)
        if self.settings.average_weights and not self.stages:
            swad = self.settings.average_weights == "swad"
            average = SWAD(self.model, self._validation_loss) if swad else TailAverage(self.model)
        return Loop(stage, self.method, average, self.search_for_unused, self.timing)

    def _validation_loss(self) -> float:
        assert self.loop is not None and self.val is not None
        self.loop.settle()
        with self.timing.of("evaluation"):
            return self.selection.observe(self.model, self.val).loss

    def _stops_early(self, loop: Loop) -> bool:
        if self.stages or loop.step:
            return False
        if loop.average is not None and loop.average.finished:
            return True
        return self.selection.out_of_patience(list(filter(self._may_keep, self.history)))

    def _may_keep(self, record: Record) -> bool:
        return self.method.may_keep(record["epoch"] / self.settings.epochs)

    def _epoch(self, loop: Loop) -> None:
        figures = loop.next_epoch(lambda: self._save_if_due(loop))
        if self.runtime.device.type == "cuda":
            self.captured[loop.stage.name] = loop.take_step.summary()
        self.compiled[loop.stage.name] = loop.compiled.outcome
        record: Record = {"stage": loop.stage.name, "epoch": loop.epoch, **plain(figures)}
        if not self.stages:
            model = self.model if loop.average is None else loop.average.model()
            self.ranks.copy_first(model, buffers_only=True)
            with self.timing.of("evaluation"):
                record |= self.selection.scores(model)
            if self.selection.prefers(record, self.best if self.best and self._may_keep(self.best) else None):
                self._keep(record, model)
        self._record(record, loop)

    def _keep(self, record: Record, model: Classifier) -> None:
        self.best, self.best_weights = record, _snapshot(model)

    def _record(self, record: Record, loop: Loop | None) -> None:
        self.history.append(record)
        self._save(loop)
        self.write(lambda directory: directory.write_history(self.history))
        for callback in self.callbacks if self.ranks.rank == 0 else ():
            callback(copy.deepcopy(record))
        if self.path is not None and self.alarm.ask(self.settings.checkpoint_minutes)[1]:
            raise Terminated

    def _save_if_due(self, loop: Loop) -> None:
        due, signalled = (False, False) if self.path is None else self.alarm.ask(self.settings.checkpoint_minutes)
        if due or signalled:
            self._save(loop)
        if signalled:
            raise Terminated

    def _save(self, loop: Loop | None) -> None:
        if self.path is None:
            return
        contents = {
            "identity": self.chosen | self.digests,
            "stage": self.position,
            "loop": loop and loop.state_dict(),
            "model": self.model.state_dict(),
            "history": self.history,
            "best": self.best,
            "best_weights": self.best_weights,
            "backends": dict(_backends.used),
            "compiled": self.compiled,
            "timing": self.timing.so_far(),
        }
        self.write(lambda directory: directory.write_checkpoint(contents))
        self.alarm.saved_at = time.monotonic()

    def train_and_score(
        self, blueprint: Callable[[], Blueprint], encoder: Encoder | None = None, test: DomainDataset | None = None
    ) -> dict[str, Any]:
        """Train, write the model and return the results. Nothing of `test` is scored until then."""
        try:
            self.train()
        except BaseException:
            if self.best is not None and self.directory is not None:  # A run that is stopped keeps what it had.
                with suppress(OSError):  # The first error is the one to report.
                    self.directory.write(MODEL, model_bytes(self.model, blueprint(), encoder))
            raise
        self.write(lambda directory: directory.write(MODEL, model_bytes(self.model, blueprint(), encoder)))
        assert self.best is not None
        # A large training set is scored on a sample: a whole pass would cost a third of an epoch.
        parts = {"train": self.data.subset(fixed_sample(self.data)), "val": self.val, "test": test}
        with self.timing.of("evaluation"):
            observe = partial(self.selection.observe, self.model, detail=True)
            self.observed = {name: observe(part) for name, part in parts.items() if part}
            splits = {name: self.observed[name].scores() if part else None for name, part in parts.items()}
            measures = self.ranks.on_first(lambda: {name: seen.measures() for name, seen in self.observed.items()})
        headline = dict.fromkeys(["accuracy", self.selection.usual, self.selection.select])
        return {
            "config": self.config,
            "digests": self.digests if self.path else {},
            "classes": self.model.classes,
            "backends": dict(_backends.used),
            "kernel_checks": self.kernel_checks,
            **({"cuda_graphs": self.captured} if self.captured else {}),
            "compiled": self.compiled,
            "best_epoch": self.best["epoch"],
            **{f"{name}_{key}": scores and scores.get(key) for key in headline for name, scores in splits.items()},
            "worst_group_accuracy": splits["test"] and splits["test"].get("worst_group_accuracy"),
            **self.method.results(self.best),
            "splits": splits,
            "constant_guess": {name: constant_guess(self.data, part) for name, part in parts.items() if part},
            "measures": measures,
            "training_samples": len(self.data),
            "timing": self.timing.so_far(),
        }


def _standardised(data: DomainDataset, model: Classifier) -> DomainDataset:
    """A regression's targets as the model's head is to learn them. A model with its own `forward` gets them raw."""
    if type(model).forward is not Classifier.forward:
        return data
    if not hasattr(model, "label_scaling"):
        deviation, mean = torch.std_mean(data.labels.reshape(len(data), -1), 0, correction=0)
        model.scale_outputs(mean, deviation.masked_fill(deviation == 0, 1))
    result, (mean, deviation) = copy.copy(data), model.get_buffer("label_scaling").cpu()
    result.labels = (data.labels - mean) / deviation
    return result


def _snapshot(model: Classifier) -> dict[str, Any]:
    weights = model.state_dict()  # filled in place, to keep the module versions that it carries
    weights.update({key: value.to("cpu", copy=True) for key, value in weights.items() if isinstance(value, Tensor)})
    return weights
