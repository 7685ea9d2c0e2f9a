"""`fastdg train`."""

import re
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

import torch

from fastdg._shared._errors import InputError
from fastdg._shared._text import printable
from fastdg.cli import domainlab, summary
from fastdg.cli.console import Parser, fail, note, say
from fastdg.cli.flags import Flags
from fastdg.experiment import Experiment
from fastdg.experiment.applying import require_all_apply
from fastdg.experiment.config import Config, layered, python_files, read_config, stored_config
from fastdg.experiment.job import Job, prepare, runtime_for
from fastdg.experiment.method_choice import DEFAULT_METHOD, find_method
from fastdg.methods import METHODS
from fastdg.train.checkpoint import RunFolder
from fastdg.train.stopping import Terminated

METHOD_HELP = f"{', '.join(METHODS)}, or your own (default: {DEFAULT_METHOD})"
RESUME_HELP = "continue the run in --out, with its own value for each flag left out; start it if there is none"
CONFIG_HELP = "a YAML file of settings, such as a run's config.yaml; flags override it"
EPILOG = "DomainLab's flags, such as --te_d, --task, --trainer and --epos, are accepted too."
NO_TEST_SET = "there is no test set; --test-domains holds some domains out for one"


def main(parser: Parser, words: list[str]) -> int:
    """A user's mistake raises, before any training."""
    parser.epilog, add = EPILOG, parser.add_argument
    add("--method", metavar="NAME|FILE.py:CLASS", help=METHOD_HELP)
    add("--config", metavar="FILE", help=CONFIG_HELP)
    add("--out", type=Path, metavar="DIR", help="folder for the run's files (default: a new one under runs/)")
    add("--resume", action="store_true", help=RESUME_HELP)
    early = parser.early(words := domainlab.translate(words))
    if early.resume and early.out is None:
        raise InputError("--resume needs --out, the folder of the run")
    experiment, unused = experiment_from(parser, words, stored_config(early.out) if early.resume else {})
    ranks = runtime_for(experiment.training).ranks
    if early.out is not None:
        ranks.on_first(lambda: RunFolder.check(early.out, "run", early.resume))
    with closing(prepare(experiment, callbacks=[lambda record: say(summary.epoch(record))])) as job:
        job.open(out := early.out or ranks.on_first(lambda: _new_folder(job)), early.resume)
        if ranks.rank == 0:
            note([*job.notes, *[NO_TEST_SET] * (not job.task.test), *unused])
            say(summary.opening(job))
        try:
            results = job.finish()
        except Terminated:
            say("fastdg train: stopped by SIGTERM; --resume continues from this step", sys.stderr)
            raise
        except (FloatingPointError, OSError, InputError, torch.OutOfMemoryError) as error:
            return fail("train", error, status=1)
    if ranks.rank == 0:
        say(f"\n{summary.closing(results)}\nwrote {printable(out)}")
        note(results["warnings"], "warning")
    return 0


def experiment_from(parser: Parser, words: list[str], base: Config) -> tuple[Experiment, list[str]]:
    """`--config`, `--method` and then the other flags on top of `base`, and a note of each flag that has no effect."""
    early, flags = parser.early(words), Flags(parser)
    method = {"method": {"name": early.method}} if early.method else {}
    base = layered(base, read_config(early.config) if early.config else {}, method)
    announce_files(base, words)
    for title in ("data", "model", "training"):
        flags.add_section(title)
    flags.add_methods(kind := find_method(base["method"].get("name")))
    domainlab.refuse_lacking(words, ours=flags.spelling.values())
    given, own = flags.read(words)
    require_all_apply(experiment := flags.experiment(base, given))
    return experiment, [f"{flag} has no effect on {kind.flag}" for flag in own.unused]


def announce_files(config: Config, words: list[str]) -> None:
    """Python that a stored file names, and the command does not, is not run in silence."""
    unseen = [file for file in python_files(config) if not any(file in word for word in words)]
    note(f"running {file}, which the stored settings name" for file in unseen)


def _new_folder(job: Job) -> Path:
    config = job.run.config
    what = config["method" if job.learner.takes_methods else "learner"]
    name = re.sub(r"[^\w.-]", "_", "-".join(filter(None, (Path(config["data"]).stem, what, config["tag"]))))
    return next(path for number in count(1) if not (path := Path("runs") / f"{name}-{number}").exists())
