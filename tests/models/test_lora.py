"""`--lora`."""

import subprocess
import sys
from collections import OrderedDict
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import RELEASED, refused, run, stored
from steps import around_steps
from torch import nn

import fastdg
from fastdg.experiment.job import prepare
from fastdg.methods import METHODS
from fastdg.models.classifier import Classifier
from fastdg.models.lora import add_lora
from fastdg.tuning.backbones import candidates_tried
from fastdg.tuning.tasks import Tasks

pytestmark = pytest.mark.not_repeated
pytest.importorskip("peft")
TEXTS = f"--data {RELEASED}/texts.csv --test-domains c --backbone hf:{RELEASED}/bert"
VITS = {
    "timm": "__import__('timm').models.VisionTransformer(8, 4, num_classes=0, embed_dim=8, depth=1, num_heads=2)",
    "torchvision": "__import__('torchvision').models.VisionTransformer(8, 4, 1, 2, 8, 8, num_classes=8)",
}


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).integers(256, size=(90, 3, 8, 8), dtype=np.uint8)
    np.savez("d.npz", x=x, y=np.arange(90) % 2, domain=np.arange(90) // 30)
    for name, network in VITS.items():
        Path(f"{name}_vit.py").write_text(f"def build_feat_extract_net(*_):\n    return {network}\n")


def job_for(method, library="timm", **training):
    model = {"backbone": f"{library}_vit.py", "lora": 2}
    return closing(prepare(fastdg.Experiment("d.npz", model, method, {"epochs": 1, "lr": 0.01} | training)))


@pytest.mark.parametrize("method", [name for name, kind in METHODS.items() if "classification" in kind.objectives])
def test_every_method_changes_only_the_linear_layers_and_by_a_low_rank(method):
    with job_for(method, micro_batch=24) as job:
        before = {name.replace(".base_layer", ""): x.clone() for name, x in job.run.model.state_dict().items()}
        job.learner.train()
    changes = {name: x - before[name] for name, x in job.run.model.featurizer.state_dict(prefix="featurizer.").items()}
    ranks = {name.split(".")[-2]: int(torch.linalg.matrix_rank(x, 1e-6)) for name, x in changes.items() if x.any()}
    assert {"qkv", "fc1", "fc2"} <= ranks.keys() <= {"qkv", "proj", "fc1", "fc2"} and max(ranks.values()) <= 2


@pytest.mark.parametrize("library", VITS)
def test_merging_keeps_the_outputs(library, device):
    with job_for("erm", library) as job:
        for weight in (weight for weight in job.run.model.parameters() if weight.requires_grad):
            torch.nn.init.normal_(weight)
        job.run.model.featurizer.backbone.heads = torch.nn.Identity()  # torchvision's starts at zero.
        unmerged = job.run.model.eval()(x := 255 * torch.rand(4, 3, 8, 8).to(device))
        job.learner.merge()
    torch.testing.assert_close(job.run.model(x), unmerged, atol=1e-3, rtol=1e-3)
    assert not any("lora" in name for name in job.run.model.state_dict())


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, kdim=4, vdim=4, batch_first=True)

    def forward(self, x):
        return self.attention(x, x[..., :4], x[..., 4:])[0]


def reader_of_weights(name):
    timm, vision = pytest.importorskip("timm.models"), pytest.importorskip("torchvision.models")
    tiny = {"img_size": 8, "patch_size": 2, "num_classes": 0, "embed_dim": 8}
    if name in ("Beit", "Eva"):
        return getattr(timm, name)(**tiny, depth=1, num_heads=2)
    if name == "SwinV2":
        return timm.SwinTransformerV2(**tiny, depths=[1], num_heads=[2], window_size=2)
    if name == "torchvision's Swin":
        return vision.SwinTransformer([2, 2], 8, [2], [2], [2, 2], stochastic_depth_prob=0, num_classes=8)
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True) if name == "encoder" else CrossAttention()
    return nn.Sequential(nn.Flatten(1, 2), layer)


@pytest.mark.parametrize("name", ["Beit", "Eva", "SwinV2", "torchvision's Swin", "encoder", "cross-attention"])
def test_every_adapter_trains_where_weights_are_read_directly(name):
    torch.manual_seed(0)
    featurizer = nn.Sequential(OrderedDict(backbone=reader_of_weights(name), flatten=nn.Flatten()))
    x = torch.randn(4, 3, 8, 8)
    model = Classifier(featurizer, nn.Linear(featurizer(x).shape[1], 2))
    merge = add_lora(model, 2, name)
    for weight in model.parameters():  # Some start at zero, and would stop the gradient.
        nn.init.normal_(weight, std=0.3)
    (trained := model(x)).square().sum().backward()
    adapters = {path: weight.grad for path, weight in model.named_parameters() if "lora_" in path}
    assert adapters and not [path for path, grad in adapters.items() if grad is None or not grad.any()]
    with torch.no_grad():  # PyTorch's encoder then takes another path.
        torch.testing.assert_close(model.eval()(x), trained, atol=1e-4, rtol=1e-4)
        merge()
        torch.testing.assert_close(model(x), trained, atol=1e-4, rtol=1e-4)


