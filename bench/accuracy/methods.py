"""Every method that can train on PACS features, under `compare`: `python -m bench.accuracy.methods FEATURES.npz`."""

import argparse
import json
import tempfile
from pathlib import Path

from bench import machine, report, results
from bench.jobs import seconds_of_command
from fastdg.methods import METHODS
from fastdg.tuning.tables import score_tables

# DomainBed's means on PACS, of a fine-tuned ResNet-50 selected on the training domains: its results of 2020-10-06.
PUBLISHED = {
    "erm": "85.5 ± 0.2",
    "irm": "83.5 ± 0.8",
    "groupdro": "84.4 ± 0.8",
    "mixup": "84.6 ± 0.6",
    "mldg": "84.9 ± 1.0",
    "coral": "86.2 ± 0.3",
    "mmd": "84.6 ± 0.5",
    "dann": "83.6 ± 0.4",
    "cdann": "82.6 ± 0.9",
    "sagnet": "86.3 ± 0.2",
    "vrex": "84.9 ± 0.6",
    "rsc": "85.2 ± 0.9",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--jobs", default="2")
    parser.add_argument("--out", help="keep the runs here, so that the benchmark can be stopped and continued")
    args = parser.parse_args()
    methods = [flag for flag, kind in METHODS.items() if "classification" in kind.objectives and flag != "jigen"]
    with tempfile.TemporaryDirectory() as scratch:
        out = args.out or scratch
        seconds_of_command("compare", "--data", args.data, "--jobs", args.jobs, "--out", out, "--methods", *methods)
        summary = json.loads(Path(out, "compare.json").read_text())
    (head, *scores), *_, (_, *overview) = score_tables(summary).values()
    rows = [
        [f"`{name}`", *cells, more[3], PUBLISHED.get(name, "")]
        for (name, *cells), more in zip(scores, overview, strict=True)
    ]
    head = ["Method", *head[1:-1], "Mean", "Minus ERM's (95% interval)", "Published, ResNet-50"]
    results.save(results.FOLDER / "grid-methods.json", machine.stamp() | {"head": head, "rows": rows})
    report.main()


if __name__ == "__main__":
    main()
