"""MatchDG at DomainNet's shape and at a tenth of it: `python -m bench.scale`. Linux only; needs 1.3 GB of disk."""

import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

import fastdg
from bench import machine, report, results
from fastdg.methods.matchdg import method as matchdg
from fastdg.train import loop

SAMPLES, CLASSES, DOMAINS, WIDTH = 600_000, 345, 5, 512


def write_data(folder: Path, count: int) -> None:
    """Gaussian classes, shifted by domain. One class in ten is missing from one of the domains."""
    rng = np.random.default_rng(0)
    labels, domains = rng.integers(CLASSES, size=count), rng.integers(DOMAINS, size=count)
    domains[(labels % 10 == 0) & (domains == 0)] = 1
    centres, shifts = rng.standard_normal((CLASSES, WIDTH)) / 2, rng.standard_normal((DOMAINS, WIDTH)) / 2
    x = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (count, WIDTH))
    for rows in np.array_split(np.arange(count), -(-count // 10_000)):
        x[rows] = rng.standard_normal((len(rows), WIDTH), np.float32) + centres[labels[rows]] + shifts[domains[rows]]
    np.save(folder / "y.npy", labels)
    np.save(folder / "domain.npy", domains)


def private_bytes() -> int:
    """What the system cannot drop and read again from a file."""
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_text())))


def measure(folder: Path) -> dict[str, Any]:
    """One call of `fit`, with a clock on its parts."""
    seconds: dict[str, float] = {}
    peak, done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], private_bytes())

    def timed(owner: Any, attribute: str, name: Any) -> Any:
        def call(*args: Any, **options: Any) -> Any:
            start, result = time.perf_counter(), real(*args, **options)
            seconds[name(*args)] = time.perf_counter() - start
            return result

        real = getattr(owner, attribute)
        return mock.patch.object(owner, attribute, call)

    threading.Thread(target=watch, daemon=True).start()
    data = fastdg.read_data(folder).train
    torch.manual_seed(0)
    model = fastdg.Classifier(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES))
    with (
        timed(matchdg, "embed", lambda *_: "embedding"),
        timed(matchdg, "match_nearest", lambda *_: "search"),
        timed(loop.Loop, "next_epoch", lambda self, _: self.stage.name),
    ):
        fastdg.fit(model, data, fastdg.MatchDG(contrastive_epochs=1), 1, val=0, batch_size=64, out=folder / "run")
    done.set()
    seconds["contrastive"] -= seconds["embedding"] + seconds["search"]
    return {"samples": len(data), "seconds": seconds, "private_bytes": peak[0]}


def main() -> None:
    runs = []
    for count in (SAMPLES // 10, SAMPLES):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
        ):
            write_data(Path(folder), count)
            runs.append(fresh.submit(measure, Path(folder)).result())
            print(runs[-1])
    results.save(results.FOLDER / "scale.json", machine.stamp() | {"runs": runs})
    report.main()


if __name__ == "__main__":
    main()
