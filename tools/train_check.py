"""Run `fastdg train` with MatchDG on generated data, and fail unless it learns and the device's fast kernels ran."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fastdg.cli import main as fastdg

CLASSES, DOMAINS = 3, 4
LEAST_ACCURACY = 0.8  # Chance is a third, and the classes lie far apart.


def write_arrays(folder: Path, samples: int) -> list[str]:
    """Features with a centre for each class and a shift for each domain. Returns the flags that train on them."""
    rng, width = np.random.default_rng(0), 64
    y, domain = np.arange(samples) % CLASSES, np.arange(samples) % DOMAINS
    x = rng.normal(size=(CLASSES, width))[y] + 0.3 * rng.normal(size=(DOMAINS, width))[domain]
    # Float32 vectors need no conversion, so they would be indexed without `mix_gather`.
    np.savez(folder / "data.npz", x=(x + 0.5 * rng.normal(size=x.shape)).astype(np.float16), y=y, domain=domain)
    return ["--data", str(folder / "data.npz")]


def write_images(folder: Path, samples: int) -> list[str]:
    """JPEG files whose class is their colour, and whose domain their brightness. Returns the flags, likewise."""
    rng = np.random.default_rng(0)
    for index in range(samples):
        label, domain = index % CLASSES, index % DOMAINS
        pixels = rng.integers(60, size=(40, 48, 3)) + 15 * domain + 140 * np.eye(3)[label]
        path = folder / "images" / str(domain) / f"class-{label}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    return ["--data", str(folder / "images"), "--backbone", "cnn", "--image-size", "32"]


WRITERS = {"arrays": write_arrays, "images": write_images}


def faults(results: dict[str, Any], data: str, device: str) -> list[str]:
    """What is wrong with a run, from its results.json."""
    wanted = dict.fromkeys(("match_infonce", "match_nearest"), "triton" if device == "cuda" else "native")
    if data == "arrays":  # Image files are decoded, not gathered.
        wanted["mix_gather"] = "native"
    ran, checks = results["backends"], results["kernel_checks"]
    found = [f"{op} ran on {ran.get(op)}, not on {backend}" for op, backend in wanted.items() if ran.get(op) != backend]
    found += [f"{op} failed its trial: {verdict}" for op, verdict in checks.items() if verdict != "passed"]
    if device == "cuda":
        found += [f"{op} was not tried before training" for op in wanted if op not in checks]
    if not results["config"]["device"].startswith(device):
        found.append(f"it trained on {results['config']['device']}")
    if not results["test_accuracy"] >= LEAST_ACCURACY:
        found.append(f"its test accuracy is {results['test_accuracy']:.3f}, under {LEAST_ACCURACY}")
    return found


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.train_check", description=__doc__)
    parser.add_argument("data", choices=WRITERS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--samples", type=int, default=960)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = WRITERS[args.data](folder, args.samples)
        flags += ["--method", "matchdg", "--contrastive-epochs", "2", "--match-every", "1", "--epochs", "4"]
        flags += ["--matching", "nearest"]
        flags += ["--batch-size", "16", "--test-domains", "1", "--device", args.device, "--out", str(folder / "run")]
        if status := fastdg(["train", *flags]):
            return status
        results = json.loads((folder / "run" / "results.json").read_text())
    print(f"backends: {results['backends']}\nkernel_checks: {results['kernel_checks']}")
    found = faults(results, args.data, args.device)
    for fault in found:
        print(f"FAILED: {fault}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
