"""What a run gets on a GPU without asking: a compiled step if it is long, and passes in batches that fit the card."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdg
from bench.timing.rows import Problem, Row, peer
from fastdg.data.runtime import Runtime
from fastdg.methods.matchdg.embedding import embed
from fastdg.models.compiling import COMPILED
from fastdg.train.loop import Loop
from fastdg.train.method import RunContext, stages_of, start
from fastdg.train.settings import Settings

CLASSES, DOMAINS, PLANNED_STEPS = 7, 3, 10_000


def long_run(name: str, steps: int, batch: int, size: int, device: str, tiny: bool) -> Problem:
    """An epoch of the real loop. The rate is all but 0, so both sides keep the same weights."""
    name, steps, batch, size = ("test_resnet", 2, 4, 32) if tiny else (name, steps, batch, size)
    network = peer("timm").create_model(name, num_classes=0).to(device, memory_format=torch.channels_last)
    model = fastdg.Classifier(network, nn.Linear(network.num_features, CLASSES).to(device))
    other, index = copy.deepcopy(model).eval(), torch.arange(steps * batch)
    data = fastdg.DomainDataset(torch.randn(len(index), 3, size, size, device=device), index % CLASSES, index % DOMAINS)
    settings = Settings(epochs=PLANNED_STEPS // steps, batch_size=batch, lr=1e-30, freeze_batch_norm=True)
    runtime = Runtime.choose(model, device, "auto").suited_to(network, data)  # as `fit` chooses
    method = start(fastdg.ERM(), model, RunContext(settings, runtime, data))
    loop, labels = Loop(stages_of(method)[0], method), data.labels.to(device)
    optimizer = torch.optim.AdamW(other.parameters(), lr=1e-30, fused=True)

    def ours() -> Tensor:
        loss = loop.next_epoch(lambda: None)["loss"]
        assert tiny or loop.compiled.outcome == COMPILED, loop.compiled.outcome
        return torch.tensor(loss)

    def plain() -> Tensor:
        losses = []
        for x, targets in zip(data.x.split(batch), labels.split(batch), strict=True):
            with runtime.autocast():
                loss = F.cross_entropy(other(x), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses).mean().cpu()

    about = f"{steps} of {PLANNED_STEPS:,} steps of {batch} images, {name}, {size} px, frozen batch norm"
    return Problem(about, ours, {"plain cross-entropy": plain}, partial(torch.testing.assert_close, rtol=1e-2, atol=0))


def embedding(rows: int, width: int, device: str, tiny: bool) -> Problem:
    """As in a run, a tenth of the rows is held out, so the others do not lie together. By hand they do."""
    rows = 300 if tiny else rows
    index, featurizer = torch.arange(rows * 10 // 9), nn.Linear(width, width).to(device)
    whole = fastdg.DomainDataset(torch.randn(len(index), width, device=device), index % CLASSES, index % DOMAINS)
    data = whole.subset(torch.randperm(len(whole))[:rows].sort().values)
    context, x = RunContext(Settings(), Runtime.of(featurizer), data), whole.x[data.positions.to(device)]

    def ours() -> Tensor:
        return embed(featurizer, context)[0]

    @torch.no_grad()
    def by_hand() -> Tensor:
        return F.normalize(featurizer(x))

    same = partial(torch.testing.assert_close, rtol=0, atol=1e-3)
    return Problem(f"{rows:,} x {width}, a linear featurizer", ours, {"one batch": by_hand}, same)


ROWS = [
    Row("ERM step", "cuda", "resnet50", partial(long_run, "resnet50", 20, 96, 224), {"plain cross-entropy": 1.8}),
    Row("embedding pass", "cuda", "linear", partial(embedding, 4_000_000, 128), {"one batch": 0.11}),
]
