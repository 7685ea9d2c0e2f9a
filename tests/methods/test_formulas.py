"""Each step of each method against its plain formula, in float64 and one sample at a time.

A new method joins by adding a function with `@formula(...)`. It gets the method and the state before a step, moves the
weights as the step should under plain SGD, and returns the loss that should be recorded, if one is.
It uses nothing of fastdg.
"""

import copy
import math
from dataclasses import replace
from functools import partial
from itertools import combinations
from statistics import NormalDist
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributions import Dirichlet, Normal, kl_divergence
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


def trainable(module):
    return [weight for weight in module.parameters() if weight.requires_grad]


def gradients(loss, module):
    return torch.autograd.grad(loss, trainable(module), retain_graph=True, materialize_grads=True)


def move(module, slopes):
    for weight, slope in zip(trainable(module), slopes, strict=True):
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


@formula(fastdg.IRM(penalty=500.0, warm_up=0.4, unbiased=True))
def rescaled_unbiased_irm(method, at):
    if at.progress <= method.warm_up:
        return erm(method, at)
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    losses = {i: cross_entropy(scale * at.net.model(at.x[i]), at.labels[i]) for i in at.samples}
    slopes = {i: torch.autograd.grad(loss, scale, create_graph=True)[0] for i, loss in losses.items()}
    products = mean(mean(slopes[i] * slopes[j] for i, j in combinations(part, 2)) for part in by_domain(at))
    return descend(at, risk(at, at.samples) / method.penalty + products)


FORMULAS.append((replace(REGISTERED["c-mixup"], bandwidth=0.6), mixup))


def features_of(at):
    return torch.stack([at.net.model.featurizer(at.x[i]) for i in at.samples])


def batch_risk(at, logits):
    return mean(cross_entropy(row, at.labels[i]) for row, i in zip(logits, at.samples, strict=True))


@formula(fastdg.method("sd", penalty=0.3))
def spectral_decoupling(method, at):
    return descend(at, risk(at, at.samples) + method.penalty * (at.net.model.head(features_of(at)) ** 2).mean())


@formula(fastdg.method("mmd", penalty=2.0))
def discrepancy(method, at):
    def likeness(some, others):
        distances = ((some[:, None] - others) ** 2).sum(2)
        return sum((-(10.0**power) * distances).exp().mean() for power in range(-3, 4))

    parts = [at.net.model.featurizer(at.x[part]) for part in by_domain(at)]
    gap = mean(likeness(a, a) + likeness(b, b) - 2 * likeness(a, b) for a, b in combinations(parts, 2))
    return descend(at, risk(at, at.samples) + method.penalty * gap)


@formula(fastdg.method("groupdro", eta=2.0), fastdg.method("groupdro", eta=2.0, groups="class-domain"))
def group_dro(method, at):
    keys = {i: (at.domains[i], at.labels[i] * (method.groups != "domain")) for i in at.samples}
    risks = {key: risk(at, [i for i in at.samples if keys[i] == key]) for key in keys.values()}
    for key, one in risks.items():
        at.memory[key] = at.memory.get(key, 1) * math.exp(method.eta * (one - mean(risks.values())).item())
    return descend(at, sum(at.memory[key] * one for key, one in risks.items()) / sum(at.memory[key] for key in risks))


@formula(fastdg.method("cdann", penalty=0.7))
def cdann(method, at):
    adversary, labels = at.net.adversary, [at.labels[i] for i in at.samples]
    guesses = adversary.layers(features_of(at) + adversary.classes.weight[labels])
    pairs = zip(guesses, at.samples, strict=True)
    error = sum(cross_entropy(row, at.domains[i]) / (3 * labels.count(at.labels[i])) for row, i in pairs)
    loss, side = (error, adversary) if at.step % 2 else (risk(at, at.samples) - method.penalty * error, at.net.model)
    move(side, gradients(loss, side))
    return loss


