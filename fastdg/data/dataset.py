"""`DomainDataset`: inputs of any kind, beside the small integer columns that describe them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, StackDataset

from fastdg._shared._errors import InputError
from fastdg.data.labels import Name, encode_labels, encode_names
from fastdg.objectives import OBJECTIVES, Objective

QUANTILES = 10  # the strata of a regression target


class Benchmark(Protocol):
    """A published data set's own way of scoring."""

    name: str

    def answers(self, outputs: Tensor) -> Tensor:
        """What it needs of a batch of a model's outputs."""

    def scores(self, answers: Tensor, positions: Tensor) -> dict[str, Any]: ...


class DomainDataset:
    """Samples with a label, a domain and, optionally, the object that they show.

    Args:
        x: a tensor, array, SciPy sparse array, memory map, dictionary of those, or map-style Dataset (of inputs, or
            of tuples that start with the input).
            An input may be a dictionary of tensors. `x` is neither copied nor read here.
        labels: as the objective takes them. For "classification", each sample's class, as integers or names. For
            "regression", floats `[N]` or `[N, T]`. For "multilabel", `[N, C]` of 0, 1, or NaN for unknown. For
            "tokens", a sequence of integers for each sample: one for each position, and -100 for none.
        domains: each sample's domain, as integers or names.
        objects: equal for samples that show the same thing. A negative integer or an empty name means unknown.
        objective: "classification", "regression", "multilabel" or "tokens".
        strata: the classes by which methods pair samples, if not the labels' classes or a regression's quantiles.
        collate: turns a list of `x`'s items, which may then be anything, into a batch for the model.

    Attributes:
        classes, domain_names: the distinct values, ascending. Subsets keep the whole lists, so ids never shift.
            Under the other objectives, `classes` numbers the model's outputs.
        labels, domains: int64 positions in those lists. Under the other objectives, `labels` has the values.
        objects: int64 ids, -1 where unknown, or None.
        positions: where in `x` each sample is.
    """

    names: Any = None  # by position, what `predict` calls each sample of the user's file, if not its position

    def __init__(
        self,
        x: Any,
        labels: Any,
        domains: Any,
        objects: Any = None,
        *,
        objective: str = "classification",
        strata: Any = None,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        x = StackDataset(**{k: _by_position(v) for k, v in x.items()}) if isinstance(x, Mapping) else _by_position(x)
        if not (hasattr(x, "__getitem__") and hasattr(x, "__len__")) or isinstance(x, str):
            raise TypeError(f"x must be a tensor, an array or a map-style Dataset, got {type(x).__name__}")
        if objective not in OBJECTIVES:
            raise InputError(f"objective must be one of {', '.join(OBJECTIVES)}, got {objective!r}")
        if collate is not None and not callable(collate):
            raise TypeError(f"collate must be a function of a list of inputs, got {type(collate).__name__}")
        if collate is None and isinstance(x, np.ndarray) and x.dtype.kind in "OSU":
            raise TypeError(f"without a collate, x must hold numbers, got an array of {x.dtype}")
        self.x, self.objective, self.collate = x, objective, collate
        self.positions = torch.arange(len(x))
        self.benchmark: Benchmark | None = None
        self.units: Tensor | None = None  # equal for samples that no split may part, such as one patient's
        self.units_bind_inner_folds = True  # those by which a learner chooses its own penalty or size
        self.classes, self.labels = encode_labels(self.goal, labels, len(x))
        self.domain_names, self.domains = encode_names("domains", domains, len(x))
        self._strata = None if strata is None else encode_names("strata", strata, len(x))[1]
        self.objects: Tensor | None = None
        if objects is not None:
            names, ids = encode_names("objects", objects, len(x))
            unknown = torch.tensor(
                [name == "" if isinstance(name, str) else name < 0 for name in names], dtype=torch.bool
            )
            self.objects = ids.masked_fill(unknown[ids], -1)

    @property
    def goal(self) -> Objective:
        # What `objective` names.
        return OBJECTIVES[self.objective]

    @property
    def strata(self) -> Tensor | None:
        """Int64 ids, or None where the objective has no classes and none were given.

        A regression's are the deciles of its first target among these samples, so held-out ones have no say.
        """
        if self._strata is not None:
            return self._strata
        if self.goal.has_classes:
            return self.labels
        if not self.goal.has_units:
            return None
        target = (self.labels if self.labels.dim() == 1 else self.labels[:, 0]).contiguous()
        return torch.searchsorted(target.sort().values, target) * QUANTILES // max(len(target), 1)

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        kind = self.goal.in_words(len(self.classes))
        return f"DomainDataset({len(self)} samples, {kind}, domains {self.present_domains()})"

    def present_domains(self) -> list[Name]:
        """The domains that have a sample here."""
        return [self.domain_names[i] for i in self.domains.bincount().nonzero()[:, 0].tolist()]

    def groups(self) -> Tensor:
        """An id for each sample's pair of class and domain. Under other objectives, its stratum is its class."""
        classes = self.labels if self.goal.has_classes else self.strata
        return self.domains if classes is None else classes * len(self.domain_names) + self.domains

    def subset(self, keep: Tensor | slice) -> DomainDataset:
        """The samples that a mask, indices or a slice pick, sharing this data set's inputs."""
        if isinstance(keep, Tensor) and keep.dtype == torch.bool and len(keep) == len(self) and keep.all():
            keep = slice(None)  # which copies nothing
        part = copy.copy(self)
        part.positions, part.labels, part.domains = self.positions[keep], self.labels[keep], self.domains[keep]
        part.objects = None if self.objects is None else self.objects[keep]
        part.units = None if self.units is None else self.units[keep]
        part._strata = None if self._strata is None else self._strata[keep]
        return part

    def at_positions(self, positions: Tensor) -> DomainDataset:
        """Its samples that are at these places in `x`, in that order."""
        order = self.positions.argsort()
        return self.subset(order[torch.searchsorted(self.positions[order], positions)])

    def as_mask(self) -> Tensor:
        # Which items of `x` are its samples. `isin` and `unique` would take forty times the memory.
        return torch.zeros(len(self.x), dtype=torch.bool).index_fill_(0, self.positions, True)

    def with_inputs(self, x: Any, collate: Callable[[list[Any]], Any] | None = None) -> DomainDataset:
        """The same samples in another form, such as the features of some images."""
        result = copy.copy(self)
        result.x, result.collate = x, collate
        return result

    def with_inputs_of(self, other: DomainDataset) -> DomainDataset:
        """The same samples in the form that `other` has."""
        return self.with_inputs(other.x, other.collate)

    def split(
        self, test_domains: Iterable[Name], train_domains: Iterable[Name] | None = None
    ) -> tuple[DomainDataset, DomainDataset]:
        """Return `(train, test)`. Training takes every other domain unless `train_domains` names some."""
        train, test = choose_domains(self.present_domains(), test_domains, train_domains)
        return self.subset(self.in_domains(train)), self.subset(self.in_domains(test))

    def in_domains(self, names: Iterable[Name]) -> Tensor:
        """Which samples are in one of these domains."""
        wanted = set(names)
        return torch.tensor([name in wanted for name in self.domain_names], dtype=torch.bool)[self.domains]


def unlabelled(x: Any, collate: Callable[[list[Any]], Any] | None = None) -> DomainDataset:
    x = _by_position(x)
    blank = torch.zeros(len(x), dtype=torch.int64)
    return DomainDataset(range(len(x)), blank, blank).with_inputs(x, collate)


def with_classes(data: DomainDataset, classes: list[Name]) -> DomainDataset:
    """`data` with its labels as positions in `classes`, so that data sets built apart agree."""
    result = copy.copy(data)
    result.classes = list(classes)
    if data.goal.has_classes:
        position = {name: i for i, name in enumerate(classes)}
        result.labels = torch.tensor([position.get(name, -1) for name in data.classes])[data.labels]
        if (result.labels < 0).any():
            unknown = data.classes[int(data.labels[result.labels < 0][0])]
            raise InputError(f"the data has the class {unknown!r}, for which the model has no output")
    elif len(data.classes) > len(classes) or (not data.goal.has_positions and len(data.classes) < len(classes)):
        raise InputError(f"the labels are for {len(data.classes)} outputs, but the model has {len(classes)}")
    return result


def _by_position(x: Any) -> Any:
    """pandas looks an integer up in its index, which would pair a shuffled table's inputs with the wrong labels."""
    if isinstance(x, IterableDataset) and type(x).__getitem__ is IterableDataset.__getitem__:
        raise TypeError("x must be a map-style Dataset: samples are drawn by position, and an IterableDataset has none")
    if hasattr(x, "iloc"):
        return x.to_numpy()
    return LazyRows(x) if is_sparse(x) else x


class NameOrIndex(str):
    """A domain as DomainLab's commands give it: its name or, if there is none such, its place among the names."""


def choose_domains(
    present: Sequence[Name], test_domains: Iterable[Name], train_domains: Iterable[Name] | None
) -> tuple[list[Name], list[Name]]:
    """Check a choice of domains and return `(train, test)` as `present` spells them: "15" finds 15."""
    by_text = {str(name): name for name in present}
    listing = f"the domains are {', '.join(list(by_text)[:50])}{', ...' * (len(by_text) > 50)}"

    def spelling(name: Name) -> str:
        indexed = (
            isinstance(name, NameOrIndex) and name not in by_text and name.isdecimal() and int(name) < len(present)
        )
        return str(present[int(name)] if indexed else name)

    def find(role: str, names: Iterable[Name]) -> list[Name]:
        texts = [spelling(name) for name in ([names] if isinstance(names, Name) else names)]
        if unknown := [text for text in texts if text not in by_text]:
            raise InputError(f"unknown {role} domain {unknown[0]!r}; {listing}")
        wanted = set(texts)
        return [name for text, name in by_text.items() if text in wanted]

    test = find("test", test_domains)
    tested = set(test)
    train = (
        [name for name in present if name not in tested] if train_domains is None else find("training", train_domains)
    )
    if both := [name for name in train if name in tested]:
        raise InputError(f"{both[0]!r} is both a training and a test domain; {listing}")
    if not train:
        raise InputError(f"no domain is left to train on; {listing}")
    return train, test


class LazyRows:
    """A SciPy sparse array, or a memory map of any numbers. `offset` is subtracted before they become float32."""

    def __init__(self, array: Any, offset: NDArray[np.float64] | None = None) -> None:
        self.array, self.offset = array.tocsr() if is_sparse(array) else array, offset
        self.shape: tuple[int, ...] = array.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> NDArray[np.float32]:
        if isinstance(rows, int | np.integer):
            first: NDArray[np.float32] = self[np.array([rows])][0]
            return first
        some = self.array[rows].toarray() if is_sparse(self.array) else self.array[rows]
        return np.asarray(some if self.offset is None else some - self.offset, np.float32)


def is_sparse(x: Any) -> bool:
    """Without importing SciPy."""
    return hasattr(x, "tocsr")
