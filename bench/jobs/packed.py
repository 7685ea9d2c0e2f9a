"""Images from tar shards, beside the same images as loose files."""

import io
import json
import os
import resource
import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

import fastdg
from bench.jobs import Line
from fastdg.data.loading import Loader

SHARDS, EACH, SIDE, SIZE, REPEATS = 6, 250, 400, 224, 5


def write_both(folder: Path) -> None:
    """JPEGs of about a photograph's size: smooth colours, with grain."""
    rng = np.random.default_rng(0)
    (folder / "shards").mkdir()
    for shard in range(SHARDS):
        with tarfile.open(folder / f"shards/{shard:03}.tar", "w") as tar:
            for number in range(shard * EACH, (shard + 1) * EACH):
                smooth = Image.fromarray(rng.integers(230, size=(12, 12, 3), dtype=np.uint8)).resize((SIDE, SIDE))
                pixels = np.asarray(smooth).clip(0, 230) + rng.integers(25, size=(SIDE, SIDE, 1), dtype=np.uint8)
                about = {"label": f"class{number % 5}", "domain": f"site{number % 3}"}
                (place := folder / "loose" / about["domain"] / about["label"]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(file := place / f"{number}.jpg", quality=85)
                tar.add(file, f"{number}.jpg")
                member = tarfile.TarInfo(f"{number}.json")
                member.size = len(text := json.dumps(about).encode())
                tar.addfile(member, io.BytesIO(text))


def cpu_seconds() -> float:
    """With those of the processes that index shards."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def one_pass(source: Path, **options: Any) -> float:
    """Seconds of CPU from the data's path to the last batch of a shuffled pass."""
    started = cpu_seconds()
    data = fastdg.read_data(source, image_size=SIZE, **options).train
    shuffled = data.subset(torch.randperm(len(data), generator=torch.Generator().manual_seed(0)))
    if sum(map(len, Loader(workers=0).in_order(shuffled, 64))) != SHARDS * EACH:
        raise RuntimeError(f"some images of {source} did not arrive")
    return cpu_seconds() - started


def seconds(source: Path, cache: Path) -> tuple[float, float]:
    """With an empty cache, and then with the index alone, as where the decoded images do not fit."""
    shutil.rmtree(cache, ignore_errors=True)
    options = {"cache_dir": str(cache), "check_inputs": False}
    first = one_pass(source, **options)
    shutil.rmtree(next(cache.glob("images-*.fastdg")))
    with mock.patch.dict(os.environ, FASTDG_CACHE_GB="0.01"):
        return first, one_pass(source, **options)


def tars() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as name:
        write_both(folder := Path(name))
        time.sleep(3)  # Files younger than this are read again whenever the cache is opened.
        found: dict[str, list[tuple[float, float]]] = {"shards": [], "loose": []}
        for repeat in range(REPEATS):
            for side in sorted(found, reverse=repeat % 2 == 1):
                found[side].append(seconds(folder / side, folder / "cache"))
    for place, how in enumerate(("indexed and decoded into an empty cache", "decoded at random, once indexed")):
        ours, theirs = (median(pair[place] for pair in pairs) for pairs in found.values())
        work = f"{SHARDS * EACH:,} JPEGs of {SIDE} px in tar shards, {how}"
        yield Line(work, ours, "Loose files", theirs, "s of CPU", at_most=1 / 0.9, detail=found)