@formula(fastdg.method("mldg", penalty=0.7, meta_test=1))
def mldg(method, at):
    *learners, judge = (by_domain(at)[place] for place in torch.randperm(4, generator=at.luck))
    slopes = []
    for learner in learners:
        inner = SimpleNamespace(**vars(at) | {"net": copy.deepcopy(at.net)})
        risk(inner, learner).backward()
        slopes.append([weight.grad.clone() for weight in inner.net.parameters()])
        torch.optim.Adam(inner.net.parameters(), lr=at.lr).step()
        slopes.append(gradients(method.penalty * risk(inner, judge), inner.net))
    move(at.net, [sum(each) / 4 for each in zip(*slopes, strict=True)])


@formula(fastdg.method("sagnet", penalty=0.7))
def sagnet(method, at):
    features, count = features_of(at), len(at.samples)
    centre, variance = features.mean(1, keepdim=True), features.var(1, keepdim=True)
    content, own = (features - centre) / (variance + 1e-5).sqrt(), torch.rand(count, 1, generator=at.luck).double()
    styles, contents = (torch.rand(count, generator=at.luck).argsort() for _ in range(2))
    mixed_centre, mixed_variance = (own * style + (1 - own) * style[styles] for style in (centre, variance))
    task = batch_risk(at, at.net.model.head(content * (mixed_variance + 1e-5).sqrt() + mixed_centre))
    by_style = at.net.style_head(content[contents].detach() * (variance + 1e-5).sqrt() + centre)
    style, confusion = batch_risk(at, by_style), -method.penalty * by_style.softmax(1).log().mean()
    for_model, for_style = gradients(task + confusion, at.net.model), gradients(style, at.net.style_head)
    move(at.net.model, for_model)
    move(at.net.style_head, for_style)
    return task + style + confusion


@formula(fastdg.method("rsc"))
def rsc(method, at):
    head, features, labels = at.net.model.head, features_of(at), [at.labels[i] for i in at.samples]
    slopes = head.weight.detach()[labels]
    kept = slopes < slopes.quantile(1 - method.drop_features, 1, keepdim=True)
    lost = (head(features).softmax(1) - head(features * kept).softmax(1))[range(len(labels)), labels].detach()
    kept[lost < lost.quantile(1 - method.drop_samples)] = True
    assert not kept.all()
    return descend(at, batch_risk(at, head(features * kept)))


@formula(fastdg.method("selfreg", penalty=2.0))
def selfreg(method, at):
    features, labels = features_of(at), [at.labels[i] for i in at.samples]
    lam = (torch.sin(torch.rand(1, generator=at.luck)[0] * (math.pi / 2)) ** 2).item()

    def partners():
        shuffled = torch.rand(len(labels), generator=at.luck).argsort().tolist()
        queues = {label: iter([place for place in shuffled if labels[place] == label]) for label in labels}
        return [next(queues[label]) for label in labels]

    first, second, projected = partners(), partners(), features
    for place, layer in enumerate(at.net.projector):
        projected = nn.functional.batch_norm(layer(projected.relu() if place else projected), None, None, training=True)

    def gap(own, others):
        blend = lam * others[first] + (1 - lam) * others[second]
        return lam * ((own - others[first]) ** 2).mean() + (1 - lam) * ((own - blend) ** 2).mean()

    logits, task = at.net.model.head(features), risk(at, at.samples)
    return descend(
        at, task + method.penalty * min(task.item(), 1) * (gap(logits, logits) + 0.3 * gap(features, projected))
    )


