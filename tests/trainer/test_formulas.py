"""Each step of each method against its plain formula, in float64 and one sample at a time.

A new method joins by adding a function with `@formula(...)`. It gets the method and the state before a step, moves the
weights as the step should under plain SGD, and returns the loss that should be recorded. It uses nothing of fastdg.
"""

import copy
import math
from functools import partial
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from toys import REGISTERED, Mine

import fastdg
from fastdg.train.loop import Loop

RATE = 0.1
FORMULAS = []


def formula(*methods):
    def add(function):
        FORMULAS.extend((method, function) for method in methods)
        return function

    return add


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def cross_entropy(logits, label):
    return logits.exp().sum().log() - logits[label]


def risk(at, samples):
    return mean(cross_entropy(at.net.model(at.x[i]), at.labels[i]) for i in samples)


def by_domain(at):
    return [
        [i for i in at.samples if at.domains[i] == domain] for domain in sorted({at.domains[i] for i in at.samples})
    ]


def gradients(loss, module):
    return torch.autograd.grad(loss, list(module.parameters()), retain_graph=True, materialize_grads=True)


def move(module, slopes):
    for weight, slope in zip(module.parameters(), slopes, strict=True):
        weight.data -= RATE * slope


def descend(at, loss):
    move(at.net, gradients(loss, at.net))
    return loss


@formula(fastdg.ERM())
def erm(method, at):
    return descend(at, risk(at, at.samples))


@formula(Mine(focus=3.0))
def tilted(method, at):
    return descend(at, mean((method.focus * risk(at, part)).exp() for part in by_domain(at)).log() / method.focus)


@formula(fastdg.CORAL(penalty=3.0), fastdg.CORAL(penalty=30.0, convention="paper"))
def coral(method, at):
    moments = []
    for part in by_domain(at):
        features = [at.net.model.featurizer(at.x[i]) for i in part]
        centre = mean(features)
        moments.append((centre, sum(torch.outer(f - centre, f - centre) for f in features) / (len(part) - 1)))
    gaps = []
    for (centre, covariance), (other_centre, other_covariance) in combinations(moments, 2):
        gap = ((covariance - other_covariance) ** 2).mean()
        gaps.append(gap / 4 if method.convention == "paper" else gap + ((centre - other_centre) ** 2).mean())
    return descend(at, risk(at, at.samples) + method.penalty * mean(gaps))


@formula(fastdg.DANN(penalty=0.7), fastdg.DANN(penalty=0.7, alternate=True))
def dann(method, at):
    model, discriminator = at.net.model, at.net.discriminator
    error = mean(cross_entropy(discriminator(model.featurizer(at.x[i])[None])[0], at.domains[i]) for i in at.samples)
    task, scale = risk(at, at.samples), method.penalty * (2 / (1 + math.exp(-10 * at.progress)) - 1)
    for_model, for_discriminator = gradients(task - scale * error, model), gradients(error, discriminator)
    if not method.alternate or at.step % 2 == 0:
        move(model, for_model)
    if not method.alternate or at.step % 2 == 1:
        move(discriminator, for_discriminator)
    if not method.alternate:
        return task + error
    return error if at.step % 2 else task - scale * error


def irm_loss(method, at):
    squares = []
    for part in by_domain(at):
        scale = torch.ones((), dtype=torch.float64, requires_grad=True)
        scaled = mean(cross_entropy(scale * at.net.model(at.x[i]), at.labels[i]) for i in part)
        squares.append(torch.autograd.grad(scaled, scale, create_graph=True)[0] ** 2)
    return risk(at, at.samples) + (at.progress > method.warm_up) * method.penalty * mean(squares)


@formula(fastdg.IRM(penalty=5.0, warm_up=0.4))
def irm(method, at):
    return descend(at, irm_loss(method, at))


@formula(fastdg.IBIRM(penalty=5.0, warm_up=0.4, bottleneck=0.6))
def ib_irm(method, at):
    features = [at.net.model.featurizer(at.x[i]) for i in at.samples]
    centre = mean(features)
    variance = mean((f - centre) ** 2 for f in features).mean()
    return descend(at, irm_loss(method, at) + (at.progress > method.warm_up) * method.bottleneck * variance)


@formula(fastdg.VREx(penalty=5.0, warm_up=0.4))
def vrex(method, at):
    risks = [risk(at, part) for part in by_domain(at)]
    variance = mean((one - mean(risks)) ** 2 for one in risks)
    return descend(at, risk(at, at.samples) + (at.progress > method.warm_up) * method.penalty * variance)


def mixed_pairs(at):
    return list(zip(at.samples, at.draw.partners.tolist(), at.draw.lam.tolist(), strict=True))


@formula(fastdg.MixupMethod(alpha=1.0), fastdg.MixupMethod(alpha=1.0, layer="featurizer"))
def mixup(method, at):
    model, losses = at.net.model, []
    before, after = (model.featurizer, model.head) if method.layer else (nn.Identity(), model)
    assert any(i != j and 0.1 < lam < 0.9 for i, j, lam in mixed_pairs(at))
    for i, j, lam in mixed_pairs(at):
        logits = after(lam * before(at.x[i]) + (1 - lam) * before(at.x[j]))
        losses.append(lam * cross_entropy(logits, at.labels[i]) + (1 - lam) * cross_entropy(logits, at.labels[j]))
    return descend(at, mean(losses))


