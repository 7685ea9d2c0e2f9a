"""Training from image files, beside the loop that a user of torchvision would write."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, random_split

from bench.jobs import Line, in_a_fresh_process
from bench.jobs.images import PHOTOGRAPHS, SPEED_EPOCHS, SPEED_SIZE, experiment_on, write_photographs
from bench.timing.rows import peer
from fastdg.models.small import cnn


def _ours(folder: Path) -> float:
    """With the first decoding, validation, the final scores and the report."""
    data = {"source": str(folder / "photographs"), "image_size": SPEED_SIZE, "cache_dir": str(folder / "cache")}
    started = time.perf_counter()
    experiment_on(data, epochs=SPEED_EPOCHS).run(folder / "run")
    return time.perf_counter() - started


def _plain(folder: Path, workers: int) -> float:
    """Only the training, of the same network on as many images, with DomainBed's augmentation."""
    started, vision = time.perf_counter(), peer("torchvision.transforms")
    steps = [
        vision.RandomResizedCrop(SPEED_SIZE, scale=(0.7, 1.0)),
        vision.RandomHorizontalFlip(),
        vision.ColorJitter(0.3, 0.3, 0.3, 0.3),
        vision.RandomGrayscale(),
        vision.ToTensor(),
        vision.Normalize([0.5] * 3, [0.25] * 3),
    ]
    read = peer("torchvision.datasets").ImageFolder
    domains = [read(domain, vision.Compose(steps)) for domain in sorted((folder / "photographs").iterdir())]
    train: Dataset[Any] = random_split(ConcatDataset(domains), [0.9, 0.1])[0]
    featurizer = cnn([3, SPEED_SIZE, SPEED_SIZE])
    width = featurizer(torch.zeros(2, 3, SPEED_SIZE, SPEED_SIZE)).shape[1]
    model = nn.Sequential(featurizer, nn.Linear(width, len(domains[0].classes)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = DataLoader(train, 64, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(SPEED_EPOCHS):
        for x, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
    return time.perf_counter() - started


def photographs(images: Path) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as name:
        write_photographs(images, Path(name, "photographs"))
        ours = in_a_fresh_process(_ours, Path(name))
        plain = {workers: in_a_fresh_process(_plain, Path(name), workers) for workers in (0, 2)}
    work = f"{SPEED_EPOCHS} epochs of a small CNN on {PHOTOGRAPHS:,} JPEG files"
    yield Line(work, ours, "a torchvision loop", min(plain.values()), detail={"seconds_by_workers": plain})
