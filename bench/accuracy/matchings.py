"""MatchDG with nearest and with balanced matching, by its defaults: `python -m bench.accuracy.matchings DATA`."""

import argparse
import statistics
import tempfile
from pathlib import Path

from bench import machine, report, results
from bench.accuracy.sets import data_sets
from fastdg import Experiment

SETS = ("heart", "hotels", "houses", "air", "lifting", "amazon_words", "pacs_resnet18", "pacs_dinov2")
SEEDS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    sets, rows = data_sets(parser.parse_args().data), []
    cases = {name: sets[name] for name in SETS} | {"rotated-digits": ({"source": "rotated-digits"}, "accuracy")}
    for name, (data, metric) in cases.items():
        row = [name, metric]
        for matching in ("nearest", "balanced"):
            runs = []
            for seed in range(SEEDS):
                with tempfile.TemporaryDirectory() as out:
                    method = {"name": "matchdg", "matching": matching}
                    runs.append(Experiment(data, method=method, training={"seed": seed}).run(out))
            scores = [run["splits"]["test"][metric] for run in runs]
            row.append(f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}")
        print(row, flush=True)
        rows.append(row)
    head = ["Data", "Metric", "Nearest", "Balanced"]
    results.save(results.FOLDER / "grid-matchings.json", machine.stamp() | {"head": head, "rows": rows})
    report.main()


if __name__ == "__main__":
    main()
