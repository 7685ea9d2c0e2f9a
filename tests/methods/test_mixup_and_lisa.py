import pytest
import torch
import torch.nn.functional as F
from steps import batch_of, started
from torch import nn

from fastdg import Classifier, DomainDataset, LISAMethod, MixupMethod
from fastdg._shared import _backends


def epoch(method, model, data, size=30):
    _, stage = started(method, model, data)
    return stage, stage.draws(size, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("layer", [None, "1", "featurizer"])
def test_a_step_is_cross_entropy_on_the_mixture_with_gradients_to_both_sides(data, layer):
    torch.manual_seed(0)
    model = Classifier(
        nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 5), nn.ReLU(inplace=True)), nn.Linear(5, 3)
    )
    stage, (draw, *_) = epoch(MixupMethod(alpha=1.0, layer=layer), model, data)
    _backends.used.clear()
    batch = batch_of(data, draw)
    assert "mix_gather" in _backends.used

    cut, partners, lam = {None: 0, "1": 2, "featurizer": 4}[layer], draw.partners, draw.lam

    def mix(values):
        return lam[:, None] * values[draw.samples] + (1 - lam[:, None]) * values[partners]

    logits = model.head(model.featurizer[cut:](mix(model.featurizer[:cut](data.x))))
    got, want = stage.losses(batch)["cross_entropy"], F.cross_entropy(logits, mix(F.one_hot(data.labels)))
    weight = model.featurizer[0].weight
    torch.testing.assert_close((got, torch.autograd.grad(got, weight)), (want, torch.autograd.grad(want, weight)))
    assert not any(module._forward_hooks for module in model.modules())


def test_lisa_takes_one_strategy_for_each_batch_and_partners_from_everywhere(data, make_model):
    _, draws = epoch(LISAMethod(), make_model(), data, size=9)
    kinds = set()
    for draw in draws:
        same = [
            (column[draw.samples] == column[draw.partners]).unique().tolist() for column in (data.labels, data.domains)
        ]
        kinds.add(str(same))
        assert not torch.isin(draw.partners, draw.samples).all()
    assert kinds == {"[[True], [False]]", "[[False], [True]]"}


def test_samples_with_no_partner_and_alpha_0_stay_unmixed(data, make_model):
    lonely = data.subset(data.domains == 0)
    _, (draw, _) = epoch(LISAMethod(p_intra_domain=0), make_model(), lonely)
    batch = batch_of(lonely, draw)
    assert torch.equal(batch.x, data.x[draw.samples]) and (batch.extras["lam"] == 1).all()
    assert all(torch.is_tensor(draw) for draw in epoch(MixupMethod(alpha=0), make_model(), data)[1])


def test_balancing_draws_small_groups_as_often_as_large_ones(make_model):
    data = DomainDataset(torch.zeros(4000, 8), torch.arange(4000) % 2, torch.arange(4000) < 40)
    _, draws = epoch(LISAMethod(balance_groups=True), make_model(), data, size=500)
    counts = data.groups()[torch.cat([draw.samples for draw in draws])].bincount()
    assert counts.sum() == 4000 and counts.min() > 900
