"""A module's outputs for a data set, in batches that are sized to the samples and the memory."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastdg.data.dataset import DomainDataset
from fastdg.data.loading import has_rows_of_one_size
from fastdg.data.runtime import Runtime
from fastdg.data.transfer import tensors_in
from fastdg.models.layers import mode
from fastdg.models.tally import Tally, has_compiled_parts

HOST_BYTES = 1 << 25  # that a batch may make; more would only leave the processor's cache
GPU_SHARE = 1 / 128  # of the card's memory, and not of what is free: a resumed run must choose as the first did
MOST_ROWS = 1 << 15  # Some CUDA kernels take no more than 65,535 samples.


def infer(module: nn.Module, data: DomainDataset, runtime: Runtime) -> Iterator[Tensor]:
    """The outputs for each sample of this rank's share once, in order and in eval mode. The module is left as it was.

    There is always a batch, if only an empty one.
    """
    share = data.subset(runtime.ranks.span(len(data)))
    bar = tqdm(desc="inference", total=len(share), unit="sample", leave=False, disable=runtime.hide_progress, delay=1)
    with mode(module, training=False), bar:
        for outputs in _in_sized_batches(module, share if len(share) else data.subset(slice(1)), runtime):
            bar.update(len(outputs))
            yield outputs[: len(share)]


def _in_sized_batches(module: nn.Module, data: DomainDataset, runtime: Runtime) -> Iterator[Tensor]:
    """The first batch shows what a sample takes, and so how large the others may be."""
    done, size = 0, runtime.inference_batch
    measuring = len(data) > size and has_rows_of_one_size(data) and not has_compiled_parts(module)
    while done < len(data):
        try:
            for x in runtime.loader.in_order(data.subset(slice(done, done + size if measuring else None)), size):
                with torch.no_grad(), runtime.autocast(), Tally() if measuring else nullcontext() as tally:
                    outputs = module(x)
                done += size
                if tally is not None:
                    inputs = sum(part.numel() * part.element_size() for part in tensors_in(x))
                    size, measuring = max(size, _rows_that_fit((inputs + tally.bytes) / size, runtime)), False
                yield outputs
        except (RuntimeError, MemoryError) as error:
            size, measuring = min(size, len(data) - done) // 2, False
            if not size or not _is_out_of_memory(error):
                raise
            message = f"{runtime.device} ran out of memory, so inference goes on in batches of {size}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _rows_that_fit(bytes_each: float, runtime: Runtime) -> int:
    """A power of two, unless `micro_batch` is less."""
    room: float = HOST_BYTES
    if runtime.device.type == "cuda":
        room = GPU_SHARE * torch.cuda.get_device_properties(runtime.device).total_memory
    rows = max(1, int(room / max(1, bytes_each)))
    return min(1 << (rows.bit_length() - 1), MOST_ROWS, runtime.micro_batch or MOST_ROWS)


def _is_out_of_memory(error: Exception) -> bool:
    """The allocators of the CPU and of Apple's GPUs raise a plain RuntimeError."""
    words = ("can't allocate memory", "not enough memory", "MPS backend out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(one in str(error) for one in words)
