"""Training from image files, against training from an array and against the Pillow pipeline of fastdg 0.1.0.

    python -m bench.jobs.images speed PACS --repeat 0      # one pair of runs; the figure is the median of the repeats
    python -m bench.jobs.images accuracy PACS --seed 0     # every held-out domain, with each pipeline

PACS is a `<domain>/<class>/<image>` folder. Each command joins its result to those in bench/results/images.json.
"""

import argparse
import runpy
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from copy import copy
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

import fastdg
from bench import machine, results
from fastdg.data.images import SizedImages, as_input, decode, is_image
from fastdg.data.loading import Loader
from fastdg.experiment.job import prepare
from fastdg.reading.task import Task

RESULTS = results.FOLDER / "images.json"
RELEASE = "c2c6c19"
PHOTOGRAPHS, PHOTOGRAPH_SIDE, SPEED_SIZE, SPEED_EPOCHS, GOAL = 2500, 227, 64, 10, 1.15
ACCURACY_SIZE, ACCURACY_EPOCHS = 32, 20


def experiment_on(data: dict[str, Any], **training: Any) -> fastdg.Experiment:
    return fastdg.Experiment(
        data=data, model={"backbone": "cnn"}, method={"name": "erm"}, training={"device": "cpu", **training}
    )


def write_photographs(source: Path, folder: Path) -> None:
    """JPEGs of PACS's own size. Where `source` has too few, its images are used again."""
    files = sorted(file for file in source.glob("*/*/*") if is_image(file.name))
    if not files:
        raise FileNotFoundError(f"{source} has no <domain>/<class>/<image>")
    order = np.random.default_rng(0).permutation(len(files))
    for number, index in zip(range(PHOTOGRAPHS), cycle(order)):
        (place := folder / files[index].parent.relative_to(source)).mkdir(parents=True, exist_ok=True)
        decode(files[index]).resize((PHOTOGRAPH_SIDE, PHOTOGRAPH_SIDE)).save(place / f"{number}.jpg", quality=90)


def write_array(task: Task, file: Path) -> None:
    """The same samples, with the pixels that evaluation sees."""
    x = torch.cat(list(Loader().in_order(task.train, 256))).byte()
    np.savez(file, x=x.numpy(), y=task.train.labels.numpy(), domain=task.train.domains.numpy())


def speed(source: Path, repeat: int) -> dict[str, Any]:
    """Seconds for the whole job: reading, checking, training, scoring and writing. Only the files are augmented."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_photographs(source, folder / "photographs")
        time.sleep(3)  # Files younger than this are read again whenever the cache is opened.
        files = {"source": str(folder / "photographs"), "image_size": SPEED_SIZE, "cache_dir": str(folder / "cache")}
        sides: dict[str, Any] = {"files": files, "array": {"source": str(folder / "array.npz")}}
        start = time.perf_counter()
        task = prepare(experiment_on(files)).task
        record: dict[str, Any] = {"first_decoding": time.perf_counter() - start}
        write_array(task, folder / "array.npz")
        experiment_on(sides["array"], epochs=1).run(folder / "warm-up")  # so that neither side pays for imports
        for side in sorted(sides, reverse=repeat % 2 == 1):
            start = time.perf_counter()
            outcome = experiment_on(sides[side], epochs=SPEED_EPOCHS).run(folder / side)
            record[side] = time.perf_counter() - start
            record[f"{side}_waiting_for_data"] = outcome["timing"]["waiting_for_data"]
            record[f"{side}_training_samples"] = outcome["training_samples"]
    return record


class PillowImages(Dataset[Tensor]):
    """The release's pipeline: each image is decoded whole whenever it is asked for, and augmented by its own code."""

    def __init__(self, images: SizedImages, augment: Callable[[Image.Image, int], Image.Image]) -> None:
        self.paths, self.size, self.augment = images.images.paths, images.size, augment

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return as_input(decode(self.paths[index]), (self.size, self.size))

    def augmented(self, index: int) -> Tensor:
        return as_input(self.augment(decode(self.paths[index]), self.size), (self.size, self.size))


def released_augmentation(folder: Path) -> Any:
    command = ["git", "show", f"{RELEASE}:fastdg/data/augmentation.py"]
    (file := folder / "augmentation.py").write_bytes(subprocess.check_output(command, cwd=results.ROOT))
    return runpy.run_path(str(file))["augment"]


def with_pillow(task: Task, augment: Callable[[Image.Image, int], Image.Image]) -> Task:
    images = PillowImages(task.train.x, augment)
    parts: dict[str, Any] = {name: copy(part) for name, part in task.parts().items()}
    for part in parts.values():
        part.x = images
    return replace(task, **parts)


def accuracy(source: Path, seed: int) -> dict[str, Any]:
    """Both sides have today's trainer, the same first weights and the same batches, so only the pixels differ."""
    record: dict[str, Any] = {"ours": {}, "pillow": {}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        augment = released_augmentation(folder)
        data = {"source": str(source), "image_size": ACCURACY_SIZE, "cache_dir": str(folder / "cache")}
        for domain in sorted(path.name for path in source.iterdir() if path.is_dir()):
            experiment = experiment_on(
                data | {"test_domains": [domain]}, epochs=ACCURACY_EPOCHS, average_weights=True, seed=seed
            )
            ours = prepare(experiment).task
            for side, task in (("ours", ours), ("pillow", with_pillow(ours, augment))):
                with closing(prepare(experiment, task)) as job:
                    job.open(folder / f"{side}-{domain}", resume=False)
                    record[side][domain] = job.finish()["test_accuracy"]
    return record


def speed_summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    medians = {key: statistics.median(run[key] for run in runs) for key in ("files", "array", "first_decoding")}
    work = f"{SPEED_EPOCHS} epochs of erm with cnn at {SPEED_SIZE} px on {PHOTOGRAPHS} JPEGs of {PHOTOGRAPH_SIDE} px"
    return {"work": work, "seconds": medians, "ratio": medians["files"] / medians["array"], "goal": GOAL}


def accuracy_summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    means = {side: [statistics.fmean(run[side].values()) for run in runs] for side in ("ours", "pillow")}
    gains = [ours - pillow for ours, pillow in zip(*means.values(), strict=True)]
    return {
        "work": f"{ACCURACY_EPOCHS} epochs of erm with cnn at {ACCURACY_SIZE} px and averaged weights",
        **{side: statistics.fmean(values) for side, values in means.items()},
        "difference": statistics.fmean(gains),
        "standard_error_over_seeds": statistics.stdev(gains) / len(gains) ** 0.5 if len(gains) > 1 else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("source", type=Path, metavar="PACS")
    parser.add_argument("--repeat", "--seed", type=int, default=0, dest="number", metavar="N")
    args = parser.parse_args()
    measure, summarise = (speed, speed_summary) if args.what == "speed" else (accuracy, accuracy_summary)
    record = measure(args.source, args.number)

    stored = results.load(RESULTS) if RESULTS.exists() else {}
    stamp, earlier = machine.stamp(), stored.get(args.what, {})
    runs = earlier["runs"] if earlier.get("hardware") == stamp["hardware"] else {}
    runs[str(args.number)] = record
    summary = summarise(list(runs.values()))
    results.save(RESULTS, stored | {args.what: stamp | summary | {"runs": runs}})
    print(record, summary, sep="\n")


if __name__ == "__main__":
    main()
