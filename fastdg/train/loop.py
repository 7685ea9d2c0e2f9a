"""The loop that trains every stage of every method."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from tqdm.auto import tqdm

from fastdg._shared import _private, _random
from fastdg._shared._digest import plain
from fastdg.data.ranks import Ranks
from fastdg.identity import require_same
from fastdg.models.averaging import TailAverage
from fastdg.models.layers import mode
from fastdg.models.speed import bounded
from fastdg.train.batches import Batch, load_batches
from fastdg.train.capture import CapturedSteps
from fastdg.train.compiling import compiled_for
from fastdg.train.method import Method, Stage
from fastdg.train.step import NOTHING, Step, Trained, merged
from fastdg.train.timing import Timing

# A gradient scaler skips a step that overflows, so a few do no harm. Without one, the first ruins the weights.
SCALER_PATIENCE = 10
# A scheduler warns if it steps before its optimiser has, as it does after a step that overflowed.
warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)", UserWarning, __name__)


class Loop:
    """One stage in training. An epoch's batches and its randomness depend on (seed, stage, epoch) alone."""

    def __init__(
        self,
        stage: Stage,
        method: Method,
        average: TailAverage | None = None,
        search_for_unused: bool = False,
        timing: Timing | None = None,
    ) -> None:
        self.stage, self.method, self.average, self.timing = stage, method, average, timing or Timing()
        self.settings, self.runtime = method.context.settings, method.context.runtime
        self.trained = Trained(stage.modules, stage.losses).to(self.runtime.device)
        self.epoch, self.step = 0, 0  # what is done: epochs, and steps of the next
        self.log, self.random = LossLog(), None
        self.schedules: list[LRScheduler] | None = None
        self.compiled = compiled_for(getattr(self.trained, "featurizer", method.model.featurizer), method)
        self.saved_groups: list[dict[str, float]] = []
        if stage.epochs:
            named = stage.optimizers or {"main": self.trained.parameters()}
            groups = {name: [p for p in parameters if p.requires_grad] for name, parameters in named.items()}
            head, scaled = method.model.head, self.runtime.precision == torch.float16
            self.optimizers = {k: self.settings.make_optimizer(v, head, scaled) for k, v in groups.items()}
            self.optimizer_settings = self._optimizer_settings()
            self.stepper = Step(
                self.trained,
                self.optimizers,
                self.runtime,
                self.settings.max_grad_norm,
                skips_modules=stage.skips_modules,
                search_for_unused=search_for_unused,
                recorded_only=stage.recorded_only,
            )
            self.take_step = CapturedSteps(stage, method, self.stepper, list(self.optimizers.values()))

    def begin(self) -> None:
        with self.runtime.seeded(self.settings.seed, self.stage.name):
            self.stage.between_epochs(0)

    def next_epoch(self, after_step: Callable[[], None]) -> dict[str, float]:
        """Train what is left of the next epoch, and return its figures. `after_step` may take a `state_dict`."""
        stage, runtime, ranks = self.stage, self.runtime, self.runtime.ranks
        key = (self.settings.seed, stage.name, self.epoch)
        draws = stage.draws(stage.batch_size * ranks.world, _random.generator_for(*key))
        first, total = self.epoch * len(draws), stage.epochs * len(draws)
        if not self.step:
            self.log = LossLog(first)
        if self.schedules is None:
            self.schedules = self._schedules(first + self.step, total)
        steps = range(first + self.step, first + len(draws))
        batches = load_batches(self.method.data, draws[self.step :], steps, total, runtime, _random.seed_for(*key))
        batches = self.timing.waiting_for(batches, runtime.device)
        title = f"{stage.name} {self.epoch + 1}/{stage.epochs}"
        bar = tqdm(batches, title, len(draws), leave=False, disable=runtime.hide_progress, initial=self.step)
        norms = [module for module in self.trained.modules() if isinstance(module, _private.BatchNorm)]
        frozen = norms if self.settings.freeze_batch_norm else []

        with runtime.seeded(*key, ranks.rank) if ranks.rank else runtime.seeded(*key):
            if self.step and self.random:
                _random.restore(self.random, runtime.device)
            self.trained.zero_grad()
            self.take_step.begin_epoch()
            with (
                mode(self.trained, training=True),
                mode(*frozen, training=False),
                torch.enable_grad(),
                bar,
                self.compiled.in_use(total - steps.start),
                bounded(self.compiled.module, size) if (size := self.settings.micro_batch) else NOTHING,
                self.timing.of("steps"),
            ):
                for batch in bar:
                    # Kernels are compiled and libraries loaded in the first step.
                    with self.timing.of("warming_up") if batch.step == 0 < total - 1 else NOTHING:
                        self.step_on(batch)
                    self.step += 1
                    if self.average is not None:
                        self.average.after_step(first + self.step, total)
                    if self.step < len(draws):
                        after_step()
                self.settle(len(draws))
            self.epoch, self.step = self.epoch + 1, 0
            return self.log.means() | stage.between_epochs(self.epoch)

    def step_on(self, batch: Batch) -> None:
        self.take_step(batch)
        for schedule in self.schedules or ():
            schedule.step()
        self.log.add(self.stepper.logged)
        self.stepper.logged = []

    def _schedules(self, done: int, total: int) -> list[LRScheduler]:
        """A resumed schedule is replayed, so a checkpoint need hold nothing of a user's scheduler."""
        optimizers = () if self.settings.rate_is_constant else self.optimizers.values()
        schedules = [self.settings.make_schedule(optimizer, total) for optimizer in optimizers]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of steps that the optimiser has not taken
            for schedule in schedules * done:
                schedule.step()
        for group, saved in zip(self._groups(), self.saved_groups, strict=False):
            if schedules and "lr" in saved and not math.isclose(saved["lr"], group["lr"], abs_tol=1e-15):
                require_same({"the schedule's rate": saved["lr"]}, {"the schedule's rate": group["lr"]})
            group.update(saved)  # Some optimisers keep their counters here.
        return schedules

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]

    def settle(self, steps: int = SCALER_PATIENCE) -> None:
        """Wait for the device, raise FloatingPointError if training has broken down, and make the ranks agree."""
        self.log.read(self.runtime.ranks)
        self.log.check(self.stage.name, min(steps, SCALER_PATIENCE) if self.stepper.scaler.is_enabled() else 1)
        # The last step's gradient may have been NaN where its loss was not.
        if not torch.stack([p.isfinite().all() for p in self.trained.parameters()]).all():
            raise FloatingPointError(
                f"the weights became NaN or infinite by step {self.log.first_step + self.step} of the "
                f"{self.stage.name} stage; lower the learning rate"
            )
        self.runtime.ranks.copy_first(self.trained, buffers_only=True)  # Each rank has its own batch statistics.

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it."""
        if self.step:
            self.settle()
        return {
            "epoch": self.epoch,
            "step": self.step,
            "weights": self.trained.state_dict(),
            "state": self.method.state,
            "optimizers": {name: optimizer.state_dict()["state"] for name, optimizer in self.optimizers.items()},
            "groups": [_numbers_in(group) for group in self._groups()],
            "optimizer_settings": self.optimizer_settings,
            "scaler": self.stepper.scaler.state_dict(),
            "average": None if self.average is None else self.average.state_dict(),
            "losses": (self.log.first_step, self.log.values if self.step else {}),
            "random": self.runtime.ranks.gather(_random.capture(self.runtime.device)) if self.step else None,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        require_same(saved["optimizer_settings"], self.optimizer_settings)
        self.epoch, self.step, self.log = saved["epoch"], saved["step"], LossLog(*saved["losses"])
        self.random = saved["random"] and saved["random"][self.runtime.ranks.rank]
        self.trained.load_state_dict(saved["weights"])
        state = self.method.state
        state.update({k: v.to(state[k].device) if k in state else v for k, v in saved["state"].items()})
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizers"][name]})
            for weight, moments in optimizer.state.items():  # A fused optimiser needs them in their weight's layout.
                for key, moment in moments.items():
                    if weight.dim() == 4 and getattr(moment, "shape", None) == weight.shape:
                        moments[key] = torch.empty_like(weight, dtype=moment.dtype).copy_(moment)
        self.saved_groups = saved["groups"]
        self.stepper.scaler.load_state_dict(saved["scaler"])
        if self.average is not None:
            self.average.load_state_dict(saved["average"])

    def _optimizer_settings(self) -> dict[str, Any]:
        """A user's function may make another optimiser on a resume, and only these would show it."""
        settings = {"optimizer": ", ".join(type(optimizer).__name__ for optimizer in self.optimizers.values())}
        for name in ("lr", "weight_decay", "momentum", "nesterov", "betas", "eps"):
            settings[f"the optimizer's {name}"] = plain([group.get(name) for group in self._groups()])
        return settings


