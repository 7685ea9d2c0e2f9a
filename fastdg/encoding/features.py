"""A frozen backbone's features: computed once for each distinct input, and kept in the cache under its digest."""

import os
import random
import re
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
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
from fastdg.data.spans import Spans
from fastdg.data.transfer import send_together
from fastdg.data.workers import ahead
from fastdg.encoding.encoder import Context, Encoder
from fastdg.encoding.fast_copy import FastCopy
from fastdg.encoding.feature_store import FeatureStore, Found, Rows, found_in
from fastdg.encoding.feed import Feed, recipe_of
from fastdg.models.backbones import is_file
from fastdg.models.blueprint import Blueprint
from fastdg.models.huggingface import LENGTH_STEP, Tokenise

# Rounding depends on a batch's shape. So a small network's batches are filled up, and a text is padded to a length
# that depends on it alone: a sample then has the same bits whichever others were new with it. A GPU's batches have
# few shapes too, since cuDNN plans for each. Only a large network on a CPU would feel the padding, and has none.
SMALL_BATCH = 32
GPU_ROWS = (1, 8)  # of a batch that is not full
# For each thread. A larger batch's activations fall out of a CPU's cache, and are paged in afresh for each layer.
CPU_IMAGES, CPU_TOKENS = 4, 1024
FETCH_BATCHES = 32  # that a GPU is given before the host waits for their features
TEXTS_AT_ONCE = 512  # for the tokeniser
SAVE_SECONDS = 60  # the most work that an interruption loses
LEAST_SAVED = 32  # new samples at `predict`, so that a server does not write to the disk for each request
VERSION = 3  # Raise it when the same backbone would give other features for the same input.

Batches = Iterator[tuple[list[str], Any]]  # keys, and their inputs on the device; any rows after theirs only fill it up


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
    if not (files := files_of(data)):
        with closing(Loader(workers=runtime.loader.workers)) as loader:
            return list(map(digest, chain.from_iterable(loader.in_order(data, SMALL_BATCH) if len(data) else ())))
    recipe = recipe_of(data.x)
    return [digest(recipe, own) for own in _bar("reading images", len(files), runtime, decoded.file_digests(files))]


def features_of(
    data: DomainDataset, network: nn.Module, fast: FastCopy, store: FeatureStore, context: Context, large: bool
) -> Rows:
    """Float32 `[len(data), width]`, on every rank. Each embeds those of its share that `store` lacks."""
    runtime = context.runtime
    share = data.subset(runtime.ranks.share(len(data)))
    if runtime.device.type == "cuda" and files_of(share) and share.x.cache is None:
        cached, size = list(store.entries()), runtime.inference_batch
        feed = Feed(share, cached, context)
        batches: Batches = ((some, _filled(x, size, runtime, large)) for some, x in feed.batches(size))
        found = _kept(_embedded(batches, network, fast, context), len(share), store, context)
        keys = feed.keys
        found |= found_in(cached, [key for key in keys if key not in found])
    else:
        stamps = {file: decoded.stamp_of(file) for file in files_of(share)}
        keys = keys_of(share, runtime)
        found = found_in(store.entries(), keys)
        if new := {key: sample for sample, key in enumerate(keys) if key not in found}:
            lacking = share.subset(torch.tensor(list(new.values())))
            if isinstance(data.collate, Tokenise):
                batches = _text_batches(lacking, list(new), runtime, large)
            else:
                batches = _batches(lacking, list(new), stamps, runtime, large)
            found |= _kept(_embedded(batches, network, fast, context), len(new), store, context)
    shares = runtime.ranks.gather(np.stack([found[key] for key in keys]) if keys else None)
    return np.concatenate([rows for rows in shares if rows is not None])


def _kept(
    embedded: Generator[tuple[list[str], Rows], None, None], most: int, store: FeatureStore, context: Context
) -> Found:
    """The features of at most `most` samples by their keys. They are saved as they come."""
    done, saved, saved_at = list[str](), 0, time.monotonic()
    # One matrix for all: a small array kept from each batch would pin that batch's freed activations in the heap.
    matrix = np.empty((0, 0), np.float32)

    def rows_from(start: int) -> Found:
        return dict(zip(done[start:], matrix[start : len(done)], strict=True))

    try:
        with closing(embedded), _bar("embedding", most, context.runtime) as bar:
            for keys, rows in embedded:
                if not done:
                    matrix = np.empty((most, *rows.shape[1:]), rows.dtype)
                matrix[len(done) : len(done) + len(rows)] = rows
                done += keys
                bar.update(len(keys))
                if time.monotonic() > saved_at + SAVE_SECONDS:
                    store.save(rows_from(saved))
                    saved, saved_at = len(done), time.monotonic()
    finally:
        if not context.later or len(done) >= LEAST_SAVED:
            store.save(rows_from(saved))
    return rows_from(0)


