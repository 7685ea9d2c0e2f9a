"""Each method's step in ERM steps, on a ResNet-18: `python -m bench.steps`. The methods take turns."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import fastdg
from bench import machine, report, results
from bench.rows import peer
from fastdg.methods import METHODS
from fastdg.train.batches import load_batches
from fastdg.train.loop import Loop
from fastdg.train.method import Context, stages_of, start
from fastdg.train.runtime import Runtime
from fastdg.train.settings import Settings

IMAGES, SIZE, DOMAINS, CLASSES, ROUNDS = 96, 64, 3, 7, 5
ALWAYS_ON = {"warm_up": 0.0, "chance": 1.0, "matching": "random"}


def stepper(name: str) -> Callable[[], float]:
    """A function that takes a step, and gives its seconds for each image that it was dealt."""
    kind, index = METHODS[name], torch.arange(IMAGES)
    objective = "classification" if "classification" in kind.objectives else "regression"
    data = fastdg.DomainDataset(
        torch.randn(IMAGES, 3, SIZE, SIZE), index % CLASSES, index % DOMAINS, objective=objective
    )
    network = peer("timm").create_model("resnet18", num_classes=0).to(memory_format=torch.channels_last)
    model = fastdg.Classifier(network, nn.Linear(network.num_features, len(data.classes)))
    method = kind(**{key: value for key, value in ALWAYS_ON.items() if hasattr(kind(), key)})
    settings = Settings(optimizer=partial(torch.optim.AdamW, lr=1e-6, fused=True), lr=1e-6)
    working = start(method, model, Context(settings, Runtime.choose(model, "cpu", "auto"), data))
    loop = Loop(stages_of(working)[-1], working)
    loop.begin()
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
