"""MatchDG on ten million samples and on a tenth: `python -m bench.jobs.scale`. Linux only; needs 8 GB of disk."""

import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

import fastdg
from bench import machine, report, results
from bench.jobs import in_a_fresh_process, peak_private_bytes
from fastdg.methods.matchdg import method as matchdg
from fastdg.train import loop

SAMPLES, CLASSES, DOMAINS, WIDTH = 10_000_000, 345, 5, 128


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


def measure(folder: Path) -> dict[str, Any]:
    """One call of `fit`, with a clock on its parts."""
    seconds: dict[str, float] = {}

    def timed(owner: Any, attribute: str, name: Any) -> Any:
        def call(*args: Any, **options: Any) -> Any:
            start, result = time.perf_counter(), real(*args, **options)
            seconds[name(*args)] = time.perf_counter() - start
            return result

        real = getattr(owner, attribute)
        return mock.patch.object(owner, attribute, call)

    torch.manual_seed(0)
    model = fastdg.Classifier(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES))
    with (
        peak_private_bytes() as peak,
        timed(matchdg, "embed", lambda *_: "embedding"),
        timed(matchdg, "match_nearest", lambda *_: "search"),
        timed(loop.Loop, "next_epoch", lambda self, _: self.stage.name),
    ):
        data = fastdg.read_data(folder).train
        fastdg.fit(model, data, fastdg.MatchDG(contrastive_epochs=1), 1, val=0, batch_size=128, out=folder / "run")
    seconds["contrastive"] -= seconds["embedding"] + seconds["search"]
    return {"samples": len(data), "seconds": seconds, "private_bytes": peak[0]}


def main() -> None:
    runs = []
    for count in (SAMPLES // 10, SAMPLES):
        with tempfile.TemporaryDirectory() as folder:
            write_data(Path(folder), count)
            runs.append(in_a_fresh_process(measure, Path(folder)))
            print(runs[-1], flush=True)
    results.save(results.FOLDER / "scale.json", machine.stamp() | {"runs": runs})
    report.main()


if __name__ == "__main__":
    main()
