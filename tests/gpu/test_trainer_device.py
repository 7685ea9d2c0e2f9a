"""What the trainer does only on a GPU: trying kernels, keeping data there, and choosing a rank's card."""

import json

import numpy as np
import pytest
import torch
from standins import pretend_cuda
from torch import nn

import fastdg
from fastdg._shared import _backends
from fastdg.data import loading, ranks, runtime
from fastdg.kernels import _launch

pretend_only = pytest.mark.skipif(not pretend_cuda.installed(), reason="counts what only the pretend GPU can")


def train(method, x=None, **options):
    index = np.arange(48)
    x = np.random.default_rng(0).normal(size=(48, 6)).astype(np.float32) if x is None else x
    torch.manual_seed(0)
    model = fastdg.Classifier(nn.Linear(6, 8), nn.Linear(8, 2))
    options = {"epochs": 1, "device": "cuda", "precision": "float32"} | options
    return model, fastdg.fit(model, fastdg.DomainDataset(x, index % 2, index // 16), method, **options)


@pytest.mark.untried
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_results_say_which_kernels_were_tried_and_ran(tmp_path, precision):
    train(fastdg.MatchDG(contrastive_epochs=1), out=tmp_path, precision=precision)
    results = json.loads((tmp_path / "results.json").read_text())
    kernels = {"mix_gather": "native"} | dict.fromkeys(["match_infonce", "match_nearest", "match_distance"], "triton")
    assert results["kernel_checks"] == dict.fromkeys(kernels, "passed")
    assert results["backends"] == kernels


@pytest.mark.untried
@pytest.mark.parametrize("fault", ["wrong answer", "failed"])
def test_a_faulty_kernel_is_named_and_pytorch_serves(tmp_path, monkeypatch, fault):
    launch = _launch.launch
    monkeypatch.setenv("FASTDG_BACKEND", "torch")
    _, expected = train(fastdg.CORAL())
    monkeypatch.delenv("FASTDG_BACKEND")
    assert _backends.fastest("coral", torch.device("cuda", 0)) == "triton"

    def faulty(kernel, grid, first, /, *args, **options):
        if fault == "failed":
            raise RuntimeError("out of resources")
        launch(kernel, grid, 1.5 * first if first.is_floating_point() else first, *args, **options)

    monkeypatch.setattr(_launch, "launch", faulty)
    with pytest.warns(RuntimeWarning, match=f"coral takes PyTorch's slower path.*triton kernel.*{fault}"):
        _, history = train(fastdg.CORAL(), out=tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["backends"]["coral"] == "torch" and fault in results["kernel_checks"]["coral"]
    assert history[0]["coral"] == pytest.approx(expected[0]["coral"], rel=1e-4)


@pretend_only
@pytest.mark.parametrize("method", [fastdg.ERM(), fastdg.LISAMethod(), fastdg.MatchDG(matching="random")])
def test_a_step_on_data_that_fits_makes_one_small_copy(method, monkeypatch):
    def copies(batch_size):
        with pretend_cuda.counted() as counts:
            train(method, batch_size=batch_size, val=0)
        for_replays = [copy for copy in counts.copies if "recording.py" in copy.where]  # what the host decides
        assert len(for_replays) <= 48 // batch_size and all(copy.pinned and copy.nbytes <= 64 for copy in for_replays)
        return len(counts.copies) - len(for_replays), sum(n for name, n in counts.launches.items() if "mix" in name)

    gathered_together = copies(4)[0]
    monkeypatch.setattr(loading.Loader, "vectors_of", lambda *_: None)  # as for images
    (few, few_gathers), (many, many_gathers) = copies(16), copies(4)
    assert gathered_together <= many
    assert many - few == many_gathers - few_gathers > 0


@pytest.mark.parametrize("stored", [np.float64, np.uint8, np.int16, ">f4"])
def test_data_gives_the_same_batches_from_the_device_and_from_the_host(monkeypatch, stored):
    x = {"a": np.arange(60).reshape(10, 6).astype(stored), "mask": np.arange(10) % 2 == 0}
    data, batches = fastdg.DomainDataset(x, [0] * 10, [0] * 10).subset(torch.tensor([7, 1, 4])), []
    for share in (1 / 4, 0):
        monkeypatch.setattr(loading, "RESIDENT_SHARE", share)
        loader = loading.Loader(torch.device("cuda", 0), workers=0)
        loader.keep_on_device(data)
        assert bool(loader._resident) == bool(share)
        batches.append(list(loader.in_order(data, 2)))
    torch.testing.assert_close(*batches, rtol=0, atol=0)
    assert batches[0][0]["a"][:, 0].tolist() == [42, 6] and batches[0][1]["mask"].tolist() == [True]


def test_evaluation_is_in_the_precision_of_the_run(tmp_path):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda _, __, output: seen.append(output)):
        train(fastdg.ERM(), precision="bfloat16", out=tmp_path)
    assert seen[-1].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("start", "asked", "expected"), [("cuda:0", None, 1), ("cpu", "cuda", 1), ("cpu", "cuda:0", 0)]
)
def test_each_rank_takes_its_own_gpu(monkeypatch, start, asked, expected):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(runtime, "launched", lambda: True)
    monkeypatch.setattr(ranks.Ranks, "join", lambda device: ranks.Ranks())
    assert runtime.Runtime.choose(nn.Linear(1, 1).to(start), asked, "auto").device == torch.device("cuda", expected)