@formula(fastdg.method("fishr", penalty=3.0, warm_up=0.4, ema=0.8))
def fishr(method, at):
    def slope(i):
        parts = torch.autograd.grad(risk(at, [i]), list(at.net.model.head.parameters()), create_graph=True)
        return torch.cat([part.flatten() for part in parts])

    variances = []
    for domain, part in enumerate(by_domain(at)):
        variance = torch.stack([slope(i) for i in part]).var(0, correction=0)
        smooth = method.ema * at.memory.get(domain, 0) + (1 - method.ema) * variance
        at.memory[domain] = smooth.detach()
        variances.append(smooth / (1 - method.ema))
    gap = mean(((variance - mean(variances)) ** 2).mean() for variance in variances)
    return descend(at, risk(at, at.samples) + (at.progress > method.warm_up) * method.penalty * gap)


@formula(fastdg.method("eqrm", warm_up=0.4, quantile=0.8))
def eqrm(method, at):
    risks = torch.stack([risk(at, part) for part in by_domain(at)])
    if at.progress <= method.warm_up:
        return descend(at, risks.mean())
    bandwidth = 1.06 * risks.std() * len(risks) ** -0.2
    low, high = (end + bandwidth * NormalDist().inv_cdf(method.quantile) for end in (risks.min(), risks.max()))
    for _ in range(32):
        middle = (low + high) / 2
        below = mean(NormalDist(one, bandwidth.item()).cdf(middle.item()) for one in risks.tolist())
        low, high = (middle, high) if below <= method.quantile else (low, middle)
    return descend(at, low)


@formula(fastdg.method("miro", penalty=0.3))
def miro(method, at):
    first = at.memory.setdefault("first", at.net.model.featurizer(at.x).detach())[at.samples]
    variance = (1 + at.net.spread.exp()).log() + 1e-5
    assert at.step or variance[0].item() == pytest.approx(0.1)
    surprise = ((features_of(at) - first) ** 2 / variance + variance.log()).mean() / 2
    return descend(at, risk(at, at.samples) + method.penalty * surprise)


@formula(fastdg.method("mixstyle", alpha=1.0, chance=1.0))
def mixstyle(method, at):
    features, count = features_of(at), len(at.samples)
    with torch.random.fork_rng(devices=[]):
        torch.rand(())
        lam, others = torch.distributions.Beta(1.0, 1.0).sample((count,))[:, None].double(), torch.randperm(count)
    centre, deviation = features.detach().mean(1, keepdim=True), (features.detach().var(1, keepdim=True) + 1e-6).sqrt()
    mixed_centre, mixed_deviation = (lam * style + (1 - lam) * style[others] for style in (centre, deviation))
    return descend(
        at, batch_risk(at, at.net.model.head((features - centre) / deviation * mixed_deviation + mixed_centre))
    )


def risks_of(at, logits):
    return torch.stack([cross_entropy(row, at.labels[i]) for row, i in zip(logits, at.samples, strict=True)])


def places_by_domain(at):
    return [[at.samples.index(i) for i in part] for part in by_domain(at)]


@formula(fastdg.method("mcc", penalty=0.7))
def mcc(method, at):
    shares = (at.net.model(at.x[at.samples]) / method.temperature).softmax(1)
    confusion = sum((1 + (row * row.log()).sum().exp()).detach() * torch.outer(row, row) for row in shares)
    wrong = mean(1 - row[place] / row.sum() for place, row in enumerate(confusion))
    return descend(at, risk(at, at.samples) + method.penalty * wrong)


@formula(fastdg.method("erm++"))
def erm_plus_plus(method, at):
    if at.stage == "classifier":
        return erm(method, at)
    return descend(at, risks_of(at, at.net.head(at.model.featurizer(at.x[at.samples]))).mean())


@formula(fastdg.method("jtt"), fastdg.method("dfr"))
def trained_twice(method, at):
    """tests/methods/test_worst_groups.py has what they do between and after the steps."""
    if at.stage == "classifier":
        return erm(method, at)
    return descend(at, risks_of(at, at.net.head(at.net.featurizer(at.x[at.samples]))).mean())


