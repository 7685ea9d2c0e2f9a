"""The tutorial's snippets, as they are printed."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastdg import cli

TUTORIAL = (Path(__file__).parents[1] / "docs/tutorial.md").read_text(encoding="utf-8")


def blocks(language):
    return "".join(re.findall(f"```{language}\n(.*?)```", TUTORIAL, re.DOTALL))


def test_the_python_finds_the_same_things_and_learns():
    torch.manual_seed(0)
    exec(blocks("python"), names := {"__name__": __name__})
    assert (names["table"] % 100 == names["table"][:, :1] % 100).float().mean() > 0.5
    assert names["accuracy"] > 0.8


def test_the_commands_end_in_an_exported_model(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTDG_CACHE_DIR", "cache")
    rng = np.random.default_rng(0)
    for domain, label, number in np.ndindex(3, 2, 8):
        (folder := Path("photos", ("garage", "hall", "yard")[domain], f"class{label}")).mkdir(
            parents=True, exist_ok=True
        )
        pixels = rng.integers(150, size=(16, 16, 3)) + 100 * np.eye(3)[label]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    tiny = ["--backbone", "cnn", "--freeze-backbone", "--image-size", "16", "--trials", "2", "--jobs", "1"]
    for _, *words in map(shlex.split, blocks("sh").splitlines()):
        assert cli.main(words + tiny * (words[0] == "search")) == 0
    assert Path("found/report.html").exists() and Path("model.onnx").exists()
