"""Steps of ANDMask, Fish and SagNet, beside the same methods in plain PyTorch."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdg
from bench.jobs import Line, steps
from bench.jobs.steps import Optimizers
from fastdg.train.batches import load_batches

ROUNDS = 15
Update = Callable[[list[tuple[Tensor, Tensor]]], None]  # takes each domain's inputs and labels


def _andmask(model: fastdg.Classifier, make: Optimizers) -> Update:
    parameters = list(model.parameters())
    optimizer = make(parameters)

    def update(domains: list[tuple[Tensor, Tensor]]) -> None:
        each = [torch.autograd.grad(F.cross_entropy(model(x), labels), parameters) for x, labels in domains]
        for parameter, gradients in zip(parameters, map(torch.stack, zip(*each, strict=True)), strict=True):
            agree = (gradients.sign().sum(0).abs() == len(domains)).float()
            parameter.grad = torch.empty_like(parameter).copy_(gradients.mean(0) * agree / (agree.mean() + 1e-10))
        optimizer.step()

    return update


def _fish(model: fastdg.Classifier, make: Optimizers) -> Update:
    optimizer = make(model.parameters())

    def update(domains: list[tuple[Tensor, Tensor]]) -> None:
        before = {name: value.clone() for name, value in model.state_dict().items() if value.is_floating_point()}
        for x, labels in domains:
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
        after = model.state_dict()
        for name, value in before.items():
            after[name].lerp_(value, 0.5)

    return update


def _sagnet(model: fastdg.Classifier, make: Optimizers) -> Update:
    style_head = copy.deepcopy(model.head)
    of_featurizer, of_head, of_style = (make(part.parameters()) for part in (model.featurizer, model.head, style_head))

    def descend(loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()

    def shuffled(features: Tensor, style: bool) -> Tensor:
        variance, mean = torch.var_mean(features, 1, keepdim=True)
        content, others = (features - mean) / (variance + 1e-5).sqrt(), torch.randperm(len(features))
        if style:
            own = torch.rand(len(features), 1)
            return content * (variance[others].lerp(variance, own) + 1e-5).sqrt() + mean[others].lerp(mean, own)
        return content[others].detach() * (variance + 1e-5).sqrt() + mean

    def update(domains: list[tuple[Tensor, Tensor]]) -> None:
        x, labels = map(torch.cat, zip(*domains, strict=True))
        descend(F.cross_entropy(model.head(shuffled(model.featurizer(x), True)), labels), of_featurizer, of_head)
        with torch.no_grad():
            refilled = shuffled(model.featurizer(x), False)
        descend(F.cross_entropy(style_head(refilled), labels), of_style)
        descend(-0.1 * style_head(shuffled(model.featurizer(x), False)).log_softmax(1).mean(), of_featurizer)

    return update


PLAIN = {"andmask": _andmask, "fish": _fish, "sagnet": _sagnet}


def _sides(name: str, make: Optimizers) -> list[tuple[nn.Module, Callable[[], None]]]:
    """Ours and the plain one, from the same weights and on the same batch."""
    data, ours = steps.images(), steps.resnet(steps.CLASSES)
    plain = copy.deepcopy(ours)
    loop = steps.begun(name, ours, data, make)
    draws = loop.stage.draws(steps.IMAGES, torch.Generator().manual_seed(0))
    update = PLAIN[name](plain, make)

    def our_step() -> None:
        loop.step_on(next(load_batches(data, draws, range(1), 1, loop.runtime)))

    def plain_step() -> None:
        batch = next(load_batches(data, draws, range(1), 1, loop.runtime))
        update([(part.x, part.labels) for part in batch.by_domain()])

    return [(ours, our_step), (plain, plain_step)]


def _check_same_update(name: str) -> None:
    changes = []
    for model, step in _sides(name, partial(torch.optim.SGD, lr=1e-3)):
        before = torch.cat([p.detach().flatten() for p in model.parameters()])
        step()
        changes.append(torch.cat([p.detach().flatten() for p in model.parameters()]) - before)
    if not (changes[0] - changes[1]).norm() < 1e-3 * changes[1].norm():
        raise AssertionError(f"the two updates of {name} differ")


def _milliseconds(step: Callable[[], None]) -> float:
    started = time.perf_counter()
    step()
    return 1000 * (time.perf_counter() - started)


def forms() -> Iterator[Line]:
    for name in PLAIN:
        if name != "sagnet":  # Its three updates in turn are not our one.
            _check_same_update(name)
        sides = _sides(name, steps.ADAMW)
        _warm_up, *turns = ([_milliseconds(step) for _, step in sides] for _ in range(1 + ROUNDS))
        ours, plain = map(statistics.median, zip(*turns, strict=True))
        yield Line(f"A step of `{name}`", ours, "a plain form", plain, "ms", at_most=1.0)
