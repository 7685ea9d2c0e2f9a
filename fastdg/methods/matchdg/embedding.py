"""The training samples' features for a match update, kept wherever they fit."""

import os
import tempfile
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg._shared._ranks import summed
from fastdg.train.method import RunContext

HOST_GIB, NUMBERS_AT_ONCE = 1.0, 1 << 21
GPU_SHARE = 1 / 8  # of the card's memory, and not of what is free: a resumed run must choose as the first did


def embed(featurizer: nn.Module, context: RunContext) -> tuple[Tensor, float | None]:
    """This rank's share, of unit length, and the GiB that a search may take: None if it may take them all at once.

    They are float32 on the device if that fits `memory_gib`; else float16, on the host if that fits; else on disk.
    """
    data, runtime, memory_gib, folder = context.data, context.runtime, context.settings.memory_gib, context.folder
    if memory_gib is None and runtime.device.type == "cuda":
        memory_gib = GPU_SHARE * torch.cuda.get_device_properties(runtime.device).total_memory / 2**30
    memory_gib = memory_gib or HOST_GIB
    share, features, done, fits = runtime.ranks.span(len(data)), None, 0, True
    for outputs in context.infer(featurizer):
        # The contrastive loss shapes only the features' directions, so their lengths must not decide a match.
        outputs = F.normalize(outputs.flatten(1).float(), dim=1)
        if features is None:
            shape = share.stop - share.start, outputs.shape[1]
            largest_share = -(-len(data) // runtime.ranks.world)  # All ranks must choose alike.
            gib = 4 * largest_share * shape[1] / 2**30
            fits = gib <= memory_gib
            features = outputs.new_empty(shape) if fits else _half_precision(shape, gib / 2 <= memory_gib, folder)
        features[done : done + len(outputs)] = outputs
        done += len(outputs)
    assert features is not None
    return features, None if fits and runtime.ranks.world == 1 else memory_gib


def distances_from(bases: Tensor, table: Tensor, features: Tensor, context: RunContext) -> Tensor:
    """`[rows, K]`: one minus the cosine with the sample in each row's column of `bases`, and 0 in a gap."""
    ranks, result = context.runtime.ranks, torch.empty(table.shape)
    first, step = ranks.span(len(context.data)).start, max(1, NUMBERS_AT_ONCE // (table.shape[1] * features.shape[1]))
    for rows, base, out in zip(table.split(step), bases.split(step), result.split(step), strict=True):
        places = rows.to(features.device) - first
        if ranks.group is None:
            some = features[places].float()
        else:  # Each rank fills in its own samples.
            own, some = (places >= 0) & (places < len(features)), features.new_zeros(*rows.shape, features.shape[1])
            some[own] = features[places[own]]
            some = summed(some.to(context.runtime.device, torch.float32), ranks.group)
        some -= some.take_along_dim(base.to(some.device)[..., None], 1)
        out.copy_(some.square_().sum(2) / 2).masked_fill_(rows < 0, 0)
    return result


def _half_precision(shape: tuple[int, int], in_memory: bool, folder: Path | None) -> Tensor:
    if in_memory or not shape[0]:
        return torch.empty(shape, dtype=torch.float16)
    # The file has no name, so it goes with the mapping, however the process ends.
    with tempfile.TemporaryFile(dir=folder if folder and folder.is_dir() else None) as file:
        if hasattr(os, "posix_fallocate"):  # A full disk is then an error here, and not a crash at some later write.
            try:
                os.posix_fallocate(file.fileno(), 0, 2 * shape[0] * shape[1])
            except OSError as error:
                place = folder or tempfile.gettempdir()
                raise OSError(f"cannot keep the embeddings in {place}: {error.strerror}") from error
        mode: Literal["r+", "w+"] = "r+" if os.fstat(file.fileno()).st_size else "w+"
        return torch.from_numpy(np.memmap(file, np.float16, mode, shape=shape))
