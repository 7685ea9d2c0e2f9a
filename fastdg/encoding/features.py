"""A frozen backbone's features: computed once for each distinct input, and kept in the cache under its digest."""

import os
import random
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg._shared._threads import held
from fastdg.data import decoded
from fastdg.data.dataset import DomainDataset
from fastdg.data.images import ImageFiles
from fastdg.data.loading import Loader, is_rendered
from fastdg.data.runtime import Runtime
from fastdg.data.transfer import send_together
from fastdg.data.workers import usable_cores
from fastdg.encoding.encoder import Context, Encoder
from fastdg.encoding.engine import Engine
from fastdg.encoding.feature_store import FeatureStore, Found, Rows
from fastdg.models.backbones import is_file
from fastdg.models.blueprint import Blueprint
from fastdg.models.huggingface import Tokenise

# Rounding depends on a batch's shape. So a small network's batches are filled up, and a text is padded to a length
# that depends on it alone: a sample then has the same bits whichever others were new with it. A GPU's batches have
# few shapes too, since cuDNN plans for each. Only a large network on a CPU would feel the padding, and has none.
SMALL_BATCH, LENGTH_STEP = 32, 16
GPU_ROWS = (1, 8)  # of a batch that is not full
# For each thread. A larger batch's activations fall out of a CPU's cache, and are paged in afresh for each layer.
CPU_IMAGES, CPU_TOKENS = 4, 1024
FETCH_BATCHES = 32  # that a GPU is given before the host waits for their features
FILES_AT_ONCE = 64  # for one thread to digest
SAVE_SECONDS = 60  # the most work that an interruption loses
LEAST_SAVED = 32  # new samples at `predict`, so that a server does not write to the disk for each request
VERSION = 3  # Raise it when the same backbone would give other features for the same input.


class Batch(NamedTuple):
    samples: list[int]
    inputs: Any  # on the device; any rows after the samples' only fill it up


def backbone_digest(network: nn.Module, blueprint: Blueprint, inputs: Encoder) -> str:
    """Of all that decides its features: its weights and normalisation, its layers, its source and its tokeniser."""
    tensors = chain.from_iterable(chain(network.named_parameters(), network.named_buffers()))
    source = Path(name).read_bytes() if is_file(name := blueprint.backbone or "") else None
    configs = [*(blueprint.hugging_face or {}).values(), getattr(inputs, "files", None)]
    return digest(VERSION, blueprint.input_shape, configs, source, re.sub(r" at 0x\w+", "", repr(network)), *tensors)


def keys_of(data: DomainDataset, runtime: Runtime) -> list[str]:
    """Each input's digest. That of an image file is of its bytes and of how it is decoded, which is not done here."""
    if isinstance(data.collate, Tokenise):
        return [digest(data.x[row]) for row in data.positions.tolist()]
    if not (files := _files(data)):
        with closing(Loader(workers=runtime.loader.workers)) as loader:
            return list(map(digest, chain.from_iterable(loader.in_order(data, SMALL_BATCH) if len(data) else ())))
    recipe = digest(decoded.VERSION, PIL.__version__, data.x.size, data.x.side, data.x.recipe)

    def block(start: int) -> list[str]:
        return [digest(recipe, decoded.file_digest(file)) for file in files[start : start + FILES_AT_ONCE]]

    with ThreadPoolExecutor(min(decoded.MOST_THREADS, usable_cores())) as pool:
        keys = chain.from_iterable(pool.map(block, range(0, len(files), FILES_AT_ONCE)))
        return list(_bar("reading images", len(files), runtime, keys))


def features_of(
    data: DomainDataset, network: nn.Module, engine: Engine, store: FeatureStore, context: Context, large: bool
) -> Rows:
    """Float32 `[len(data), width]`, on every rank. Each embeds those of its share that `store` lacks."""
    runtime = context.runtime
    share = data.subset(runtime.ranks.share(len(data)))
    stamps = {file: decoded.stamp_of(file) for file in _files(share)}
    keys = keys_of(share, runtime)
    found = store.find(keys)
    new = {key: sample for sample, key in enumerate(keys) if key not in found}
    lacking, new_keys = share.subset(torch.tensor(list(new.values()), dtype=torch.int64)), list(new)
    files, unsaved, saved_at = _files(lacking), list[int](), time.monotonic()
    # One matrix for all: a small array kept from each batch would pin that batch's freed activations in the heap.
    computed = np.empty((0, 0), np.float32)

    def rows_of(samples: Iterable[int]) -> Found:
        return {new_keys[sample]: computed[sample] for sample in samples}

    try:
        with held(network, runtime.device) if new else nullcontext(), _bar("embedding", len(new), runtime) as bar:
            for samples, rows in _embedded(lacking, network, engine, context, large) if new else ():
                for file in (files[sample] for sample in samples) if files else ():
                    if decoded.stamp_of(file) != stamps[file]:  # Its features would be kept under its old digest.
                        raise InputError(f"{file} changed while the images were being embedded")
                if not len(computed):
                    computed = np.empty((len(new), *rows.shape[1:]), rows.dtype)
                computed[samples] = rows
                unsaved += samples
                bar.update(len(samples))
                if time.monotonic() > saved_at + SAVE_SECONDS:
                    store.save(rows_of(unsaved))
                    unsaved, saved_at = [], time.monotonic()
    finally:
        if not context.later or len(new) >= LEAST_SAVED:
            store.save(rows_of(unsaved))
    found |= rows_of(range(len(new)))
    shares = runtime.ranks.gather(np.stack([found[key] for key in keys]) if keys else None)
    return np.concatenate([rows for rows in shares if rows is not None])


