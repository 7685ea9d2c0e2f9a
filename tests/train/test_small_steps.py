"""The short cuts of a small model's step change nothing that it learns."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import fastdg
from fastdg.cli import main


def problem():
    torch.manual_seed(0)
    x, index = torch.randn(300, 6), torch.arange(300)
    model = fastdg.Classifier(nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.2)), nn.Linear(8, 2))
    return model, fastdg.DomainDataset(x, x[:, 0] > 0, index % 3)


def weights(method, **settings):
    model, data = problem()
    history = fastdg.fit(model, data, method, 2, batch_size=16, device="cpu", **settings)
    return model.state_dict(), [record["loss"] for record in history]


@pytest.mark.parametrize("name", ["erm", "matchdg", "mixup"])
def test_they_give_the_weights_of_pytorchs_adamw_on_single_batches(name, monkeypatch):
    ours = weights(fastdg.method(name))
    monkeypatch.setattr("fastdg.data.loading.Loader.vectors_of", lambda self, data: None)
    plain = weights(fastdg.method(name), optimizer=partial(torch.optim.AdamW, lr=1e-3, fused=True))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def modules_after(*words):
    code = "import sys, runpy, atexit; atexit.register(lambda: print(*sys.modules))\n"
    code += "runpy.run_module('fastdg', run_name='__main__')"
    return subprocess.run(
        [sys.executable, "-c", code, *words], capture_output=True, text=True, check=True
    ).stdout.split()


@pytest.mark.not_repeated
def test_help_needs_no_torch_and_a_small_run_no_compiler(tmp_path):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])  # The first fills the cache.
    said = modules_after("train", "--help")
    assert "--test-domains" in said and "torch" not in said
    (tmp_path / "t.csv").write_text("x,label,domain\n" + "".join(f"{i / 7},{i % 2},{i % 3}\n" for i in range(90)))
    loaded = modules_after("train", f"--data={tmp_path}/t.csv", "--method=erm", "--device=cpu", f"--out={tmp_path}/run")
    assert not {"torch._dynamo", "sklearn", "pandas"} & set(loaded)
