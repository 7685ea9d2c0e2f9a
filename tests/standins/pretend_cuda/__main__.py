"""Run a program on the pretend GPU: `python -m tests.standins.pretend_cuda (-m MODULE | SCRIPT) [ARGUMENT ...]`."""

import runpy
import sys
from pathlib import Path

from . import install


def share_with_the_tests():
    """The tests import this package as `standins`. A second copy under that name would count nothing."""
    sys.path.append(str(Path(__file__).parents[2]))
    for name, module in list(sys.modules.items()):
        if name.startswith("tests.standins"):
            sys.modules[name.removeprefix("tests.")] = module


def main(arguments):
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[1:] if is_module else arguments
    if not sys.argv:
        sys.exit(__doc__)
    install()
    share_with_the_tests()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        runpy.run_path(sys.argv[0], run_name="__main__")


main(sys.argv[1:])
