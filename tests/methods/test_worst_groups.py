"""What DFR, JTT, ERM++ and JiGen do apart from their steps."""

import numpy as np
import pytest
import torch
from steps import batch_of, started
from torch import nn
from toys import toy

import fastdg


def with_a_shortcut(agreement, count=2000):
    """The domain is the label so often, and shows plainly in the second column."""
    generator = torch.Generator().manual_seed(count)
    labels = torch.arange(count) % 2
    domains = labels ^ (torch.rand(count, generator=generator) > agreement)
    x = torch.randn(count, 2, generator=generator) * torch.tensor([0.4, 0.1]) + torch.stack([labels, domains], 1)
    return fastdg.DomainDataset(x - 0.5, labels, domains)


def test_dfr_and_jtt_lift_the_worst_group():
    def worst(method):
        torch.manual_seed(0)
        model = fastdg.Classifier(nn.Linear(2, 4), nn.Linear(4, 2))
        fastdg.fit(model, with_a_shortcut(0.95), method, 4, lr=0.03, val=0)
        return fastdg.evaluate(model, with_a_shortcut(0.5, 1000))["worst_group_accuracy"]

    plain = worst(fastdg.ERM())
    assert worst(fastdg.method("dfr")) > plain + 0.15 and worst(fastdg.method("jtt", upweight=20)) > plain + 0.15


def test_dfr_keeps_its_samples_from_training_and_refuses_too_few():
    model, data = toy()
    method, _ = started(fastdg.method("dfr"), model, data)
    assert sorted([*method.data.positions.tolist(), *method._aside.positions.tolist()]) == list(range(len(data)))
    with pytest.raises(ValueError, match="every class"):
        fastdg.fit(model, data, fastdg.method("dfr", aside=0.01))


def test_jtt_draws_a_mistake_so_many_times_as_often():
    model, data = toy(count=90)
    method, stage = started(fastdg.method("jtt", upweight=10), model, data)
    method.state["wrong"][:10] = True  # The weights sum to 180, for 90 draws.
    counts = torch.cat(stage.draws(7, torch.Generator().manual_seed(0))).bincount(minlength=90)
    assert counts[:10].tolist() == [5] * 10 and counts[10:].sum() == 40


def test_erm_plus_plus_is_erm_with_averaged_weights_after_its_first_stage():
    def trained(method, **settings):
        model, data = toy()
        fastdg.fit(model, data, method, 3, val=0, batch_size=6, lr=0.05, **settings)
        return model.state_dict()

    ours = trained(fastdg.method("erm++", head_epochs=0))
    torch.testing.assert_close(ours, trained(fastdg.ERM(), average_weights=True), rtol=0, atol=0)


def test_jigen_moves_whole_tiles_and_leaves_the_margin():
    x, seen = torch.arange(8 * 2 * 7 * 9.0).view(8, 2, 7, 9), []
    model = fastdg.Classifier(nn.Flatten(), nn.Linear(126, 2))
    data = fastdg.DomainDataset(x, np.arange(8) % 2, np.arange(8) // 4)
    method, stage = started(fastdg.method("jigen", shuffled=0.6), model, data)
    model.featurizer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    (draw,) = stage.draws(8, torch.Generator().manual_seed(0))
    stage.losses(batch_of(data, draw))
    assert len(method.orders.unique(dim=0)) == 31 and 0 < draw.puzzles.count_nonzero() < 8
    for before, after, puzzle in zip(x[draw.samples], seen[0], draw.puzzles, strict=True):
        old, new = (image[:, :6].view(2, 3, 2, 3, 3).permute(1, 3, 0, 2, 4).flatten(0, 1) for image in (before, after))
        assert torch.equal(new, old[method.orders[puzzle]]) and torch.equal(after[:, 6], before[:, 6])


@pytest.mark.parametrize(("name", "why"), [("jigen", "tiles"), ("dial", "tokens"), ("diva", "tokens")])
def test_inputs_that_a_method_cannot_serve_are_refused(name, why):
    model, data = toy()
    if why == "tokens":
        model, words = toy("tokens")
        model.featurizer[0] = nn.EmbeddingBag(9, 6)
        data = fastdg.DomainDataset(words.x, data.labels, data.domains, collate=words.collate)
    with pytest.raises(ValueError, match=why):
        fastdg.fit(model, data, fastdg.method(name))


@pytest.mark.parametrize("method", ["dfr", {"name": "groupdro", "groups": "class-domain"}, "erm"])
def test_a_rare_class_is_helped_once(method, tmp_path):
    rng = np.random.default_rng(0)
    y = rng.random(3000) < 0.06
    np.savez(tmp_path / "d.npz", x=rng.normal(size=(3000, 2)) + y[:, None], y=y, domain=np.arange(3000) % 3)
    data = {"source": str(tmp_path / "d.npz"), "test_domains": [2]}
    results = fastdg.Experiment(data, {"backbone": "mlp"}, method, {"epochs": 3, "lr": 0.01}).run(tmp_path / "run")
    assert results["test_balanced_accuracy"] > 0.68 and results["test_accuracy"] > 0.6
