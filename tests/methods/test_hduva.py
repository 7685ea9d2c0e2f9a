import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import run, stored
from steps import batch_of, started
from torch import nn
from toys import FOR_VECTORS

import fastdg
from fastdg.methods import METHODS


def hduva(shape=(8,), **options):
    torch.manual_seed(0)
    encoders = [nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), 16), nn.Tanh()) for _ in range(3)]
    return fastdg.HDUVA(*encoders, torch.zeros(1, *shape), 3, **options)


@pytest.mark.parametrize("name", FOR_VECTORS)
def test_every_part_trains_under_every_method(data, name):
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
def test_it_is_named_as_a_method_and_takes_its_flags(arrays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", **arrays)
    common = f"--data d.npz --test-domains {arrays['domain'][0]} --epochs 1 --device cpu --zy-dim 5"
    assert "no effect" not in run(f"train {common} --method hduva --out named").err
    run(f"train {common} --model hduva --method erm --out model")
    named, model = (fastdg.load(folder) for folder in ("named", "model"))
    assert isinstance(named, fastdg.HDUVA) and named.head.in_features == 5
    torch.testing.assert_close(named.state_dict(), model.state_dict(), rtol=0, atol=0)

    run(f"compare {common.removesuffix('--zy-dim 5')} --methods erm hduva --seeds 1 --out table")
    kinds = {path.parts[-4]: stored(path)["config"]["model"] for path in tmp_path.glob("table/*/*/*/results.json")}
    assert (kinds["erm"], kinds["hduva"]) == ("erm", "hduva")
    assert fastdg.Experiment(method="hduva") == fastdg.Experiment(model={"kind": "hduva"}, method="erm")
