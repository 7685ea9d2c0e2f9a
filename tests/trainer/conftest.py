import numpy as np
import pytest
import torch
from standins import pretend_cuda
from torch import nn

import fastdg


@pytest.fixture(autouse=True)
def without_the_interpreter(monkeypatch):
    """These tests take thousands of steps, each of which would cost Triton's interpreter a tenth of a second or more.
    tests/gpu trains every method through the kernels."""
    if pretend_cuda.installed():
        monkeypatch.setenv("FASTDG_BACKEND", "torch")


@pytest.fixture
def arrays():
    """60 objects of 3 separable classes, each seen in 3 domains that shift it a little."""
    rng = np.random.default_rng(0)
    objects = np.tile(np.arange(60), 3)
    labels, domains = objects % 3, np.repeat(np.arange(3), 60)
    x = 5 * np.eye(8)[labels] + rng.normal(size=(60, 8))[objects] + 0.05 * rng.normal(size=(3, 8))[domains]
    names = np.array(["cat", "dog", "elk"])[labels], np.array(["art", "photo", "sketch"])[domains]
    return {"x": x.astype(np.float32), "y": names[0], "domain": names[1], "object": objects}


@pytest.fixture
def data(arrays):
    return fastdg.DomainDataset(torch.from_numpy(arrays["x"]), arrays["y"], arrays["domain"], arrays["object"])


@pytest.fixture
def make_model():
    def make(outputs=3, kind=fastdg.Classifier):
        torch.manual_seed(0)
        featurizer = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))
        return kind(featurizer, nn.Linear(32, outputs))

    return make
