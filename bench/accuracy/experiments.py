"""What is trained, and how."""

import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import fastdg
from fastdg.cli import main
from fastdg.models.small import lenet
from fastdg.reading.idx import read_mnist
from fastdg.reading.rotated import rotate

Figures = dict[str, float]
USUAL = ("val_accuracy", "test_accuracy", "worst_group_accuracy")
ANGLES = ("0", "15", "30", "45", "60", "75")
PACS = ("art_painting", "cartoon", "photo", "sketch")
ROTATED_MNIST = "--data rotated-mnist --data-dir {data} --train-domains 30 45 60"
THREE_EPOCHS = "--data {data} --image-size 112 --epochs 3 --batch-size 24 --lr 1e-4"
FINE_TUNING = (
    "--head-lr 3e-3",
    "--head-lr 3e-3 --average-weights",
    "--head-lr 3e-3 --schedule cosine",
    "--fit-head",
    "--fit-head --average-weights",
)


@dataclass(frozen=True)
class Experiment:
    train: Callable[[str, str, int, str], Figures]  # from a variant, a held-out domain, a seed and where the data is
    variants: tuple[str, ...]
    figures: tuple[str, ...] = USUAL  # the table's columns, unless `held_out` gives them
    held_out: tuple[str, ...] = ()
    seeds: int = 3
    once: tuple[str, ...] = ()  # further variants, with one seed


def command(shared: str, variant: str, held_out: str, seed: int, data: str) -> Figures:
    words = [word.format(data=data) for word in f"train {shared} --method {variant} --seed {seed}".split()]
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        if status := main([*words, "--out", out, *(["--test-domains", held_out] if held_out else [])]):
            raise SystemExit(status)
        results = json.loads(Path(out, "results.json").read_text())
    invariance = {key: value for key, value in results["measures"]["val"].items() if key in ("ip_adp", "ip_kl")}
    return {key: results[key] for key in (*USUAL, "match_overlap") if key in results} | invariance


def lenet_table(variant: str, held_out: str, seed: int, data: str) -> Figures:
    """The MatchDG paper's Table 11, by its recipe but for the changes that docs/measurements/accuracy.md lists."""
    images, labels = read_mnist("mnist", Path(data))
    digits = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))[:1000]
    upright = F.interpolate(images[digits] / 255, (32, 32), mode="bilinear")
    x = (torch.cat([rotate(upright, int(angle)) for angle in ANGLES]) - 0.1307) / 0.3081
    domains, objects = [angle for angle in ANGLES for _ in digits], digits.repeat(len(ANGLES))
    train, test = fastdg.DomainDataset(x, labels[objects], domains, objects).split([held_out])

    recipe: dict[str, Any] = {"contrastive_epochs": 12, "contrastive_batch_size": 32, "match_every": 1, "tau": 0.01}
    recipe["matching"] = {"RandMatch": "random", "MatchDG": "nearest", "PerfMatch": "objects"}.get(variant, "balanced")
    method = fastdg.ERM() if variant == "ERM" else fastdg.MatchDG(penalty=0.5, penalty_on="logits", **recipe)
    torch.manual_seed(seed)
    model = fastdg.Classifier(lenet([1, 32, 32]), nn.Linear(84, 10))
    # Their loss adds two cross-entropies, of the samples and of the rows, to the distance. Ours is one mean over both.
    model.task_weight = 1.0 if variant == "ERM" else 2.0
    sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)
    steady: dict[str, Any] = {"max_grad_norm": 5.0, "average_weights": True}
    history = fastdg.fit(model, train, method, 100, val=None, batch_size=16, optimizer=sgd, seed=seed, **steady)
    overlap = {key: value for key, value in history[-1].items() if key == "match_overlap"}
    return {"test_accuracy": fastdg.evaluate(model, test)["accuracy"]} | overlap


MATCHINGS = (
    "erm",
    "matchdg --matching random",
    "matchdg --matching nearest",
    "matchdg --matching balanced",
    "matchdg --matching objects",
)
EXPERIMENTS = {
    "rotated-digits": Experiment(
        partial(command, ""), ("erm", "erm --epochs 20", *MATCHINGS[1:4]), (*USUAL, "match_overlap")
    ),
    "rotated-mnist": Experiment(partial(command, ROTATED_MNIST), MATCHINGS, (*USUAL, "match_overlap")),
    "candidates": Experiment(
        partial(command, ROTATED_MNIST),
        ("matchdg --matching nearest", "matchdg --candidates 5", "matchdg --candidates 100"),
        (*USUAL, "match_overlap"),
        seeds=2,
    ),
    "lenet": Experiment(
        lenet_table, ("MatchDG",), held_out=ANGLES, once=("MatchDG, balanced", "PerfMatch", "RandMatch", "ERM")
    ),
    "colored-mnist": Experiment(
        partial(command, "--data colored-mnist --data-dir {data}"),
        ("erm", "lisa", "groupdro", "dfr", "jtt"),
        (*USUAL, "ip_adp", "ip_kl"),
        once=(
            "lisa --alpha 0",
            "mixup",
            "matchdg --matching nearest --contrastive-epochs 2",
            "coral",
            "dann",
            "irm",
            "ib-irm",
            "vrex",
        ),
    ),
    "irm-colored-mnist": Experiment(
        partial(command, "--data irm-colored-mnist --data-dir {data}"),
        ("vrex", "irm", "erm --epochs 20"),
        USUAL[:2],
        seeds=1,
    ),
    "pacs-features": Experiment(
        partial(command, "--data {data}"), ("erm --backbone linear", "erm", "matchdg --matching nearest"), held_out=PACS
    ),
    "fine-tuning": Experiment(
        partial(command, f"{THREE_EPOCHS} --precision float32"),
        tuple(f"erm {flags}" for flags in FINE_TUNING),
        held_out=PACS,
        seeds=1,
    ),
    "precision": Experiment(
        partial(command, THREE_EPOCHS), ("erm --precision float32", "erm --precision bfloat16"), held_out=PACS
    ),
    "pacs-images": Experiment(
        partial(command, "--data {data} --test-domains cartoon --image-size 112 --epochs 5 --precision float32"),
        ("erm --batch-size 24", "matchdg --matching nearest --contrastive-epochs 2 --batch-size 4"),
        seeds=1,
    ),
}


def train(name: str, variant: str, held_out: str, seed: int, data: str) -> dict[str, Any]:
    torch.set_num_threads(1)  # The figures then do not depend on --jobs.
    start = time.monotonic()
    figures = EXPERIMENTS[name].train(variant, held_out, seed, data)
    run = {"variant": variant, "held_out": held_out, "seed": seed, **figures, "seconds": time.monotonic() - start}
    print(*(f"{value:.3f}" if isinstance(value, float) else value for value in run.values()), flush=True)
    return run