@formula(fastdg.LISAMethod(p_intra_domain=0.0), fastdg.LISAMethod(p_intra_domain=1.0))
def lisa(method, at):
    for i, j, _ in mixed_pairs(at):
        assert (at.domains[i] == at.domains[j]) == (at.labels[i] != at.labels[j]) == bool(method.p_intra_domain)
    return mixup(method, at)


@formula(
    fastdg.MatchDG(contrastive_epochs=1, tau=0.3, penalty=0.4),
    fastdg.MatchDG(matching="random", penalty_on="logits"),
)
def matchdg(method, at):
    rows = [[i for i in row if i >= 0] for row in at.draw.rows.tolist()]
    matched = [i for row in rows for i in row]
    assert all(len({at.labels[i] for i in row}) == 1 and len({at.domains[i] for i in row}) == len(row) for row in rows)
    pairs = [pair for row in rows for pair in combinations(row, 2)]
    if at.stage == "contrastive":
        features = {i: at.net.featurizer(at.x[i]) for i in matched}

        def likeness(i, j):
            return (features[i] @ features[j] / (features[i].norm() * features[j].norm() * method.tau)).exp()

        unlike = {i: sum(likeness(i, k) for k in matched if at.labels[k] != at.labels[i]) for i in matched}
        both_ways = pairs + [(j, i) for i, j in pairs]
        return descend(at, mean(-(likeness(i, j) / (likeness(i, j) + unlike[i])).log() for i, j in both_ways))
    view = at.net.model if method.penalty_on == "logits" else at.net.model.featurizer
    distance = mean(((view(at.x[i]) - view(at.x[j])) ** 2).sum() for i, j in pairs)
    weight = min(0.1, 0.2 / distance.item()) if method.penalty is None else method.penalty
    return descend(at, risk(at, at.samples + matched) + weight * at.progress * distance)


@formula(fastdg.method("andmask"), fastdg.method("andmask", agreement=0.5))
def andmask(method, at):
    risks, masked = [risk(at, part) for part in by_domain(at)], []
    for slopes in zip(*(gradients(one, at.net) for one in risks), strict=True):
        agreed = (mean(slope.sign() for slope in slopes).abs() >= method.agreement).double()
        masked.append(agreed * mean(slopes) / (1e-10 + agreed.mean()))
    move(at.net, masked)
    return mean(risks)


@formula(fastdg.method("fish", meta_lr=0.3))
def fish(method, at):
    start = copy.deepcopy(at.net)
    risks = [descend(at, risk(at, part)) for part in by_domain(at)]
    for weight, first in zip(at.net.parameters(), start.parameters(), strict=True):
        weight.data = first.data + method.meta_lr * (weight.data - first.data)
    return mean(risks)


def test_every_method_has_a_formula():
    assert {method.flag for method, _ in FORMULAS} == {method.flag for method in REGISTERED.values()}


@pytest.mark.not_repeated
@pytest.mark.parametrize(("method", "plain"), FORMULAS, ids=[method.flag for method, _ in FORMULAS])
def test_each_step_equals_the_plain_formula(method, plain, monkeypatch):
    torch.manual_seed(0)
    labels, domains = [i % 3 for i in range(48)], [i // 12 for i in range(48)]
    x = torch.randn(48, 5, dtype=torch.float64) + torch.eye(5)[labels] + torch.randn(4, 5)[domains]
    model = fastdg.Classifier(nn.Sequential(nn.Linear(5, 4), nn.Tanh()), nn.Linear(4, 3)).double()
    step_on, stages = Loop.step_on, []

    def checked(loop, batch):
        (draw,), net = batch.shares, copy.deepcopy(nn.ModuleDict(loop.stage.modules))
        at = SimpleNamespace(net=net, x=x, labels=labels, domains=domains, draw=draw, samples=draw.samples.tolist())
        at.stage, at.step = loop.stage.name, stages.count(loop.stage.name)
        at.progress = (at.step + 1) / (2 * loop.stage.epochs)
        loss = plain(method, at)
        step_on(loop, batch)
        torch.testing.assert_close(loop.trained.state_dict(), net.state_dict(), rtol=0, atol=1e-9)
        assert loop.log.pending["loss"][-1].item() == pytest.approx(loss.item(), abs=1e-9)
        stages.append(at.stage)

    monkeypatch.setattr(Loop, "step_on", checked)
    size = 6 if isinstance(method, fastdg.MatchDG) else 32  # Either way an epoch has two steps.
    options = {"batch_size": size, "optimizer": partial(torch.optim.SGD, lr=RATE), "val": 0, "device": "cpu"}
    fastdg.fit(model, fastdg.DomainDataset(x, labels, domains), method, 2, **options)
    assert stages.count("classifier") == 4
