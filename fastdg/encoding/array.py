"""Vectors, and images that come as arrays."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fastdg._shared._errors import InputError
from fastdg._shared._numeric import FAR_FROM_ZERO
from fastdg.data.dataset import DomainDataset, LazyRows, is_sparse, unlabelled
from fastdg.data.images import ImageFiles, SizedImages, as_input, damaged
from fastdg.data.loading import input_shape
from fastdg.encoding.encoder import Context, Encoder
from fastdg.encoding.graph import REAL_ROWS, Check, Exportable, evenly_spread
from fastdg.models.backbones import is_file
from fastdg.reading.new_inputs import NewInputs, read_images_or_arrays
from fastdg.reading.task import Task

USED_AS_STORED = (np.uint8, np.float16, np.float32)
BLOCK = 1 << 24  # values that are checked together
NEEDS_A_NETWORK = "this data needs a network of your own; give --backbone FILE.py, such as those in examples/nets"


@dataclass(kw_only=True)
class ArrayEncoder(Encoder):
    kind = "array"

    shape: list[int]
    layout: str = "as_stored"  # or "no_channels", or "channels_last"
    pixel_max: float | None = None
    offset: list[float] | None = None  # moves columns or channels that lie far from zero, such as timestamps, to it
    tiff_reader: str = ImageFiles.tiff_reader

    @classmethod
    def fit(cls, task: Task, backbone: str | None, context: Context) -> Encoder:
        x, offset = task.train.x, None
        if not isinstance(x, np.ndarray | Tensor):
            return cls(shape=input_shape(task.train))
        channels_last = x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3)
        layout = "no_channels" if x.ndim == 3 else "channels_last" if channels_last else "as_stored"
        if isinstance(x, np.ndarray) and x.dtype not in USED_AS_STORED and not task.pixel_max:
            rows = task.train.positions[:: 1 + len(task.train) // (1024 if x.ndim == 2 else 16)].numpy()
            sample = np.moveaxis(_in_layout(x[rows], layout), 1, 0).astype(np.float64)
            sample = sample.reshape(len(sample), -1)  # a row for each column or channel
            with np.errstate(all="ignore"):  # NaN is named later.
                far = (np.abs(sample[:, 0]) > FAR_FROM_ZERO * sample.std(1)) & (np.ptp(sample, axis=1) > 0)
            offset = np.where(far, sample[:, 0], 0).tolist() if far.any() else None
        pixel_max = 255.0 if x.ndim > 2 and str(x.dtype).endswith("uint8") else task.pixel_max
        shape = list(_in_layout(x, layout).shape[1:])
        return cls(shape=shape, layout=layout, pixel_max=pixel_max, offset=offset)

    def read(self, inputs: Any, context: Context) -> NewInputs:
        return read_images_or_arrays(inputs, context.request, context.notes)

    def prepare(self, samples: DomainDataset, context: Context) -> DomainDataset:
        x = samples.x
        if isinstance(x, ImageFiles):
            if not self.pixel_max or len(self.shape) != 3 or self.shape[0] not in (1, 3):
                raise InputError(f"this model was trained on arrays of shape {self.shape}, and cannot take an image")
            x = x.read_by(self.tiff_reader)
            whole = without_damaged(samples.with_inputs(SizedImages(x, 1, None)), context)
            return whole.with_inputs(_Squeezed(x, self.shape, self.pixel_max))
        if not hasattr(x, "shape"):  # It is a Dataset.
            return samples
        x = self._arranged(x.array if isinstance(x, LazyRows) else x)
        if context.request.check_inputs and not isinstance(x, Tensor):
            _require_finite(x)
        if is_sparse(x) or self.offset or (isinstance(x, np.ndarray) and x.dtype not in USED_AS_STORED):
            rows = LazyRows(x, np.reshape(self.offset, (-1, *[1] * (x.ndim - 2))) if self.offset else None)
            x = rows if is_sparse(x) or isinstance(x, np.memmap) else rows[:]
        return samples.with_inputs(x)

    def preprocess(self, inputs: Any, context: Context) -> Any:
        """Of one sample."""
        return super().preprocess([inputs], context)[0]

    def graph(self, model: nn.Module, normalisation: dict[str, Any], source: Any) -> Exportable:
        graph, context = super().graph(model, normalisation, source), Context(later=True)
        with suppress(InputError, OSError):  # It cannot be read as the training data was.
            if source is not None and hasattr(x := self.read(source, context).x, "shape"):
                rows = x[evenly_spread(x.shape[0], REAL_ROWS if x.ndim == 2 else 8)]
                inputs = np.array(self.prepare(unlabelled(rows), context).x[:], np.float32, order="C")
                graph.checks.append(Check({"x": torch.from_numpy(inputs)}, raw=rows, is_real=True))
        return graph

    def _arranged(self, batch: Any) -> Any:
        for layout in (self.layout, "as_stored", "channels_last") if batch.ndim > 2 else ("as_stored",):
            x = _in_layout(batch, layout)
            if list(x.shape[1:]) == self.shape and (isinstance(x, Tensor) or x.dtype.kind in "fiub"):
                return x
        raise InputError(
            f"this model takes numbers of shape {self.shape}, got {batch.dtype} of {list(batch.shape[1:])}"
        )


@dataclass(kw_only=True)
class CollatedEncoder(Encoder):
    """Such as graphs. A batch reaches the backbone as the data set's `collate` made it."""

    kind = "collated"

    def __post_init__(self) -> None:
        self.shape = []

    @classmethod
    def fit(cls, task: Task, backbone: str | None, context: Context) -> Encoder:
        if backbone is not None and not is_file(backbone):
            raise InputError(NEEDS_A_NETWORK)
        return cls()

    def usual_backbone(self) -> str:
        raise InputError(NEEDS_A_NETWORK)

    def prepare(self, samples: DomainDataset, context: Context) -> DomainDataset:
        return samples

    def read(self, inputs: Any, context: Context) -> NewInputs:
        raise InputError("only its data set knows this model's inputs; use it from Python, with fastdg.load")

    def for_export(self) -> dict[str, Any]:
        raise InputError("only its data set knows this model's inputs; pass fastdg.load's model to torch.export.export")


