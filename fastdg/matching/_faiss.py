"""FAISS indexes on a tensor's device. CPU and GPU indexes alike read and write torch's memory through pointers."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fastdg._shared._native import address

faiss: Any = import_module("faiss")  # The CPU build's stubs lack the GPU names.

_GPU_SCRATCH = 512 << 20  # In bytes. Left alone, FAISS reserves up to 1.5 GiB.


@cache
def _resources(device: int) -> Any:
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(_GPU_SCRATCH)
    return resources


def _on_gpu(config: Any, device: torch.device) -> Any:
    """Point `config` at the device, and return its resources."""
    # FAISS allocates outside torch's cache, which after an epoch may hold all of the card's spare memory.
    torch.cuda.empty_cache()
    resources, config.device = _resources(device.index), device.index
    # On torch's stream, FAISS's work is ordered with the kernels that make its input and read its output.
    stream = faiss.cast_integer_to_cudastream_t(torch.cuda.current_stream(device).cuda_stream)
    resources.setDefaultStream(device.index, stream)
    return resources


def flat_index(width: int, device: torch.device, inner_product: bool = False) -> Any:
    if device.type == "cpu":
        return (faiss.IndexFlatIP if inner_product else faiss.IndexFlatL2)(width)
    config = faiss.GpuIndexFlatConfig()
    return (faiss.GpuIndexFlatIP if inner_product else faiss.GpuIndexFlatL2)(_on_gpu(config, device), width, config)


def highest_products(index: Any, keys: Tensor) -> Callable[[Tensor, int], tuple[Tensor, Tensor]]:
    """Puts `keys` in a flat index. Returns what gives queries' highest few products with them, and their places."""
    index.reset()
    index.add_c(len(keys), pointer(keys))
    return partial(searched, index)


def searched(index: Any, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, places = queries.new_empty(len(queries), count), queries.new_empty(len(queries), count, dtype=torch.int64)
    index.search_c(len(queries), pointer(queries), count, pointer(values), pointer(places))
    return values, places


def ivf_index(centroids: Tensor) -> Any:
    """An empty index whose cells are around these float32 points."""
    (cells, width), device = centroids.shape, centroids.device
    quantizer = flat_index(width, device)
    quantizer.add_c(cells, pointer(centroids))
    if device.type == "cpu":
        index = faiss.IndexIVFFlat(quantizer, width, cells)
        index.parallel_mode = 3  # Threads share the queries. In mode 0, `search_preassigned` runs on one.
        return index
    config = faiss.GpuIndexIVFFlatConfig()
    index = faiss.GpuIndexIVFFlat(_on_gpu(config, device), quantizer, width, cells, faiss.METRIC_L2, config)
    index.referenced_objects = [*getattr(index, "referenced_objects", []), quantizer]
    index.train_c(cells, pointer(centroids))  # With a full quantizer it only sets the lists up.
    return index


def most_ivf_queries(probes: int, width: int) -> int:
    """How many queries a GPU IVF index can search at once within half of its scratch memory.

    For each query and probe it allocates a row of floats and a few results. It cuts a search up by itself only if the
    queries are on the host.
    """
    return max(1, _GPU_SCRATCH // 2 // (probes * (4 * width + 32)))


def pointer(x: Tensor) -> Any:
    # faiss.contrib.torch_utils would do this, but it patches FAISS for the whole process.
    cast = faiss.cast_integer_to_float_ptr if x.dtype == torch.float32 else faiss.cast_integer_to_idx_t_ptr
    return cast(address(x))
