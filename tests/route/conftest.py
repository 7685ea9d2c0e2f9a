import shutil

import pytest
import torch
from commands import RELEASED

INPUTS = ("bert", "photos", "net.py", "clock.npz", "table.csv", "german.csv", "texts.csv", "molecules.csv")


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    """These tests compare a GPU's answers with a CPU's to five digits, and its convolutions would keep three."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    """With a small data set of each kind, whose domains are a, b and c."""
    monkeypatch.chdir(tmp_path)
    for name in INPUTS:
        (shutil.copytree if (RELEASED / name).is_dir() else shutil.copy)(RELEASED / name, name)
