"""MatchDG from Parquet shards, beside one `.npy`: `python -m bench.jobs.shards`. Linux only; needs 25 GB of disk."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import distributed

import fastdg
from bench import machine, report, results
from bench.jobs import Line, in_a_fresh_process, peak_private_bytes
from bench.jobs.scale import SAMPLES, WIDTH, write_data
from fastdg.cli import main as command

SHARDS, COLUMNS, GIB = 100, 384, 2**30
TRAINING = "--method matchdg --backbone adapter --contrastive-epochs 1 --epochs 1 --batch-size 256 --val-share 0.01"


def write_shards(arrays: Path, folder: Path, shards: int) -> None:
    """Each is one row group."""
    x, labels, domains = (np.load(arrays / f"{name}.npy", "r") for name in ("x", "y", "domain"))
    folder.mkdir()
    for shard in range(shards):
        rows = slice(len(x) * shard // shards, len(x) * (shard + 1) // shards)
        vectors = pa.FixedSizeListArray.from_arrays(x[rows].ravel(), WIDTH).cast(pa.list_(pa.float32()))
        table = pa.table({"embedding": vectors, "label": labels[rows], "domain": domains[rows]})
        parquet.write_table(table, folder / f"{shard:03}.parquet", len(table), use_dictionary=False)


def write_columns(file: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    columns = {f"f{place}": rng.standard_normal(count, np.float32) for place in range(COLUMNS)}
    roles = {"label": rng.integers(10, size=count), "domain": rng.integers(5, size=count)}
    parquet.write_table(pa.table(columns | roles), file, count, use_dictionary=False)


def train(source: Path, folder: Path) -> tuple[float, float]:
    """Seconds and GiB, from an empty cache."""
    places = "--data", source, "--out", folder / "run", "--cache-dir", folder / "cache"
    with peak_private_bytes() as peak:
        started = time.perf_counter()
        if command(["train", *map(str, places), *TRAINING.split(), "--objective", "classification"]):
            raise RuntimeError(f"training on {source} failed")
        return time.perf_counter() - started, peak[0] / GIB


def read(source: Path, folder: Path) -> float:
    """GiB, to convert and encode it."""
    with peak_private_bytes() as peak:
        fastdg.read_data(source, objective="classification", cache_dir=str(folder / "cache"))
    return peak[0] / GIB


def match(rank: int, world: int, source: Path, folder: Path) -> None:
    """The ranks fill one cache, and each passes its share of the vectors."""
    distributed.init_process_group("gloo", f"file://{folder}/group{world}", rank=rank, world_size=world)
    data = fastdg.read_data(source, objective="classification", cache_dir=str(folder / f"cache{world}")).train
    own = data.subset(slice(len(data) * rank // world, len(data) * (rank + 1) // world))
    x, group = torch.from_numpy(own.x[own.positions.numpy()]), distributed.group.WORLD if world > 1 else None
    np.save(folder / f"matches{world}-{rank}", fastdg.match_nearest(x, own.labels, own.domains, group=group).numpy())
    distributed.destroy_process_group()


def written(scratch: str, count: int, shards: int) -> tuple[Path, Path]:
    (arrays := Path(scratch, "arrays")).mkdir()
    write_data(arrays, count)
    in_a_fresh_process(write_shards, arrays, Path(scratch, "shards"), shards)
    return arrays, Path(scratch, "shards")


def training(count: int) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as scratch:
        sources = written(scratch, count, SHARDS)
        theirs, ours = (in_a_fresh_process(train, one, Path(scratch, f"of-{one.name}")) for one in sources)
    work = f"MatchDG on {count:,} vectors in {SHARDS} Parquet shards"
    yield Line(work, ours[0], "one .npy", theirs[0], at_most=1.5, detail=TRAINING)
    yield Line(f"{work}, private memory", ours[1], "the goal", 3, "GiB", at_most=1, detail={"npy": theirs[1]})


def reading(count: int) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as scratch:
        file = written(scratch, count * 3 // 10, 1)[1] / "000.parquet"
        work = f"Reading {file.stat().st_size / 1e9:.2f} GB of Parquet in one row group, private memory"
        yield Line(work, in_a_fresh_process(read, file, Path(scratch)), "the goal", 1.5, "GiB", at_most=1)
    with tempfile.TemporaryDirectory() as scratch:
        in_a_fresh_process(write_columns, file := Path(scratch, "wide.parquet"), count // 10)
        work = f"The same for {file.stat().st_size / 1e9:.2f} GB in {COLUMNS} columns of numbers"
        yield Line(work, in_a_fresh_process(read, file, Path(scratch)), "the goal", 1.5, "GiB", at_most=1)


def ranks(count: int) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as scratch:
        source = written(scratch, count // 10, SHARDS)[1]
        for world in (1, 2):
            torch.multiprocessing.spawn(match, (world, source, Path(scratch)), world)
        alone, *shared = (np.load(f"{scratch}/matches{name}.npy") for name in ("1-0", "2-0", "2-1"))
    same = min(int((table == alone).all(1).sum()) for table in shared)
    work = f"Rows of matches that two ranks agree on, from {count // 10:,} vectors in shards"
    yield Line(work, same, "one rank's", len(alone), "rows", at_least=1)


def main() -> None:
    parts = {part.__name__: part for part in (training, reading, ranks)}
    parser = argparse.ArgumentParser(prog="python -m bench.jobs.shards", description=__doc__)
    parser.add_argument("--samples", type=int, default=SAMPLES, help="to train on; only the full size is recorded")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    args = parser.parse_args()
    for name in args.only:
        print(*(lines := list(parts[name](args.samples))), sep="\n", flush=True)
        if args.samples == SAMPLES:
            contents = machine.stamp() | {"lines": [line._asdict() for line in lines]}
            results.save(results.FOLDER / f"jobs-shards-{name}.json", contents)
            report.main()


if __name__ == "__main__":
    main()
