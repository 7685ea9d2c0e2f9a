"""Training with a new domain's unlabelled inputs."""

import numpy as np
import pandas as pd
import pytest
import torch
from commands import run, stored
from safetensors.torch import load_file
from torch import nn

import fastdg
from fastdg.methods import METHODS


def problem():
    """The second column is noise in training, and far away in the new domain."""
    generator = torch.Generator().manual_seed(0)
    x, new = torch.randn(2, 400, 2, generator=generator)
    torch.manual_seed(0)
    model = fastdg.Classifier(nn.Linear(2, 4), nn.Linear(4, 2))
    return model, fastdg.DomainDataset(x, x[:, 0] > 0, torch.arange(400) % 2), new + torch.tensor([0, 6.0])


@pytest.mark.parametrize("name", ["coral", "mmd"])
def test_the_new_domains_features_come_to_trainings(name):
    def distance(given):
        model, data, new = problem()
        fastdg.fit(model, data, fastdg.method(name, penalty=1.0), 25, unlabelled=new if given else None, lr=0.01, val=0)
        ours, theirs = (nn.functional.layer_norm(model.cpu().featurizer(x), [4]) for x in (data.x, new))
        return (theirs.mean(0) - ours.mean(0)).norm() / ours.std(0).norm()

    assert distance(True) < 0.6 * distance(False)


@pytest.mark.parametrize(("name", "settings"), [("dann", {"alternate": True}), ("cdann", {})])
def test_an_adversary_learns_to_tell_the_new_domain_and_the_featurizer_answers(name, settings):
    def trained(shift, penalty):
        model, data, new = problem()
        method = fastdg.method(name, penalty=penalty, **settings)
        records = fastdg.fit(model, data, method, 10, unlabelled=new + shift, lr=0.01, val=0)
        return records[-1]["domain"], model.featurizer.weight

    near = torch.tensor([0, -6.0])
    assert trained(0, 0.0)[0] < 0.6 * trained(near, 0.0)[0]
    assert torch.equal(trained(0, 0.0)[1], trained(near, 0.0)[1])
    assert not torch.equal(trained(0, 1.0)[1], trained(near, 1.0)[1])


def test_mcc_is_its_formula_on_the_new_inputs():
    model, data, new = problem()
    new, seen = new[:1].repeat(5, 1) * torch.linspace(-1, 1, 5)[:, None], []
    model.head.register_forward_hook(lambda *call: seen.append(call[-1].detach()))
    (record,) = fastdg.fit(model, data, fastdg.method("mcc"), 1, unlabelled=new, batch_size=400, val=0)
    shares = (seen[-1] / 2.5).softmax(1)
    weights = 1 + (shares * shares.log()).sum(1).exp()
    confusion = shares.T @ torch.diag(len(shares) * weights / weights.sum()) @ shares
    confusion = confusion / confusion.sum(1, keepdim=True)
    assert len(seen[-1].unique(dim=0)) == 5
    assert record["confusion"] == pytest.approx(float(confusion.sum() - confusion.trace()) / 2, rel=1e-4)


def test_a_method_that_cannot_use_them_says_so():
    model, data, new = problem()
    assert {name for name, kind in METHODS.items() if kind.aligns} == {"coral", "mmd", "dann", "cdann", "mcc"}
    with pytest.warns(UserWarning, match="erm cannot use unlabelled data"):
        fastdg.fit(model, data, fastdg.ERM(), 1, unlabelled=new)


def test_their_labels_are_never_read_and_their_inputs_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(180, 2)), columns=["u", "v"]).assign(label=[0, 1] * 90, domain=[*"abc"] * 60)
    frame.to_csv("t.csv", index=False)
    for name, new in (
        ("one", frame),
        ("other", frame.assign(label="unheard of")),
        ("moved", frame.assign(u=frame["u"] + 1)),
    ):
        new.to_csv("new.csv", index=False)
        run(f"train --data t.csv --unlabelled new.csv --method coral --epochs 1 --backbone mlp --out {name}")
    one, other, moved = (load_file(f"{name}/model.safetensors")["head.weight"] for name in ("one", "other", "moved"))
    run("train --data t.csv --method coral --epochs 1 --out without")
    assert "with_unlabelled" in run("train --unlabelled new.csv --resume --out without", status=2).err
    assert torch.equal(one, other) and not torch.equal(one, moved)
    assert (
        "erm cannot use --unlabelled"
        in run("train --data t.csv --unlabelled new.csv --method erm --epochs 1 --out erm").err
    )
    run("search --data t.csv --unlabelled new.csv --learners network --trials 4 --epochs 1 --jobs 1 --out s")
    assert "mcc" in [trial["method"] for trial in stored("s/search.json")["trials"] if trial["status"] == "complete"]