@formula(fastdg.method("ib-erm", penalty=0.7, warm_up=0.3))
def ib_erm(method, at):
    variance = mean(features_of(at)[part].var(0).mean() for part in places_by_domain(at))
    return descend(at, risk(at, at.samples) + (at.progress > 0.3) * method.penalty * variance)


@formula(fastdg.method("sandmask", agreement=0.3, sharpness=0.01))
def sandmask(method, at):
    slopes = []
    for each in map(torch.stack, zip(*(gradients(risk(at, part), at.net) for part in by_domain(at)), strict=True)):
        mask = (method.sharpness * (each.sign().mean(0).abs() - method.agreement) / each.var(0)).tanh().relu()
        slopes.append(mask * each.mean(0) / (1e-10 + mask.mean()))
    move(at.net, slopes)


@formula(fastdg.method("iga", penalty=0.7))
def iga(method, at):
    each = [torch.autograd.grad(risk(at, part), trainable(at.net), create_graph=True) for part in by_domain(at)]
    flat = torch.stack([torch.cat([slope.flatten() for slope in slopes]) for slopes in each])
    descend(at, risk(at, at.samples) + method.penalty * (flat - flat.mean(0)).square().sum())


@formula(fastdg.method("trm", penalty=0.7, alignment=0.05, eta=0.5, warm_up=0.0))
def trm(method, at):
    features, parts, total = features_of(at), places_by_domain(at), 0
    weights = at.memory.setdefault("weights", 1 - torch.eye(4, dtype=torch.float64))
    for own, part in enumerate(parts):

        def error(weight, bias, features=features, part=part):
            return risks_of(at, features @ weight.T + bias)[part].mean()

        head = [one.detach().clone().requires_grad_() for one in at.net.model.head.parameters()]
        for _ in range(30):
            slopes = torch.autograd.grad(error(*head, features.detach()), head)
            head = [(one - 0.1 * slope).detach().requires_grad_() for one, slope in zip(head, slopes, strict=True)]
        weights[own] /= weights[own].sum()
        away = torch.stack([weights[own, k].item() * error(*head, part=other) for k, other in enumerate(parts)])
        term = torch.autograd.grad(away.sum(), head[0], retain_graph=True)[0].flatten()
        hessian = torch.autograd.functional.hessian(partial(error, bias=head[1]), head[0]).view(12, 12)
        moved = sum(torch.matrix_power(torch.eye(12) - hessian, power) @ term for power in range(11))
        (slope,) = torch.autograd.grad(error(*head), head[0], create_graph=True)
        total = total + away.sum() - method.alignment * moved @ slope.flatten()
        weights[own] *= (method.eta * away.detach()).exp()
    return descend(at, risk(at, at.samples) + method.penalty * total / 4)


@formula(fastdg.method("cad", penalty=0.7), fastdg.method("condcad", penalty=0.7))
def cad(method, at):
    z, costs = dict(zip(at.samples, features_of(at), strict=True)), []
    for i in z:
        rivals = [j for j in z if j != i and (method.flag == "cad" or at.labels[j] == at.labels[i])]
        likeness = {j: (z[i] @ z[j] / method.temperature).exp() for j in rivals}
        costs.append(
            -(sum(likeness[j] for j in rivals if at.domains[j] != at.domains[i]) / sum(likeness.values())).log()
        )
    return descend(at, risk(at, at.samples) + method.penalty * method.temperature / 0.07 * mean(costs))


@formula(fastdg.method("transfer", penalty=0.7, adversary_lr=0.1, radius=0.2))
def transfer(method, at):
    def gap(features, change):
        head = at.net.model.head
        logits = features @ (head.weight.detach() + change[:, :-1]).T + head.bias.detach() + change[:, -1]
        each = [risks_of(at, logits)[part].mean() for part in places_by_domain(at)]
        return method.penalty * (max(each) - min(each))

    change = torch.zeros(3, 5, dtype=torch.float64)
    for _ in range(method.adversary_steps):
        (slope,) = torch.autograd.grad(gap(features_of(at), change.requires_grad_()), change)
        change = change.detach() + method.adversary_lr * slope
        change = change * min(1, method.radius / change.norm())
    return descend(at, risk(at, at.samples) + gap(features_of(at), change))


