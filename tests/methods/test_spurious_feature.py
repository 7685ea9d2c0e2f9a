"""Data on which a method's penalty decides the result: a shortcut that beats the true feature, until it is reversed."""

import pytest
import torch
from torch import nn
from toys import Mine

import fastdg

pytestmark = pytest.mark.not_repeated
OBJECTS = 200
TRAINING = [1.0] * 9 + [0.3]  # in each domain, how often the shortcut agrees with the label


def shortcut_data(agreements, objects=OBJECTS):
    """Each domain shows the same objects. Their true feature gives an accuracy of 0.84, wherever they are."""
    generator = torch.Generator().manual_seed(objects)
    labels = torch.arange(objects).repeat(len(agreements)) % 2
    domains, shown = torch.arange(len(labels)) // objects, torch.arange(len(labels)) % objects
    signs = 2.0 * labels - 1
    true = signs + torch.randn(objects, generator=generator)[shown]
    agrees = torch.rand(len(labels), generator=generator) < torch.tensor(agreements)[domains]
    return fastdg.DomainDataset(torch.stack([true, torch.where(agrees, signs, -signs)], 1), labels, domains, shown)


def accuracy_when_reversed(method, data, batch_size=800):
    model = fastdg.Classifier(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    nn.init.eye_(model.featurizer.weight)  # It starts with no leaning to either feature.
    nn.init.zeros_(model.head.weight)
    fastdg.fit(model, data, method, 30, val=0, lr=0.05, batch_size=batch_size, device="cpu")
    test = shortcut_data([0.0], objects=1000)
    return (model(test.x).argmax(1) == test.labels).float().mean()


class BalancedERM(fastdg.Method):
    """Shows that it is not their batches that save the others."""

    balances_domains = True


@pytest.mark.parametrize("method", [fastdg.ERM(), BalancedERM()], ids=lambda method: method.flag)
def test_erm_takes_the_shortcut(method):
    assert accuracy_when_reversed(method, shortcut_data(TRAINING)) < 0.55


@pytest.mark.parametrize(
    "method",
    [
        fastdg.IRM(penalty=100.0),
        fastdg.IBIRM(penalty=100.0),
        fastdg.VREx(penalty=100.0),
        fastdg.MatchDG(matching="objects", penalty=10.0),
        fastdg.method("andmask"),
        Mine(focus=100.0),
    ],
    ids=lambda method: method.flag,
)
def test_a_method_that_compares_domains_does_not(method):
    batch_size = 100 if isinstance(method, fastdg.MatchDG) else 800
    assert accuracy_when_reversed(method, shortcut_data(TRAINING), batch_size) > 0.7


def test_lisa_does_not_where_the_shortcut_is_the_domain():
    data = shortcut_data(TRAINING)
    by_shortcut = fastdg.DomainDataset(data.x, data.labels, (data.x[:, 1] > 0).long())
    assert accuracy_when_reversed(fastdg.MixupMethod(alpha=2.0), by_shortcut) < 0.55
    assert accuracy_when_reversed(fastdg.LISAMethod(p_intra_domain=0.0), by_shortcut) > 0.7
