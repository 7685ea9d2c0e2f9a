"""The flags that `search` and `compare` share: `--methods`, each with flags of its own, and where runs go."""

import os
import re
import shlex
import sys
from collections.abc import Collection, Sequence
from typing import Any

from fastdg._shared._errors import InputError
from fastdg._shared._text import printable
from fastdg.cli import train
from fastdg.cli.console import Parser, note, say
from fastdg.cli.flags import Flags
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config, layered
from fastdg.experiment.method_choice import find_method
from fastdg.methods import METHODS
from fastdg.train import Method
from fastdg.tuning.pages import score_or_reason
from fastdg.tuning.spaces import OTHER_LEARNERS, with_learner
from fastdg.tuning.tables import trial_name

METHODS_HELP = (
    f"of {', '.join(METHODS)}, forest, blend or FILE.py:CLASS; one may have its own name and flags, in quotes: "
    '"Ours=matchdg --matching balanced"'
)
SLURM_HELP = "submit the runs to Slurm, with submitit's settings, such as partition=gpu gpus_per_node=1"


def add_shared(parser: Parser, jobs: str) -> None:
    add = parser.add_argument
    add("--jobs", type=int, metavar="J", help=f"runs at once, each in a process or a Slurm job (default: {jobs})")
    add("--slurm", nargs="*", metavar="KEY=VALUE", help=SLURM_HELP)
    add("--config", metavar="FILE", help=train.CONFIG_HELP)


def slurm_settings(pairs: list[str] | None) -> dict[str, Any] | None:
    if pairs is None:
        return None
    if bad := [pair for pair in pairs if not all(pair.partition("="))]:
        raise InputError(f"--slurm takes KEY=VALUE, got {bad[0]!r}")
    settings = dict(pair.split("=", 1) for pair in pairs)
    return {key: int(value) if value.isdecimal() else value for key, value in settings.items()}


def read_variants(
    parser: Parser, words: list[str], specs: Sequence[str], base: Config, leave_out: Collection[str] = ()
) -> tuple[Experiment, dict[str, Experiment]]:
    """The flags on top of `base`: for all methods, and for each of `specs`, by the name of its row."""
    named: dict[str, str] = {}
    for title, spec in map(_title_and_rest, specs):
        if named.setdefault(title, spec) != spec:
            raise InputError(f"--methods gives two methods the name {title!r}")
    firsts = {title: next(iter(shlex.split(spec)), spec) for title, spec in named.items()}
    kinds = {spec: find_method("erm" if name in OTHER_LEARNERS else name) for spec, name in firsts.items()}

    def flags_for(kind: type[Method] | None) -> Flags:
        flags = Flags(parser)
        for title in ("data", "model", "training"):
            flags.add_section(title, leave_out)
        flags.add_methods(kind, list(kinds.values()))
        return flags

    flags = flags_for(None)
    given = flags.read(words)[0]
    train.announce_files(layered(base | {"method": {}}, given), words)
    shared = flags.experiment(base | {"method": {}}, given)

    variants, unused = {}, list[str]()
    for spec, kind in kinds.items():
        name, *its_flags = shlex.split(named[spec])
        if {word.partition("=")[0] for word in its_flags} & {"--data", "--test-domains", "--out", "--seed"}:
            raise InputError(f"{spec!r} cannot have its own --data, --test-domains, --out or --seed")
        flags = flags_for(kind)
        own, rest = flags.read([*words, *its_flags])
        unused += [f"{flag} has no effect on {kind.flag}" for flag in rest.unused]
        method = {"method": {"name": kind.flag if name in OTHER_LEARNERS else name}}
        variant = flags.experiment(layered(base, method), own)
        variants[spec] = with_learner(variant, name) if name in OTHER_LEARNERS else variant
    note(unused)
    return shared, variants


def _title_and_rest(spec: str) -> tuple[str, str]:
    """Of `NAME=method --flags`. An = among the flags, or in the path of a method's file, gives no name."""
    head = re.split(r"\s--\w", spec)[0]
    if "=" not in head or os.path.isfile(head.rpartition(":")[0].strip("'\"")):
        return spec, spec
    title = head.rpartition("=")[0]
    if not title.strip():
        raise InputError(f"{spec!r} has no name before its =")
    return title.strip(), spec[len(title) + 1 :]


def show(kind: str, told: Any, indent: str = "") -> None:
    """A note, or a trial unless time ran out before it began."""
    if kind == "note":
        note([told])
    elif told["seconds"] or told["reason"]:
        line = f"{indent}trial {told['number']}, {trial_name(told)}: {score_or_reason(told, told['metric'])}"
        say(printable(f"{line} ({told['seconds']:.1f} s)"), sys.stderr)
