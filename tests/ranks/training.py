"""The cases of cases.py that train: every registered method, and the models and options that are hard on ranks."""

import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
from steps import around_steps, batch_of
from torch import nn
from toys import EVERY_METHOD, REGISTERED, batch_size_for, documented_methods, figures, noisy, toy, whole_and_resumed

import fastdg
from fastdg.data.loading import Loader
from fastdg.data.ranks import Ranks
from fastdg.data.runtime import Runtime
from fastdg.train import step

SGD = partial(torch.optim.SGD, lr=0.05)
ODD_ONE_OUT = partial(toy, count=37)  # In batches of 12 the last has one sample, so one rank has nothing.


class Spare(nn.Identity):
    def __init__(self):
        super().__init__()
        self.never_used = nn.Linear(2, 2)


class SkippedForSomeSamples(nn.Linear):
    """A layer for samples whose first feature is large. A batch that has none skips it, so ranks skip it apart."""

    def __init__(self):
        super().__init__(6, 6)

    def forward(self, x):
        chosen = x[:, :1] > 0.6
        return x if self.training and not chosen.any() else x + chosen * super().forward(x)


class SkippedAtRandom(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)

    def forward(self, x):
        return x if self.training and torch.rand(()) < 0.5 else x + super().forward(x)


def fit_case(method, group, folder, problem=ODD_ONE_OUT, lone_draws=False, **options):
    model, data = problem()
    if group is not None and group.rank():
        nn.init.normal_(model.head.weight)
    size = batch_size_for(method, 12) // (1 if group is None else 2)
    with pytest.MonkeyPatch.context() as patch:
        if lone_draws:  # A method that balances its batches would never leave a rank without a sample.
            draws = type(method).draws
            patch.setattr(type(method), "draws", lambda *given: [*draws(*given), torch.tensor([5])])
        history = fastdg.fit(
            model, data, method, 2, batch_size=size, optimizer=SGD, device="cpu", **{"val": 0} | options
        )
    return [figures(record) for record in history], model.state_dict()


def means_case(samples, group, folder):
    """The ranks' gradients are averaged, as a step does."""
    _, data = toy()
    ranks, weight = Ranks.of(group), torch.linspace(1, 2, 8, requires_grad=True)
    batch = batch_of(data, torch.tensor(samples), runtime=Runtime(Loader(), ranks=ranks))
    values = (batch.x * weight)[: batch.count]
    means = batch.domain_means(values), batch.whole_mean(values)
    slopes = [ranks.mean(torch.autograd.grad(mean.pow(3).sum(), weight, retain_graph=True)[0]) for mean in means]
    return [mean.detach() for mean in means], slopes, batch.present_domains


def resume_case(method, problem, group, folder, **options):
    return whole_and_resumed(method, problem, folder, **{"samples": 4} | options)


def searches_case(group, folder):
    """For each run, whether each of its DDP wrappers searches."""
    runs = {name: (method, toy) for name, method in EVERY_METHOD.items()}
    runs["spare parameter"] = fastdg.ERM(), partial(toy, extra=Spare)
    runs["skipped layer"] = fastdg.ERM(), partial(toy, extra=SkippedAtRandom)
    found, wrap = {}, step.DistributedDataParallel

    def watched(*args, **options):
        found[name].append((wrapped := wrap(*args, **options)).find_unused_parameters)
        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "DistributedDataParallel", watched)
        for name, (method, problem) in runs.items():
            found[name] = []
            fastdg.fit(*problem(), method, 1, val=0, device="cpu")
    return found


def frozen_case(group, folder):
    """Each rank embeds its share, and all get every feature and the same model."""
    rng, index = np.random.default_rng(0), np.arange(21)
    folder.mkdir(exist_ok=True)
    file = folder / f"data-{Ranks.of(group).rank}.npz"
    np.savez(file, x=rng.normal(size=(21, 8)), y=index % 2, domain=index % 3)
    data = {"source": str(file), "test_domains": [2], "cache_dir": str(folder / "cache")}
    model = {"backbone": "mlp", "freeze_backbone": True, "adapter": "linear"}
    fastdg.Experiment(data, model, "erm", {"epochs": 1, "device": "cpu"}).run(folder / "run")
    return fastdg.load(folder / "run").state_dict()


