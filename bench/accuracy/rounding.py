"""What a frozen backbone's bfloat16 does to the answers: `python -m bench.accuracy.rounding DATA`."""

import argparse
import os
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from sklearn.metrics import log_loss

import fastdg
from bench import machine, report, results
from bench.accuracy.sets import data_sets
from fastdg.data.runtime import has_bfloat16

HEAD = ["Learner", "Rows that moved by over 0.0001", "The largest move", "Classes changed", "Log loss", "In float32"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    data = data_sets(parser.parse_args().data)["sentences"][0]
    if not has_bfloat16(torch.device("cpu")):
        parser.error("this processor has no bfloat16")
    frame = pd.read_csv(data["source"])
    new, rows = frame[frame["domain"].isin(data["test_domains"])], []
    for learner in ("linear", "forest"):
        with tempfile.TemporaryDirectory() as folder:
            fastdg.Experiment(data, {"learner": learner}).run(folder)
            answers = []
            for precision in ("auto", "float32"):
                with mock.patch.dict(os.environ, FASTDG_FEATURES=precision):
                    answers.append(fastdg.Predictor.load(folder).predict(new, True, device="cpu", cache=False))
        rounded, exact = (one.filter(like="probability_") for one in answers)
        moves, changed = (rounded - exact).abs().max(axis=1), (answers[0]["class"] != answers[1]["class"]).sum()
        losses = [f"{log_loss(new['label'], one):.4f}" for one in (rounded, exact)]
        rows.append(
            [learner, f"{(moves > 1e-4).mean():.0%}", f"{moves.max():.3f}", f"{changed} of {len(new):,}", *losses]
        )
        print(rows[-1], flush=True)
    results.save(results.FOLDER / "grid-rounding.json", machine.stamp() | {"head": HEAD, "rows": rows})
    report.main()


if __name__ == "__main__":
    main()
