"""What may be tried: the methods, the ranges that their settings declare, and the linear baseline."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from fastdg._shared._errors import InputError
from fastdg._shared._settings import Range
from fastdg.experiment import Experiment
from fastdg.experiment.members import OF_THE_ENCODER, SHARED
from fastdg.experiment.method_choice import MethodChoice, setting_key
from fastdg.experiment.schema import Model, Training
from fastdg.experiment.section import options_of
from fastdg.learners import LEARNERS
from fastdg.learners.learner import has_features

LINEAR = "linear"  # the baseline's name in tables
# Each of these can stand where a method's name does.
OTHER_LEARNERS = tuple(name for name in LEARNERS if name not in ("network", LINEAR))
RATE = "training.lr"

Space = dict[str, Range | Sequence[Any]]  # by key, such as "method.penalty"
Methods = Iterable[Any] | Mapping[str, Experiment]


def variants_of(experiment: Experiment, methods: Methods) -> dict[str, Experiment]:
    """An experiment for each method, by the name that its row gets."""
    if isinstance(methods, Mapping):
        if not all(isinstance(variant, Experiment) for variant in methods.values()):
            raise TypeError("methods must be a list, or a mapping of names to experiments")
        variants = dict(methods)
    else:
        variants = {}
        for method in [methods] if isinstance(methods, str) else methods:
            if isinstance(method, str) and method in OTHER_LEARNERS:
                variants[method] = with_learner(experiment, method)
                continue
            choice = MethodChoice.of(method)
            changed = {k: v for k, v in choice.settings.items() if v != options_of(choice.kind)[k].default}
            flags = (f"--{key.replace('_', '-')} {value}" for key, value in changed.items())
            name = " ".join([method if isinstance(method, str) else choice.kind.flag, *flags])
            if choice.name == experiment.method.name:
                choice = choice.updated(experiment.method.to_dict() | choice.to_dict())
            variants[name] = Experiment(experiment.data, experiment.model, choice, experiment.training)
    if not variants:
        raise InputError("name at least one method")
    if LINEAR in variants:
        raise InputError(f"{LINEAR!r} is the baseline's name; give that method another")
    return variants


def with_learner(experiment: Experiment, learner: str) -> Experiment:
    """One that takes no method, under its own recipe, of the backbone's features if it has any."""
    model = experiment.model
    kept = {key: model[key] for key in OF_THE_ENCODER if key in model}
    if not has_features(model) and (model.backbone or model.pretrained is False):
        kept = {"backbone": "linear"}
    training = {key: value for key, value in experiment.training.items() if key in (*SHARED, "val_share")}
    kept |= {key: model[key] for key in options_of(LEARNERS[learner].Settings) if key in model}
    return Experiment(experiment.data, kept | {"learner": learner}, "erm", training)


def space_of(experiment: Experiment, resolved: Experiment) -> Space:
    """The settings that declare a range and were not given. The rate's range moves with its recipe's value."""
    space: Space = {}
    if resolved.model.learner != "network":
        options = options_of(LEARNERS[resolved.model.learner].Settings)
        ranges = {name: option.field.metadata["search"] for name, option in options.items()}
        return {f"model.{name}": values for name, values in ranges.items() if values and name not in experiment.model}
    for name, option in options_of(Training).items():
        if (values := option.field.metadata.get("search")) and name not in experiment.training:
            space[f"training.{name}"] = values
    if isinstance(rates := space.get(RATE), Range):
        factor = resolved.training.lr / Training.lr
        space[RATE] = Range(rates.low * factor, rates.high * factor, rates.log)
    for name, option in options_of(experiment.method.kind).items():
        if (values := option.field.metadata.get("search")) and name not in experiment.method.settings:
            space[f"method.{setting_key(name)}"] = values
    if experiment.method.settings.get("candidates"):  # Only nearest matching has them.
        space.pop("method.matching", None)
    return space


def with_settings(experiment: Experiment, resolved: Experiment, drawn: Mapping[str, Any]) -> Experiment:
    """The rest of the recipe stays, though giving a rate would turn some of it off. The head's rate keeps its ratio."""
    if not drawn:
        return experiment
    if resolved.model.learner != "network":
        return experiment.updated(model={key.partition(".")[2]: value for key, value in drawn.items()})
    parts: dict[str, dict[str, Any]] = {"training": resolved.without_incidentals()["training"], "method": {}}
    del parts["training"]["precision"], parts["training"]["val_share"]
    if RATE in drawn and resolved.training.head_lr and "head_lr" not in experiment.training:
        parts["training"]["head_lr"] *= drawn[RATE] / resolved.training.lr
    for key, value in drawn.items():
        title, _, name = key.partition(".")
        parts[title][name] = value
    return experiment.updated(**parts)


class Proposer:
    """Optuna's TPE, over the methods and each one's space. The same calls give the same proposals."""

    def __init__(self, spaces: Mapping[str, Space], resolved: Mapping[str, Experiment], seed: int) -> None:
        import optuna

        self.spaces, self.resolved = spaces, resolved
        with _quietly():
            sampler = optuna.samplers.TPESampler(seed=seed % 2**32, constant_liar=True, multivariate=False)
            self.study = optuna.create_study(direction="maximize", sampler=sampler)

    def ask(self, defaults_of: str | None = None) -> tuple[int, str, dict[str, Any]]:
        """A ticket for `tell`, a method, and its settings. `defaults_of` stands for a trial that drew none."""
        with _quietly():
            if defaults_of is not None:
                self.study.enqueue_trial({"method": defaults_of})
            trial = self.study.ask()
            method = trial.suggest_categorical("method", list(self.spaces))
            keys = self.spaces[method] if defaults_of is None else ()
            return trial.number, method, {key: self._draw(trial, method, key) for key in keys}

    def tell(self, ticket: int, merit: float) -> None:
        with _quietly():
            self.study.tell(ticket, merit)

    def _draw(self, trial: Any, method: str, key: str) -> Any:
        values, name = self.spaces[method][key], f"{method}/{key}"
        if not isinstance(values, Range):  # By position, because Optuna takes only plain values.
            return values[trial.suggest_categorical(name, list(range(len(values))))]
        title, _, setting = key.partition(".")
        options = options_of({"training": Training, "model": Model}.get(title, self.resolved[method].method.kind))
        if float not in next(option for own, option in options.items() if setting_key(own) == setting).types:
            return trial.suggest_int(name, int(values.low), int(values.high), log=values.log)
        value = trial.suggest_float(name, values.low, values.high, log=values.log)
        return min(max(float(f"{value:.3g}"), values.low), values.high)  # A user can type it again.


@contextmanager
def _quietly() -> Iterator[None]:
    import optuna

    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(before)
