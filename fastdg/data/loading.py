"""The one place where sample indices become inputs, for training, embedding and evaluation alike."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from fastdg._shared._errors import InputError
from fastdg._shared._private import tree_leaves, tree_map
from fastdg._shared._random import CPU
from fastdg.data.dataset import DomainDataset, LazyRows
from fastdg.data.decoded import Decoded
from fastdg.data.images import SizedImages
from fastdg.data.rendering import random_views, read_ahead, rendered
from fastdg.data.sampling import Steps, in_batches
from fastdg.data.transfer import leaves_of, map_tensors, send, send_together, streamed, tensors_in
from fastdg.data.workers import Crew, Inputs, Reader, ReadOrder, Workers, arrays_of, as_tensor, usable_cores
from fastdg.mixing import mix_gather

MOST_WORKERS = 8
FUSED = (torch.uint8, torch.float16, torch.bfloat16, torch.float32)  # what the extension's gather takes
RESIDENT_SHARE = 1 / 4  # of a GPU's free memory, the most that a data set may take
UPLOAD_BYTES = 1 << 26  # at a time, so that a memory map is never whole in the host's memory


class Pick(NamedTuple):
    """One batch to load."""

    samples: Tensor
    partners: Tensor | None = None  # whom each sample is mixed with, or -1
    lam: Tensor | None = None
    seed: int | None = None  # given only in training: it turns augmentation on, and fixes it
    columns: Mapping[str, Tensor] = {}  # small tensors that go to the device with it, such as its labels


class Loader:
    """Gives inputs on `device`. Floats and bytes become `dtype`, with their values unchanged; tokens and masks stay.

    `workers` processes read a Dataset. By default there are some if the CPU is not busy training. Image files are
    rendered on the device, from their cache, and come channels-last once `channels_last` is set.
    """

    def __init__(self, device: torch.device = CPU, dtype: torch.dtype = torch.float32, workers: int | None = None):
        self.device, self.dtype = device, dtype
        self._crew, self._owns_crew = Crew.current or Crew(), Crew.current is None
        self.workers = self._crew.share_of(_usual_workers(device) if workers is None else workers, device.type == "cpu")
        self.channels_last = False  # A model that takes a `view` of its inputs or activations fails on such a batch.
        # All are by the id of a data set's `x`, which they keep alive.
        self._resident: dict[int, tuple[Any, Inputs]] = {}
        self._images: dict[int, tuple[SizedImages, Decoded | None]] = {}

    def keep_on_device(self, data: DomainDataset) -> None:
        """Copy arrays or cached images to the GPU until `close`, if they fit, so that a batch is one gather there."""
        if self.device.type != "cuda":
            return
        if is_rendered(data):
            self._open(data.x)
        if (arrays := self._whole(data)) is None or self._on_device(data) is not None:
            return
        size = sum(len(array) * self._narrowed(as_tensor(array[:1])).nbytes for array in tree_leaves(arrays))
        if size <= RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[0]:
            self._resident[id(data.x)] = data.x, tree_map(self._uploaded, arrays)

    def close(self) -> None:
        """Free the device's copies and end the workers, unless a lasting crew has them."""
        self._resident.clear()
        self._images.clear()
        if self._owns_crew:
            self._crew.dismiss()

    def load(self, data: DomainDataset, picks: Iterable[Pick]) -> Iterator[Inputs]:
        return (x for x, _ in self.load_with_columns(data, picks))

    def vectors_of(self, data: DomainDataset) -> Tensor | None:
        """The whole of its `x`, if that is a matrix on the device and needs no conversion."""
        source = None if is_rendered(data) else self._on_device(data)
        return source if isinstance(source, Tensor) and source.dim() == 2 and source.dtype == self.dtype else None

    def in_order(self, data: DomainDataset, batch_size: int) -> Iterator[Inputs]:
        if not is_rendered(data) and (source := self._on_device(data)) is not None:
            rows = (partial(_rows_at, positions=some) for some in in_batches(data.positions, batch_size))
            return (self._converted(map_tensors(take, source)) for take in rows)
        batches = in_batches(torch.arange(len(data)), batch_size)
        return self.load(data, Steps(range(len(batches)), lambda step: Pick(batches[step])))

    def load_with_columns(
        self, data: DomainDataset, picks: Iterable[Pick]
    ) -> Iterator[tuple[Inputs, dict[str, Tensor]]]:
        """Each pick's inputs and its columns. `picks` is read only a few batches ahead."""
        alone = isinstance(picks, Sized) and len(picks) < 2
        if is_rendered(data) and not alone:  # One batch is not worth a look at every file.
            self._open(data.x)
        if (cached := self._decoded(data)) and cached.faults:
            picks = _refusing_damaged(data, picks, cached.faults)
        make = partial(self._rendered, data.x) if is_rendered(data) else self._gathered
        if (source := self._on_device(data)) is not None:
            for pick in picks:
                yield make(source, *_places_in_x(data, pick), pick)
            return
        ahead, behind = tee(picks)
        orders = (_order_for(data, pick) for pick in ahead)
        if cached:
            batches = read_ahead(cached.rows, (order.rows for order in orders), pin=self.device.type == "cuda")
        else:
            batches = self._read(data, orders, alone)
        for x, pick in zip(streamed(batches, self.device), behind, strict=True):
            if pick.partners is None and not is_rendered(data):
                yield self._converted(x), send_together(pick.columns, self.device)
            else:
                yield make(x, *_places_in_order_for(pick), pick)

    def _open(self, images: SizedImages) -> None:
        """Each loader looks at the files afresh, so one that was replaced since an earlier run is decoded again."""
        if id(images) not in self._images:
            wanted, cached = images.cache is not None, images.open_cache()
            if wanted and cached is None:
                warnings.warn("; ".join(images.notes), RuntimeWarning, stacklevel=2)
            self._images[id(images)] = images, cached

    def _decoded(self, data: DomainDataset) -> Decoded | None:
        """Its images in the cache, if it has been opened."""
        return self._images[id(data.x)][1] if is_rendered(data) and id(data.x) in self._images else None

    def _whole(self, data: DomainDataset) -> Any:
        """The whole of its `x` as arrays, or None if it has to be read an item at a time."""
        return cached.rows if (cached := self._decoded(data)) else _arrays(data)

    def _rendered(
        self, images: SizedImages, source: Tensor, first: Tensor, second: Tensor | None, pick: Pick
    ) -> tuple[Tensor, dict[str, Tensor]]:
        own = {"first": first}
        if second is not None and pick.lam is not None:
            own |= {"second": second, "lam": pick.lam}
        if images.augment and pick.seed is not None:
            own["views"] = random_views(len(first) * (2 if "second" in own else 1), images.side, pick.seed)
        columns = send_together({**pick.columns, **{f"({name})": own[name] for name in own}}, self.device)
        x = rendered(source, images.size, self.dtype, **{name: columns.pop(f"({name})") for name in own})
        return x if self.channels_last else x.contiguous(), columns

    def _on_device(self, data: DomainDataset) -> Inputs | None:
        """The whole of its `x` as tensors on the device, if it is there."""
        if (arrays := self._whole(data)) is None:
            return None
        if id(data.x) in self._resident:
            return self._resident[id(data.x)][1]
        tensors = tree_map(_shared, arrays)
        return tensors if all(t is not None and t.device == self.device for t in tree_leaves(tensors)) else None

    def _uploaded(self, array: Tensor | np.ndarray) -> Tensor:
        first = self._narrowed(as_tensor(array[:1]))
        whole = torch.empty(array.shape, dtype=first.dtype, device=self.device)
        rows = max(1, UPLOAD_BYTES // max(1, first.nbytes))
        for start in range(0, len(array), rows):
            whole[start : start + rows].copy_(self._narrowed(as_tensor(array[start : start + rows])))
        return whole

    def _narrowed(self, x: Tensor) -> Tensor:
        """Float64 is cast before it leaves the host: it is twice the bytes, and some devices refuse it."""
        return x.to(self.dtype) if x.dtype == torch.float64 and self.device.type != "cpu" else x

    def _read(self, data: DomainDataset, orders: Iterator[ReadOrder], alone: bool) -> Iterator[Inputs]:
        reader = (_ImageReader if is_rendered(data) else Reader)(data.x, data.collate)
        wanted = self.workers > 0 and _arrays(data) is None
        idle = self._crew.idle(id(data.x), id(data.collate), self.workers) if wanted else []
        if idle:
            workers = idle.pop()
        elif alone or not wanted or _gives_cuda(reader, data):
            yield from (map_tensors(self._narrowed, reader[order]) for order in orders)
            return
        else:
            workers = Workers(reader, self.workers, pin=self.device.type == "cuda")
        yield from (map_tensors(self._narrowed, batch) for batch in workers.read(orders))
        idle.append(workers)

    def _gathered(
        self, source: Inputs, first: Tensor, second: Tensor | None, pick: Pick
    ) -> tuple[Inputs, dict[str, Tensor]]:
        """Gather, mix and convert in one pass over `source`."""
        if second is None or pick.lam is None:
            second, lam = torch.full_like(first, -1), torch.ones(len(first))
        else:
            lam = pick.lam
        columns = send_together({**pick.columns, "(first)": first, "(second)": second, "(lam)": lam}, self.device)
        first, second, lam = (columns.pop(name) for name in ("(first)", "(second)", "(lam)"))

        def gather(stored: Tensor) -> Tensor:
            if stored.dtype == torch.bool and stored is source:
                stored = stored.view(torch.uint8)
            if pick.partners is not None or (stored.dtype in FUSED and self.dtype in FUSED):
                return mix_gather(stored, first, second, lam, dtype=self.dtype)
            rows = stored.index_select(0, first)
            return rows.to(self.dtype) if is_mixable(rows) else rows

        return map_tensors(gather, source), columns

    def _converted(self, x: Inputs) -> Inputs:
        if isinstance(x, Tensor) and x.dtype == torch.bool:  # Alone it is an input; in a dictionary, a mask.
            x = x.byte()
        return map_tensors(lambda v: v.to(self.dtype) if is_mixable(v) else v, x)


class _ImageReader(Reader):
    """The rows that the cache would hold, decoded when asked for."""

    def __getitem__(self, order: ReadOrder) -> Inputs:
        return default_collate([self.x.stored(row) for row in order.rows.tolist()])


def is_rendered(data: DomainDataset) -> bool:
    """Whether its batches come from the `augment` kernel."""
    return isinstance(data.x, SizedImages) and data.collate is None


def has_rows_of_one_size(data: DomainDataset) -> bool:
    """Whether it is read as an array is, and not an item at a time."""
    return _arrays(data) is not None or (isinstance(data.x, LazyRows) and data.collate is None)


def is_mixable(x: Tensor) -> bool:
    return x.is_floating_point() or x.dtype == torch.uint8


def first_input(data: DomainDataset) -> Inputs:
    """A batch of one, on the CPU."""
    return next(Loader().load(data, [Pick(torch.tensor([0]))]))


def require_divisible(data: DomainDataset) -> None:
    """Raise unless its batches can be cut along dimension 0."""
    leaves = leaves_of(next(Loader().load(data, [Pick(torch.zeros(3, dtype=torch.int64))])))
    if not all(isinstance(x, Tensor) and x.shape[:1] == (3,) for x in leaves):
        raise InputError(
            "micro_batch needs batches of tensors with the samples along dimension 0, and collate gives others"
        )


def input_shape(data: DomainDataset) -> list[int]:
    """The shape of one input, or of the first tensor in it."""
    tensors = tensors_in(first_input(data))
    return list(tensors[0].shape[1:]) if tensors else []


def _arrays(data: DomainDataset) -> Any:
    return None if data.collate else arrays_of(data.x)


def _rows_at(stored: Tensor, positions: Tensor) -> Tensor:
    """A copy even of a slice, since a model may write to its inputs."""
    first, count = int(positions[0]), len(positions)
    if int(positions[-1]) == first + count - 1 and torch.equal(positions, torch.arange(first, first + count)):
        return stored[first : first + count].clone(memory_format=torch.contiguous_format)
    return stored.index_select(0, send(positions, stored.device)).contiguous()


def _usual_workers(device: torch.device) -> int:
    spare = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1
    return 0 if device.type == "cpu" else max(0, min(MOST_WORKERS, spare))


def _order_for(data: DomainDataset, pick: Pick) -> ReadOrder:
    samples = pick.samples if pick.partners is None else torch.cat([pick.samples, pick.partners[pick.partners >= 0]])
    return ReadOrder(data.positions[samples].numpy(), pick.seed)


def _places_in_x(data: DomainDataset, pick: Pick) -> tuple[Tensor, Tensor | None]:
    """Of the samples and their partners."""
    second = None if pick.partners is None else data.positions[pick.partners].masked_fill(pick.partners < 0, -1)
    return data.positions[pick.samples], second


def _places_in_order_for(pick: Pick) -> tuple[Tensor, Tensor | None]:
    """The same among the rows that `_order_for` asks for, where the partners follow the samples."""
    first = torch.arange(len(pick.samples))
    if pick.partners is None:
        return first, None
    mixed = pick.partners >= 0
    return first, torch.where(mixed, len(mixed) + mixed.cumsum(0) - 1, -1)


def _refusing_damaged(data: DomainDataset, picks: Iterable[Pick], faults: dict[int, str]) -> Iterator[Pick]:
    for pick in picks:
        if bad := faults.keys() & _order_for(data, pick).rows.tolist():
            raise InputError(faults[min(bad)])
        yield pick


def _gives_cuda(reader: Reader, data: DomainDataset) -> bool:
    """A forked process cannot touch a GPU."""
    return any(x.is_cuda for x in tensors_in(reader[ReadOrder(data.positions[:1].numpy(), None)]))


def _shared(x: Tensor | np.ndarray) -> Tensor | None:
    """`x` as a tensor, if that takes no copy."""
    if isinstance(x, Tensor):
        return x.detach()
    usable = x.flags.writeable and x.flags.aligned and x.dtype.isnative and min(x.strides) >= 0
    return torch.from_numpy(x) if usable else None
