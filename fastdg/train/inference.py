"""Running a module over a data set without training it."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastdg.data import DomainDataset
from fastdg.models.modes import mode
from fastdg.train.runtime import Runtime

BATCH_SIZE = 128


def infer(module: nn.Module, data: DomainDataset, runtime: Runtime) -> Iterator[Tensor]:
    """The outputs for each sample of this rank's share once, in order and in eval mode. The module is left as it was.

    There is always a batch, if only an empty one.
    """
    share = runtime.ranks.share(len(data))
    bar = tqdm(desc="inference", total=len(share), unit="sample", leave=False, disable=runtime.hide_progress, delay=1)
    with mode(module, training=False), bar:
        for x in runtime.loader.in_order(data.subset(share if len(share) else torch.tensor([0])), BATCH_SIZE):
            with torch.no_grad(), runtime.autocast():
                outputs = module(x)
            bar.update(len(outputs))
            yield outputs[: len(share)]


def first_output(
    module: nn.Module, data: DomainDataset, runtime: Runtime, precision: torch.dtype = torch.float32
) -> Tensor:
    """For a batch of the first sample, in this process alone."""
    (outputs,) = infer(module, data.subset(torch.tensor([0])), Runtime(runtime.loader, precision))
    return outputs
