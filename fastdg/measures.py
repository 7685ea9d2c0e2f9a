"""Measures beyond accuracy: how little the logits say of the domain, and how well the features match objects.

docs/comparing.md defines the estimators. A measure that the data cannot support is left out.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg._numeric import strip_rows
from fastdg._random import generator_for
from fastdg.data import DomainDataset
from fastdg.matching._groups import Groups

SMALLEST_GROUP = 5  # for a mean and a variance, or to fit and test a regression
TOP = 10


def measures(logits: Tensor, features: Tensor, data: DomainDataset) -> dict[str, float]:
    if not (logits.isfinite().all() and features.isfinite().all()):
        return {}
    return ip_adp(logits.double(), data.domains) | ip_kl(logits.double(), data) | match_ranks(features, data)


def ip_adp(logits: Tensor, domains: Tensor) -> dict[str, float]:
    """How well a logistic regression, fitted on half of each domain, tells the other half's domain from the logits."""
    usable = (domains.bincount()[domains] >= SMALLEST_GROUP).nonzero()[:, 0]
    if len(domains[usable].unique()) < 2:
        return {}
    from sklearn.exceptions import ConvergenceWarning  # These take a second to import.
    from sklearn.linear_model import LogisticRegression

    order = usable[torch.randperm(len(usable), generator=generator_for("ip_adp"))]
    order = order[domains[order].argsort(stable=True)]
    fitted, held = order[::2], order[1::2]
    x = (logits - logits[fitted].mean(0)) / logits[fitted].std(0).clamp(min=1e-12)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # The accuracy settles long before the weights do.
        regression = LogisticRegression(max_iter=200).fit(x[fitted].numpy(), domains[fitted].numpy())
    accuracy = regression.score(x[held].numpy(), domains[held].numpy())
    return {"ip_adp": float(accuracy), "ip_adp_chance": int(domains[held].bincount().max()) / len(held)}


def ip_kl(logits: Tensor, data: DomainDataset) -> dict[str, float]:
    """The mean, over classes and ordered pairs of domains, of the KL divergence between diagonal Gaussians."""
    floor, divergences = 1e-6 * logits.var(0, correction=0) + 1e-30, []
    for label in data.labels.unique():
        own, domains = logits[data.labels == label], data.domains[data.labels == label]
        usable = (domains.bincount() >= SMALLEST_GROUP).nonzero()[:, 0]
        if len(usable) < 2:
            continue
        variances, means = map(torch.stack, zip(*(torch.var_mean(own[domains == d], 0) for d in usable), strict=True))
        variances = variances + floor
        for i, (mean, variance) in enumerate(zip(means, variances, strict=True)):
            ratio = variance / variances
            row = (ratio - ratio.log() - 1 + (mean - means).square() / variances).sum(1) / 2
            divergences += [row[:i], row[i + 1 :]]
    return {"ip_kl": float(torch.cat(divergences).mean())} if divergences else {}


def match_ranks(features: Tensor, data: DomainDataset) -> dict[str, float]:
    """Where a base sample's own object comes, by cosine, among its class's samples in each other domain that has it."""
    if data.objects is None or not features.shape[1]:
        return {}
    unit, objects, ranks = F.normalize(features, dim=1), data.objects, [torch.empty(0)]
    for queries, candidates, _ in Groups.of(data.labels, data.domains).searches():
        queries = queries[(objects[queries] >= 0) & torch.isin(objects[queries], objects[candidates])]
        for some in queries.split(strip_rows(len(candidates), unit.device)):
            similarity, own = unit[some] @ unit[candidates].T, objects[some, None] == objects[candidates]
            best = similarity.masked_fill(~own, -torch.inf).amax(1, keepdim=True)
            ranks.append(1 + ((similarity >= best) & ~own).sum(1))  # Ties count against it: collapse must not score.
    if not len(rank := torch.cat(ranks).double()):
        return {}
    shares = {"match_overlap": rank == 1, f"top_{TOP}_overlap": rank <= TOP, "mean_rank": rank}
    return {name: float(values.double().mean()) for name, values in shares.items()}