def _numbers_in(group: dict[str, Any]) -> dict[str, float]:
    """What is kept of an optimiser's parameter group. A NumPy float could not be read back."""
    return {k: v if type(v) is int else float(v) for k, v in group.items() if type(v) is int or isinstance(v, float)}


def leaves_parameters_unused(model: nn.Module, outputs: Callable[[], list[torch.Tensor]]) -> bool:
    """Whether a forward pass misses some of the model's parameters, as it does a transformer's spare pooler."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    with mode(model, training=False), torch.enable_grad():
        total = torch.stack([output.float().sum() for output in outputs()]).sum()
        return any(gradient is None for gradient in torch.autograd.grad(total, parameters, allow_unused=True))


class LossLog:
    """`values` has each term for the steps that have been read back; `first_step` is the epoch's."""

    def __init__(self, first_step: int = 0, values: dict[str, list[float]] | None = None) -> None:
        self.first_step, self.values = first_step, values or {}
        self.pending: defaultdict[str, list[Any]] = defaultdict(list)

    def add(self, parts: list[dict[str, Tensor]]) -> None:
        for name, term in merged(parts).items():
            # On the CPU, a small tensor kept from each step would pin the freed memory around it.
            self.pending[name].append(float(term) if term.device.type == "cpu" else term)

    def read(self, ranks: Ranks) -> None:
        """Average over the ranks and wait for the device."""
        for name, values in self.pending.items():
            terms = torch.tensor(values) if isinstance(values[0], float) else torch.stack(values)
            self.values.setdefault(name, []).extend(ranks.mean(terms.float()).tolist())
        self.pending.clear()

    def check(self, stage: str, patience: int) -> None:
        """Raise FloatingPointError if the loss was not finite for `patience` steps in a row."""
        numbered = enumerate(self.values.get("loss", ()), self.first_step + 1)
        for finite, run in groupby(numbered, lambda step: math.isfinite(step[1])):
            steps = list(run)
            if not finite and len(steps) >= patience:
                raise FloatingPointError(
                    f"the loss became {steps[0][1]} at step {steps[0][0]} of the {stage} stage; "
                    "look for NaN in the inputs, or lower the learning rate"
                )

    def means(self) -> dict[str, float]:
        """Each term's mean over the steps where it was finite."""
        kept = {name: [value for value in values if math.isfinite(value)] for name, values in self.values.items()}
        return {name: sum(values) / len(values) for name, values in kept.items() if values}
