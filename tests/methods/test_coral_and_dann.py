import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from steps import batch_of, started
from torch import nn

from fastdg import CORAL, DANN, Classifier, DomainDataset, fit, reference


def batches(stage, data, size=32):
    draws = stage.draws(size, torch.Generator().manual_seed(0))
    return [batch_of(data, draw, step, len(draws)) for step, draw in enumerate(draws)]


@pytest.mark.parametrize("method", [CORAL(), DANN(), DANN(alternate=True)], ids=repr)
def test_the_penalty_draws_together_the_domains_around_a_held_out_one(method):
    def gap(penalty):
        """Between the training domains' mean features, in units of that between the classes'."""
        torch.manual_seed(0)
        labels, domains = torch.arange(600) % 2, torch.arange(600) // 200
        x = torch.stack([2.0 * labels - 1, (domains - 1) / 2], 1) + torch.randn(600, 2) / 2
        (train, _), model = DomainDataset(x, labels, domains).split([1]), Classifier(nn.Linear(2, 8), nn.Linear(8, 2))
        options = {"batch_size": 25, "val": 0, "optimizer": lambda p: torch.optim.SGD(p, 0.1)}
        fit(model, train, replace(method, penalty=penalty), epochs=15, **options)
        features = model.cpu().featurizer(x)
        between_domains = features[domains == 0].mean(0).dist(features[domains == 2].mean(0))
        return between_domains / features[labels == 0].mean(0).dist(features[labels == 1].mean(0))

    assert gap(penalty=1) < 0.85 * gap(penalty=0)


@pytest.mark.parametrize("method", [CORAL(), DANN()], ids=repr)
def test_one_domain_is_refused(data, make_model, method):
    with pytest.raises(ValueError, match="two training domains"):
        fit(make_model(), data.split(["art", "photo"])[0], method)


@pytest.mark.parametrize("size", [1, 16, 64])
def test_coral_batches_have_two_distinct_samples_of_several_domains(make_model, size):
    domains = torch.repeat_interleave(torch.tensor([1, 2, 3, 50, 50, 200]))
    data = DomainDataset(torch.zeros(len(domains), 8), 0 * domains, domains)
    _, stage = started(CORAL(), make_model(), data)
    draws = stage.draws(size, torch.Generator().manual_seed(0))
    assert all((domains[draw].bincount() >= 2).sum() >= 2 and len(draw.unique()) == len(draw) for draw in draws)
    assert len(draws) == math.ceil(len(data) / size) and (torch.cat(list(draws)) == 0).sum() == 1


def test_coral_term(data, make_model):
    model = make_model().eval()
    _, stage = started(CORAL(penalty=3, convention="paper"), model, data)
    batch = batches(stage, data)[0]
    torch.testing.assert_close(
        stage.losses(batch)["coral"], 3 * reference.coral(model.featurizer(batch.x), batch.domains)
    )


@pytest.mark.parametrize("alternate", [False, True])
def test_dann_sides_pull_against_each_other_on_a_ramp(data, make_model, alternate):
    model = make_model().eval()
    method, stage = started(DANN(penalty=0.5, alternate=alternate), model, data)
    sides = model.featurizer[0].weight, method.discriminator[-1].weight
    for batch in batches(stage, data):
        plain = torch.autograd.grad(
            F.cross_entropy(method.discriminator(model.featurizer(batch.x)), batch.domains), sides
        )
        terms = stage.losses(batch)
        got = torch.autograd.grad(terms.get("domain", terms.get("confusion")), sides, allow_unused=True)
        want = [-0.5 * (2 / (1 + math.exp(-10 * batch.progress)) - 1) * plain[0], plain[1]]
        if alternate:
            want[1 - batch.step % 2] = None
        torch.testing.assert_close(list(got), want)
