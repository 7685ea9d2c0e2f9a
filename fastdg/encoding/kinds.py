"""Every kind of encoder, and a task as they leave it."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from fastdg import identity
from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset, unlabelled
from fastdg.encoding.array import ArrayEncoder, CollatedEncoder
from fastdg.encoding.category import CategoryEncoder
from fastdg.encoding.copies import without_copies
from fastdg.encoding.date import DateEncoder
from fastdg.encoding.encoder import Context, Encoder
from fastdg.encoding.frozen import FrozenEncoder
from fastdg.encoding.image import ImageEncoder
from fastdg.encoding.molecule import FingerprintEncoder, MoleculeEncoder
from fastdg.encoding.number import NumberEncoder
from fastdg.encoding.sentences import SentenceEncoder
from fastdg.encoding.table import TableEncoder
from fastdg.encoding.text import TextEncoder
from fastdg.encoding.vector import VectorEncoder
from fastdg.encoding.words import WordsEncoder
from fastdg.models.blueprint import Blueprint, Frozen
from fastdg.models.small import FOR_VECTORS
from fastdg.reading.task import TEST_INPUTS, Task

KINDS: list[type[Encoder]] = [ArrayEncoder, ImageEncoder, TextEncoder, MoleculeEncoder, CollatedEncoder, FrozenEncoder]
KINDS += [TableEncoder, NumberEncoder, CategoryEncoder, DateEncoder, VectorEncoder, FingerprintEncoder]
KINDS += [WordsEncoder, SentenceEncoder]
ENCODERS = {kind.kind: kind for kind in KINDS}


def restored(state: dict[str, Any]) -> Encoder:
    """From what `state_of` gave."""
    values = dict(state)
    for name, value in state.items():
        if name == "blueprint":
            values[name] = Blueprint(**value)
        elif name == "inputs":
            values[name] = restored(value)
        elif name == "columns":
            values[name] = list(map(restored, value))
    return ENCODERS[values.pop("kind")](**values)


@dataclass(frozen=True, kw_only=True)
class Encoded(Task):
    """A task whose parts are ready to train on."""

    encoder: Encoder
    raw: Task = field(repr=False)  # as it was read
    prepared: DomainDataset = field(repr=False)  # all of its samples, before any frozen backbone
    model: Any = field(repr=False)  # the settings that the encoder was fitted with
    context: Context = field(repr=False)
    unlabelled: DomainDataset | None = field(default=None, repr=False)  # of the new domain, encoded
    raw_unlabelled: DomainDataset | None = field(default=None, repr=False)

    @cached_property
    def digests(self) -> identity.Identity:
        """Of the samples as they were read, since features may differ in their last bits between machines."""
        raw = self.raw.train
        parts = {"training": self.train, "validation": self.val, "test": self.test}
        result = identity.of_data({k: part and part.with_inputs_of(raw) for k, part in parts.items()})
        result |= identity.of_data({"unlabelled": self.raw_unlabelled})
        frozen = [network for network in self.encoder.networks() if isinstance(network, Frozen)]
        weights = [weight for network in frozen for weight in network.state_dict().values()]
        return result | {"the model's frozen weights": digest(*weights)}

    def divided_anew(self, **parts: Any) -> "Encoded":
        """With other subsets of its samples as its parts. What was fitted to the training part is fitted again."""
        task = replace(self, **parts)
        if not self.encoder.depends_on_rows:
            return task
        raw = replace(self.raw, **task.parts_with_inputs_of(unlabelled(self.raw.train.x)))
        return encoded(raw, self.model, replace(self.context, notes=[], skipped={}), is_a_fold=True)


def encoded(task: Task, model: Any, context: Context, is_a_fold: bool = False) -> Encoded:
    """Fit an encoder on the training part, and apply it to all. `model` has an experiment's settings of that name."""
    # Text that no backbone of its own takes is a table of one column.
    kind = "table" if task.kind == "text" and model.backbone in FOR_VECTORS else task.kind
    encoder = ENCODERS[kind].fit(task, model.backbone, context)
    if not is_a_fold:
        task = without_copies(task, encoder, context)
    if model.freeze_backbone:
        encoder = FrozenEncoder.above(encoder, task.train, model, context)
    prepared = encoder.prepare(unlabelled(task.train.x, task.train.collate).subset(task.is_used()), context)
    if not prepared.as_mask()[task.train.positions].any():
        raise InputError(f"no training sample can be read: {next(filter(None, context.skipped.values()))[0]}")
    wish = None if is_a_fold else context.request.unlabelled
    new, raw_new = _unlabelled(encoder, context) if wish and wish != TEST_INPUTS else (None, None)
    values = {one.name: getattr(task, one.name) for one in fields(Task)}
    values |= task.parts_with_inputs_of(encoder.embed(prepared, context))
    if wish == TEST_INPUTS:
        if not (test := values["test"]):
            raise InputError(f"--unlabelled {wish} needs test data: it is for compare, or train with --test-domains")
        new = unlabelled(test.x, test.collate).subset(test.positions)
        raw_new = new.with_inputs_of(task.train)
    values["notes"], values["columns"] = task.notes + context.notes, task.columns | encoder.in_words()
    values["skipped"] = task.skipped | {why: some for why, some in context.skipped.items() if some}
    return Encoded(
        **values,
        encoder=encoder,
        raw=task,
        prepared=prepared,
        model=model,
        context=context,
        unlabelled=new,
        raw_unlabelled=raw_new,
    )


def _unlabelled(encoder: Encoder, context: Context) -> tuple[DomainDataset, DomainDataset]:
    """Encoded, and as it was read."""
    context = replace(context, later=True)
    if not len((later := encoder.read(context.request.unlabelled, context)).names):
        raise InputError(f"found no inputs in {context.request.unlabelled}")
    prepared = encoder.prepare(raw := unlabelled(later.x), context)
    return encoder.embed(prepared, context), prepared.with_inputs_of(raw)
