"""Every method that classifies, under `compare --trials`: `python -m bench.accuracy.tuned FEATURES.npz`."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import machine, report, results
from fastdg.methods import METHODS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    for name, default in (("--trials", "2"), ("--seeds", "1"), ("--jobs", "2")):
        parser.add_argument(name, default=default)
    args = parser.parse_args()
    methods = [flag for flag, kind in METHODS.items() if "classification" in kind.objectives and flag != "jigen"]
    with tempfile.TemporaryDirectory() as out:
        flags = ["--data", args.data, "--trials", args.trials, "--seeds", args.seeds, "--jobs", args.jobs, "--out", out]
        subprocess.run([sys.executable, "-m", "fastdg", "compare", *flags, "--methods", *methods], check=True)
        summary = Path(out, "compare.md").read_text(encoding="utf-8")
    results.save(results.FOLDER / "tuned.json", machine.stamp() | {"table": summary})
    report.main()


if __name__ == "__main__":
    main()
