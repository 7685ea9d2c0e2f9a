"""A benchmark problem of known peak memory, in a module that a fresh process can import."""

import torch

from bench.timing.rows import Problem

BYTES = 2**27


def problem(device, tiny):
    inputs = torch.ones(1 if tiny else BYTES // 4)
    return Problem("", lambda: (inputs + 1).sum(), {}, torch.testing.assert_close)
