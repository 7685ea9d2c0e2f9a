import gzip
import struct

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Write small images, each of its own size, under a fresh working folder."""
    monkeypatch.chdir(tmp_path)
    made = []

    def make(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            made.append(name)
            pixels = np.random.default_rng(len(made)).integers(256, size=(6, 4 + len(made), 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / name)

    return make


@pytest.fixture
def mnist(tmp_path):
    """IDX files, the training ones gzipped, in which digit k is a bar at height k."""
    for part, count, pack, end in (("train", 6000, gzip.compress, ".gz"), ("t10k", 300, bytes, "")):
        labels = (np.arange(count) // 100 + np.arange(count)) % 10
        images = np.zeros((count, 28, 28), np.uint8)
        images[np.arange(count), 4 + 2 * labels, 6:22] = 255
        for kind, array in (("images-idx3", images), ("labels-idx1", labels.astype(np.uint8))):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (tmp_path / f"{part}-{kind}-ubyte{end}").write_bytes(pack(header + array.tobytes()))
    return tmp_path
