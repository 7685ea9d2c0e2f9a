"""The `fastdg` program. Each command is a module with `main(parser, words) -> int`, which adds its own flags."""

import atexit
import gc
import io
import sys
import time
from collections.abc import Sequence
from importlib import import_module

from fastdg._shared._errors import InputError
from fastdg.cli import console
from fastdg.cli.cached_help import help_of
from fastdg.cli.console import Parser, fail

STARTED: list[float] = []  # when the program did, which is before its slow imports
COMMANDS = {
    "train": "train a model on some domains and test it on others",
    "data": "show what the readers see in a data set",
    "predict": "predict with a run's model",
    "search": "try backbones, learners and methods on held-out training domains, and train the best",
    "adapt": "adapt a run's model to a new domain's own data, and estimate its score there",
    "compare": "train each method with each domain held out, and tabulate the accuracies",
    "match": "run MatchDG's first phase alone, and write the matches",
    "embed": "write a backbone's features of a data set to an .npz",
    "export": "write a run's model as one ONNX or torch.export file, which runs without fastdg",
    "cache": "show or empty the cache of decoded images and features",
    "check": "try each back end on this machine against the reference",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A name that the terminal cannot show must not stop a run.
    parser = Parser(prog="fastdg", description="Fast domain generalization for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()}
    words = list(sys.argv[1:] if argv is None else argv)
    name = parser.parse_args(words[:1]).command

    def run() -> int:
        return int(import_module(f"fastdg.cli.{name}").main(parsers[name], words[1:]))

    if words[1:] in (["--help"], ["-h"]):
        console.say(help_of(name, run))
        parser.exit()
    try:
        return run()
    except KeyboardInterrupt:
        console.say("fastdg: interrupted", sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        console.discard(sys.stdout)
        return 0
    except (InputError, OSError, ImportError) as error:
        return fail(name, error, status=2)


def program() -> int:
    """`main`, in a process of its own."""
    STARTED.append(time.time())
    gc.freeze()  # Torch leaves very many lasting objects, which each collection and the exit would walk again.
    atexit.register(gc.freeze)
    return main()
