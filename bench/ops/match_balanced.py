"""`match_balanced` beside a loop of SciPy in one thread and, where a class is too large for that, one search."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fastdg
from bench.timing.rows import Problem, Row, peer


def scipy_loop(features: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
    """The same algorithm, a class and a domain at a time. Ids count from zero, and no group is empty."""
    solve, k, blocks = peer("scipy.optimize").linear_sum_assignment, int(domains.max()) + 1, []
    keys = labels * k + domains
    groups = keys.argsort(stable=True).split(keys.bincount().tolist())
    for members in (groups[start : start + k] for start in range(0, len(groups), k)):
        points = [F.normalize(x - x.mean(0)) for x in map(features.__getitem__, members)]
        base = max(range(k), key=lambda domain: len(members[domain]))
        likeness = {d: float((points[base] @ points[d].T).amax(1).sum()) for d in range(k) if d != base}
        total, columns = points[base], list(members)
        for domain in sorted(likeness, key=likeness.__getitem__, reverse=True):
            cosines, count = (F.normalize(total) @ points[domain].T).cpu().double(), len(members[domain])
            costs = torch.cat([10 * use - cosines for use in range(-(-len(total) // count))], 1)
            places = labels.new_tensor(solve(costs.numpy())[1] % count)
            total, columns[domain] = total + points[domain][places], members[domain][places]
        blocks.append(torch.stack(columns, 1))
    return torch.cat(blocks)


def same_table(ours: Tensor, theirs: Tensor) -> None:
    """Rounding may settle a near tie otherwise, and that changes the later domains of its class."""
    assert (share := float((ours == theirs).double().mean())) >= 0.98, f"only {share:.1%} of the entries agree"


def evenly_used(domains: Tensor, ours: Tensor, nearest: Tensor) -> None:
    assert torch.equal(domains[ours], domains[nearest]), "the tables differ in form"
    uses = ours.flatten().bincount(minlength=len(domains))
    for own in (uses[domains == domain] for domain in domains.unique()):
        assert int(own.min()) >= max(1, int(own.max()) - 1), "the samples are not used evenly"


def gaussian(samples: int, width: int, classes: int, k: int, device: str, tiny: bool) -> Problem:
    if tiny:
        samples, width, classes = 300, 16, min(classes, 3)
    labels, domains = (torch.randint(count, (samples,), device=device) for count in (classes, k))
    inputs = torch.randn(samples, width, device=device), labels, domains
    shape, ours = f"{samples:,} x {width:,}, {classes} classes, {k} domains", partial(fastdg.match_balanced, *inputs)
    if classes > 1:
        return Problem(shape, ours, {"SciPy loop": partial(scipy_loop, *inputs)}, same_table)
    return Problem(shape, ours, {"one search": partial(fastdg.match_nearest, *inputs)}, partial(evenly_used, domains))


ROWS = [
    Row("match_balanced", "cpu", "small-classes", partial(gaussian, 50_000, 512, 29, 5), {"SciPy loop": 1.6}),
    Row(
        "match_balanced",
        "cuda",
        "small-classes",
        partial(gaussian, 150_000, 512, 86, 5),
        {"SciPy loop": 10},
        min_rounds=3,
    ),
    Row("match_balanced", "cuda", "one-class", partial(gaussian, 200_000, 256, 1, 2), {"one search": None}),
]
