import os

import pytest
import torch
from hypothesis import settings
from standins import pretend_cuda

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--pretend-cuda", action="store_true", help="run on the pretend GPU of tests/standins")


def pytest_configure(config):
    if config.getoption("--pretend-cuda"):
        pretend_cuda.install()


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
