"""What a run does around its network: the layout that it trains in, and an epoch from cached image files.

Our side is set up by `Run`, as in `fit`. The learning rate is then made 0, so that all sides keep the same weights.
"""

import copy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdg
from bench.ops.augment import SIZE, photographs
from bench.ops.trainer import CLASSES, DOMAINS
from bench.timing.rows import Problem, Row, Side, peer
from fastdg.data.cache import Cache
from fastdg.data.images import ImageFiles, SizedImages
from fastdg.data.runtime import Runtime
from fastdg.encoding.image import MARGIN
from fastdg.train.batches import load_batches
from fastdg.train.loop import Loop
from fastdg.train.run import Run
from fastdg.train.settings import Settings
from fastdg.train.trainer import Trainer

RESIDENT = "the same steps on one batch"

PACS = 227  # the side of its images


def _model(name: str) -> fastdg.Classifier:
    """Contiguous, as a user's own model comes."""
    network = peer("timm").create_model(name, num_classes=0)
    return fastdg.Classifier(network, nn.Linear(network.num_features, CLASSES))


def _loop(model: fastdg.Classifier, x: Any, batch_size: int, device: str) -> Loop:
    index = torch.arange(len(x))
    data, runtime = fastdg.DomainDataset(x, index % CLASSES, index % DOMAINS), Runtime.choose(model, device, "auto")
    loop = Trainer(
        Run(model, data, fastdg.ERM(), 0, Settings(batch_size=batch_size), runtime), fastdg.ERM()
    )._next_loop()
    for group in loop._groups():
        group["lr"] = 0.0
    return loop


def layout(device: str, tiny: bool) -> Problem:
    name, count, size = ("test_resnet", 4, 32) if tiny else ("resnet18", 32, 112)
    model, x = _model(name), torch.randn(count, 3, size, size)
    loop = _loop(copy.deepcopy(model), x, count, device)
    data = loop.method.data

    def ours() -> Tensor:
        draws = loop.stage.draws(count, torch.Generator().manual_seed(0))
        loop.step_on(next(load_batches(data, draws, range(1), 1, loop.runtime)))
        return torch.as_tensor(loop.log.pending["loss"][-1])

    def plain(memory_format: torch.memory_format) -> Side:
        own = copy.deepcopy(model).to(memory_format=memory_format)
        batch = x.contiguous(memory_format=memory_format)
        optimizer = torch.optim.AdamW(own.parameters(), lr=0.0, fused=True)

        def step() -> Tensor:
            loss = F.cross_entropy(own(batch), data.labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    baselines = {
        "plain, contiguous": plain(torch.contiguous_format),
        "plain, channels-last": plain(torch.channels_last),
    }
    same = partial(torch.testing.assert_close, rtol=1e-4, atol=0)
    return Problem(f"{count} images, a contiguous {name}, {size} px, float32", ours, baselines, same)


def epoch(name: str, streamed: bool, device: str, tiny: bool) -> Problem:
    name, steps, batch_size, size = ("test_resnet", 2, 14, 32) if tiny else (name, 16, 256, SIZE)
    folder = TemporaryDirectory()
    paths = [f"{folder.name}/{i}.jpg" for i in range(steps * batch_size)]
    for path, image in zip(paths, photographs(len(paths), size if tiny else PACS), strict=True):
        image.save(path)
    images = SizedImages(ImageFiles(paths), size, round(size * MARGIN), True, Cache(Path(folder.name, "cache"), 2**32))
    loop = _loop(_model(name), images, batch_size, device)
    data, runtime = loop.method.data, loop.runtime
    if not streamed:
        runtime.loader.keep_on_device(data)
    (batch,) = load_batches(data, [torch.arange(batch_size)], range(1), 1, runtime)

    def ours(files: object = folder) -> Tensor:  # The default keeps the folder for as long as this side.
        loop.epoch = 0
        return torch.tensor(loop.next_epoch(lambda: None)["loss"])

    def resident() -> Tensor:
        for _ in range(steps):
            loop.step_on(batch)
        loss = torch.as_tensor(loop.log.pending["loss"][-1]).float().cpu()
        loop.log.pending.clear()
        return loss

    about = f"{name}, {size} px, {str(runtime.precision).removeprefix('torch.')}"
    shape = f"{steps} steps of {batch_size} cached images, {'streamed' if streamed else 'on the device'}, {about}"
    # The sides see different images, so only the untrained network's mean loss can agree.
    return Problem(shape, ours, {RESIDENT: resident}, partial(torch.testing.assert_close, rtol=0.1, atol=0))


ROWS = [
    Row("ERM step", "cpu", "resnet18", layout, {"plain, contiguous": 1.2, "plain, channels-last": None}, min_rounds=15),
    *(
        Row("ERM epoch", "cuda", f"{name}-{place}", partial(epoch, name, place == "streamed"), {RESIDENT: 0.953})
        for name, place in (("resnet18", "resident"), ("resnet50", "resident"), ("resnet18", "streamed"))
    ),
]
