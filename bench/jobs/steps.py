"""Each method's step in ERM steps, on a ResNet-18: `python -m bench.jobs.steps`. The methods take turns."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import fastdg
from bench import machine, report, results
from bench.timing.rows import peer
from fastdg.data.runtime import Runtime
from fastdg.methods import METHODS
from fastdg.train.batches import load_batches
from fastdg.train.loop import Loop
from fastdg.train.method import RunContext, stages_of, start
from fastdg.train.settings import Settings

IMAGES, SIZE, DOMAINS, CLASSES, ROUNDS = 96, 64, 3, 7, 5
ALWAYS_ON = {"warm_up": 0.0, "chance": 1.0, "matching": "random"}
Optimizers = Callable[..., torch.optim.Optimizer]
ADAMW = partial(torch.optim.AdamW, lr=1e-6, fused=True)


def resnet(classes: int) -> fastdg.Classifier:
    network = peer("timm").create_model("resnet18", num_classes=0).to(memory_format=torch.channels_last)
    return fastdg.Classifier(network, nn.Linear(network.num_features, classes))


def images(objective: str = "classification") -> fastdg.DomainDataset:
    index = torch.arange(IMAGES)
    x = torch.randn(IMAGES, 3, SIZE, SIZE)
    return fastdg.DomainDataset(x, index % CLASSES, index % DOMAINS, objective=objective)


def begun(name: str, model: fastdg.Classifier, data: fastdg.DomainDataset, optimizer: Optimizers) -> Loop:
    kind = METHODS[name]
    method = kind(**{key: value for key, value in ALWAYS_ON.items() if hasattr(kind(), key)})
    working = start(
        method, model, RunContext(Settings(optimizer=optimizer), Runtime.choose(model, "cpu", "auto"), data)
    )
    loop = Loop(stages_of(working)[-1], working)
    loop.begin()
    return loop


def stepper(name: str) -> Callable[[], float]:
    """A function that takes a step, and gives its seconds for each image that it was dealt."""
    data = images("classification" if "classification" in METHODS[name].objectives else "regression")
    loop = begun(name, resnet(len(data.classes)), data, ADAMW)
    draws = loop.stage.draws(IMAGES // 6 if name == "matchdg" else IMAGES, torch.Generator().manual_seed(0))

    def step() -> float:
        started = time.perf_counter()
        batch = next(load_batches(data, draws, range(1), 1, loop.runtime))
        loop.step_on(batch)
        return (time.perf_counter() - started) / batch.count

    return step


def main() -> None:
    plain, costs = stepper("erm"), {}
    plain()
    for name in METHODS:
        step = stepper(name)
        step()
        costs[name] = statistics.median(step() / plain() for _ in range(ROUNDS))
        print(name, f"{costs[name]:.2f}", flush=True)
    work = f"ResNet-18, {IMAGES} images of {SIZE} px from {DOMAINS} domains, the median of {ROUNDS} turns with ERM"
    results.save(results.FOLDER / "steps.json", machine.stamp() | {"work": work, "costs": costs})
    report.main()


if __name__ == "__main__":
    main()