def _embedded(
    batches: Batches, network: nn.Module, fast: FastCopy, context: Context
) -> Generator[tuple[list[str], Rows], None, None]:
    """Some keys at a time, with their features. A GPU computes while the host makes its next batches."""
    device, keys, outputs = context.runtime.device, list[str](), list[Tensor]()
    if (first := next(batches, None)) is None:
        return
    with held(network, device):
        for some, inputs in chain([first], batches):
            outputs.append(fast(network, inputs, len(some), context.notes).clone())  # A view keeps more.
            keys += some
            if device.type == "cpu" or len(outputs) == FETCH_BATCHES:
                yield keys, torch.cat(outputs).cpu().numpy()
                keys, outputs = [], []
        if outputs:
            yield keys, torch.cat(outputs).cpu().numpy()


def _batches(data: DomainDataset, keys: list[str], stamps: dict[str, Any], runtime: Runtime, large: bool) -> Batches:
    """The loader sends images to a GPU as bytes, on a stream of their own, and reads ahead in threads or workers."""
    size, files = runtime.inference_batch, files_of(data)
    if runtime.device.type == "cpu":
        size = min(size, CPU_IMAGES * (torch.get_num_threads() if large else 1))
    with closing(Loader(runtime.device, workers=runtime.loader.workers)) as loader:
        for start, x in zip(range(0, len(data), size), loader.in_order(data, size), strict=True):
            for file in files[start : start + size]:
                if decoded.stamp_of(file) != stamps[file]:  # Its features would be kept under its old digest.
                    raise InputError(f"{file} changed while the images were being embedded")
            yield keys[start : start + size], _filled(x, size, runtime, large)


def _filled(x: Tensor, size: int, runtime: Runtime, large: bool) -> Tensor:
    spare = _rows_for(len(x), size, runtime, large) - len(x)
    return torch.cat([x, x.new_zeros(spare, *x.shape[1:])]) if spare else x


def _text_batches(data: DomainDataset, keys: list[str], runtime: Runtime, large: bool) -> Batches:
    """Texts of like lengths go together. Each is tokenised once, by a thread, while earlier ones are used."""
    tokenise = data.collate
    assert isinstance(tokenise, Tokenise)
    texts, ids = [data.x[row] for row in data.positions.tolist()], dict[int, np.ndarray]()
    blocks = (texts[start : start + TEXTS_AT_ONCE] for start in range(0, len(texts), TEXTS_AT_ONCE))
    size = runtime.inference_batch if large else min(SMALL_BATCH, runtime.inference_batch)
    is_tight = large and runtime.device.type == "cpu"

    def lengths() -> Iterator[int]:
        for sample, tokens in enumerate(chain.from_iterable(ahead(tokenise.ids, blocks, 1))):
            ids[sample] = tokens
            length = max(1, len(tokens)) if is_tight else _rounded_up(len(tokens))
            yield min(length, tokenise.limit or length)

    groups = _tight_groups(list(lengths()), size) if is_tight else _groups_as_they_fill(lengths(), size)
    for group, length in groups:
        own = [ids.pop(sample) for sample in group]
        own += own[:1] * (_rows_for(len(group), size, runtime, large) - len(group))
        yield [keys[sample] for sample in group], send_together(tokenise.padded(own, length), runtime.device)


def _groups_as_they_fill(lengths: Iterator[int], size: int) -> Iterator[tuple[list[int], int]]:
    filling: dict[int, list[int]] = {}
    for sample, length in enumerate(lengths):
        filling.setdefault(length, []).append(sample)
        if len(filling[length]) == size:
            yield filling.pop(length), length
    yield from ((group, length) for length, group in filling.items())


def _tight_groups(lengths: list[int], size: int) -> Iterator[tuple[list[int], int]]:
    groups: list[list[int]] = []
    for sample in sorted(range(len(lengths)), key=lambda sample: -lengths[sample]):
        longest = lengths[groups[-1][0]] if groups else 0
        most = min(size, CPU_TOKENS * torch.get_num_threads() // max(1, longest))
        if groups and len(groups[-1]) < most and lengths[sample] >= 0.75 * longest:
            groups[-1].append(sample)
        else:
            groups.append([sample])
    random.Random(0).shuffle(groups)  # The first batches are then typical, for the check and for the time left.
    return ((group, lengths[group[0]]) for group in groups)


def _rounded_up(length: int) -> int:
    """To 16, 32, 48, 64, 96, 128, 192, 256 and so on."""
    step = max(LENGTH_STEP, 1 << max(0, (length - 1).bit_length() - 2))
    return max(1, -(-length // step)) * step


def _rows_for(count: int, size: int, runtime: Runtime, large: bool) -> int:
    if not large:
        return size
    return count if runtime.device.type == "cpu" else min(rows for rows in (*GPU_ROWS, size) if rows >= count)


def files_of(data: DomainDataset) -> Sequence[str]:
    """Each sample's image file, or none unless each has one of its own."""
    return plain_files(data.x.images, data.positions) if is_rendered(data) else []


def plain_files(x: Any, rows: Tensor) -> Sequence[str]:
    """The same, of inputs as they were read."""
    files = x.files(rows.tolist()) if type(x) is ImageFiles else []
    return files if isinstance(files, Spans) or all(isinstance(file, str | os.PathLike) for file in files) else []


def _bar(title: str, total: int, runtime: Runtime, steps: Any = None) -> "tqdm[Any]":
    """At a terminal, with the time left at the mean rate so far."""
    return tqdm(steps, title, total, leave=False, unit="sample", disable=runtime.hide_progress, delay=1, smoothing=0)
