"""A frozen backbone, LoRA and full fine-tuning on the same images: `python -m bench.accuracy.lora PACS/`."""

import argparse
import resource
import tempfile
import time
from typing import Any

import fastdg
from bench import machine, report, results
from bench.jobs import in_a_fresh_process

BACKBONE, HELD_OUT = "hf:facebook/dinov2-small", "sketch"
TRAINING = {"epochs": 2, "batch_size": 16}
WAYS = {"Frozen": {"freeze_backbone": True}, "`--lora 8`": {"lora": 8}, "All the weights": {}}


def trained(images: str, model: dict[str, Any]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        data = {"source": images, "test_domains": [HELD_OUT], "cache_dir": f"{folder}/cache"}
        training, started = {} if "freeze_backbone" in model else TRAINING, time.perf_counter()
        found = fastdg.Experiment(data, {"backbone": BACKBONE} | model, "erm", training).run(f"{folder}/run")
    seconds, gib = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    scores = (f"{found[key]:.1%}" for key in ("val_accuracy", "test_accuracy"))
    return [*scores, f"{seconds:.0f} s", f"{gib:.1f} GiB", found["config"]["precision"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("--only", choices=list(WAYS), help="the other rows keep their recorded figures")
    args, path = parser.parse_args(), results.FOLDER / "grid-lora.json"
    rows = {row[0]: row for row in results.load(path)["rows"]} if args.only else {}
    for name in [args.only] if args.only else WAYS:
        rows[name] = [name, *in_a_fresh_process(trained, args.images, WAYS[name])]
        print(rows[name], flush=True)
    head = ["Backbone", "Validation", "Test", "The whole run", "Peak memory", "Trained in"]
    results.save(path, machine.stamp() | {"head": head, "rows": list(rows.values())})
    report.main()


if __name__ == "__main__":
    main()
