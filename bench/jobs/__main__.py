"""Run one job, write bench/results/jobs-NAME.json and redraw the docs' tables."""

import argparse
from importlib import import_module
from pathlib import Path

from bench import machine, report, results

# Each one's module, and what its --data is.
JOBS = {
    "parallel": ("searching", "the PACS features"),
    "photographs": ("plain", "a PACS image folder"),
    "start": ("small", "a built checkout of 0.1.0"),
    "rows": ("small", "a built checkout of 0.1.0"),
    "trials": ("small", "a built checkout of 0.1.0"),
    "reading": ("reading", None),
    "tars": ("packed", None),
    "serving": ("serving", None),
    "inference": ("inference", None),
    "forms": ("forms", None),
    "domains": ("scaling", None),
    "micro": ("scaling", None),
    "balanced": ("scaling", "MNIST's folder"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.jobs", description=__doc__)
    parser.add_argument("name", choices=list(JOBS))
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    module, data = JOBS[args.name]
    if data and not args.data:
        parser.error(f"{args.name} needs --data, {data}")
    lines = []
    for line in getattr(import_module(f"bench.jobs.{module}"), args.name)(*([args.data] if data else [])):
        print(line, flush=True)
        lines.append(line._asdict())
    results.save(results.FOLDER / f"jobs-{args.name}.json", machine.stamp() | {"lines": lines})
    report.main()


if __name__ == "__main__":
    main()
