import os
import shutil
from collections import defaultdict
from html.parser import HTMLParser
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
import torch
from hypothesis import settings
from standins import pretend_cuda
from torch import nn

import fastdg
from fastdg._shared import _backends, _verdicts

os.environ["HF_HUB_OFFLINE"] = "1"  # No test may download.
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # Only a profiler reads it, and kernels compile faster without.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Or `torch.compile` first builds a program for each instruction set.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

SAMPLED_FOLDERS = {"train", "methods", "models", "data"}
SAMPLE_FILES = ("bert", "photos", "net.py", "clock.npz", "table.csv", "german.csv", "texts.csv", "molecules.csv")


def pytest_addoption(parser):
    parser.addoption("--pretend-cuda", action="store_true", help="run on the pretend GPU of tests/standins")


def pytest_configure(config):
    if config.getoption("--pretend-cuda"):
        pretend_cuda.install()
        settings.register_profile("brief", settings.get_profile("seeded"), max_examples=5)
        settings.load_profile("brief")
    elif not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported.


def is_sampled(item):
    return item.path.parent.name in SAMPLED_FOLDERS or bool(item.get_closest_marker("sampled"))


def repeated_on_the_pretend_gpu(items):
    """Every test that is written for a GPU, and a slice of the op and trainer tests. An op test gives its first and
    last case for each op and back end. Triton's cases and the trainer's are slow, and give only the last."""
    chosen, cases = [], defaultdict(list)
    for item in items:
        folder, options = item.path.parent.name, item.callspec.params if hasattr(item, "callspec") else {}
        if item.get_closest_marker("not_repeated"):
            continue
        if folder == "gpu" or "counted" in item.fixturenames or hasattr(item.module, "pretend_cuda"):
            chosen.append(item)
        elif is_sampled(item):
            cases[item.function] = [item]
        elif folder == "ops" and "device" in item.fixturenames:
            backend = options.get("backend")
            if backend != "native":  # Those passes take CPU tensors, whatever `device` is.
                kept = cases[
                    item.function, str(options.get("name")), backend, options.get("mix", options.get("render"))
                ]
                kept[:] = [item] if backend == "triton" else [*kept[:1], item]
    return chosen + [item for kept in cases.values() for item in kept]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    if not pretend_cuda.installed():
        return
    for item in repeated_on_the_pretend_gpu(items):
        item.add_marker("repeated")
    for item in items:
        if marker := item.get_closest_marker("cannot_pretend"):
            item.add_marker(pytest.mark.skip(reason=f"the pretend GPU has no {marker.args[0]}"))


@pytest.fixture(autouse=True, scope="session")
def _no_users_cache(tmp_path_factory):
    """For fixtures that outlast a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTDG_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FASTDG_CACHE_GB", raising=False)
        yield


@pytest.fixture(autouse=True)
def cache_folder(_no_users_cache):
    """Each test starts with an empty cache of its own."""
    folder = Path(os.environ["FASTDG_CACHE_DIR"]) / uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTDG_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def _kernels_have_passed(request):
    """As after a first run on this card, or every test would begin with trials. The mark `untried` opts out."""
    _backends.forget()
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("untried"):
            patch.setattr(_verdicts, "stored", lambda kind, device: _verdicts.PASSED)
        yield
    _backends.forget()


@pytest.fixture(autouse=True)
def _without_the_interpreter(request):
    """The trainer's tests take thousands of steps, each of which would cost Triton's interpreter a tenth of a second
    or more. tests/gpu trains every method through the kernels."""
    if pretend_cuda.installed() and is_sampled(request.node):
        request.getfixturevalue("monkeypatch").setenv("FASTDG_BACKEND", "torch")


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def counted():
    """The pretend GPU's `counted`. A test that asks for it runs only there."""
    if not pretend_cuda.installed():
        pytest.skip("needs --pretend-cuda")
    return pretend_cuda.counted


@pytest.fixture
def read_page():
    def read(path):
        """The names of its tags, and its text."""
        tags, texts, parser = set(), [], HTMLParser()
        parser.handle_starttag, parser.handle_data = lambda name, _: tags.add(name), texts.append
        parser.feed(Path(path).read_text(encoding="utf-8"))
        return tags, " ".join(" ".join(texts).split())

    return read


@pytest.fixture
def sample_files(tmp_path, monkeypatch):
    """A working folder with a small data set of each kind, whose domains are a, b and c."""
    monkeypatch.chdir(tmp_path)
    for name in SAMPLE_FILES:
        source = Path(__file__).parent / "fixtures/5f28a95" / name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, name)
    # A GPU's answers on them are compared with a CPU's to five digits, and its convolutions would keep three.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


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
