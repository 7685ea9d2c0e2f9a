"""Which of an experiment's settings apply to its learner."""

from fastdg._shared._errors import InputError
from fastdg.experiment.config import Config
from fastdg.experiment.schema import Training
from fastdg.experiment.section import options_of
from fastdg.experiment.setup import Setup
from fastdg.learners import LEARNERS

FOR_EVERY_LEARNER = ("seed", "select", "val_share", "device", "precision", "workers", "micro_batch", "tag")
OF_A_LOOP = [name for name in options_of(Training) if name not in FOR_EVERY_LEARNER]


def not_applying(experiment: Setup) -> dict[str, list[str]]:
    """By section. Another learner's setting may stand at its default, as it does in every `config.yaml`."""
    model, kind = experiment.model, LEARNERS[experiment.model.learner]
    others = (options_of(other.Settings).items() for other in LEARNERS.values() if other is not kind)
    unused = [name for own in others for name, option in own if model.get(name, option.default) != option.default]
    if kind.takes_methods:
        return {"model": unused}
    unused += [name for name in ("mean", "std") if model.get(name) and kind.module and not model.freeze_backbone]
    unused += ["adapter"] if model.adapter not in ("adapter", "linear") else []
    return {"model": unused, "training": [name for name in OF_A_LOOP if name in experiment.training]}


def require_all_apply(experiment: Setup) -> None:
    if flags := [f"--{name.replace('_', '-')}" for names in not_applying(experiment).values() for name in names]:
        verb = "does" if len(flags) == 1 else "do"
        raise InputError(f"{', '.join(flags)} {verb} not apply to --learner {experiment.model.learner}")


def what_applies(experiment: Setup) -> Config:
    unused = not_applying(experiment)
    return {t: {k: v for k, v in own.items() if k not in unused.get(t, ())} for t, own in experiment.to_dict().items()}
