"""Input statistics, for backbones that bring no normalisation of their own."""

import torch

from fastdg.data.dataset import DomainDataset
from fastdg.data.loading import Loader, Pick

MAX_SAMPLES = 4096
OTHER_UNITS = 30  # Columns whose spreads differ by more than this factor are taken to be in different units.


def channel_statistics(data: DomainDataset) -> tuple[list[float], list[float]]:
    """The mean and standard deviation along dimension 1 (1 where it is constant), from a fixed sample of `data`."""
    sample = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[:MAX_SAMPLES]
    means, variances = [], []
    for x in Loader().load(data, [Pick(batch) for batch in sample.split(64)]):
        variance, mean = torch.var_mean(x.double().reshape(len(x), x.shape[1], -1), dim=2, correction=0)
        means.append(mean)
        variances.append(variance)
    between, mean = torch.var_mean(torch.cat(means), dim=0, correction=0)
    std = (between + torch.cat(variances).mean(dim=0)).sqrt()
    return mean.tolist(), std.masked_fill(std <= 1e-7 * mean.abs(), 1.0).tolist()


def vector_statistics(data: DomainDataset) -> tuple[list[float], list[float]]:
    """Each column's mean, and one scale for them all, which keeps the geometry of features and of word counts.

    Columns in different units, such as a patient's age and sex, each keep their own scale.
    """
    mean, own = channel_statistics(data)
    sample = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[:MAX_SAMPLES]
    x = torch.cat(list(Loader().load(data, [Pick(batch) for batch in sample.split(256)]))).double()
    deviations = x.std(0, correction=0)
    dense = deviations[((x != 0).double().mean(0) > 0.5) & (deviations > 0)]
    if len(dense) and dense.max() > OTHER_UNITS * dense.min():
        return mean, own
    return mean, [float(deviations.square().mean().sqrt()) or 1.0] * len(mean)
