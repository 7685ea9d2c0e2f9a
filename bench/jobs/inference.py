"""Whole passes over vectors, beside a loop by hand on large batches. Times are the process's, on one thread."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import fastdg
from bench.jobs import Line
from fastdg.data.runtime import Runtime
from fastdg.methods.matchdg.embedding import embed
from fastdg.train.method import RunContext
from fastdg.train.settings import Settings

BY_HAND, LARGE_BATCH = "a loop by hand", 8192


def _timed(work: Callable[[], object], rounds: int = 3) -> float:
    times = []
    for _ in range(rounds):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return median(times)


@torch.no_grad()
def _by_hand(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([function(some) for some in x.split(LARGE_BATCH)])


def _vectors(rows: int, width: int, classes: int) -> fastdg.DomainDataset:
    torch.manual_seed(0)
    return fastdg.DomainDataset(torch.randn(rows, width), torch.randint(classes, (rows,)), torch.randint(4, (rows,)))


def _predicting(rows: int, learner: str) -> Line:
    data = _vectors(rows, 128, 10)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "train.npz"), x=data.x[:2000], y=data.labels[:2000], domain=data.domains[:2000])
        settings = {"device": "cpu", "epochs": 1} if learner == "network" else {"device": "cpu"}
        fastdg.Experiment(str(file), {"learner": learner}, "erm", settings).run(f"{folder}/run")
        predictor = fastdg.Predictor.load(f"{folder}/run")

    def ours() -> np.ndarray:
        return predictor.predict(data.x.numpy(), device="cpu")["probability"].to_numpy()

    def theirs() -> Tensor:
        return _by_hand(lambda x: predictor.module.eval()(x).softmax(1).amax(1), data.x)

    np.testing.assert_allclose(ours(), theirs(), rtol=1e-4)
    return Line(f"Predicting {rows:,} x 128, {learner}", _timed(ours), BY_HAND, _timed(theirs), at_most=3)


def _embedding(rows: int) -> Line:
    data, featurizer = _vectors(rows, 128, 10), nn.Linear(128, 128)

    def ours() -> Tensor:
        return embed(featurizer, RunContext(Settings(), Runtime.of(featurizer), data))[0]

    def theirs() -> Tensor:
        return _by_hand(lambda x: F.normalize(featurizer(x)), data.x)

    torch.testing.assert_close(ours()[::100], theirs()[::100])
    return Line(f"MatchDG's embedding pass, {rows:,} x 128, linear", _timed(ours), BY_HAND, _timed(theirs), at_most=3)


def _evaluating(rows: int) -> Line:
    data, found = _vectors(rows, 96, 50), dict[str, Any]()
    model = fastdg.Classifier(nn.Sequential(nn.Linear(96, 64), nn.ReLU()), nn.Linear(64, 50))

    def theirs() -> None:
        shares, labels = _by_hand(lambda x: model(x).double().softmax(1), data.x).numpy(), data.labels.numpy()
        parts: list[Any] = [slice(None), *((data.domains == domain).numpy() for domain in range(4))]
        found["theirs"] = [roc_auc_score(labels[part], shares[part], multi_class="ovr") for part in parts]

    ours, other = _timed(lambda: found.update(ours=fastdg.evaluate(model, data))), _timed(theirs, rounds=1)
    scores = [found["ours"], *found["ours"]["domains"].values()]
    np.testing.assert_allclose([one["auroc"] for one in scores], found["theirs"], rtol=1e-5)
    return Line(f"`evaluate`, {rows:,} x 96, 50 classes, 4 domains", ours, "that loop and scikit-learn's AUROC", other)


def inference(rows: int = 1_000_000) -> Iterator[Line]:
    torch.set_num_threads(1)
    yield _predicting(rows, "linear")
    yield _predicting(rows, "network")
    yield _embedding(rows)
    yield _evaluating(rows * 3 // 5)