def many_domains():
    model, data = toy(count=120)
    return model, fastdg.DomainDataset(data.x, data.labels, torch.arange(120) // 6)


def terminated_case(group, folder):
    """Only the second rank is signalled, and both stop at that step. Returns their steps."""
    steps = []

    def signal_at_the_fifth(take_step, stage, step):
        steps.append(step)
        take_step()
        if step == 4 and group.rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with around_steps(signal_at_the_fifth), pytest.raises(SystemExit):
        fastdg.fit(
            *toy(), fastdg.ERM(), 3, batch_size=6, val=0, schedule="cosine", device="cpu", out=folder / "terminated"
        )
    return steps, str(folder / "terminated")


LIKE_ONE_PROCESS = {
    "frozen": frozen_case,
    "means": partial(means_case, [0, 30, 1, 31, 2, 14, 3]),
    "means of one sample": partial(means_case, [20]),
    "fit-balanced": partial(fit_case, fastdg.MatchDG(contrastive_epochs=0, matching="balanced")),
    "fit-candidates": partial(fit_case, fastdg.MatchDG(contrastive_epochs=2, match_every=1, candidates=3)),
    "fit-rematched": partial(fit_case, fastdg.MatchDG(contrastive_epochs=2, match_every=1), val=0.2),
    "fit-swad": partial(fit_case, fastdg.ERM(), val=0.2, average_weights="swad"),
}
RESUMED = {
    "resume-swad": partial(resume_case, fastdg.ERM(), partial(toy, extra=noisy), val=0.2, average_weights="swad"),
}
for name, method in EVERY_METHOD.items():
    LIKE_ONE_PROCESS[f"fit-{name}"] = partial(fit_case, method, lone_draws=method.balances_domains, max_grad_norm=0.5)
    # The last step of 34 samples leaves each rank one, which batch norm treats by its running statistics.
    RESUMED[f"resume-{name}"] = partial(resume_case, method, partial(toy, count=34, extra=noisy))
    if "tokens" in method.objectives:
        LIKE_ONE_PROCESS[f"fit-{name}-tokens"] = partial(fit_case, method, problem=partial(toy, "tokens", 37))
for name in ("erm", "fish", "groupdro"):
    RESUMED[f"resume-{name}-tokens"] = partial(resume_case, REGISTERED[name], partial(toy, "tokens", extra=nn.Dropout))
del LIKE_ONE_PROCESS["fit-mixstyle"]  # Its partners are on the same rank.
# These reduce their gradients in different ways: through DDP once or for each domain, and by hand.
for name in ("erm", "fish", "andmask", "alternating dann"):
    method = EVERY_METHOD[name]
    for extra in (Spare, SkippedForSomeSamples):
        LIKE_ONE_PROCESS[f"fit-{name}-{extra.__name__}"] = partial(fit_case, method, problem=partial(toy, extra=extra))
    RESUMED[f"resume-{name}-skipping"] = partial(resume_case, method, partial(toy, extra=SkippedAtRandom))
for name in ("mixup", "lisa"):
    LIKE_ONE_PROCESS[f"fit-{name}-gaps"] = partial(fit_case, REGISTERED[name], problem=partial(toy, "multilabel", 37))
for name, method in documented_methods().items():
    LIKE_ONE_PROCESS[f"fit-{name}"] = partial(fit_case, method)
for name in ("matchdg", "coral", "andmask", "manifold mixup"):
    LIKE_ONE_PROCESS[f"fit-{name}-micro"] = partial(fit_case, EVERY_METHOD[name], micro_batch=2)
LIKE_ONE_PROCESS["fit-Spare-micro"] = partial(fit_case, fastdg.ERM(), problem=partial(toy, extra=Spare), micro_batch=2)
for matching in ("nearest", "balanced"):
    method = fastdg.MatchDG(contrastive_epochs=1, matching=matching)
    LIKE_ONE_PROCESS[f"fit-{matching}-narrow"] = partial(fit_case, method, problem=many_domains)

OTHERS = RESUMED | {"searches": searches_case, "terminated": terminated_case}
