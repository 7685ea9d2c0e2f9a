"""Flags made from the methods' dataclass fields, so that a new method needs no code here."""

import argparse
from dataclasses import Field
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from fastdg.methods import METHODS
from fastdg.train.method import Method, settings_of


def add_method_arguments(parser: argparse.ArgumentParser, choice: bool = True) -> None:
    group = parser.add_argument_group("method")
    if choice:
        group.add_argument("--method", choices=list(METHODS), default="matchdg", help="default: %(default)s")
    for name, owners in _settings().items():
        kind = get_type_hints(METHODS[next(iter(owners))])[name]
        if isinstance(kind, UnionType):  # `float | None`: None is the absence of the flag
            kind = get_args(kind)[0]
        parsing: dict[str, Any] = {"type": kind, "metavar": {int: "N", str: "NAME"}.get(kind, "X")}
        if get_origin(kind) is Literal:
            parsing = {"choices": get_args(kind)}
        elif kind is bool:
            parsing = {"action": argparse.BooleanOptionalAction}
        texts = {method: _help(field) for method, field in owners.items()}
        uses = (f"{', '.join(m for m in texts if texts[m] == text)}: {text}" for text in dict.fromkeys(texts.values()))
        group.add_argument(_flag(name), help="; ".join(uses), **parsing)


def build_method(args: argparse.Namespace, defaults: dict[str, Any]) -> tuple[Method, list[str]]:
    """The chosen method, over the data's own `defaults`, and a note for each given flag that only others have."""
    given = {name: owners for name, owners in _settings().items() if getattr(args, name) is not None}
    method = METHODS[args.method](
        **defaults | {name: getattr(args, name) for name in given if args.method in given[name]}
    )
    return method, [f"{_flag(name)} has no effect on {args.method}" for name in given if args.method not in given[name]]


def _settings() -> dict[str, dict[str, Field[Any]]]:
    """Setting -> method -> field. Methods that share a setting's name share its flag."""
    settings: dict[str, dict[str, Field[Any]]] = {}
    for method, kind in METHODS.items():
        for field in settings_of(kind):
            settings.setdefault(field.name, {})[method] = field
    return settings


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _help(field: Field[Any]) -> str:
    return str(field.metadata["help"]) + ("" if field.default is None else f" (default: {field.default})")