def kernel_distance(first, second, powers):
    def kernel(a, b):
        return sum((-(10.0**power) * (a[:, None] - b).square().sum(2)).exp().mean() for power in powers)

    return kernel(first, first) + kernel(second, second) - 2 * kernel(first, second)


@formula(fastdg.method("causirl-coral", penalty=0.7), fastdg.method("causirl-mmd", penalty=0.7))
def causirl(method, at):
    cuts = [(part, torch.randint(len(part), (), generator=at.luck)) for part in places_by_domain(at)]
    first = [i for part, cut in cuts for i in part[:cut]]
    one, other = features_of(at)[first], features_of(at)[[i for i in range(len(at.samples)) if i not in first]]
    distance = (one.mean(0) - other.mean(0)).square().mean() + (one.T.cov() - other.T.cov()).square().mean()
    distance = kernel_distance(one, other, range(-3, 4)) if "mmd" in method.flag else distance
    return descend(at, risk(at, at.samples) + method.penalty * distance)


@formula(fastdg.method("rdm", penalty=0.7, variance=0.3, warm_up=0.0))
def rdm(method, at):
    losses = risks_of(at, at.net.model(at.x[at.samples]))[:, None]
    worst = max((losses[part] for part in places_by_domain(at)), key=torch.mean)
    penalty = method.penalty * kernel_distance(worst, losses, range(-4, 4)) + method.variance * (
        worst.var() + losses.var()
    )
    return descend(at, losses.mean() + penalty)


@formula(fastdg.method("adrmx", penalty=0.7))
def adrmx(method, at):
    def contrastive(features):
        z, costs = nn.functional.normalize(features), []
        for i, label in enumerate(labels):
            others = [j for j in range(len(z)) if j != i]
            logs = (z[others] @ z[i] / 0.07).log_softmax(0)
            costs.append(-mean(logs[place] for place, j in enumerate(others) if labels[j] == label))
        return mean(costs)

    def domain_error(logits):
        return mean(cross_entropy(row, at.domains[i]) for row, i in zip(logits, at.samples, strict=True))

    net, labels, luck = at.net, [at.labels[i] for i in at.samples], torch.rand(len(at.samples), generator=at.luck)
    features, of_domain = features_of(at), net.second(at.x[at.samples])
    decks = {label: iter([i for i in luck.argsort().tolist() if labels[i] == label]) for label in set(labels)}
    invariant = features - of_domain
    remixed = invariant + of_domain[[next(decks[label]) for label in labels]]
    rest = risks_of(at, net.class_head(invariant)).mean() + risks_of(at, net.model.head(remixed)).mean()
    rest = rest + contrastive(features) + contrastive(invariant) + domain_error(net.domain_head(of_domain))
    loss, told = (
        risk(at, at.samples) + method.penalty * rest,
        method.penalty * domain_error(net.discriminator(invariant)),
    )
    slopes = gradients(loss - method.adversary * told, net), gradients((1 + method.adversary) * told, net.discriminator)
    move(net, slopes[0]), move(net.discriminator, slopes[1])
    return loss + told


@formula(fastdg.method("urm", penalty=0.7))
def urm(method, at):
    noise = 2 * torch.rand(len(at.samples), 4, generator=at.luck).double() - 1
    real, ours = (at.net.discriminator(x).sigmoid() for x in (noise, features_of(at).tanh()))
    loss = risk(at, at.samples) - method.penalty * ours.log().mean()
    telling = -real.log().mean() - method.penalty * (1 - ours).log().mean()
    slopes = gradients(loss, at.net.model), gradients(telling, at.net.discriminator)
    move(at.net.model, slopes[0]), move(at.net.discriminator, slopes[1])
    return loss + telling


