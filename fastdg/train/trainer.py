"""Training a run's network: its stages in turn, the choice of the epoch, and its checkpoints."""

import copy
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdg._shared import _backends
from fastdg._shared._digest import plain
from fastdg._shared._errors import InputError
from fastdg.data.loading import require_divisible
from fastdg.models import Classifier
from fastdg.models.averaging import SWAD, TailAverage
from fastdg.models.speed import plain_convolutions, set_layout, takes_channels_last
from fastdg.objectives import merit, metric_behind
from fastdg.outputs import RESULTS, read_json
from fastdg.train.checkpoint import RunFolder, SharedFolder, read_checkpoint
from fastdg.train.head import check_head, start_head
from fastdg.train.loop import Loop, leaves_parameters_unused
from fastdg.train.method import Method, RunContext, stages_of, start
from fastdg.train.run import Run
from fastdg.train.sharing import SharedStages
from fastdg.train.stopping import Alarm, Terminated

Record = dict[str, Any]  # of an epoch
Callback = Callable[[Record], object]


class Trainer:
    """Making one raises if the method cannot serve the run."""

    def __init__(self, run: Run, method: Method, callbacks: Iterable[Callback] = ()) -> None:
        self.callbacks: list[Callback] = []
        self.add_callbacks(callbacks)
        self.run, self.model, self.settings = run, run.model, run.settings
        self.ranks, self.timing = run.ranks, run.timing
        self.history: list[Record] = []
        self.best: Record | None = None
        self.folder: SharedFolder | None = None
        self.shared: SharedStages | None = None
        self.captured: dict[str, dict[str, Any]] = {}  # by stage
        self.compiled: dict[str, str] = {}  # for each stage, "yes" or why not

        model, settings, runtime = run.model, run.settings, run.runtime
        with runtime.seeded(settings.seed, "set-up"):
            _check_support(run)
            if settings.fit_head:
                check_head(model, run.data)
            context = RunContext(settings, runtime, run.rows, unlabelled=run.unlabelled, given=run.given)
            self.method = start(method, model, context)
            self.stages = deque(stages_of(self.method))
            if settings.micro_batch:
                require_divisible(run.data)
            probe = partial(leaves_parameters_unused, model, self._first_outputs)
            self.search_for_unused = self.ranks.world > 1 and probe()
            # A user's own optimiser might `view` the weights.
            runtime.loader.channels_last = True  # for the probe
            self.channels_last = settings.optimizer is None and takes_channels_last(model, probe)
            runtime.loader.channels_last = self.channels_last
        self.relaid: list[torch.nn.Parameter] = []  # the model's weights that are channels-last while it trains
        self.loop: Loop | None = None
        self.stage_count, self.alarm = len(self.stages), Alarm()
        self.best_weights = _snapshot(model)

    def add_callbacks(self, callbacks: Iterable[Callback]) -> None:
        self.callbacks += callbacks
        if not all(map(callable, self.callbacks)):
            raise TypeError("callbacks must be functions of a record")

    def _first_outputs(self) -> list[Tensor]:
        batch = self.method.context.first_batch()
        outputs = self.model.training_outputs(batch.x, batch.labels, 1.0)
        return [outputs.logits, *outputs.losses.values()]

    def keep_in(self, shared: SharedFolder, resume: bool) -> None:
        """Write checkpoints to the folder and, with `resume`, go to where its latest is."""

        def checked() -> dict[str, Any] | None:
            if saved := read_checkpoint(shared.path) if resume else None:
                run.require_continues(saved["identity"], "the checkpoint")
            elif results := read_json(shared.path / RESULTS):  # Another learner's run has no checkpoint.
                run.require_continues(results["config"] | results["digests"], "its results")
            return saved

        run, self.folder, self.method.context.folder = self.run, shared, shared.path
        run.digests = self.ranks.on_first(lambda: run.digests)  # Only the first reads all the data for them.
        if (saved := self.ranks.on_first(checked)) is None:
            return
        if run.runtime.automatic:
            run.use_precision(saved["identity"]["precision"])
            self.method.context.runtime = run.runtime
        for _ in range(saved["stage"]):
            self.stages.popleft()
        self.loop = self._next_loop()
        if saved["identity"]["ranks"] != self.ranks.world:  # The batches differ, so the epoch starts again.
            saved["loop"] |= {"step": 0, "random": None, "losses": (0, {})}
            for group in saved["loop"]["groups"]:
                group.pop("lr", None)
        self.loop.load_state_dict(saved["loop"])
        self.model.load_state_dict(saved["model"])
        self.history, self.best, self.best_weights = saved["history"], saved["best"], saved["best_weights"]
        _backends.used.update(saved["backends"])
        self.timing.parts |= saved["timing"]
        self.compiled = saved.get("compiled", {})
        shared.write(lambda folder: folder.write_history(self.history))
        if saved["identity"]["epochs"] < self.settings.epochs:  # It is no longer finished.
            shared.write(lambda folder: folder.remove(RESULTS))

    def train(self, earlier_only: bool = False) -> None:
        """Train every stage. However that ends, the model has the best weights so far."""
        try:
            with self.timing.of("warming_up"):
                self.run.prepare_device(self.method.ops())
            if self.settings.fit_head and self.loop is None and not earlier_only:  # A resumed run has its head.
                start_head(self.run, self.method.data)
            with nullcontext() if self.folder is None else self.alarm.listening(self.ranks):
                if self.shared is not None and self.loop is None and len(self.stages) > 1:
                    self._share_earlier_stages(self.shared)
                self._train_stages(leaving=int(earlier_only))
        except torch.OutOfMemoryError as error:
            advice = "--micro-batch N (micro_batch=N) bounds the inputs in the network at once, with the same gradient"
            raise torch.OutOfMemoryError(f"{self.run.runtime.device} is out of memory; {advice}") from error
        finally:
            self.loop = None
            set_layout(self.relaid, torch.contiguous_format)
            self.model.load_state_dict(self.best_weights)
        with self.run.runtime.seeded(self.settings.seed, "after training"):
            self.method.after_training()
        if self.folder is not None:
            for name, write in self.files().items():
                self.folder.write(partial(RunFolder.write_from, name=name, write=write))

    def files(self) -> dict[str, Callable[..., None]]:
        with self.run.runtime.seeded(self.settings.seed, "files"), self.timing.of("evaluation"):
            return self.method.output_files()

    def _share_earlier_stages(self, shared: SharedStages) -> None:
        left: dict[str, Any] = {"state": self.method.state, "backends": _backends.used}
        left |= {"compiled": self.compiled, "captured": self.captured}
        if (found := shared.load()) is None:
            started = time.monotonic() - self.timing.parts["warming_up"]
            self._train_stages(leaving=1)
            seconds = time.monotonic() - self.timing.parts["warming_up"] - started
            about = {"history": self.history, "seconds": seconds}
            return shared.save({name: dict(values) for name, values in left.items()} | about)
        for name, values in left.items():
            values.update(found[name])
        self.stages, self.history = deque([self.stages[-1]]), found["history"]
        self.timing.parts["borrowed"] += found["seconds"]
        for record in self.history:
            self._tell(record)

    def _tell(self, record: Record) -> None:
        for callback in self.callbacks if self.ranks.rank == 0 else ():
            callback(copy.deepcopy(record))

    def _train_stages(self, leaving: int) -> None:
        while self.loop or len(self.stages) > leaving:
            if self.loop is None:
                self.loop = self._next_loop()
                self.loop.begin()
            while self.loop.epoch < self.loop.stage.epochs and not self._stops_early(self.loop):
                self._epoch(self.loop)
            self.loop = None  # A finished stage's modules are freed.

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
        assert self.loop is not None and self.run.val is not None
        self.loop.settle()
        with self.timing.of("evaluation"):
            return self.run.observe(self.model, self.run.val).loss

    def _validation_scores(self, model: Classifier) -> Record:
        run = self.run
        if run.val is None:
            return {}
        with self.timing.of("evaluation"):
            scores = run.observe(model, run.val).scores(list(dict.fromkeys([run.usual, metric_behind(run.select)])))
        domains = {str(name): own for name, own in scores["domains"].items()}
        return {f"val_{key}": scores[key] for key in (run.usual, run.select)} | {"val_domains": domains}

    def _is_best(self, record: Record) -> bool:
        """A tie goes to the later epoch, which has more of any penalty. SWAD chooses its own steps."""
        if self.run.val is None or self.settings.average_weights == "swad" or self.settings.keep == "last":
            return True
        return self.best is None or not self._may_keep(self.best) or self._merit(record) >= self._merit(self.best)

    def _merit(self, record: Record) -> float:
        return merit(self.run.select, record[f"val_{self.run.select}"])

    def _stops_early(self, loop: Loop) -> bool:
        if self.stages or loop.step:
            return False
        if loop.average is not None and loop.average.finished:
            return True
        merits = [self._merit(one) for one in self.history if f"val_{self.run.select}" in one and self._may_keep(one)]
        if self.settings.patience is None or not merits:
            return False
        return len(merits) - 1 - merits.index(max(merits)) >= self.settings.patience

    def _may_keep(self, record: Record) -> bool:
        return self.method.may_keep(record["epoch"] / self.settings.epochs)

    def _epoch(self, loop: Loop) -> None:
        figures = loop.next_epoch(lambda: self._save_if_due(loop))
        if self.run.runtime.device.type == "cuda":
            self.captured[loop.stage.name] = loop.take_step.summary()
        self.compiled[loop.stage.name] = loop.compiled.outcome
        record: Record = {"stage": loop.stage.name, "epoch": loop.epoch, **plain(figures)}
        if not self.stages:
            model = self.model if loop.average is None else loop.average.model()
            self.ranks.copy_first(model, buffers_only=True)
            record |= self._validation_scores(model)
            if self._is_best(record):
                self.best, self.best_weights = record, _snapshot(model)
        self.history.append(record)
        self._save(loop)
        if self.folder is not None:
            self.folder.write(lambda folder: folder.write_history(self.history))
        self._tell(record)
        if self.folder is not None and self.alarm.ask(self.settings.checkpoint_minutes)[1]:
            raise Terminated

    def _save_if_due(self, loop: Loop) -> None:
        due, signalled = (False, False) if self.folder is None else self.alarm.ask(self.settings.checkpoint_minutes)
        if due or signalled:
            self._save(loop)
        if signalled:
            raise Terminated

    def _save(self, loop: Loop) -> None:
        if self.folder is None:
            return
        contents = {
            "identity": self.run.chosen | self.run.digests,
            "stage": self.stage_count - len(self.stages) - 1,
            "loop": loop.state_dict(),
            "model": self.model.state_dict(),
            "history": self.history,
            "best": self.best,
            "best_weights": self.best_weights,
            "backends": dict(_backends.used),
            "compiled": self.compiled,
            "timing": self.timing.so_far(),
        }
        self.folder.write(lambda folder: folder.write_checkpoint(contents))
        self.alarm.saved_at = time.monotonic()

    def results(self) -> dict[str, Any]:
        """What it adds to the run's."""
        assert self.best is not None
        graphs = {"cuda_graphs": self.captured} if self.captured else {}
        return graphs | {"compiled": self.compiled, "best_epoch": self.best["epoch"], **self.method.results(self.best)}


def _check_support(run: Run) -> None:
    """Raise now if the validation labels can never give the score, as one class cannot give an AUROC."""
    metric = metric_behind(run.select)
    if run.val is not None and metric in ("auroc", "average_precision", "r2", "pearson"):
        seen = run.observe(run.model, run.val)
        if replace(seen, predictions=torch.rand_like(seen.predictions)).scores([metric])[run.select] is None:
            raise InputError(f"the validation data cannot support {run.select}; give more, or select another")


def _snapshot(model: Classifier) -> dict[str, Any]:
    weights = model.state_dict()  # filled in place, to keep the module versions that it carries
    weights.update({key: value.to("cpu", copy=True) for key, value in weights.items() if isinstance(value, Tensor)})
    return weights
