"""All that Python remembers and a step can reach. A graph holds only while that stays as it was captured."""

import dis
import logging
import random
import re
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdg._shared import _private
from fastdg.data import DomainDataset
from fastdg.train.method import Method, RunContext

# Their code is taken to decide by its arguments, its objects and the global generators alone. Other code is read.
LIBRARIES = {"fastdg", "torch", "numpy", "timm", "torchvision", "transformers", "peft", "einops", "builtins", "math"}
LIBRARIES |= {"abc", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "itertools", "operator"}
LIBRARIES |= {"_functools", "_operator", "numbers", "statistics", "types", "typing", "typing_extensions", "warnings"}
GLOBAL_GENERATORS = {"random"}  # A draw from one shows in its state.
# What these do leaves no trace in any state that can be compared.
UNSEEN_BUILTINS = {"print", "open", "input", "eval", "exec", "globals", "id", "__import__", "breakpoint"}
UNSEEN_CALLS = {"seed", "manual_seed", "fork_rng", "set_rng_state", "setstate", "set_state", "default_rng"}
UNSEEN_CALLS |= {"Random", "SystemRandom", "RandomState", "Generator", "pin_memory", "save", "load", "fromfile"}
OUTSIDE_STEPS: dict[type, set[str]] = {
    object: {"__repr__", "__annotate_func__"},
    nn.Module: {"__init__"},
    Method: {"__init__", "__post_init__", "__setattr__", "__eq__", "__hash__", "_fields", "setup", "draws"}
    | {"between_epochs", "after_training", "earlier_stages", "results", "report"},
}
VALUES = (type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.memory_format, Enum, PurePath)
FIXED = (DomainDataset, RunContext, logging.Logger, re.Pattern, type(Ellipsis))
MOST_VALUES, MOST_DIGESTED = 200_000, 1 << 16  # the second in bytes


class Uncapturable(Exception):
    """Says why, in words that follow "steps are not captured:"."""


class HostState:
    """Of everything that `roots` lead to. Raises `Uncapturable` at a thing whose changes would not show."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.values: dict[str, object] = {}  # by the way to each
        self.tensors: list[Tensor] = []  # those on the device
        self._seen: dict[int, tuple[str, object]] = {}  # It keeps them alive, so that no id is used again.
        for path, root in roots.items():
            self._visit(path, root)

    def difference(self, other: "HostState") -> str | None:
        """The name of something that differs."""
        if self.values == other.values:
            return None
        paths = [*self.values, *other.values]
        return next(path for path in paths if self.values.get(path, self) != other.values.get(path, self))

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, VALUES):
            self.values[path] = value
        elif isinstance(value, float | complex | slice | np.generic):
            self.values[path] = repr(value)  # NaN differs from itself.
        elif isinstance(value, dict | set) and not value:  # as most of a module's hooks are
            self.values[path] = ()
        elif id(value) in self._seen:
            self.values[path] = self._seen[id(value)][0]
        elif len(self.values) > MOST_VALUES:
            raise Uncapturable(f"there is too much Python state to watch, as in {path}")
        else:
            self._seen[id(value)] = path, value
            self.values[path] = self._summary(value)
            for name, part in _parts(path, value):
                self._visit(name, part)

    def _summary(self, value: Any) -> object:
        if isinstance(value, Tensor):
            if value.is_cuda:
                self.tensors.append(value)
                return value.data_ptr(), value.shape, value.stride(), value.dtype, value.requires_grad
            if value.nbytes > MOST_DIGESTED:
                return id(value), value.data_ptr(), _private.writes_to(value)
            return id(value), zlib.crc32(value.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        if isinstance(value, np.ndarray):
            return value.shape, zlib.crc32(value.tobytes())
        if isinstance(value, torch.Generator):
            return value.get_state().numpy().tobytes()
        if isinstance(value, FunctionType):
            return value.__code__
        return id(value) if isinstance(value, (type, ModuleType, *FIXED)) else type(value)


def global_draws() -> dict[str, object]:
    """The states of the host's global generators, by name."""
    _, words, *rest = np.random.get_state()
    return {
        "PyTorch's CPU generator": torch.get_rng_state().numpy().tobytes(),
        "NumPy's generator": (np.asarray(words).tobytes(), *rest),
        "Python's generator": random.getstate(),
    }


def _package(name: str | None) -> str:
    return (name or "builtins").partition(".")[0]


