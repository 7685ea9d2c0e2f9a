"""How many images a backbone sees in a `compare` table, frozen and not: `python -m bench.frozen`. It times nothing."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from bench import machine, results
from fastdg import cli

DOMAINS, CLASSES, EACH, SIZE = 3, 2, 10, 16
TABLE = ["--methods", "erm", "coral", "matchdg", "--seeds", "2", "--epochs", "2"]


@contextlib.contextmanager
def images_seen() -> Iterator[list[int]]:
    """The size of each batch that reaches a first convolution, less the blank images that probe it or fill it up."""
    counts: list[int] = []

    def count(module: nn.Module, inputs: Any) -> None:
        if isinstance(module, nn.Conv2d) and module.in_channels == 3:
            counts.append(int((inputs[0] != inputs[0][:, :, :1, :1]).flatten(1).any(1).sum()))

    with nn.modules.module.register_module_forward_pre_hook(count):
        yield counts


def write_images(folder: Path) -> int:
    rng = np.random.default_rng(0)
    for domain, label, number in np.ndindex(DOMAINS, CLASSES, EACH):
        pixels = rng.integers(150, size=(SIZE, SIZE, 3)) + 100 * np.eye(3)[label]
        (place := folder / f"domain{domain}" / f"class{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.png")
    return DOMAINS * CLASSES * EACH


def seen_by_a_table(folder: Path, name: str, *flags: str) -> int:
    data = ["--data", str(folder / "images"), "--image-size", str(SIZE), "--cache-dir", str(folder / "cache")]
    with images_seen() as counts, contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        status = cli.main(["compare", *data, "--backbone", "cnn", "--out", str(folder / name), *flags])
    if status:
        raise RuntimeError(f"fastdg compare ended with status {status}")
    return sum(counts)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        counts = {
            "images": write_images(folder / "images"),
            "seen_unfrozen": seen_by_a_table(folder, "unfrozen", *TABLE),
            "seen_frozen": seen_by_a_table(folder, "first", *TABLE, "--freeze-backbone"),
            "seen_frozen_again": seen_by_a_table(folder, "second", *TABLE, "--freeze-backbone"),
        }
    print(counts)
    results.save(results.FOLDER / "frozen.json", machine.stamp() | {"table": " ".join(TABLE)} | counts)


if __name__ == "__main__":
    main()
