"""What a resumed run, or another rank, must have in common with the first."""

import copy
import json
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdg.data import DomainDataset
from fastdg.data.images import ImageFiles, for_fingerprint
from fastdg.data.loading import Loader, Pick
from fastdg.data.transfer import tensors_in

MAY_CHANGE = {
    "compile",
    "micro_batch",
    "device",
    "data",
    "tag",
    "memory_gib",
    "checkpoint_minutes",
    "optimizer",
}  # where and how, but not what
WHOLE_BYTES = 1 << 28  # Arrays up to this size are fingerprinted whole, and other inputs by a sample.
SAMPLED_ROWS, SAMPLED_ITEMS = 4096, 16


def plain(value: Any) -> Any:
    """`value` as strict JSON would give it back. A NumPy number, a path or a NaN must not cost a run its files."""
    text = json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return json.loads(text, parse_constant=lambda _: None)


def of_run(config: dict[str, Any], model: nn.Module, parts: dict[str, DomainDataset | None]) -> dict[str, Any]:
    shapes = [(name, list(value.shape)) for name, value in model.state_dict().items() if isinstance(value, Tensor)]
    result = {name: value for name, value in plain(config).items() if name not in MAY_CHANGE}
    result["the model's layers"] = _digest(np.frombuffer(json.dumps(shapes).encode(), np.uint8))
    for name, data in parts.items():
        if data is not None:
            result |= {f"the {name} data's {key}": value for key, value in _fingerprint(data).items()}
    return result


def require_resumable(saved: dict[str, Any], now: dict[str, Any]) -> None:
    """As `require_same`, except that the ranks may change, and a run at a constant rate may be given more epochs."""
    saved = saved | {"ranks": now["ranks"]}
    if all(side["schedule"] in (None, "constant") for side in (saved, now)):
        saved = saved | {"schedule": now["schedule"], "epochs": max(saved["epochs"], now["epochs"])}
    elif saved["epochs"] < now["epochs"] and saved["schedule"] == now["schedule"]:
        raise ValueError(
            f"this run differs from the checkpoint in epochs ({saved['epochs']} there, {now['epochs']} here); "
            "its schedule was laid out for those, and only a run at a constant rate can be given more"
        )
    require_same(saved, now)


def require_same(saved: dict[str, Any], now: dict[str, Any], other: str = "the checkpoint") -> None:
    """Raise a ValueError that names what differs. What only one side has, such as a fingerprint, is not compared."""
    changed = [name for name in now if name in saved and saved[name] != now[name]]
    # A changed setting may change the data too, and is then the cause.
    if names := [name for name in changed if not name.startswith("the ")] or changed:
        hashed = {name: str(now[name]).startswith("crc ") for name in names}
        shown = (name if hashed[name] else f"{name} ({saved[name]} there, {now[name]} here)" for name in names[:3])
        raise ValueError(f"this run differs from {other} in {', '.join(shown)}")


def _fingerprint(data: DomainDataset) -> dict[str, Any]:
    names = np.frombuffer(json.dumps([data.classes, data.present_domains()]).encode(), np.uint8)
    columns = [data.labels, data.domains.unique(return_inverse=True)[1]]
    columns += [column for column in (data.objects, data._strata) if column is not None]
    result = {"size": len(data), "labels and domains": _digest(names, *map(np.asarray, columns))}
    if isinstance(data.x, Tensor | np.ndarray) and data.collate is None:
        whole = data.x.nbytes <= WHOLE_BYTES
        return result | {"inputs": _inputs_digest(data, len(data) if whole else SAMPLED_ROWS)}
    if isinstance(data.x, ImageFiles):
        data = copy.copy(data)
        data.x = for_fingerprint(data.x)
    # A Dataset with a generator of its own gives other inputs each time, which say nothing.
    first, second = (_inputs_digest(data, SAMPLED_ITEMS) for _ in range(2))
    return result | ({"inputs": first} if first == second else {})


def _inputs_digest(data: DomainDataset, count: int) -> str:
    count = min(count, len(data))
    picks = [Pick(batch) for batch in (torch.arange(count) * len(data) // count).split(256)]
    batches = Loader(workers=0).load(data, picks)
    return _digest(np.array([_digest(*map(_as_array, tensors_in(batch))) for batch in batches]))


def _as_array(x: Tensor) -> np.ndarray:
    return (x.float() if x.dtype == torch.bfloat16 else x).detach().to_dense().numpy()


def _digest(*arrays: np.ndarray) -> str:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return f"crc {total:08x}"
