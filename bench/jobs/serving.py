"""What a loaded predictor takes for one row, and for a large table beside LightGBM itself."""

import tempfile
import timeit
from collections.abc import Iterator
from functools import partial
from statistics import median

import lightgbm
import numpy as np
import pandas as pd
import torch

import fastdg
from bench.jobs import Line
from bench.jobs.reading import seconds
from fastdg.learners.boosting import Arrays, Boosters, ForestParts
from fastdg.models.trees import Trees


def _table(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(x := rng.normal(size=(rows, 14))).add_prefix("x")
    frame = frame.assign(**{f"c{place}": rng.choice([*"pqrst"], rows) for place in range(6)})
    label = np.sin(x[:, :7] * x[:, 7:]).sum(1) + (frame["c0"] == "p") + rng.normal(size=rows) > 0
    return frame.assign(label=label.astype(int), domain=rng.choice([*"abcd"], rows))


def serving() -> Iterator[Line]:
    train, large = _table(20_000), _table(200_000).drop(columns=["label", "domain"])
    categories = dict.fromkeys(large.columns[14:], pd.CategoricalDtype([*"pqrst"]))
    peer = lightgbm.LGBMClassifier(n_estimators=300, max_depth=8, n_jobs=torch.get_num_threads(), verbose=-1)
    peer.fit(train[large.columns].astype(categories), train["label"])

    def theirs(frame: pd.DataFrame) -> object:
        return peer.predict_proba(frame.astype(categories))

    for learner in ("linear", "network", "blend", "forest"):
        with tempfile.TemporaryDirectory() as out:
            model = {"learner": learner} | ({"trees": 300} if learner in ("blend", "forest") else {})
            fastdg.Experiment(train, model, "erm", {"epochs": 1}).run(out)
            predictor = fastdg.Predictor.load(out)
        ours, other = (
            median(timeit.repeat(partial(f, large[:1]), number=1, repeat=200)) for f in (predictor.predict, theirs)
        )
        yield Line(f"One row of 20 columns, {learner}", ours, "LightGBM's 300 trees", other)
    ours, other = (seconds(partial(f, large)) for f in (predictor.predict, theirs))
    yield Line("200,000 rows, a forest of 300 trees", ours, "LightGBM's 300 trees", other, at_most=3)

    x = np.ascontiguousarray(large.iloc[:, :14], np.float32)
    grown = Boosters(Arrays(x[:20_000], train["label"].to_numpy()), None, "classification", 2, ForestParts(), 0)
    grown.grow(300)
    (trees := Trees(2)).plant(*grown.tensors(300))
    ours, other = seconds(partial(trees, torch.from_numpy(x))), seconds(partial(grown.each[0].predict, x))
    yield Line("The trees alone, on encoded rows", ours, "the same trees in LightGBM", other, at_most=3)
