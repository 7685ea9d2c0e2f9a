"""`Method`: the one class that a way of training is written as."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, FrozenInstanceError, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from typing_extensions import dataclass_transform

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg._shared._settings import check_settings
from fastdg.data import DomainDataset
from fastdg.data.loading import Pick
from fastdg.data.runtime import Runtime
from fastdg.data.sampling import by_domain, shuffled
from fastdg.models.classifier import Classifier, Outputs
from fastdg.objectives import OBJECTIVES
from fastdg.train.batches import Batch, Draw, load_batches
from fastdg.train.evaluation import first_output
from fastdg.train.inference import infer
from fastdg.train.settings import USUAL_BATCH, Settings
from fastdg.train.step import Step, Terms

MAIN_STAGE = "classifier"
M = TypeVar("M", bound="Method")


@dataclass(kw_only=True)
class Stage:
    """A run of epochs before the model's own. Its fields mean what `Method`'s functions of the same names do.

    Without a `batch_size` it takes that of the model's own stage.
    """

    name: str
    epochs: int
    modules: Mapping[str, nn.Module | nn.Parameter]  # what it trains
    losses: Callable[[Batch], Terms]  # makes the forward passes too
    draws: Callable[[int, torch.Generator], Sequence[Draw | Tensor]]
    batch_size: int = 0  # for each rank
    between_epochs: Callable[[int], dict[str, float]] = lambda done: {}
    take_step: Callable[[Step, Batch], None] = Step.update
    optimizers: Mapping[str, Iterable[nn.Parameter]] | None = None
    skips_modules: bool = False
    recorded_only: tuple[str, ...] = ()


@dataclass
class RunContext:
    """What a method may know of its run."""

    settings: Settings  # `fit`'s, such as `epochs`, `batch_size` and `memory_gib`
    runtime: Runtime  # `device`, and `ranks` with their `group`, `rank` and `world`
    data: DomainDataset
    folder: Path | None = None
    unlabelled: DomainDataset | None = None  # inputs of the new domain, for a method that `aligns`
    given: DomainDataset | None = None  # the data before its validation split, with its labels unscaled
    notes: list[str] = field(default_factory=list)  # which `setup` leaves for a command to print
    warnings: list[str] = field(default_factory=list)  # the same, for Python too and for the results

    def infer(self, module: nn.Module) -> Iterator[Tensor]:
        """In eval mode and by batch, the outputs for the training samples in `runtime.ranks.share(len(data))`."""
        return infer(module, self.data, self.runtime)

    def first_output(self, module: nn.Module) -> Tensor:
        """In eval mode, for a batch of one training sample. It gives a new module its width."""
        return first_output(module, self.data, self.runtime)

    def first_batch(self) -> Batch:
        """One training sample, in this process alone."""
        return next(load_batches(self.data, [torch.tensor([0])], range(1), 1, Runtime(self.runtime.loader)))


@dataclass_transform(kw_only_default=True)
class Method:
    """A way to train. Its annotated fields, made with `fastdg.setting`, are its settings. Most override only `losses`.

    A run works on a copy, which has `model`, the training `data` and the `context`. Modules and parameters that
    `setup` gives that copy are trained and saved, unless their names start with an underscore. Any other tensor that
    must outlast a resume goes in `state`.
    """

    flag: ClassVar[str]  # its name in commands and results: the class's own, or as in `class A(Method, flag="a")`
    objectives: ClassVar[tuple[str, ...]] = tuple(OBJECTIVES)  # those that it can serve
    balances_domains: ClassVar[bool] = False  # Batches take equally, and at least two samples, from several domains.
    aligns: ClassVar[bool] = False  # It uses a new domain's unlabelled inputs, where a run has some.
    recorded_only: ClassVar[tuple[str, ...]] = ()  # Those of `losses`' entries that are no part of the loss.

    if TYPE_CHECKING:
        model: ClassVar[Classifier]
        data: ClassVar[DomainDataset]
        context: ClassVar[RunContext]
        state: ClassVar[dict[str, Tensor]]
        _fields: ClassVar[dict[str, Any]]
        __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, flag: str | None = None) -> None:
        cls.flag = flag or cls.__name__
        dataclass(frozen=True, kw_only=True)(cls)
        del cls.__setattr__, cls.__delattr__
        cls._fields = cls.__dataclass_fields__
        taken = {"flag", "model", "data", "context", "state", *vars(Method)} & {one.name for one in fields(cls)}
        if taken:
            raise TypeError(f"{cls.__name__} cannot have a setting named {min(taken)!r}, which fastdg.Method uses")

    def __new__(cls: type[M], /, *values: Any, **settings: Any) -> M:
        # A `@dataclass` of the user's own forgets the settings' help and limits, and would freeze a run's copy.
        cls.__dataclass_fields__ = getattr(cls, "_fields", {})
        cls.__setattr__ = _set_unless_a_setting  # type: ignore[assignment, method-assign]
        return super().__new__(cls)

    def __post_init__(self) -> None:
        check_settings(self)

    def training_settings(self, given: Settings) -> Settings:
        """`fit`'s settings for this run, where the method prescribes some. Change them with `dataclasses.replace`."""
        return given

    def setup(self) -> None:
        """Before training: make modules and state, and raise a ValueError if the method cannot use the data."""

    def draws(self, batch_size: int, generator: torch.Generator) -> Sequence[Draw | Tensor]:
        """An epoch's batches for all ranks together: as many in each epoch, and from `generator` and `state` alone."""
        if self.balances_domains:
            return by_domain(self.data, batch_size, generator)
        return shuffled(len(self.data), batch_size, generator)

    def default_batch_size(self) -> int:
        return USUAL_BATCH

    def forward(self, batch: Batch) -> Outputs:
        return batch.through(self.model, self.model.training_outputs, batch.x, batch.labels, batch.progress)

    def unlabelled_outputs(self, batch: Batch) -> Outputs | None:
        """For some of the new domain's inputs, as many on each rank. None where the run has none."""
        data, runtime = self.context.unlabelled, self.context.runtime
        if data is None:
            return None
        generator = generator_for(batch.epoch_seed, "unlabelled", batch.step, runtime.ranks.rank)
        samples = torch.randint(len(data), (max(2, sum(batch.counts) // len(batch.counts)),), generator=generator)
        (x,) = runtime.loader.load(data, [Pick(samples, seed=generator.initial_seed())])
        features = batch.through(self.model, self.model.featurizer, x)
        return Outputs(features, self.model.head(features), {})

    def losses(self, batch: Batch, outputs: Outputs) -> Terms:
        """The named terms of the loss, already weighted. By default there is only the objective's."""
        return {self.data.goal.term: batch.loss(outputs.logits)}

    def take_step(self, step: Step, batch: Batch) -> None:
        step.update(batch)

    def optimizers(self) -> Mapping[str, Iterable[nn.Parameter]] | None:
        """The parameters of each named optimiser, if one for them all will not do."""
        return None

    def between_epochs(self, done: int) -> dict[str, float]:
        """Runs before the first epoch (`done` is 0) and after each. Returns figures for that epoch's record."""
        return {}

    def after_training(self) -> None:
        """Runs once the model has the weights that were kept, and may change them before they are saved and scored."""

    def may_keep(self, progress: float) -> bool:
        """Whether validation may choose an epoch that ends this far through training. It stays True once it is."""
        return True

    def earlier_stages(self) -> list[Stage]:
        return []

    def later_settings(self) -> tuple[str, ...] | None:
        # Where runs may share the earlier stages, which leave only `state`: the settings that those never read.
        return None

    def setting_digests(self) -> dict[str, str]:
        # By name, of the contents of each setting that is a file or an array. They are part of "the same run".
        return {}

    def output_files(self) -> dict[str, Callable[..., None]]:
        # Further files for the run's folder, each with a function that writes it to a stream. Every rank calls it.
        return {}

    def balances_classes(self) -> bool:
        """Whether the model learns as if all classes were equally common, so that a rare one needs no further help."""
        return False

    def skips_modules(self) -> bool:
        """Whether some steps leave the model or one of its own modules out of the loss, on every rank alike."""
        return False

    def ops(self) -> tuple[str, ...]:
        """The fastdg ops that it calls, whose kernels are tried before training on a GPU."""
        return ()

    def results(self, record: dict[str, Any]) -> dict[str, Any]:
        """Further entries for results.json, given the record of the epoch that was kept."""
        return {}

    def report(self, preprocessing: Mapping[str, Any]) -> dict[str, list[str]]:
        """Further sections for report.html, by title. A piece is text, unless it is a `markupsafe.Markup`."""
        return {}


def _set_unless_a_setting(method: Method, name: str, value: Any) -> None:
    if name in method.__dataclass_fields__:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")
    object.__setattr__(method, name, value)


def settings_of(kind: type[Method]) -> tuple[Field[Any], ...]:
    return fields(kind.__new__(kind))


def start(method: M, model: Classifier, context: RunContext) -> M:
    """The copy of `method` that a run works on, set up."""
    data = context.data
    if data.objective not in method.objectives:
        raise InputError(
            f"{method.flag} cannot serve the objective {data.objective}, only {', '.join(method.objectives)}"
        )
    if method.balances_domains and (data.domains.bincount() >= 2).sum() + (context.unlabelled is not None) < 2:
        raise InputError(f"{type(method).__name__} needs at least two training domains with two samples each")
    working = copy.copy(method)
    vars(working).update(model=model, data=data, context=context, state={})
    try:
        working.setup()
    except InputError:
        raise
    except ValueError as error:  # It is how a method refuses the data. The line shows whether it was meant.
        place = traceback.extract_tb(error.__traceback__)[1]
        raise InputError(f"{error} ({Path(place.filename).name}, line {place.lineno})") from error
    return working


def _are_named_scalars(terms: object) -> bool:
    return isinstance(terms, dict) and bool(terms) and all(torch.is_tensor(t) and not t.ndim for t in terms.values())


def stages_of(method: Method) -> list[Stage]:
    """Of a method that has been started."""
    settings, model = method.context.settings, method.model

    def losses(batch: Batch) -> Terms:
        outputs = method.forward(batch)
        if outputs.logits.is_cpu and outputs.logits.requires_grad:
            outputs.logits.register_hook(_without_specks)
        if not batch.count:
            batch = batch.without_stand_in()
            outputs = outputs._replace(features=outputs.features[:0], logits=outputs.logits[:0])
        terms = method.losses(batch, outputs)
        if batch.step == 0 and not _are_named_scalars(terms):
            raise TypeError(f"{type(method).__name__}.losses must return a dictionary of scalar tensors, by name")
        if clash := terms.keys() & outputs.losses.keys():
            raise InputError(f"the model and the method both have a loss term named {min(clash)!r}")
        if model.task_weight != 1:
            terms = {k: term if k in method.recorded_only else model.task_weight * term for k, term in terms.items()}
        return terms | {name: batch.mean(term * batch.count) for name, term in outputs.losses.items()}

    parts = {k: v for k, v in vars(method).items() if isinstance(v, nn.Module | nn.Parameter) and k[0] != "_"}
    main = Stage(
        name=MAIN_STAGE,
        epochs=settings.epochs,
        modules=parts,
        losses=losses,
        draws=method.draws,
        batch_size=settings.batch_size or method.default_batch_size(),
        between_epochs=method.between_epochs,
        take_step=method.take_step,
        optimizers=method.optimizers(),
        skips_modules=method.skips_modules(),
        recorded_only=method.recorded_only,
    )
    earlier = [replace(stage, batch_size=stage.batch_size or main.batch_size) for stage in method.earlier_stages()]
    return [*earlier, main]


def _without_specks(gradient: Tensor | None) -> Tensor | None:
    """A very sure model's gradients would fade into denormal numbers, on which Intel's CPUs are ten times slower."""
    return None if gradient is None else gradient.hardshrink(1e-16)
