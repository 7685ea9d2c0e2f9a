import json

import numpy as np
import pytest
import torch
from helpers import randn

import fastdg
from fastdg.experiment import match_cost, recipes


@pytest.mark.parametrize(
    ("samples", "classes", "backbone", "shape", "device", "cheap"),
    [
        (300_000, 1000, "mlp", [64], "cpu", True),
        (300_000, 2, "mlp", [64], "cpu", False),
        (300_000, 2, "mlp", [64], "cuda", True),
        (300_000, 2, "resnet50", [3, 224, 224], "cpu", True),
        (300_000, 2, "mine.py", [3, 224, 224], "cuda", False),
        (300_000, 20, "linear", [16], "cpu", True),
        (300_000, 20, "linear", [2048], "cpu", False),
        (300_000, 2, "cnn", [3, 32, 32], "cpu", True),
    ],
)
def test_sizes_say_whether_an_update_is_cheaper_than_two_epochs(samples, classes, backbone, shape, device, cheap):
    ids = torch.arange(samples)
    data = fastdg.DomainDataset(torch.zeros(samples, 1), ids % classes, ids // classes % 3)
    state = torch.get_rng_state()
    assert match_cost.is_cheap(data, backbone, shape, 16, torch.device(device)) == cheap
    assert torch.equal(state, torch.get_rng_state())


def test_large_data_is_balanced_where_that_is_cheap_and_a_resumed_run_keeps_its_matching(tmp_path, monkeypatch):
    ids = np.arange(120)
    np.savez(tmp_path / "d.npz", x=randn(120, 4).numpy(), y=ids % 2, domain=ids % 3)
    monkeypatch.setattr(recipes, "LARGE", 10)

    def matching(folder, **options):
        method = {"name": "matchdg", "contrastive_epochs": 0}
        experiment = fastdg.Experiment(data=tmp_path / "d.npz", method=method, training={"epochs": 1})
        experiment.run(tmp_path / folder, **options)
        return json.loads((tmp_path / folder / "results.json").read_text())["config"]["matching"]

    with monkeypatch.context() as patch:
        for costs in ("ON_CPU", "ON_GPU"):
            patch.setattr(match_cost, costs, match_cost.ON_CPU._replace(exact_pair=1))
        assert matching("dear") == "nearest"
    assert matching("cheap") == "balanced"
    assert matching("dear", resume=True) == "nearest"
