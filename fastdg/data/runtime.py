"""Where a run computes, with whom, and in what precision."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import nn

from fastdg._shared import _private, _random
from fastdg._shared._errors import InputError
from fastdg._shared._settings import check_number
from fastdg.data.dataset import DomainDataset
from fastdg.data.loading import Loader, first_input
from fastdg.data.ranks import Ranks, launched
from fastdg.data.transfer import tensors_in

INFERENCE_BATCH = 128  # the first of a pass; those after it grow if the samples are small
LARGE = 1_000_000  # weights; a smaller network's casts cost about what its rounded products save
PRECISIONS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


@dataclass(frozen=True)
class Runtime:
    loader: Loader  # which knows the device, and the dtype of the weights and so of the inputs
    precision: torch.dtype = torch.float32  # of autocast; float32 turns it off
    ranks: Ranks = field(default_factory=Ranks)
    micro_batch: int | None = None
    automatic: bool = False  # The user left the precision open, so the model or a checkpoint may decide it.

    @property
    def inference_batch(self) -> int:
        return min(INFERENCE_BATCH, self.micro_batch or INFERENCE_BATCH)

    @property
    def device(self) -> torch.device:
        return self.loader.device

    @staticmethod
    def of(model: nn.Module, workers: int | None = None) -> Runtime:
        """The model as it is, in this process alone and without autocast."""
        if workers is not None:
            check_number("workers", workers, whole=True, at_least=0)
        tensors = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
        first = next(tensors, torch.empty(0))
        return Runtime(Loader(first.device, first.dtype, workers))

    @staticmethod
    def choose(
        model: nn.Module, device: str | torch.device | None, precision: str, workers: int | None = None
    ) -> Runtime:
        """As `alone`, together with the other ranks."""
        runtime = Runtime.alone(model, device, precision, workers)
        return replace(runtime, ranks=Ranks.join(runtime.device))

    @staticmethod
    def alone(model: nn.Module, device: str | torch.device | None, precision: str, workers: int | None) -> Runtime:
        """Resolve the user's choices. A model on the CPU goes to a GPU if there is one."""
        current = Runtime.of(model, workers)
        if device is None:
            device = "cuda" if current.device.type == "cpu" and torch.cuda.is_available() else current.device
            if str(device) in ("cuda", "cuda:0"):  # `model.cuda()` puts every rank's model there.
                device = _own_gpu() or device
        elif str(device) == "cuda":
            device = _own_gpu() or device
        try:
            device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"cannot use the device {str(device)!r}: {str(error).splitlines()[0]}") from error
        if automatic := precision == "auto":
            precision = "bfloat16" if has_bfloat16(device) else "float32"
        if precision not in PRECISIONS:
            raise InputError(f"precision must be auto, float32, bfloat16 or float16, got {precision!r}")
        return Runtime(Loader(device, current.loader.dtype, workers), PRECISIONS[precision], automatic=automatic)

    def suited_to(self, featurizer: nn.Module, data: DomainDataset) -> Runtime:
        """Under "auto" only a large network is rounded, and none on vectors: bfloat16 keeps three digits of each."""
        if not self.automatic or self.precision == torch.float32:
            return self
        if is_large(featurizer):
            with self.seeded("precision"):  # Reading a sample may draw random numbers.
                inputs = tensors_in(first_input(data))
            if not inputs or not all(x.is_floating_point() and x.dim() <= 2 for x in inputs):
                return self
        return replace(self, precision=torch.float32)

    def for_evaluation(self) -> Runtime:
        """A GPU evaluates in the run's precision. A CPU keeps float32, as `predict` does."""
        return self if self.device.type == "cuda" else replace(self, precision=torch.float32)

    @property
    def hide_progress(self) -> bool | None:
        """As tqdm's `disable`: bars are for the first rank, at a terminal."""
        return True if self.ranks.rank else None

    def autocast(self) -> torch.autocast:
        mixed = self.precision != torch.float32
        return torch.autocast(self.device.type, self.precision if mixed else None, enabled=mixed)

    def seeded(self, *key: int | str) -> AbstractContextManager[None]:
        return _random.seeded(*key, device=self.device)


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies in bfloat16 itself. Others emulate that, far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # Every processor with AMX has AVX512-BF16 too. oneDNN may have been told not to use either.
    return _private.has_avx512_bfloat16()


def is_large(network: nn.Module) -> bool:
    """A table of embeddings is only looked up, and does not count."""
    parts = (part for part in network.modules() if not isinstance(part, nn.Embedding | nn.EmbeddingBag))
    weights = (weight for part in parts for weight in part.parameters(recurse=False))
    return sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight)) >= LARGE


def _own_gpu() -> str | None:
    """This rank's GPU, if there are ranks. They take the GPUs that they see in turn, and share them if too few."""
    if not launched() or "LOCAL_RANK" not in os.environ:
        return None
    return f"cuda:{int(os.environ['LOCAL_RANK']) % max(1, torch.cuda.device_count())}"
