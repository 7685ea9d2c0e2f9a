"""An experiment's flags, made from the fields of its dataclasses and of the methods."""

import argparse
import re
from collections.abc import Collection, Sequence
from dataclasses import MISSING
from typing import Any, Literal, NoReturn, get_args, get_origin

import jsonargparse

from fastdg.cli import domainlab
from fastdg.cli.console import Formatter
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config, layered
from fastdg.experiment.method_choice import setting_key
from fastdg.experiment.schema import SCHEMAS
from fastdg.experiment.section import Option, describe, options_of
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
    "settings.matches": "FILE",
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


class _Extend(argparse.Action):
    """argparse's own "extend" does not find the earlier values under a nested key."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace[self.dest] = [*namespace.get(self.dest, []), *values]


class Flags(jsonargparse.ArgumentParser):
    """A flag that is left out leaves no trace in what `read` returns."""

    def __init__(self, prog: str = "fastdg", description: str | None = None, **options: Any) -> None:
        plain: dict[str, Any] = {"allow_abbrev": False, "print_config": None, "formatter_class": Formatter}
        super().__init__(prog=prog, description=description, **plain, **options)
        self.spelling: dict[str, str] = {}  # by key, such as "training.lr"
        self.hints: dict[str, Any] = {}
        self.of_other_methods: set[str] = set()
        self.of_the_method: Collection[str] = ()  # the model's flags that the chosen method takes for itself

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """One line, in terms of the flag."""
        if (key := re.match(r'Parser key "given\.([\w.]+)"', message)) and key[1] in self.hints:
            got = re.search(r"Got value: (.*)", message)
            message = f"{self.spelling[key[1]]} must be {describe(self.hints[key[1]])}" + (
                f", got {got[1]}" if got else ""
            )
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())} (see {self.prog} --help)\n")

    def add_section(self, title: str, leave_out: Collection[str] = ()) -> None:
        group = self.add_argument_group(title, ABOUT.get(title))
        for name, option in options_of(SCHEMAS[title]).items():
            if name not in leave_out:
                self._add(group, f"{title}.{name}", _flag(title, name), option, _help(option))

    def add_methods(self, chosen: type[Method] | None, others: Sequence[type[Method]] = ()) -> None:
        """Methods that share a setting's name share its flag, which takes what the chosen one needs."""
        group = self.add_argument_group("settings of the methods, each also as --method.NAME")
        kinds = {kind: kind.flag for kind in [*METHODS.values(), *others, *filter(None, [chosen])]}
        taken = (
            COMMANDS_OWN | set(domainlab.FLAGS) | {_flag(t, name) for t in SCHEMAS for name in options_of(SCHEMAS[t])}
        )
        taken |= {f"--no-{flag[2:]}" for flag in taken}
        if chosen and issubclass(chosen, HDUVASettings):
            self.of_the_method = options_of(HDUVASettings).keys()
        for name in dict.fromkeys(name for kind in kinds for name in options_of(kind)):
            owners = {kind: options_of(kind)[name] for kind in kinds if name in options_of(kind)}
            uses: dict[str, list[str]] = {}
            for kind, option in owners.items():
                uses.setdefault(_help(option), []).append(kinds[kind])
            text = "; ".join(f"{', '.join(users)}: {text}" for text, users in uses.items())
            key, flag = f"settings.{name}", _flag("method", name)
            option = owners[chosen] if chosen in owners else list(owners.values())[-1]
            if chosen not in owners:
                self.of_other_methods.add(name)
            spellings = list(dict.fromkeys([f"--method.{flag[2:]}", f"--method.{name}"]))
            if flag not in taken and flag not in self._option_string_actions:
                spellings.insert(0, flag)
            for spelling in reversed(spellings):
                shown = text if spelling == spellings[0] else argparse.SUPPRESS
                self._add(group, key, spelling, option, shown, typed=chosen in owners)

    def _add(self, group: Any, key: str, flag: str, option: Option, text: str, typed: bool = True) -> None:
        self.spelling[key], self.hints[key] = flag, option.hint
        common = {"dest": f"given.{key}", "help": text}  # jsonargparse would confuse a key "model" with --model.
        others = [kind for kind in option.types if kind is not bool]
        if bool in option.types:
            if others:
                group.add_argument(flag, nargs="?", const=True, metavar=_metavar(others[0]), **common)
            else:
                group.add_argument(flag, action="store_true", **common)
            if (opposite := f"--no-{flag[2:]}") not in self._option_string_actions:
                hidden = text == argparse.SUPPRESS
                group.add_argument(
                    opposite, dest=common["dest"], action="store_false", help=text if hidden else "the opposite"
                )
            return
        common["metavar"] = METAVARS.get(key) or _metavar(others[0])
        if get_origin(others[0]) in (list, tuple, Sequence):  # `Experiment` converts the items.
            group.add_argument(flag, nargs="+", action=_Extend if key in REPEATABLE else None, **common)
        elif not typed or others == [str]:  # Text stays as it was typed, even if it is "null" or "007".
            group.add_argument(flag, **common)
        else:
            group.add_argument(flag, type=option.hint | None if option.takes_none else option.hint, **common)

    def read(self, words: Sequence[str]) -> tuple[Config, dict[str, Any]]:
        """The experiment's settings that were given, and the command's own arguments."""
        values = self.parse_args(words, defaults=False).as_dict()
        given: Config = values.pop("given", {})
        settings = given.pop("settings", {})
        given = layered(given)
        settings |= {name: given["model"].pop(name) for name in self.of_the_method if name in given["model"]}
        given["method"] = {setting_key(k): v for k, v in settings.items() if k not in self.of_other_methods}
        values["unused"] = [self.spelling[f"settings.{name}"] for name in settings if name in self.of_other_methods]
        return given, values

    def experiment(self, base: Config, given: Config) -> Experiment:
        """`given` on top of `base`. A mistake in a value that came by a flag names the flag."""
        try:
            return Experiment(**layered(base, given))
        except ValueError as error:
            key, _, rest = str(error).partition(" ")
            title, _, name = key.partition(".")
            if name in given.get(title, {}):
                error.args = (f"{self.spelling.get(key) or self.spelling[f'settings.{name}']} {rest}",)
            raise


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
