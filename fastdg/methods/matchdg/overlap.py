"""How good a match table is, where the true objects are known."""

from torch import Tensor

from fastdg.data import DomainDataset


def base_columns(table: Tensor, data: DomainDataset, strata: Tensor) -> Tensor:
    """`[rows, 1]`: of a row's domains, the one with most samples of its class."""
    _, groups, sizes = (strata * len(data.domain_names) + data.domains).unique(return_inverse=True, return_counts=True)
    return (sizes[groups[table]] * (table >= 0)).argmax(dim=1, keepdim=True)


def match_measures(table: Tensor, data: DomainDataset, strata: Tensor) -> dict[str, float]:
    """`match_overlap`: the share of matches that show the same object as their row's base sample.

    The base sample is no match of its own, and a pair with an unknown object is left out. Empty if that leaves none.
    """
    if data.objects is None:
        return {}
    base, objects = base_columns(table, data, strata), data.objects[table].masked_fill(table < 0, -1)
    base_objects = objects.gather(1, base)
    judged = ((objects >= 0) & (base_objects >= 0)).scatter(1, base, False)
    return {"match_overlap": float((objects == base_objects)[judged].double().mean())} if judged.any() else {}
