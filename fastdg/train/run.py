"""What a run is, whatever fits it: its model, its rows, its settings, and the identity that they make."""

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
from fastdg._shared._settings import defaults_of
from fastdg._shared._trials import try_kernels
from fastdg.data.dataset import DomainDataset, with_classes
from fastdg.data.loading import is_rendered
from fastdg.data.runtime import PRECISIONS, Runtime
from fastdg.models import Classifier
from fastdg.train.evaluation import first_output, output_classes
from fastdg.train.method import Method
from fastdg.train.selection import Selection
from fastdg.train.settings import Settings
from fastdg.train.timing import Timing

COMPARED_BY_RANKS = 256  # inputs, which is enough to show that one was given other data


class Run:
    """Making one raises for a mistake in the arguments. It trains and writes nothing.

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
            self.selection = Selection(with_classes(data, classes), val, settings, runtime)
            self.data, self.val = self.selection.data, self.selection.val
            self.settings = replace(settings, select=self.selection.select)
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
        self.selection.runtime = self.runtime.for_evaluation()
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
