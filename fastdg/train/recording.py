"""The batch that a step is captured on. It notes whatever the step takes from the host, for a replay to take anew."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from fastdg._shared._numeric import accumulating
from fastdg._shared._private import tree_map
from fastdg.data.transfer import ALIGNMENT
from fastdg.train.batches import Batch, Draw, Places, columns_of
from fastdg.train.host_state import Uncapturable

T = TypeVar("T")
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
# A tensor may stand for the number in these. Anywhere else the number is read on the host.
ON_THE_DEVICE = {"add", "sub", "mul", "div", "truediv", "rsub", "radd", "rmul", "iadd", "isub", "imul", "idiv"}


class Tape:
    """A step's questions to the host, in order. An answer must either stay the same, or goes to a place in `buffer`."""

    def __init__(self, batch: Batch, buffer: Tensor) -> None:
        self.buffer, self.used = buffer, 0  # bytes, on the device
        self.batch = replace(batch)  # with its generator at the start
        self.entries: list[tuple[Callable[[Batch], Any], Any, list[int] | None]] = []
        self.exact_read: str | None = None  # a changing number that the step needs on the host as it is

    def read(self, question: Callable[[Batch], T]) -> T:
        self.entries.append((question, answer := question(self.batch), None))
        return answer

    def feed(self, make: Callable[[Batch], dict[str, Tensor]]) -> dict[str, Tensor]:
        made, starts, fed = make(self.batch), [], {}
        for name, tensor in made.items():
            start, self.used = self.used, self.used + -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
            if self.used > len(self.buffer):
                raise Uncapturable(f"the step takes more than {len(self.buffer) >> 20} MiB from the host")
            fed[name] = self.buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            starts.append(start)
        self.entries.append((make, _layout(made), starts))
        return fed

    def number(self, of: Callable[[Batch], float], dtype: torch.dtype) -> Tensor:
        return self.feed(lambda batch: {"": torch.tensor(of(batch), dtype=dtype, device="cpu")})[""]

    def answers(self, batch: Batch) -> list[tuple[int, Tensor]] | None:
        """What to `send` before a replay on `batch`, or None if its step would go another way."""
        batch, answers = replace(batch), list[tuple[int, Tensor]]()
        for question, expected, starts in self.entries:
            answer = question(batch)
            if (answer if starts is None else _layout(answer)) != expected:
                return None
            if starts is not None:
                answers += zip(starts, answer.values(), strict=True)
        return answers

    def send(self, answers: list[tuple[int, Tensor]]) -> None:
        if not answers:
            return
        packed = torch.empty(self.used, dtype=torch.uint8, device="cpu", pin_memory=True)
        array = packed.numpy()
        for start, tensor in answers:
            array[start : start + tensor.nbytes] = tensor.numpy().ravel().view(np.uint8)
        self.buffer[: self.used].copy_(packed, non_blocking=True)


def _layout(tensors: dict[str, Tensor]) -> list[object]:
    return [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]


