"""A method by name: built in, or `FILE.py:CLASS`."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from fastdg import identity
from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg.data.decoded import file_digest
from fastdg.experiment.imported import of_imported
from fastdg.experiment.section import Section, options_of
from fastdg.methods import METHODS
from fastdg.train.method import Method, settings_of

DEFAULT_METHOD = "matchdg"
OWN_NAME = "method.name"  # the key of a setting that is itself called `name`


@dataclass(frozen=True)
class MethodChoice:
    """`name` is None where the method was left out. `kind` is then the default one."""

    name: str | None
    kind: type[Method]
    settings: Section

    @staticmethod
    def of(method: Any) -> "MethodChoice":
        """From a name, a mapping of `name` and settings, or a method. All of a method's settings count as given."""
        if isinstance(method, MethodChoice):
            return method
        if isinstance(method, Method):
            return _from_instance(method)
        if not isinstance(method, str | Mapping):
            raise InputError(f"method must be a name, a mapping or a method object, got {method!r}")
        given = {"name": method} if isinstance(method, str) else dict(method)
        name = given.pop("name", None)
        return _with_settings(name, find_method(name), given)

    def to_dict(self) -> dict[str, Any]:
        settings = {setting_key(name): value for name, value in self.settings.items()}
        return settings if self.name is None else {"name": self.name, **settings}

    def updated(self, given: Mapping[str, Any]) -> "MethodChoice":
        """A class that this has already is not looked up again: it may have no file."""
        if given.get("name", self.name) != self.name:
            return MethodChoice.of(given)
        return _with_settings(self.name, self.kind, {key: value for key, value in given.items() if key != "name"})

    def build(self) -> Method:
        return self.kind(**self.settings)

    def source(self) -> identity.Identity:
        """A digest of a user's own method. Of one in the running script, which has much else, only its class."""
        module = sys.modules.get(self.kind.__module__)
        if self.kind in METHODS.values() or not os.path.isfile(file := getattr(module, "__file__", None) or ""):
            return {}
        if self.kind.__module__ == "__main__":
            return {"the source of the method's class": digest(inspect.getsource(self.kind))}
        return {"the source of the method": getattr(module, "__digest__", None) or file_digest(file)} | of_imported(
            file
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process must read a method's file for itself."""
        if self.kind.__module__.startswith(_MODULES):
            return MethodChoice.of, (self.to_dict(),)
        return MethodChoice, (self.name, self.kind, self.settings)


def setting_key(name: str) -> str:
    return OWN_NAME if name == "name" else name


def _with_settings(name: str | None, kind: type[Method], given: Mapping[str, Any]) -> MethodChoice:
    settings = {"name" if key == OWN_NAME else key: value for key, value in given.items()}
    return MethodChoice(name, kind, Section("method", kind, settings))


def _from_instance(method: Method) -> MethodChoice:
    kind = type(method)
    for field in settings_of(kind):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.name not in options_of(kind) and getattr(method, field.name) != default:
            raise InputError(f"{kind.__name__}'s {field.name} cannot be written down; train this method with fit")
    name = next((flag for flag in METHODS if METHODS[flag] is kind), None)
    if name is None:
        name = f"{getattr(inspect.getmodule(kind), '__file__', kind.__module__)}:{kind.__name__}"
    return MethodChoice(name, kind, Section("method", kind, {key: getattr(method, key) for key in options_of(kind)}))


def find_method(name: str | None) -> type[Method]:
    if name is None:
        return METHODS[DEFAULT_METHOD]
    if isinstance(name, str) and name in METHODS:
        return METHODS[name]
    file, _, class_name = str(name).rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"unknown method {name!r}; use one of {', '.join(METHODS)}, or FILE.py:CLASS")
    kind = getattr(_import_file(Path(file).expanduser()), class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, Method)) or kind is Method:
        raise InputError(f"{file} has no subclass of fastdg.Method named {class_name!r}")
    return kind


_MODULES = "fastdg_method_"


def _import_file(path: Path) -> ModuleType:
    """Once for each path and contents. It stays in `sys.modules`, where its annotations are looked up."""
    if not path.is_file():
        raise FileNotFoundError(f"the method's file {path} does not exist")
    source = path.read_bytes()
    name = _MODULES + digest(bytes(path.resolve()), source)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        vars(module)["__digest__"] = digest(source)
        try:
            # From the bytes that were read: Python's own cache misses an edit of the same size within a second.
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            where = f"{path}, line {lines[-1]}," if lines else path
            raise InputError(f"{where} raised {type(error).__name__}: {error}") from error
    return sys.modules[name]
