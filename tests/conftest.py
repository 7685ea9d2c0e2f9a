import os

import pytest
import torch
from hypothesis import settings
from standins import pretend_cuda

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--pretend-cuda", action="store_true", help="run on the pretend GPU of tests/standins")


def pytest_configure(config):
    if config.getoption("--pretend-cuda"):
        pretend_cuda.install()
    elif not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported.


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def counted():
    """The pretend GPU's `counted`. A test that asks for it runs only there."""
    if not pretend_cuda.installed():
        pytest.skip("needs --pretend-cuda")
    return pretend_cuda.counted