class Changing:
    """A number such as `batch.progress`. With numbers it gives another, and with a tensor it is fed to the device.

    It is no subclass of `float`, whose value C code could take unnoticed.
    """

    def __init__(self, tape: Tape, name: str, of: Callable[[Batch], Any]) -> None:
        self._tape, self._name, self._of = tape, name, of

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` must answer as it does in an eager step.
        return type(self._of(self._tape.batch))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._exactly(lambda value: value), name)

    def __bool__(self) -> bool:
        return self._tape.read(lambda batch: bool(self._of(batch)))

    def _exactly(self, convert: Callable[..., T], *others: Any) -> T:
        self._tape.exact_read = self._name
        return convert(self._tape.read(self._of), *others)

    def _derived(self, function: Callable[..., Any], *values: Any) -> Any:
        if any(isinstance(value, Tensor) for value in values):
            return self.__torch_function__(function, (), values)
        if not all(isinstance(value, int | float) for value in values):
            return function(*map(_read, values))
        parts = [value._of if type(value) is Changing else partial(_constant, value) for value in values]
        result = Changing(self._tape, self._name, lambda batch: function(*[part(batch) for part in parts]))
        return bool(result) if isinstance(result, bool) else result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        tensors = [value for value in args if isinstance(value, Tensor) and value.is_cuda and value.is_floating_point()]
        name = getattr(function, "__name__", "")
        if kwargs or len(args) != 2 or not tensors or name.strip("_") not in ON_THE_DEVICE:
            return function(*tree_map(_read, args), **tree_map(_read, kwargs or {}))
        dtype, wide = tensors[0].dtype, accumulating(tensors[0].dtype)  # PyTorch computes with a number in `wide`.
        fed = [one._tape.number(one._of, wide) if type(one) is Changing else one.to(wide) for one in args]
        result = function(*fed)
        return args[0].copy_(result) if result is fed[0] and wide != dtype else result.to(dtype)


def _constant(value: T, batch: Batch) -> T:
    return value


def _read(value: Any) -> Any:
    return value._exactly(lambda number: number) if type(value) is Changing else value


def _give_operators() -> None:
    def forward(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *others: self._derived(function, self, *others)

    def reflected(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: self._derived(function, other, self)

    def exact(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *others: self._exactly(function, *others)

    for name in (*ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs"):
        setattr(Changing, f"__{name}__", forward(getattr(operator, name)))
    for name in ARITHMETIC:
        setattr(Changing, f"__r{name}__", reflected(getattr(operator, name)))
    Changing.__round__ = forward(round)  # type: ignore[attr-defined]
    for convert in (float, int, str, repr, format, hash, operator.index):
        setattr(Changing, f"__{convert.__name__}__", exact(convert))


_give_operators()


class _Shares:
    def __len__(self) -> int:
        return 1

    def __getitem__(self, rank: int) -> NoReturn:
        raise Uncapturable("the step reads batch.shares on the host")


@dataclass(frozen=True)
class RecordedBatch(Batch):
    """Of a single rank. `twin` finds the same part of a later batch, of which only the host's side is used."""

    tape: Tape = field(kw_only=True)
    twin: Callable[[Batch], Batch] = field(kw_only=True)

    @staticmethod
    def of(batch: Batch, tape: Tape) -> RecordedBatch:
        values: dict[str, Any] = {name: getattr(batch, name) for name in Batch.__dataclass_fields__}
        values["shares"] = _Shares()
        for name in ("step", "progress", "seed", "epoch_seed"):
            values[name] = Changing(tape, f"batch.{name}", operator.attrgetter(name))
        return RecordedBatch(**values, tape=tape, twin=lambda later: later)

    @property
    def generator(self) -> torch.Generator:
        raise Uncapturable("the step draws from batch.generator on the host")

    def same_chance(self, key: int) -> AbstractContextManager[None]:
        raise Uncapturable("the step seeds the GPU's generator, through batch.same_chance")

    def from_host(self, make: Callable[[Batch], dict[str, Tensor]]) -> dict[str, Tensor]:
        return self.tape.feed(lambda later: make(self.twin(later)))

    def ramp(self, of: Callable[[float], float]) -> float | Tensor:
        return self.tape.number(lambda later: of(later.progress), accumulating(self.runtime.loader.dtype))

    def _read(self, question: Callable[[Batch], T]) -> T:
        return self.tape.read(lambda later: question(self.twin(later)))

    def _parts(self, places_in: Callable[[Batch], Places]) -> Iterator[Batch]:
        key = f"parts {len(self.tape.entries)}"  # under which each later batch keeps its own

        def cut(batch: Batch) -> list[int]:
            indices, (places,) = batch.shares[0].indices(), places_in(batch)
            vars(batch)[key] = [(own, replace(batch, shares=[Draw(indices[own])], counts=[len(own)])) for own in places]
            return [len(own) for own in places]

        def columns(place: int, batch: Batch) -> dict[str, Tensor]:
            own, part = vars(batch)[key][place]
            return columns_of(batch.data, part.shares[0].samples) | {"own": own}

        def twin(place: int, later: Batch) -> Batch:
            part: Batch = vars(self.twin(later))[key][place][1]
            return part

        def part(place: int, count: int) -> Batch:
            sent = self.from_host(partial(columns, place))
            return replace(
                self,
                x=self._rows_of_x(sent["own"]),
                labels=sent["labels"],
                domains=sent["domains"],
                extras={},
                companions=None,
                counts=[count],
                twin=partial(twin, place),
            )

        if self.data.collate is not None:
            raise Uncapturable("the parts of a collated batch are loaded on the host")
        for place, count in enumerate(self._read(cut)):
            yield part(place, count)