def _embedded(
    data: DomainDataset, network: nn.Module, engine: Engine, context: Context, large: bool
) -> Iterator[tuple[list[int], Rows]]:
    """Some samples at a time, with their features. A GPU computes while the host makes its next batches."""
    runtime, samples, outputs, left = context.runtime, list[int](), list[Tensor](), len(data)
    for batch in (_text_batches if isinstance(data.collate, Tokenise) else _batches)(data, runtime, large):
        outputs.append(engine(network, batch.inputs, len(batch.samples), context.notes).clone())  # A view keeps more.
        samples, left = samples + batch.samples, left - len(batch.samples)
        if runtime.device.type == "cpu" or len(outputs) == FETCH_BATCHES or not left:
            yield samples, torch.cat(outputs).cpu().numpy()
            samples, outputs = [], []


def _batches(data: DomainDataset, runtime: Runtime, large: bool) -> Iterator[Batch]:
    """The loader sends images to a GPU as bytes, on a stream of their own, and reads ahead in threads or workers."""
    size, start = runtime.inference_batch, 0
    if runtime.device.type == "cpu":
        size = min(size, CPU_IMAGES * (torch.get_num_threads() if large else 1))
    with closing(Loader(runtime.device, workers=runtime.loader.workers)) as loader:
        for x in loader.in_order(data, size):
            spare = _rows_for(len(x), size, runtime, large) - len(x)
            filled = torch.cat([x, x.new_zeros(spare, *x.shape[1:])]) if spare else x
            yield Batch(list(range(start, start := start + len(x))), filled)


def _text_batches(data: DomainDataset, runtime: Runtime, large: bool) -> Iterator[Batch]:
    """Texts of like lengths go together."""
    tokenise = data.collate
    assert isinstance(tokenise, Tokenise)
    texts, tight = [data.x[row] for row in data.positions.tolist()], large and runtime.device.type == "cpu"
    lengths = [max(1, length) if tight else _rounded_up(length) for length in tokenise.lengths(texts)]
    lengths = [min(length, tokenise.limit or length) for length in lengths]
    size = runtime.inference_batch if large else min(SMALL_BATCH, runtime.inference_batch)
    groups: list[list[int]] = []
    for sample in sorted(range(len(texts)), key=lambda sample: -lengths[sample]):
        longest = lengths[groups[-1][0]] if groups else 0
        most = min(size, CPU_TOKENS * torch.get_num_threads() // max(1, longest)) if tight else size
        if groups and len(groups[-1]) < most and lengths[sample] >= (0.75 if tight else 1) * longest:
            groups[-1].append(sample)
        else:
            groups.append([sample])
    random.Random(0).shuffle(groups)  # The first batches are then typical, for the check and for the time left.
    for group in groups:
        filled = group + group[:1] * (_rows_for(len(group), size, runtime, large) - len(group))
        tokens = tokenise([texts[sample] for sample in filled], lengths[group[0]])
        yield Batch(group, send_together(tokens, runtime.device))


def _rounded_up(length: int) -> int:
    """To 16, 32, 48, 64, 96, 128, 192, 256 and so on."""
    step = max(LENGTH_STEP, 1 << max(0, (length - 1).bit_length() - 2))
    return max(1, -(-length // step)) * step


def _rows_for(count: int, size: int, runtime: Runtime, large: bool) -> int:
    if not large:
        return size
    return count if runtime.device.type == "cpu" else min(rows for rows in (*GPU_ROWS, size) if rows >= count)


def _files(data: DomainDataset) -> Sequence[str]:
    """Each sample's image file, or none unless each has one of its own."""
    if not is_rendered(data) or type(data.x.images) is not ImageFiles:
        return []
    files = data.x.images.files(data.positions.tolist())
    return files if all(isinstance(file, str | os.PathLike) for file in files) else []


def _bar(title: str, total: int, runtime: Runtime, steps: Any = None) -> "tqdm[Any]":
    """At a terminal, with the time left at the mean rate so far."""
    return tqdm(steps, title, total, leave=False, unit="sample", disable=runtime.hide_progress, delay=1, smoothing=0)
