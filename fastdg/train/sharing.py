"""What a method's earlier stages leave, kept for the other runs of a search or a comparison that would repeat them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from fastdg._shared._digest import digest
from fastdg.data.cache import Cache
from fastdg.train import checkpoint
from fastdg.train.run import Run

FILE = "stages.pt"
# Only the model's own stage, and what follows it, heed these.
LATER = {"epochs", "head_lr", "select", "keep", "patience", "average_weights", "fit_head"}
LATER |= {"calibration", "threshold", "overshoot", "test_domains", "tag", "checkpoint_minutes"}


@cache
def _source() -> str:
    """Another release may compute otherwise."""
    return digest(*(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))))


@dataclass
class SharedStages:
    cache: Cache
    run: Run
    later: tuple[str, ...]  # the same among the method's settings
    encoder: Callable[[], object]  # its state

    @cached_property
    def name(self) -> str:
        """All else counts, down to what only changes the rounding."""
        run, device = self.run, self.run.runtime.device
        settings = {name: value for name, value in run.config.items() if name not in (*LATER, *self.later)}
        inputs = {name: value for name, value in run.digests.items() if not name.startswith("the test ")}
        processor = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        machine = processor, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        software = _source(), torch.__version__, os.environ.get("FASTDG_BACKEND")
        weights = run.model.featurizer.state_dict().values()
        return f"stages-{digest(settings, inputs, self.encoder(), run.data.positions, machine, software, *weights)}"

    def load(self) -> dict[str, Any] | None:
        return self.cache.find(self.name, _loaded)

    def save(self, contents: dict[str, Any]) -> None:
        def build(folder: Path) -> None:
            with (folder / FILE).open("wb") as file:
                checkpoint.write(contents, file)

        size = sum(tensor.nbytes for tensor in contents["state"].values())
        self.cache.get(self.name, size=size, build=build, load=_loaded, notes=[])  # Without it a run is only slower.


def _loaded(folder: Path) -> dict[str, Any]:
    return checkpoint.load(folder / FILE)
