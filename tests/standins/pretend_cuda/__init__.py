"""A pretend GPU: real CPU tensors that say they are on `cuda:0` or `cuda:1`, and are held to CUDA's rules.

Values are real, and Triton's kernels run in its interpreter. There are no streams or races, and nothing that
PyTorch does in C++ alone is seen. docs/developers/development.md says how to use it.
"""

import os
import sys

from . import card, collectives, compiled, gradients, graphs, ledger, mode, randomness
from .ledger import Counts, counted

__all__ = ["Counts", "card", "counted", "install", "installed"]


def installed():
    return ledger.state.installed


def install():
    """Give this process two pretend GPUs, for the rest of its life."""
    if installed():
        return
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("install the pretend GPU before Triton is imported")
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real card would only get in the way.
    for part in (card, randomness, gradients, collectives, compiled, graphs, mode):
        part.install()
    ledger.state.installed = True
