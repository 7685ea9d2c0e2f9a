"""Many domains, large batches and large groups."""

import runpy
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdg
from bench import results
from bench.jobs import Line, in_a_fresh_process, peak_private_bytes, private_bytes
from bench.timing.rows import peer
from fastdg.matching import balanced as balanced_module
from fastdg.methods import METHODS

MIB = 2**20
RELEASE = "c2c6c19"


def _fit_on(name: str, samples: int, domains: int) -> tuple[float, float]:
    """Seconds for an epoch of each stage with validation, and the process's peak private MiB."""
    torch.manual_seed(0)
    labels, places = torch.randint(10, (samples,)), torch.arange(samples) % domains
    x = torch.randn(samples, 128) + torch.randn(10, 128)[labels]
    objective = "classification" if "classification" in METHODS[name].objectives else "regression"
    data = fastdg.DomainDataset(x, labels, places, objective=objective)
    method = fastdg.method(name, **{"contrastive_epochs": 1} if name == "matchdg" else {})

    def fit(data: fastdg.DomainDataset) -> None:
        layers = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64))
        fastdg.fit(fastdg.Classifier(layers, nn.Linear(64, len(data.classes))), data, method, 1, lr=1e-4)

    fit(fastdg.DomainDataset(x[:200], labels[:200], places[:200] % 2, objective=objective))  # for the imports
    with peak_private_bytes() as peak:
        started = time.perf_counter()
        fit(data)
        return time.perf_counter() - started, peak[0] / MIB


def _each_method(samples: int, domains: int) -> dict[str, tuple[float, float]]:
    return {name: _fit_on(name, samples, domains) for name in METHODS}


def domains() -> Iterator[Line]:
    """All methods run in one process for each size, so a peak may include what an earlier one left."""
    few, many, tenth = (in_a_fresh_process(_each_method, *size) for size in ((40_000, 5), (40_000, 8000), (4000, 800)))
    detail = {name: {"5": few[name], "8000": many[name], "a tenth": tenth[name]} for name in METHODS}
    for place, (unit, goal, what) in enumerate((("s", 2.0, "time"), ("MiB", 1.3, "memory"))):
        worst = max(METHODS, key=lambda name: many[name][place] / few[name][place])
        work = f"40,000 samples in 8,000 domains: the {what} of `{worst}`, which grows most"
        yield Line(
            work, many[worst][place], "5 domains", few[worst][place], unit, goal, detail=None if place else detail
        )
    totals = (sum(seconds for seconds, _ in side.values()) for side in (many, tenth))
    yield Line("The same for all methods together", next(totals), "a tenth of the samples and domains", next(totals))


def _contrastive_step(count: int) -> tuple[float, float]:
    """Milliseconds an image, and the peak MiB beyond the process at rest and the images, with weights and optimiser."""
    timm, x, labels = peer("timm"), torch.randn(count, 3, 64, 64), torch.arange(count) % 10
    torch.optim.AdamW([nn.Parameter(torch.ones(1))])  # for its imports
    at_rest, times = private_bytes(), []
    with peak_private_bytes() as peak:
        network = timm.create_model("resnet18", num_classes=0).to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        for some in [slice(64), *[slice(count)] * (1 if count > 64 else 9)]:
            started = time.perf_counter()
            fastdg.infonce(fastdg.micro_batched(network, x[some], size=64), labels[some]).backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[1:]) / count, (peak[0] - at_rest) / MIB


def micro() -> Iterator[Line]:
    small, large = (in_a_fresh_process(_contrastive_step, count) for count in (64, 2048))
    work = "A contrastive step of ResNet-18 on 2,048 images at 64 px, in micro-batches of 64"
    yield Line(f"{work}: for each image", large[0], "a step of 64", small[0], "ms", 1.5)
    yield Line("Its peak memory, beyond the images", large[1], "a step of 64", small[1], "MiB", 1.3)


def _released_assignment(folder: Path) -> Any:
    """fastdg 0.1.0's, with dense Sinkhorn steps, on its PyTorch path."""
    source = subprocess.check_output(["git", "show", f"{RELEASE}:fastdg/matching/_assign.py"], cwd=results.ROOT)
    (file := folder / "released.py").write_bytes(source.replace(b"fastdg._", b"fastdg._shared._"))
    assign = runpy.run_path(str(file))["assign"]
    return lambda queries, candidates, _: assign(*(p.take(p.places) for p in (queries, candidates)), "torch")


def _median_seconds(call: Any) -> float:
    def once() -> float:
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(3))


def balanced(mnist: Path) -> Iterator[Line]:
    data = fastdg.read_data("rotated-mnist", data_dir=mnist, digits=25_000, train_domains=["30", "45", "60"]).train
    torch.manual_seed(0)
    model = fastdg.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU()), nn.Linear(128, 10))
    x = torch.as_tensor(data.x)[data.positions].float()
    fastdg.fit(
        model, fastdg.DomainDataset(x := x / x.max(), data.labels, data.domains), fastdg.ERM(), 1, batch_size=256
    )
    inputs = F.normalize(model.featurizer(x).detach()), data.labels, data.domains

    def overlap(table: Tensor) -> float:
        assert data.objects is not None
        return 100 * float((data.objects[table[:, 1:]] == data.objects[table[:, :1]]).float().mean())

    ours = overlap(fastdg.match_balanced(*inputs))
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(balanced_module, "assign_large", _released_assignment(Path(name))),
    ):
        dense = overlap(fastdg.match_balanced(*inputs))
    work = "Balanced matching on shortlists: match overlap on 25,000 rotated digits"
    yield Line(work, ours, "dense Sinkhorn steps", dense, "%", at_least=0.95)
    for size in (10_000, 40_000):
        inputs = torch.randn(2 * size, 128), torch.zeros(2 * size, dtype=torch.int64), torch.arange(2 * size) % 2
        seconds = [_median_seconds(partial(match, *inputs)) for match in (fastdg.match_balanced, fastdg.match_nearest)]
        yield Line(
            f"Balanced matching of {size:,} with {size:,}, 128 wide", seconds[0], "one search", seconds[1], at_most=4
        )
