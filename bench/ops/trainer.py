"""The trainer's own cost: a step beside plain cross-entropy, and a match update beside its embedding pass.

Our side is the real loop, with its drawing, loading and logging. The learning rate is 0, so both sides keep the same
weights and their answers can be compared.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdg
from bench.timing.rows import Problem, Row, peer
from fastdg import reference
from fastdg.data.runtime import INFERENCE_BATCH, Runtime
from fastdg.train.batches import load_batches
from fastdg.train.loop import Loop
from fastdg.train.method import RunContext, stages_of, start
from fastdg.train.settings import Settings

DOMAINS, CLASSES = 3, 7
GOAL = {"plain cross-entropy": 0.953}
UPDATE_GOAL = {"its embedding pass": 0.9}


def _mean_loss(terms: list[Any]) -> Tensor:
    """The log holds numbers on the CPU, and tensors on a GPU."""
    return (torch.tensor(terms) if isinstance(terms[0], float) else torch.stack(terms)).mean()


def _adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=0.0, fused=True)


def _loop(
    method: fastdg.Method,
    stage: int,
    model: fastdg.Classifier,
    data: fastdg.DomainDataset,
    device: str,
    settings: Settings | None = None,
) -> Loop:
    runtime = Runtime.choose(model, device, "auto").suited_to(model.featurizer, data)  # as `fit` chooses
    working = start(method, model, RunContext(settings or Settings(optimizer=_adamw), runtime, data))
    return Loop(stages_of(working)[stage], working)


def _set_up(name: str, rows: int, size: int, device: str, phase: int, **method: Any) -> tuple[Loop, nn.Module, str]:
    """A phase's loop, a copy of the model for the baseline, and a description."""
    network = peer("timm").create_model(name, num_classes=0).to(device, memory_format=torch.channels_last)
    model = fastdg.Classifier(network, nn.Linear(network.num_features, CLASSES).to(device))
    index = torch.arange(rows * DOMAINS)
    x = torch.randn(len(index), 3, size, size, device=device)
    data = fastdg.DomainDataset(x, index // DOMAINS % CLASSES, index % DOMAINS)
    loop = _loop(fastdg.MatchDG(**method), phase - 1, model, data, device)
    about = f"{name}, {size} px, {str(loop.runtime.precision).removeprefix('torch.')}"
    return loop, copy.deepcopy(model), about


def step(name: str, rows: int, size: int, phase: int, device: str, tiny: bool) -> Problem:
    name, rows, size = ("test_resnet", 4, 32) if tiny else (name, rows, size)
    loop, model, about = _set_up(name, rows, size, device, phase)
    data, optimizer = loop.method.data, _adamw(list(model.parameters()))
    (draw,) = loop.stage.draws(rows, torch.Generator().manual_seed(0))
    assert isinstance(draw, fastdg.Draw)
    x, labels = data.x[draw.indices()], data.labels[draw.indices()].to(device)

    def ours() -> Tensor:
        draws = loop.stage.draws(rows, torch.Generator().manual_seed(0))
        loop.step_on(next(load_batches(data, draws, range(1), 1, loop.runtime)))
        return torch.as_tensor(loop.log.pending["cross_entropy" if phase == 2 else "loss"][-1])

    def plain() -> Tensor | None:
        with loop.runtime.autocast():
            loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach() if phase == 2 else None  # Phase 1 has another loss.

    def same(a: Tensor, b: Tensor | None) -> None:
        if b is None:
            with torch.no_grad(), loop.runtime.autocast():
                features = model.get_submodule("featurizer")(x).unflatten(0, (rows, DOMAINS))
            b = reference.match_infonce(features.float(), labels[::DOMAINS])
        torch.testing.assert_close(a, b, rtol=1e-2, atol=0)

    return Problem(f"phase {phase}, {len(x)} images, {about}", ours, {"plain cross-entropy": plain}, same)


def bare_steps(steps: int, size: int, device: str, tiny: bool) -> Problem:
    """On a network so small that the loop's own work is most of a step. On a GPU, `fit` captures such a step."""
    steps = 2 if tiny else steps
    model = fastdg.Classifier(nn.Sequential(nn.Linear(32, 32), nn.ReLU()), nn.Linear(32, CLASSES)).to(device)
    index = torch.arange(steps * size)
    data = fastdg.DomainDataset(torch.randn(len(index), 32, device=device), index % CLASSES, index % DOMAINS)
    loop, other = _loop(fastdg.ERM(), 0, model, data, device, Settings(lr=1e-30)), copy.deepcopy(model)
    optimizer, labels = _adamw(list(other.parameters())), data.labels.to(device)

    def ours() -> Tensor:
        loop.log.pending.clear()
        draws = loop.stage.draws(size, torch.Generator().manual_seed(0))
        for batch in load_batches(data, draws, range(steps), steps, loop.runtime):
            loop.step_on(batch)
        assert device == "cpu" or not loop.take_step.refusal, "the row would not time what `fit` runs"
        return _mean_loss(loop.log.pending["loss"])

    def plain() -> Tensor:
        losses = []
        for samples in torch.randperm(len(data), device=device).split(size):
            with loop.runtime.autocast():
                loss = F.cross_entropy(other(data.x[samples]), labels[samples])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    same = partial(torch.testing.assert_close, rtol=1e-2, atol=0)
    return Problem(f"{steps} steps of {size} samples, an MLP of width 32", ours, {"plain cross-entropy": plain}, same)


def captured_steps(method: fastdg.Method, stage: int, size: int, device: str, tiny: bool) -> Problem:
    """An epoch of a small network as `fit` takes it by default, beside the same loop without its graphs."""
    index = torch.arange(840 if tiny else 8400)
    data = fastdg.DomainDataset(torch.randn(len(index), 512, device=device), index % CLASSES, index % 4)
    model = fastdg.Classifier(nn.Sequential(nn.Linear(512, 256), nn.ReLU()), nn.Linear(256, CLASSES)).to(device)
    settings = Settings(lr=1e-30, batch_size=size)

    def new_loop() -> Loop:
        torch.manual_seed(0)  # MatchDG's first table is random.
        return _loop(method, stage, copy.deepcopy(model), data, device, settings)

    captured, eager = new_loop(), new_loop()
    eager.take_step.refusal = "it is the baseline"

    def epoch(loop: Loop) -> Tensor:
        loop.log.pending.clear()
        loop.take_step.begin_epoch()
        draws = loop.stage.draws(size, torch.Generator().manual_seed(0))
        for batch in load_batches(data, draws, range(len(draws)), len(draws), loop.runtime):
            loop.step_on(batch)
        assert device == "cpu" or not captured.take_step.refusal, captured.take_step.refusal
        return _mean_loss(loop.log.pending["loss"])

    steps, same = (
        len(captured.stage.draws(size, torch.Generator())),
        partial(torch.testing.assert_close, rtol=1e-3, atol=0),
    )
    about = f"{steps} steps of about 128 samples, 512 to 256 to {CLASSES}"
    return Problem(about, partial(epoch, captured), {"eager steps": partial(epoch, eager)}, same)


def update(name: str, rows: int, size: int, device: str, tiny: bool) -> Problem:
    name, rows, size = ("test_resnet", 14, 32) if tiny else (name, rows, size)
    loop, model, about = _set_up(name, rows, size, device, phase=1, contrastive_epochs=0)
    data, featurizer = loop.method.data, model.get_submodule("featurizer").eval()

    def ours() -> Tensor:
        loop.begin()
        return loop.method.state["table"]

    def embedding() -> Tensor:
        with torch.no_grad(), loop.runtime.autocast():
            return torch.cat([featurizer(batch) for batch in data.x.split(INFERENCE_BATCH)])

    def same(table: Tensor, features: Tensor) -> None:
        assert torch.equal(table, fastdg.match_nearest(F.normalize(features.float()).cpu(), data.labels, data.domains))

    return Problem(f"{len(data)} images, {about}", ours, {"its embedding pass": embedding}, same)


ROWS = [
    *(
        Row("MatchDG step", "cpu", f"phase-{p}", partial(step, "resnet18", 8, 112, p), GOAL, min_rounds=51)
        for p in (1, 2)
    ),
    Row("ERM step", "cpu", "mlp", partial(bare_steps, 50, 64), {"plain cross-entropy": 1.0}),
    Row("ERM step", "cuda", "mlp", partial(bare_steps, 50, 128), {"plain cross-entropy": 3.0}),
    *(
        Row("small network's step", "cuda", name, partial(captured_steps, *how), {"eager steps": 6.0})
        for name, how in {
            "coral": (fastdg.CORAL(), 0, 128),
            "matchdg-phase-1": (fastdg.MatchDG(), 0, 32),
            "matchdg-phase-2": (fastdg.MatchDG(), 1, 16),
        }.items()
    ),
    Row("match update", "cpu", "resnet18", partial(update, "resnet18", 128, 64), UPDATE_GOAL, min_rounds=31),
    Row("MatchDG step", "cuda", "phase-1", partial(step, "resnet50", 32, 224, 1), {"plain cross-entropy": 0.971}),
    Row("match update", "cuda", "resnet50", partial(update, "resnet50", 1024, 224), UPDATE_GOAL),
]
