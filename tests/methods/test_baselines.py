"""What the formulas of single steps cannot show: warm-ups, partners and the choice of layers."""

import pytest
import torch
from steps import started
from torch import nn
from toys import toy

import fastdg
from fastdg.methods.c_mixup import CMixup
from fastdg.train import Step

pytestmark = pytest.mark.not_repeated


@pytest.mark.parametrize(
    ("flag", "settings", "resets"),
    [
        ("irm", {"penalty": 1e4}, 1),
        ("vrex", {"penalty": 10.0}, 0),
        ("vrex", {"penalty": 10.0, "rescale": True}, 1),
        ("irm", {"penalty": 1e4, "rescale": False}, 0),
        ("fishr", {}, 1),
    ],
)
def test_the_optimiser_is_reset_once_when_a_large_penalty_starts(flag, settings, resets, monkeypatch):
    calls = []
    monkeypatch.setattr(Step, "reset", lambda step: calls.append(step))
    fastdg.fit(*toy(), fastdg.method(flag, warm_up=0.5, **settings), 4, val=0, batch_size=24)
    assert len(calls) == resets


def test_no_epoch_from_before_the_penalty_is_kept():
    """Validation has the wrong labels, so the first epoch scores best on it."""

    def kept(method):
        model, data = toy()
        wrong = fastdg.DomainDataset(data.x, (data.labels + 1) % 3, data.domains)
        history = fastdg.fit(model, data, method, 6, val=wrong, lr=0.02, batch_size=12)
        scores = [record["val_accuracy"] for record in history]
        assert max(scores[:3]) > max(scores[3:])
        return fastdg.evaluate(model, wrong)["accuracy"], scores

    score, scores = kept(fastdg.VREx(warm_up=0.5))
    assert score == pytest.approx(max(scores[3:]))
    score, scores = kept(fastdg.VREx(warm_up=0.0))
    assert score == pytest.approx(max(scores))


def test_c_mixups_partners_follow_a_gaussian_kernel_on_the_targets():
    targets = torch.linspace(0, 50, 4000)
    data = fastdg.DomainDataset(targets[:, None], targets, torch.arange(4000) % 2, objective="regression")
    method, _ = started(CMixup(bandwidth=0.1), fastdg.Classifier(nn.Identity(), nn.Linear(1, 1)), data)
    samples = torch.arange(1000, 3000)
    gaps = (targets[method.partners(samples, torch.Generator().manual_seed(0))] - targets[samples]) / targets.std()
    assert gaps.std() == pytest.approx(0.1, rel=0.1) and abs(gaps.mean()) < 0.01


def test_mixstyle_mixes_after_a_resnets_first_three_stages():
    network = pytest.importorskip("timm").create_model("resnet10t", num_classes=0)
    data = fastdg.DomainDataset(torch.randn(4, 3, 64, 64), [0, 1, 0, 1], [0, 0, 1, 1])
    method, _ = started(fastdg.method("mixstyle"), fastdg.Classifier(network, nn.Linear(512, 2)), data)
    assert method._layers == [network.layer1, network.layer2, network.layer3]
