"""From data to a chosen model."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.jobs import Line, seconds_of_command


def parallel(features: Path) -> Iterator[Line]:
    seconds, tables = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for jobs in (1, 2):
            flags = ["--methods", "erm", "coral", "--seeds", 2, "--no-baseline", "--jobs", jobs]
            seconds[jobs] = seconds_of_command("compare", "--data", features, *flags, "--out", f"{folder}/{jobs}")
            tables[jobs] = Path(f"{folder}/{jobs}/compare.csv").read_text()
    if tables[1] != tables[2]:
        raise AssertionError("the two tables differ")
    yield Line("`compare --jobs 2`: 16 runs on PACS features", seconds[2], "`--jobs 1`", seconds[1], at_most=1 / 1.6)


def folder(images: Path) -> Iterator[Line]:
    """The two commands with an empty cache, and then the same for another test domain. The backbone is on disk."""
    with tempfile.TemporaryDirectory() as place:
        found = {}
        for domain in ("cartoon", "sketch"):
            data = ["--data", images, "--test-domains", domain, "--cache-dir", f"{place}/cache"]
            seconds = seconds_of_command("search", *data, "--out", f"{place}/{domain}")
            seconds += seconds_of_command("export", f"{place}/{domain}", "--out", f"{place}/{domain}.onnx")
            summary = json.loads(Path(place, domain, "search.json").read_text())
            found[domain] = {"seconds": seconds, "accuracy": summary["best"]["test_score"], "winner": summary["winner"]}
        flags = ["--test-domains", "cartoon", "--method", "erm", "--epochs", 3, "--cache-dir", f"{place}/cache"]
        plain = seconds_of_command("train", "--data", images, *flags, "--out", f"{place}/plain")
        accuracy = json.loads(Path(place, "plain/results.json").read_text())["test_accuracy"]
    work, other = "`search` and `export` on 700 PACS images", "fine-tuning ResNet-18 once, for 3 epochs"
    yield Line(work, found["cartoon"]["seconds"], other, plain, detail=found)
    yield Line("Its accuracy on cartoons", 100 * found["cartoon"]["accuracy"], other, 100 * accuracy, "%")
    yield Line(
        "The same with another test domain", found["sketch"]["seconds"], "an empty cache", found["cartoon"]["seconds"]
    )