def _parts(path: str, value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Tensor | RunContext | DomainDataset):  # Numbers that a user keeps on these, such as a count.
        yield from ((f"{path}.{name}", part) for name, part in vars(value).items() if isinstance(part, int | float))
    if isinstance(value, (*FIXED, torch.Generator, np.ndarray, np.ufunc)):
        return
    if isinstance(value, Tensor):
        yield from zip((f"{path}'s hooks", f"{path}'s later hooks"), _private.hooks_of(value), strict=True)
        yield f"{path}.grad", value.grad if value.is_leaf else None
    elif isinstance(value, FunctionType):
        yield from _of_function(path, value)
    elif isinstance(value, ModuleType):
        _require_known(value.__name__, path)
    elif isinstance(value, type):
        yield from _of_class(value)
    elif isinstance(value, BuiltinFunctionType):
        _require_known(value.__module__, path)
        if value.__name__ in UNSEEN_CALLS | UNSEEN_BUILTINS:
            raise Uncapturable(f"{path} is `{value.__name__}`, which a replay would not call")
        yield f"{path}'s object", value.__self__
    elif isinstance(value, MethodType):
        yield from ((f"{path}'s object", value.__self__), (f"{path}'s function", value.__func__))
    elif isinstance(value, partial):
        yield path + "'s parts", (value.func, value.args, value.keywords)
    elif isinstance(value, staticmethod | classmethod | property | cached_property):
        yield from ((f"{path}.{name}", getattr(value, name, None)) for name in ("__func__", "fget", "func"))
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield f"{path}'s state", hash(value.getstate())
    elif isinstance(value, np.random.Generator):
        yield f"{path}'s state", value.bit_generator.state
    else:
        yield from _of_object(path, value)


def _of_object(path: str, value: Any) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if isinstance(value, dict):
        yield from ((f"{path}[{key if isinstance(key, VALUES) else id(key)!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"{path}[{place}]", part) for place, part in enumerate(value))
    elif not hasattr(value, "__dict__") or hasattr(kind, "__next__") or any(map(_has_slots, kind.__mro__)):
        raise Uncapturable(f"{path} is a {kind.__name__}, whose state cannot be watched")
    for name, part in getattr(value, "__dict__", {}).items():
        if name in (_private.MODULES, _private.PARAMETERS, _private.BUFFERS):
            yield from ((f"{path}.{key}", one) for key, one in part.items())
        elif not (isinstance(value, nn.Module) and name in _private.IDLE_IN_MODULES):
            yield f"{path}.{name}", part
    if _package(kind.__module__) not in LIBRARIES:
        yield f"{path}'s class", kind


def _has_slots(kind: type) -> bool:
    return bool(vars(kind).get("__slots__"))


def _of_class(kind: type) -> Iterator[tuple[str, object]]:
    unused = {name for base in kind.__mro__ for name in OUTSIDE_STEPS.get(base, ())}
    for base in kind.__mro__:
        if _package(base.__module__) in LIBRARIES:
            continue
        _require_known(base.__module__, base.__name__)
        for name, part in vars(base).items():
            is_bookkeeping = name == "_abc_impl" or (name.startswith("__") and not callable(part))
            if name not in unused and not is_bookkeeping:
                yield f"{base.__name__}.{name}", part


def _of_function(path: str, function: FunctionType) -> Iterator[tuple[str, object]]:
    code, package = function.__code__, _package(function.__globals__.get("__name__"))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            held = cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue
        if package == "fastdg" or package not in LIBRARIES or isinstance(held, FunctionType):  # which it decorates
            yield f"{path}'s {name}", held
    if package in LIBRARIES:
        return
    title, (loaded, attributes, imported) = function.__qualname__, _names(code)
    if unseen := (loaded & UNSEEN_BUILTINS - function.__globals__.keys()) | ((loaded | attributes) & UNSEEN_CALLS):
        raise Uncapturable(f"{title} uses `{min(unseen)}`, which a replay would not call")
    if unknown := {name for name in imported if _package(name) not in LIBRARIES | GLOBAL_GENERATORS}:
        raise Uncapturable(f"{title} imports {min(unknown)}, whose state cannot be watched")
    yield f"{path}'s defaults", (function.__defaults__, function.__kwdefaults__, vars(function))
    for name in sorted(loaded & function.__globals__.keys()):
        yield from _of_global(f"{title}'s {name}", function.__globals__[name], attributes)


def _of_global(path: str, value: object, attributes: frozenset[str], depth: int = 0) -> Iterator[tuple[str, object]]:
    """Of a user's own module, only what the code names."""
    yield path, value
    if isinstance(value, ModuleType) and _package(value.__name__) not in LIBRARIES | GLOBAL_GENERATORS:
        if depth > len(attributes):
            raise Uncapturable(f"{path} leads through modules without end")
        for name in sorted(attributes & vars(value).keys()):
            yield from _of_global(f"{path}.{name}", vars(value)[name], attributes, depth + 1)


def _require_known(module: str | None, path: str) -> None:
    """Refuses the clock, files and the like, and compiled code that may keep state of its own."""
    package = _package(module)
    if package in LIBRARIES | GLOBAL_GENERATORS | {"__main__"}:
        return
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ".py"
    if package in sys.stdlib_module_names or not file.endswith(".py"):
        raise Uncapturable(f"{path} comes from {package}, whose state cannot be watched")


@cache
def _names(code: CodeType) -> tuple[frozenset[str], ...]:
    """The globals, the attributes and the imports that it names, with the functions within it."""
    kinds = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"), ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "IMPORT_FROM")
    instructions = list(dis.get_instructions(code))
    own = [{one.argval for one in instructions if one.opname in kind} for kind in (*kinds, ("IMPORT_NAME",))]
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return tuple(frozenset().union(*sets) for sets in zip(own, *inner, strict=True))
