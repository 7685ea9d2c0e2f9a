import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import fastdg
from fastdg.cli import main
from fastdg.predicting import formats

pytestmark = [pytest.mark.sampled, pytest.mark.not_repeated]


@pytest.fixture
def run(arrays, tmp_path, monkeypatch):
    """Of images, with a network that has batch norm and channels-last weights."""
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).integers(256, size=(180, 3, 8, 8), dtype=np.uint8)
    np.savez("d.npz", **arrays | {"x": x})
    fastdg.Experiment("d.npz", method="erm", training={"epochs": 1}).run("run")
    return fastdg.load("run"), torch.from_numpy(x).float()


def test_an_onnx_file_takes_any_batch_and_names_its_classes(run):
    model, x = run
    assert main(["export", "run", "--format", "onnx", "--out", "model.onnx"]) == 0
    session = onnxruntime.InferenceSession("model.onnx")
    for batch in (x[:1], x[:50]):
        np.testing.assert_allclose(session.run(None, {"x": batch.numpy()})[0], model(batch).detach(), atol=1e-4)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == ["cat", "dog", "elk"] and metadata["preprocessing"]["pixel_max"] == 255
    assert str(Path(fastdg.__file__).parent).encode() not in Path("model.onnx").read_bytes()


def test_a_pt2_file_takes_any_batch_and_names_its_classes(run):
    model, x = run
    assert main(["export", "run", "--out", "model.pt2"]) == 0
    module = torch.export.load("model.pt2", extra_files=(extra := {"fastdg.json": ""})).module()
    for batch in (x[:1], x[:50]):
        torch.testing.assert_close(module(batch), model(batch), atol=1e-4, rtol=0)
    assert json.loads(extra["fastdg.json"])["inputs"] == {"x": {"dtype": "float32", "shape": ["batch", 3, 8, 8]}}


def test_a_file_that_answers_otherwise_is_not_kept(run, monkeypatch, capsys):
    monkeypatch.setattr(formats.Pt2, "open", lambda self, path: lambda inputs, texts: run[0](inputs["x"]) + 1)
    Path("model.pt2").write_text("the last one")
    assert (
        main(["export", "run", "--out", "model.pt2"]) == 2 and "differs from the model by 1" in capsys.readouterr().err
    )
    assert Path("model.pt2").read_text() == "the last one" and not list(Path().glob(".fastdg*"))
    assert main(["export", "run", "--format", "pt2", "--out", "d.npz"]) == 2 and "exists" in capsys.readouterr().err