@formula(fastdg.method("dial", penalty=0.7, nudge=0.02, epsilon=0.05))
def dial(method, at):
    x, span = at.x[at.samples], at.x.amax(0) - at.x.amin(0)
    natural, nudged = at.net.model(x).softmax(1).detach(), x.clone()
    for _ in range(method.nudges):
        logits = at.net.model(nudged.requires_grad_())
        harm = risks_of(at, logits).sum() + (natural * (natural / logits.softmax(1)).log()).sum()
        nudged = nudged.detach() + method.nudge * span * torch.autograd.grad(harm, nudged)[0].sign()
        nudged = nudged.clamp(x - method.epsilon * span, x + method.epsilon * span)
    return descend(at, risk(at, at.samples) + method.penalty * risks_of(at, at.net.model(nudged)).mean())


@formula(replace(REGISTERED["jigen"], shuffled=0.4))
def jigen(method, at):
    """Its picture is the first four values, and each is a tile."""
    x, puzzles = at.x[at.samples], at.draw.puzzles
    x = torch.stack([torch.cat([row[at.method.orders[one]], row[4:]]) for row, one in zip(x, puzzles, strict=True)])
    features = at.net.model.featurizer(x)
    solving = mean(map(cross_entropy, at.net.solver(features), puzzles))
    return descend(at, risks_of(at, at.net.model.head(features))[puzzles == 0].mean() + method.penalty * solving)


@formula(fastdg.method("diva", penalty=0.1, gamma_d=3.0, beta=2.0, code_width=2))
def diva(method, at):
    def normal(both):
        centre, raw = both.chunk(2, -1)
        return centre, (1 + raw.exp()).log() + 1e-3

    net, total = at.net, 0
    noises = torch.special.ndtri(torch.rand(len(at.samples), 8, generator=at.luck))
    for i, noise in zip(at.samples, noises, strict=True):
        features, (of_domain, of_rest) = net.model.featurizer(at.x[i]), net.encoder(at.x[i]).chunk(2)
        ours = normal(torch.cat([features, net.class_scale(features) - 3])), normal(of_domain), normal(of_rest)
        priors = normal(net.class_prior.weight[at.labels[i]]), normal(net.domain_prior.weight[at.domains[i]]), (0, 1)
        divergence = sum(
            ((t / s).log() + (s**2 + (m - n) ** 2) / (2 * t**2) - 0.5).sum()
            for (m, s), (n, t) in zip(ours, priors, strict=True)
        )
        codes = [m + s * some for (m, s), some in zip(ours, noise.split([4, 2, 2]), strict=True)]
        rebuilding = (net.decoder(torch.cat(codes)[None]) - (at.x[i] - at.x.mean(0)) / at.x.std(0)).square().sum() / 2
        vae = rebuilding + method.beta * min(1, 2 * at.progress) * divergence
        vae = vae + method.gamma_d * cross_entropy(net.domain_head(codes[1]), at.domains[i])
        total = total + cross_entropy(net.model.head(codes[0]), at.labels[i]) + method.penalty * vae
    return descend(at, total / len(at.samples))