def test_miro_holds_the_frozen_weights_once():
    with job_for("miro") as job:
        frozen = {id(weight) for weight in job.run.model.parameters() if not weight.requires_grad}
        own = [
            name for name, weight in job.learner.trainer.method.oracle.named_parameters() if id(weight) not in frozen
        ]
    assert frozen and own and all("lora_" in name for name in own)


def test_a_stopped_run_resumes_and_loads_without_peft(monkeypatch):
    command = f"train {TEXTS} --lora 2 --method coral --epochs 2 --batch-size 16 --resume --out"

    def stop(take_step, stage, step):
        take_step()
        if Path("stopped/checkpoint.pt").exists():
            raise FloatingPointError

    with around_steps(stop):
        run(f"{command} stopped", status=1)
    fastdg.load("stopped")
    run(f"{command} stopped"), run(f"{command} whole")
    assert "lora" in refused(f"{command} whole --lora 3")
    monkeypatch.setitem(sys.modules, "peft", None)
    torch.testing.assert_close(*(fastdg.load(out).state_dict() for out in ("stopped", "whole")), rtol=0, atol=0)
    assert "fastdg[lora]" in refused(f"{command} other")


def test_two_ranks_train_it():
    command = f"train {TEXTS} --lora 2 --method miro --epochs 1 --micro-batch 4 --out run"
    ranks = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*ranks, "-m", "fastdg", *command.split()], check=True, capture_output=True)
    assert stored("run/results.json")["config"]["ranks"] == 2 and fastdg.load("run").classes


def test_what_is_no_transformer_or_is_frozen_is_refused():
    assert "transformers" in refused("train --data d.npz --lora 2 --out run")
    assert "freeze-backbone" in refused(f"train {TEXTS} --lora 2 --freeze-backbone --out run")


def test_a_search_tries_it_only_where_the_minutes_allow(monkeypatch):
    command = (
        f"search --data {RELEASED}/texts.csv --backbones hf:{RELEASED}/bert --learners linear network blend --jobs 1"
    )
    monkeypatch.setattr("fastdg.tuning.backbones._seconds_each", lambda task: 0.5)
    assert "would also try fine-tuning" in run(f"{command} --trials 3 --minutes 1 --out short").err
    # It is made to win, so that its last run is tested too.
    monkeypatch.setattr(
        "fastdg.tuning.rules.simplest_as_good",
        lambda trials, _: max(trials, key=lambda t: "lora" in t["method"], default=None),
    )
    run(f"{command} --trials 3 --minutes 100 --out long")
    assert not any("lora" in trial["method"] for trial in stored("short/search.json")["trials"])
    assert stored("long/best/results.json")["config"]["lora"] == 8
    assert len(fastdg.Predictor.load("long").predict(["good"])) == 1


def test_its_time_allows_for_the_padding_of_uneven_texts(monkeypatch):
    monkeypatch.setattr("fastdg.tuning.backbones._seconds_each", lambda task: 0.01)

    def seconds(longest):
        frame = pd.read_csv(RELEASED / "texts.csv")
        frame.loc[::30, "text"] += " good" * longest
        (found,) = candidates_tried(Tasks(), fastdg.Experiment(frame), [f"hf:{RELEASED}/bert"])
        return found["lora_seconds"]

    assert seconds(longest=100) > 3 * seconds(longest=0)


def test_a_vision_transformer_is_fine_tuned_gently_and_lora_is_not():
    def rate(**model):
        with closing(prepare(fastdg.Experiment("d.npz", {"pretrained": True} | model, "erm"))) as job:
            return job.run.settings.lr

    Path("other.py").write_text("import torch\ndef build_feat_extract_net(*_):\n    return torch.nn.Conv2d(3, 2, 1)\n")
    transformers = pytest.importorskip("transformers")
    tiny = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    transformers.ViTModel(transformers.ViTConfig(**tiny)).save_pretrained("tiny")
    transformers.ViTImageProcessor(size=8).save_pretrained("tiny")
    assert [rate(backbone="hf:tiny"), rate(backbone="hf:tiny", lora=2), rate(backbone="other.py")] == [1e-5, 3e-4, 1e-4]
