"""How far a row lies from those that a model knows, by statistics that hold none of them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg._shared._numeric import hellinger
from fastdg._shared._random import seeded
from fastdg.data.dataset import unlabelled
from fastdg.encoding.statistics import vector_statistics

CLUSTERS, ROWS_EACH, FEWEST_EACH = 16, 50, 10
AXES, FLOOR = 64, 0.01  # of the covariance within clusters; the share of its mean variance that every direction has
UNLIKE = 99  # the percentile of known rows' distances, beyond which a row is unlike any of them


class Known(NamedTuple):
    """A row's distance is Mahalanobis's, from the nearest cluster's centre, over what is usual in that cluster."""

    scaling: Tensor  # [2, width]: the mean and the deviation
    roots: Tensor  # whether `hellinger` comes first
    centres: Tensor  # [clusters, width]
    axes: Tensor  # [width, axes]
    variances: Tensor  # along each axis, and then along any other direction
    radii: Tensor  # [clusters]
    usual: Tensor  # percentiles 0 to 100 of the distances of known rows that had no say in the above

    @staticmethod
    def of(vectors: Tensor) -> "Known":
        """They are in random order."""
        steps = vector_statistics(unlabelled(vectors), roots=vectors.shape[1] >= 100)
        scaling = torch.tensor([steps["mean"], steps["std"]])
        known = Known(scaling, torch.tensor("hellinger" in steps), *[torch.ones(1)] * 5)
        spare, fitted = vectors[: max(1, len(vectors) // 4)], vectors[len(vectors) // 4 :]
        points = known._points(fitted)
        centres = _centres(points)
        nearest = torch.cdist(points, centres).argmin(1)
        within = points - centres[nearest]
        with seeded("axes"):
            _, lengths, axes = torch.svd_lowrank(within, min(AXES, *within.shape))
        variances, total, width = lengths.square() / len(within), within.square().sum(1).mean(), within.shape[1]
        others = (total - variances.sum()).clamp(min=0) / max(1, width - len(variances))
        variances = torch.cat([variances, others[None]]) + (FLOOR * total / width).clamp(min=1e-4)
        known = known._replace(centres=centres, axes=axes, variances=variances, radii=torch.ones(len(centres)))
        distances = known.distances(fitted)
        radii = torch.stack([distances[nearest == one].nanmedian() for one in range(len(centres))])
        known = known._replace(radii=radii.nan_to_num().clamp(min=1))
        # A little more, so that rounding puts no row beyond the rows that it ties with.
        return known._replace(usual=known.distances(spare).quantile(torch.linspace(0, 1, 101)) + 1e-3)

    def distances(self, vectors: Tensor) -> Tensor:
        points = self._points(vectors)
        nearest = (self.centres.square().sum(1) / 2 - points @ self.centres.T).argmin(1)
        within = points - self.centres[nearest]
        along = (within @ self.axes).square()
        across = (within.square().sum(1) - along.sum(1)).clamp(min=0)
        squares = (along / self.variances[:-1]).sum(1) + across / self.variances[-1]
        return (squares.sqrt() / self.radii[nearest]).nan_to_num(torch.inf)

    def are_unlike(self, distances: Tensor) -> Tensor:
        return distances > float(self.usual[UNLIKE])

    def _points(self, vectors: Tensor) -> Tensor:
        vectors = vectors.flatten(1).float()
        return ((vectors.where(~self.roots, hellinger(vectors)) - self.scaling[0]) / self.scaling[1]).nan_to_num()


def _centres(points: Tensor) -> Tensor:
    """By k-means. A cluster of few rows is dropped, since its centre would give them away."""
    centres = points[: min(CLUSTERS, 1 + len(points) // ROWS_EACH)]
    for _ in range(5):
        members = F.one_hot(torch.cdist(points, centres).argmin(1)).float()
        members = members[:, members.sum(0) >= min(FEWEST_EACH, len(points))]
        centres = members.T @ points / members.sum(0)[:, None]
    return centres