@formula(fastdg.method("hduva", gamma_y=20.0, zy_dim=5, zx_dim=2, zd_dim=3, topic_dim=2, beta_d=2.0, beta_t=3.0))
def hduva(method, at):
    def normal(both):
        centre, raw = both.chunk(2, -1)
        return Normal(centre, (1 + raw.exp()).log() + 1e-3)

    vae, total = at.net.vae, 0
    for i, luck in zip(at.samples, torch.rand(len(at.samples), 20, generator=at.luck), strict=True):
        x, features = ((at.x[i] - at.x.mean(0)) / at.x.std(0))[None], at.net.model.featurizer(at.x[i])
        of_class, of_rest, of_domain, first = torch.special.ndtri(luck[:12]).split([5, 2, 3, 2])
        centre = torch.cat([at.net.model.head(features), vae.featurizer(features)[3:]])
        y, rest = normal(torch.cat([centre, vae.class_scale(features) - 3])), normal(vae.residual(features))
        shape = (1 + vae.topic(x)[0].exp()).log() + 1e-3
        gammas = (shape + 11 / 3) * (1 + first / (9 * shape + 33).sqrt()) ** 3
        for place, uniform in enumerate(luck[12:].split(2)):
            gammas = gammas * (uniform.log() / (shape + place)).exp()
        topic = gammas / gammas.sum()
        domain = normal(vae.domain(torch.cat([vae.domain_encoder(x)[0], topic])))
        codes = (
            y.loc + y.scale * of_class,
            rest.loc + rest.scale * of_rest,
            topic,
            domain.loc + domain.scale * of_domain,
        )
        divergence = (
            kl_divergence(y, normal(vae.class_prior.weight[at.labels[i]])).sum()
            + kl_divergence(rest, Normal(0, 1)).sum()
            + method.beta_d * kl_divergence(domain, normal(vae.domain_prior(topic))).sum()
            + method.beta_t * kl_divergence(Dirichlet(shape), Dirichlet(torch.ones_like(shape)))
        )
        own = (vae.decoder(torch.cat(codes)[None]) - x).square().sum() / 2 + min(1, 2 * at.progress) * divergence
        total = total + cross_entropy(codes[0][:3], at.labels[i]) + own / method.gamma_y
    return descend(at, total / len(at.samples))


def test_every_method_has_a_formula():
    assert {method.flag for method, _ in FORMULAS} == {method.flag for method in REGISTERED.values()}


@pytest.mark.not_repeated
@pytest.mark.parametrize(("method", "plain"), FORMULAS, ids=[method.flag for method, _ in FORMULAS])
def test_each_step_equals_the_plain_formula(method, plain, monkeypatch):
    torch.manual_seed(0)
    labels, domains = [i % 3 for i in range(48)], [i // 12 for i in range(48)]
    x = torch.randn(48, 5, dtype=torch.float64) + torch.eye(5)[labels] + torch.randn(4, 5)[domains]
    model = fastdg.Classifier(nn.Sequential(nn.Linear(5, 4), nn.Tanh()), nn.Linear(4, 3)).double()
    step_on, stages, memory = Loop.step_on, [], {}

    def checked(loop, batch):
        (draw,), net = batch.shares, nn.Module()
        for name, part in copy.deepcopy(loop.stage.modules).items():
            setattr(net, name, part)
        at = SimpleNamespace(net=net, x=x, labels=labels, domains=domains, draw=draw, model=model, method=loop.method)
        at.samples = batch.data.positions[draw.samples].tolist()
        at.stage, at.step = loop.stage.name, stages.count(loop.stage.name)
        at.progress = (at.step + 1) / (2 * loop.stage.epochs)
        at.memory, at.lr, at.luck = memory, 1e-3, torch.Generator().set_state(batch.generator.get_state())
        loss = plain(method, at)
        step_on(loop, batch)
        torch.testing.assert_close(loop.trained.state_dict(), net.state_dict(), rtol=0, atol=1e-9)
        assert loss is None or float(loop.log.pending["loss"][-1]) == pytest.approx(loss.item(), abs=1e-9)
        stages.append(at.stage)

    monkeypatch.setattr(Loop, "step_on", checked)
    size = 6 if isinstance(method, fastdg.MatchDG) else 32  # Either way an epoch has two steps.
    options = {"batch_size": size, "optimizer": partial(torch.optim.SGD, lr=RATE), "val": 0, "device": "cpu"}
    fastdg.fit(model, fastdg.DomainDataset(x, labels, domains), method, 2, **options)
    assert stages.count("classifier") == 4
