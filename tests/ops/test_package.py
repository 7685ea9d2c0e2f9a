import doctest
import json
import subprocess
import sys

import pytest
import torch

import fastdg


def test_a_loss_call_imports_no_library_beyond_torchs():
    program = """
import json, sys, numpy, torch
before = set(sys.modules)
import fastdg
fastdg.match_infonce(torch.randn(4, 2, 3, requires_grad=True), torch.arange(4)).backward()
print(json.dumps(sorted({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)))
"""
    assert set(json.loads(subprocess.check_output([sys.executable, "-c", program]))) <= {"fastdg", "torch", "triton"}


@pytest.mark.parametrize("name", [name for name in fastdg.__all__ if name != "reference"])
def test_public_names_exist_and_their_examples_hold(name):
    public = getattr(fastdg, name)
    assert public.__doc__
    for example in doctest.DocTestFinder().find(public, name, extraglobs={"torch": torch}):
        assert doctest.DocTestRunner().run(example).failed == 0
