"""What a run is, whatever fits it: its model, its rows and its settings, the identity that they make, its scores."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any

import torch

from fastdg import identity, migrations
from fastdg._shared import _backends
from fastdg._shared._digest import plain
from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg._shared._settings import defaults_of
from fastdg._shared._trials import try_kernels
from fastdg.data.dataset import DomainDataset, with_classes
from fastdg.data.loading import is_rendered
from fastdg.data.runtime import PRECISIONS, Runtime
from fastdg.data.sampling import hold_out
from fastdg.models import Classifier
from fastdg.objectives import selections
from fastdg.train.evaluation import Observed, constant_guess, first_output, fixed_sample, observe, output_classes
from fastdg.train.method import Method
from fastdg.train.settings import Settings
from fastdg.train.timing import Timing

COMPARED_BY_RANKS = 256  # inputs, which is enough to show that one was given other data


class Run:
    """Making one raises for a mistake in the arguments. It trains and writes nothing.

    `data` is what is left to train on, and `val` what validates, if anything does.
    `described` is more for its `config`, such as where its data came from.
    """

    def __init__(
        self,
        model: Classifier,
        data: DomainDataset,
        method: Method,
        val: float | DomainDataset | None,
        settings: Settings,
        runtime: Runtime,
        described: dict[str, Any] | None = None,
        unlabelled: DomainDataset | None = None,
    ) -> None:
        if not isinstance(method, Method):
            raise TypeError(f"method must be a method object, such as fastdg.method(name) gives, got {method!r}")
        settings = method.training_settings(settings)
        if not any(p.requires_grad for p in model.parameters()):
            raise InputError("the model has no parameters to train")
        runtime = replace(runtime.suited_to(model.featurizer, data), micro_batch=settings.micro_batch)
        self.model, self.runtime, self.ranks = model.to(runtime.device), runtime, runtime.ranks
        self.given = data
        self.unlabelled = unlabelled if method.aligns else None
        self.kernel_checks: dict[str, str] = {}
        self.timing = Timing()
        self.digests_of_inputs: Callable[[], identity.Identity] | None = None  # if not those of the encoded rows

        _backends.used.clear()
        with runtime.seeded(settings.seed, "set-up"):
            classes = output_classes(model, data, runtime)
            self.usual = data.goal.metrics[0]
            self.select = settings.select or self.usual
            if self.select not in selections(data.goal):
                raise InputError(f"select must be one of {', '.join(selections(data.goal))}, got {self.select!r}")
            self.settings = replace(settings, select=self.select)
            self.data, self.val = _split(with_classes(data, classes), val, settings.seed)
            if self.val is None and (settings.patience or settings.average_weights == "swad"):
                raise InputError(f"{'patience' if settings.patience else 'swad'} needs validation data")
            model.classes = classes
            self.rows = _standardised(self.data, model) if data.goal.has_units else self.data  # as they are learnt
            self._describe(method, val, described or {})
            if self.ranks.world > 1:
                thinned = self.data.subset(torch.arange(0, len(self.data), 1 + len(self.data) // COMPARED_BY_RANKS))
                digests = identity.of_data(self._parts(), inputs=False) | identity.of_data({"sampled": thinned})
                first, *others = self.ranks.gather(self.chosen | self.contents | identity.of_layers(model) | digests)
                for rank, other in enumerate(others, 1):
                    identity.require_same(other, first, f"rank {rank}")
                self.ranks.copy_first(model)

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
        contents = method.setting_digests()
        self.config |= {keys[name]: "given" for name in contents}
        self.contents = {f"the contents of {name}": value for name, value in contents.items()}
        self.chosen = plain({k: v for k, v in self.config.items() if k not in identity.INCIDENTAL or k not in common})
        self.defaults = plain(
            {keys[name]: value for name, value in defaults_of(method).items()} | defaults_of(Settings)
        )

    def _parts(self) -> dict[str, DomainDataset | None]:
        return {"training": self.data, "validation": self.val, "unlabelled": self.unlabelled}

    @cached_property
    def digests(self) -> identity.Identity:
        """With the settings that were `chosen`, they are the run's identity."""
        inputs = (self.digests_of_inputs or partial(identity.of_data, self._parts()))()
        return identity.of_layers(self.model) | inputs | self.contents

    def require_continues(self, saved: identity.Identity, where: str) -> None:
        """A setting that `saved` lacks had its default there."""
        now = self.chosen | self.digests | migrations.as_it_would_record(saved, self.model, self._parts())
        if self.runtime.automatic:  # Resuming takes the precision that was saved.
            del now["precision"]
        identity.require_resumable(self.defaults | saved, now, where)

    def use_precision(self, name: str) -> None:
        self.runtime = replace(self.runtime, precision=PRECISIONS[name])
        self.config["precision"] = self.chosen["precision"] = name

    def prepare_device(self, ops: Sequence[str] = ()) -> None:
        runtime = self.runtime
        if runtime.device.type != "cuda":
            return
        if runtime.loader.dtype != torch.float64:  # which no kernel serves
            dtype, width = torch.float32, 0
            if ops:
                features = first_output(self.model.featurizer, self.data, runtime, runtime.precision)
                dtype, width = features.dtype, features.numel()
            loading = "augment" if is_rendered(self.data) else "mix_gather"
            self.kernel_checks = try_kernels((loading, *ops), runtime.device, dtype, width, self.ranks.gather)
        for part in filter(None, self._parts().values()):
            runtime.loader.keep_on_device(part)

    def observe(self, model: Classifier, data: DomainDataset, detail: bool = False) -> Observed:
        with self.runtime.seeded(self.settings.seed, "evaluation"):
            return observe(model, data, self.runtime.for_evaluation(), detail, scores=detail or "auroc" in self.select)

    def observed_splits(
        self, observe: Callable[[DomainDataset], Observed], test: DomainDataset | None = None
    ) -> dict[str, Observed]:
        """A large training set is scored on a sample: a whole pass would cost a third of an epoch."""
        parts = {"train": self.data.subset(fixed_sample(self.data)), "val": self.val, "test": test}
        with self.timing.of("evaluation"):
            return {name: observe(part) for name, part in parts.items() if part}

    def results(self, observed: dict[str, Observed], of_training: dict[str, Any]) -> dict[str, Any]:
        """As `results.json` has them."""
        with self.timing.of("evaluation"):
            splits = {name: observed[name].scores() if name in observed else None for name in ("train", "val", "test")}
            measures = self.ranks.on_first(lambda: {name: seen.measures() for name, seen in observed.items()})
        headline = dict.fromkeys(["accuracy", self.usual, self.select])
        return {
            "config": self.config,
            "digests": self.digests,
            "classes": self.model.classes,
            "backends": dict(_backends.used),
            "kernel_checks": self.kernel_checks,
            **{f"{name}_{key}": scores and scores.get(key) for key in headline for name, scores in splits.items()},
            "worst_group_accuracy": splits["test"] and splits["test"].get("worst_group_accuracy"),
            **of_training,
            "splits": splits,
            "constant_guess": {name: constant_guess(self.data, seen.data) for name, seen in observed.items()},
            "measures": measures,
            "training_samples": len(self.data),
            "timing": self.timing.so_far(),
        }


def _split(
    data: DomainDataset, val: float | DomainDataset | None, seed: int
) -> tuple[DomainDataset, DomainDataset | None]:
    if isinstance(val, DomainDataset):
        if not len(val):
            raise InputError("val has no samples")
        if val.objective != data.objective:
            raise InputError(f"val has the objective {val.objective}, but the data has {data.objective}")
        return data, with_classes(val, data.classes)
    if val is not None and not (isinstance(val, int | float) and 0 <= val < 1):
        raise InputError(f"val must be a share in [0, 1) or a DomainDataset, got {val!r}")
    return hold_out(data, val, generator_for(seed, "hold-out")) if val else (data, None)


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
