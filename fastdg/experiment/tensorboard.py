"""The callback behind `--tensorboard`."""

from importlib import import_module
from pathlib import Path
from typing import Any

from fastdg.train.trainer import Record

FOLDER = "tensorboard"


def writer_class() -> Any:
    try:
        return import_module("torch.utils.tensorboard").SummaryWriter
    except ImportError as error:
        raise ImportError("--tensorboard needs TensorBoard (pip install 'fastdg[tensorboard]')") from error


class TensorBoard:
    def __init__(self, run_folder: Path) -> None:
        self.writer = writer_class()(run_folder / FOLDER)

    def __call__(self, record: Record) -> None:
        figures = {f"{record['stage']}/{name}": value for name, value in record.items() if name != "epoch"}
        for domain, scores in record.get("val_domains", {}).items():
            figures |= {f"val_{name}/{domain}": value for name, value in scores.items() if name != "samples"}
        for name, value in figures.items():
            if isinstance(value, int | float):
                self.writer.add_scalar(name, value, record["epoch"])
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
