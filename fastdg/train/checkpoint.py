"""The format of `checkpoint.pt`."""

import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

FORMAT_VERSION = 2
KEYS = {"identity", "stage", "loop", "model", "history", "best", "best_weights", "backends"}


def write(contents: dict[str, Any], file: BinaryIO) -> None:
    try:
        torch.save({"format_version": FORMAT_VERSION, **contents}, file)
    except RuntimeError as error:  # After a failed write, torch's own error in closing the archive hides the cause.
        cause = error.__context__
        raise cause if isinstance(cause, OSError | KeyboardInterrupt) else OSError(str(error)) from None


def read(path: Path) -> dict[str, Any]:
    """Nothing in the file is executed."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the sums that torch.save writes.
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {member}")
        contents = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} holds pickled objects, which are never loaded") from error
    except PermissionError:
        raise
    except Exception as error:  # Damage can show as nearly any kind.
        raise ValueError(f"{path} is damaged ({str(error).partition(chr(10))[0]})") from error
    if not isinstance(contents, dict) or "format_version" not in contents:
        raise ValueError(f"{path} is not a fastdg checkpoint")
    if (version := contents["format_version"]) not in (1, FORMAT_VERSION):
        raise ValueError(f"{path} has format version {version}; this release of fastdg reads 1 and {FORMAT_VERSION}")
    if missing := KEYS - contents.keys():
        raise ValueError(f"{path} is damaged (it lacks {min(missing)})")
    return _from_version_1(contents) if version == 1 else contents


def numbers_in(group: dict[str, Any]) -> dict[str, float]:
    """What is kept of an optimiser's parameter group. A NumPy float could not be read back."""
    return {k: v if type(v) is int else float(v) for k, v in group.items() if type(v) is int or isinstance(v, float)}


def _from_version_1(contents: dict[str, Any]) -> dict[str, Any]:
    """It had one optimiser, kept torch's AveragedModel, and showed the head's own rate only among the optimiser's."""
    loop, identity = contents["loop"], contents["identity"]
    loop["groups"] = [numbers_in(group) for group in loop["optimizer"]["param_groups"]]
    loop["optimizers"] = {"main": loop.pop("optimizer")["state"]}
    if average := loop["average"]:
        count = int(average.pop("n_averaged"))
        loop["average"] = {"weights": {k.removeprefix("module."): v for k, v in average.items()}, "count": count}
    if identity.get("pretrained") and identity["lr"] == 1e-4:
        rates = loop["optimizer_settings"]["the optimizer's lr"]
        if len(rates) == 2 or "model.head.weight" not in loop["weights"]:  # An earlier stage has no head to show it.
            identity["head_lr"] = 3e-3
    return contents
