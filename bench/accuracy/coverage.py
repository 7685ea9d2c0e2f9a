"""How often 90% sets hold the true class in new domains: `python -m bench.accuracy.coverage DATA`."""

import argparse
import copy
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fastdg
from bench import machine, report, results
from bench.accuracy.sets import data_sets

HEAD = ["Test data", "Accuracy", "Covered", "Classes in a set", "Covered, not widened", "Classes, not widened"]


def cases(folder: Path) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """Each one's name and data, and whether its test domains are scored apart."""
    sets = data_sets(folder)
    yield "gas", {"source": str(folder / "gas.csv.gz"), "test_domains": [6, 8, 9]}, True
    for domain in ("books", "dvd", "electronics", "kitchen"):
        yield "amazon_words", sets["amazon_words"][0] | {"test_domains": [domain]}, True
    for name in ("pacs_resnet18", "pacs_dinov2", "hotels", "bank", "lifting"):
        yield name, sets[name][0], False


def rows_of(source: str, domains: list[Any]) -> tuple[Any, Any]:
    """Their inputs, and their labels as text."""
    if source.endswith(".npz"):
        arrays = np.load(source)
        chosen = np.isin(arrays["domain"], domains)
        return arrays["x"][chosen], arrays["y"][chosen].astype(str)
    frame = pd.read_csv(source, dtype=str, keep_default_na=False)
    frame = frame[frame["domain"].isin(map(str, domains))]
    return frame, frame["label"].to_numpy()


def figures(predictor: fastdg.Predictor, x: Any, labels: Any) -> list[str]:
    answers = predictor.predict(x, coverage=0.9)
    sets = [some.split("|") for some in answers["set"]]
    covered = np.mean([label in some for label, some in zip(labels, sets, strict=True)])
    accuracy = (answers["class"].astype(str) == labels).mean()
    return [f"{accuracy:.1%}", f"{covered:.1%}", f"{np.mean([*map(len, sets)]):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    warnings.simplefilter("ignore")
    rows = []
    for name, data, apart in cases(parser.parse_args().data):
        with tempfile.TemporaryDirectory() as folder:
            fastdg.search(fastdg.Experiment(data), folder)
            predictor = fastdg.Predictor.load(folder)
        plain = copy.deepcopy(predictor)
        del plain.module.known_usual  # A model that knows no rows gives each the held-out limit.
        for domains in [[one] for one in data["test_domains"]] if apart else [data["test_domains"]]:
            x, labels = rows_of(data["source"], domains)
            title = f"{name}, {domains[0]}" if len(domains) == 1 else name
            rows.append([title, *figures(predictor, x, labels), *figures(plain, x, labels)[1:]])
            print(rows[-1], flush=True)
    results.save(results.FOLDER / "grid-coverage.json", machine.stamp() | {"head": HEAD, "rows": rows})
    report.main()


if __name__ == "__main__":
    main()
