"""An experiment's flags, made from the fields of its dataclasses and of the methods."""

import argparse
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import MISSING
from functools import partial
from typing import Any, Literal, get_args, get_origin

from fastdg.cli import domainlab
from fastdg.cli.console import Parser
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config, layered
from fastdg.experiment.method_choice import setting_key
from fastdg.experiment.schema import SCHEMAS
from fastdg.experiment.section import Option, options_of
from fastdg.methods import METHODS
from fastdg.models.hduva import HDUVASettings
from fastdg.train import Method

RENAMED = {"data.source": "--data", "model.kind": "--model"}
METAVARS = {
    "data.source": "NAME|PATH",
    "data.unlabelled": "PATH",
    "data.data_dir": "DIR",
    "data.cache_dir": "DIR",
    "data.class_map": "OLD=NEW",
    "data.folder_levels": "domain|class|split|skip",
    "data.missing_values": "V",
    "data.text_encoder": "hf:NAME|none",
    "method.matches": "FILE",
    "model.lora": "RANK",
    "model.members": "JSON",
    "training.tag": "TEXT",
    **{f"data.{role}_domains": "D" for role in ("train", "val", "test")},
    **{f"model.{role}backbone": "NAME|FILE.py" for role in ("", "topic_", "domain_")},
}
ABOUT = {
    "training": "Vectors, tables and some built-in data have defaults of their own. Pretrained weights get a rate of "
    "1e-4 (a vision transformer's 1e-5), a head that is fitted directly, and frozen batch norm."
}
REPEATABLE = {"data.class_map"}
COMMANDS_OWN = {"--help", "--method", "--methods", "--seeds", "--out", "--resume", "--config"}
COMMANDS_OWN |= {"--trials", "--minutes", "--selection", "--jobs", "--slurm", "--metrics", "--no-baseline"}
COMMANDS_OWN |= {"--learners", "--backbones"}


class Flags(Parser):
    """A command's own flags, and then settings. `Experiment` converts and checks their values, as it does a file's."""

    def __init__(self, own: Parser) -> None:
        super().__init__(prog=own.prog, description=own.description, epilog=own.epilog, parents=[own], add_help=False)
        self.spelling: dict[str, str] = {}  # by key, such as "training.lr"
        self.of_other_methods: set[str] = set()
        self.of_the_method: Collection[str] = ()  # the model's flags that the chosen method takes for itself

    def add_section(self, title: str, leave_out: Collection[str] = ()) -> None:
        group = self.add_argument_group(title, ABOUT.get(title))
        for name, option in options_of(SCHEMAS[title]).items():
            if name not in leave_out:
                self._add(group, f"{title}.{name}", _flag(title, name), option, _help(option))

    def add_methods(self, chosen: type[Method] | None, others: Sequence[type[Method]] = ()) -> None:
        """Methods that share a setting's name share its flag, which takes what the chosen one needs."""
        group = self.add_argument_group("settings of the methods, each also as --method.NAME")
        kinds = {kind: kind.flag for kind in [*METHODS.values(), *others, *filter(None, [chosen])]}
        taken = {*COMMANDS_OWN, *domainlab.FLAGS, *(_flag(t, name) for t in SCHEMAS for name in options_of(SCHEMAS[t]))}
        taken |= {f"--no-{flag[2:]}" for flag in taken}
        if chosen and issubclass(chosen, HDUVASettings):
            self.of_the_method = options_of(HDUVASettings).keys()
        for name in dict.fromkeys(name for kind in kinds for name in options_of(kind)):
            owners = {kind: options_of(kind)[name] for kind in kinds if name in options_of(kind)}
            uses: dict[str, list[str]] = {}
            for kind, option in owners.items():
                uses.setdefault(_help(option), []).append(kinds[kind])
            text = "; ".join(f"{', '.join(users)}: {text}" for text, users in uses.items())
            key, flag = f"method.{setting_key(name)}", _flag("method", name)
            option = owners[chosen] if chosen in owners else list(owners.values())[-1]
            if chosen not in owners:
                self.of_other_methods.add(key)
            spellings = list(dict.fromkeys([f"--method.{flag[2:]}", f"--method.{name}"]))
            if flag not in taken and flag not in self._option_string_actions:
                spellings.insert(0, flag)
            for spelling in reversed(spellings):
                shown = text if spelling == spellings[0] else argparse.SUPPRESS
                self._add(group, key, spelling, option, shown)

    def _add(self, group: Any, key: str, flag: str, option: Option, text: str) -> None:
        self.spelling[key] = flag
        add = partial(group.add_argument, dest=key, default=argparse.SUPPRESS, help=text)
        others = [kind for kind in option.types if kind is not bool]
        metavar = others and (METAVARS.get(key) or _metavar(others[0]))
        if not others:
            add(flag, action="store_true")
        elif bool in option.types:
            add(flag, nargs="?", const=True, metavar=metavar)
        elif get_origin(others[0]) in (list, tuple, Sequence):
            add(flag, nargs="+", action="extend" if key in REPEATABLE else "store", metavar=metavar)
        else:
            add(flag, type=partial(_value, option), metavar=metavar)
        if bool in option.types and (opposite := f"--no-{flag[2:]}") not in self._option_string_actions:
            add(opposite, action="store_false", help=text if text == argparse.SUPPRESS else "the opposite")

    def read(self, words: Sequence[str]) -> tuple[Config, argparse.Namespace]:
        """The settings that were given, and the command's own arguments. Among those, `unused` are other methods'."""
        own, given = self.parse_args(words), layered()
        own.unused = [self.spelling[key] for key in vars(own) if key in self.of_other_methods]
        for key, value in vars(own).items():
            if key in self.spelling and key not in self.of_other_methods:
                title, _, name = key.partition(".")
                given[title][name] = value
        given["method"] |= {name: given["model"].pop(name) for name in self.of_the_method if name in given["model"]}
        return given, own

    def experiment(self, base: Config, given: Config) -> Experiment:
        """`given` on top of `base`. A mistake in a value that came by a flag names the flag."""
        try:
            return Experiment(**layered(base, given))
        except ValueError as error:
            key, _, rest = str(error).partition(" ")
            title, _, name = key.partition(".")
            if name in given.get(title, {}) and key in self.spelling:
                error.args = (f"{self.spelling[key]} {rest}",)
            raise


def _value(option: Option, text: str) -> Any:
    """A number or null, where the setting takes one. Text stays as it was typed, even if it is "null" or "007"."""
    if {int, float} & {*option.types}:
        with suppress(ValueError):
            if type(value := json.loads(text)) in option.types or str not in option.types:
                return value
    return None if text == "null" and option.takes_none and str not in option.types else text


def _flag(title: str, name: str) -> str:
    return RENAMED.get(f"{title}.{name}", f"--{name.replace('_', '-')}")


def _metavar(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return f"{{{','.join(map(str, get_args(hint)))}}}"
    return _metavar(get_args(hint)[0]) if get_args(hint) else {int: "N", float: "X"}.get(hint, "NAME")


def _help(option: Option) -> str:
    text = str(option.field.metadata.get("help", "")).replace("%", "%%")
    if option.default is None or option.default is MISSING or option.default is False:
        return text
    return f"{text} (default: {str(option.default).replace('%', '%%')})"