@dataclass
class _Squeezed(Dataset[Tensor]):
    images: ImageFiles
    shape: list[int]
    pixel_max: float

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        image = self.images[index].convert("L" if self.shape[0] == 1 else "RGB")
        return as_input(image, (self.shape[1], self.shape[2])) * (self.pixel_max / 255)


def without_damaged(samples: DomainDataset, context: Context) -> DomainDataset:
    """Of `SizedImages`, so that a bad one is named at the start and not hours in. The ranks share the looking."""
    request, ranks = context.request, context.runtime.ranks
    if not request.skip_bad_images and not (request.check_inputs and context.opens_images):
        return samples
    own = damaged(samples.x, samples.positions[ranks.rank :: ranks.world].tolist(), all_of=request.skip_bad_images)
    context.notes += samples.x.notes
    if not (faults := {position: why for share in ranks.gather(own) for position, why in share.items()}):
        return samples
    if not request.skip_bad_images:
        raise InputError(f"{faults[min(faults)]}; --skip-bad-images leaves such files out")
    context.skipped["damaged or too large"] = list(faults.values())
    return samples.subset(~torch.isin(samples.positions, torch.tensor(list(faults))))


def _in_layout(x: Any, layout: str) -> Any:
    """A batch as it is stored, with its channels put in dimension 1."""
    return x[:, None] if layout == "no_channels" else np.moveaxis(x, -1, 1) if layout == "channels_last" else x


def _require_finite(x: Any) -> None:
    step = max(1, x.shape[0] if is_sparse(x) else BLOCK // max(1, x[:1].size))
    for start in range(0, x.shape[0] if x.dtype.kind == "f" else 0, step):
        if is_sparse(x):
            bad = np.unique(np.searchsorted(x.indptr, np.flatnonzero(~np.isfinite(x.data)), "right") - 1)
        else:
            bad = np.flatnonzero(~np.isfinite(x[start : start + step]).all(axis=tuple(range(1, x.ndim))))
        if len(bad):
            raise InputError(f"x has NaN or infinite values, starting with the rows {(start + bad[:5]).tolist()}")
