import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import run, stored
from scipy import stats
from steps import batch_of, started
from torch import nn
from torch.distributions import Dirichlet
from toys import FOR_VECTORS

import fastdg
from fastdg.experiment.config import python_files
from fastdg.methods import METHODS
from fastdg.methods.hduva import BOOST, _drawn


def hduva(shape=(8,), **options):
    torch.manual_seed(0)
    encoders = [nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), 16), nn.Tanh()) for _ in range(3)]
    return fastdg.HDUVA(*encoders, torch.zeros(1, *shape), 3, **options)


@pytest.mark.parametrize("name", [name for name in FOR_VECTORS if name != "hduva"])
def test_every_part_trains_under_every_other_method(data, name):
    model, start = hduva(), hduva().state_dict()
    method = METHODS[name](**{"penalty": 1e-7} if name == "iga" else {})  # Its gradients are times gamma_y.
    history = fastdg.fit(
        model, data, method, epochs=4, batch_size=36, val=0, optimizer=lambda p: torch.optim.Adam(p, 0.02)
    )
    # Only the reconstruction error moves the decoder, and only its own KL term moves a prior.
    assert [key for key, weight in model.named_parameters() if torch.equal(weight.cpu(), start[key])] == []
    first, last = history[-4], history[-1]
    assert last["reconstruction"] < 0.8 * first["reconstruction"] and last["kl_topic"] > 0 and "kl_x" not in last


@pytest.mark.parametrize("shape", [(8,), (1, 5, 5), (3, 30, 17)])
def test_every_part_gets_a_gradient_and_the_features_are_z_ys_mean(shape):
    model, x = hduva(shape, zx_dim=2), torch.randn(4, *shape)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model.training_outputs(x, torch.tensor([0, 1, 2, 0]), 1.0)
        assert torch.equal(outputs.features, model.featurizer(x)) and outputs.features.shape == (4, 64)
    assert set(outputs.losses) == {"reconstruction", "kl_y", "kl_x", "kl_d", "kl_topic"}
    (outputs.logits.sum() + sum(outputs.losses.values())).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_betas_warm_up_and_gamma_y_weighs_the_cross_entropy(data):
    def terms(step, **options):
        _, stage = started(fastdg.ERM(), model := hduva(**options), data)
        batch = batch_of(data, torch.arange(9), step, steps=4)
        logits = []
        model.head.register_forward_hook(lambda *call: logits.append(call[-1]))
        return stage.losses(batch), F.cross_entropy(logits[0], batch.labels)

    (early, cross_entropy), (late, _) = terms(0, gamma_y=7.0), terms(3, beta_d=3.0)
    torch.testing.assert_close(early["cross_entropy"], 7 * cross_entropy)
    torch.testing.assert_close(
        [2 * early["kl_y"], 6 * early["kl_d"], early["reconstruction"]],
        [late["kl_y"], late["kl_d"], late["reconstruction"]],
    )


@pytest.mark.not_repeated
def test_the_method_and_the_model_take_the_same_flags(arrays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", **arrays)
    common = f"--data d.npz --test-domains {arrays['domain'][0]} --epochs 1 --device cpu --zy-dim 5 --zx-dim 2"
    assert "no effect" not in run(f"train {common} --method hduva --out method").err
    config = stored(tmp_path / "method/results.json")["config"]
    assert (config["method"], config["model"], config["zy_dim"]) == ("hduva", "erm", 5)
    assert "kl_x" in (tmp_path / "method/metrics.jsonl").read_text()
    assert type(fastdg.load("method")) is fastdg.Classifier

    run(f"train {common} --model hduva --method coral --out model")
    assert isinstance(model := fastdg.load("model"), fastdg.HDUVA) and model.head.in_features == 5


@pytest.mark.not_repeated
def test_the_methods_topics_follow_their_dirichlet():
    concentration = torch.tensor([0.05, 0.7, 3.0], dtype=torch.float64)
    uniform = torch.rand(100_000, 3 * (1 + BOOST), generator=torch.Generator().manual_seed(0)).clamp(min=1e-7)
    topics = _drawn(Dirichlet(concentration.expand(len(uniform), 3)), uniform)
    for own, drawn in zip(concentration.tolist(), topics.T, strict=True):
        assert stats.kstest(drawn, stats.beta(own, float(concentration.sum()) - own).cdf).statistic < 0.01


def test_a_file_that_the_method_names_counts_as_code_to_trust():
    assert python_files({"method": {"name": "hduva", "topic_backbone": "net.py"}}) == ["net.py"]
