"""`match_nearest` beside loops over classes and domains: broadcast differences, `cdist`, `addmm` and FAISS."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastdg
from bench.timing.rows import OUR_TORCH, NotRun, Problem, Row, peer
from fastdg._shared import _backends
from fastdg.matching._groups import Groups

Search = Callable[[Tensor, Tensor], Tensor]  # queries, candidates -> the place of each query's nearest candidate


def by_group(search: Search, features: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
    """The match table from one sort, then one search for each class and domain. Ids count from zero."""
    classes, k = int(labels.max()) + 1, int(domains.max()) + 1
    keys = labels * k + domains
    groups = keys.argsort(stable=True).split(keys.bincount(minlength=classes * k).tolist())
    blocks = []
    for start in range(0, len(groups), k):
        members = groups[start : start + k]
        base = max(members, key=len)
        queries = features.index_select(0, base)
        columns = [
            base if group is base
            else group[search(queries, features.index_select(0, group))] if len(group)
            else torch.full_like(base, -1)
            for group in members
        ]  # fmt: skip
        blocks.append(torch.stack(columns, 1))
    return torch.cat(blocks)


def broadcast_search(queries: Tensor, candidates: Tensor) -> Tensor:
    return torch.cat([(block[:, None] - candidates).square().sum(-1).argmin(1) for block in queries.split(64)])


def cdist_search(queries: Tensor, candidates: Tensor) -> Tensor:
    distances_at_once = 2**28 if queries.is_cuda else 2**22
    blocks = queries.split(max(1, distances_at_once // len(candidates)))
    return torch.cat([torch.cdist(block, candidates).min(1).indices for block in blocks])


def addmm_search(queries: Tensor, candidates: Tensor) -> Tensor:
    blocks = queries.split(max(1, (2**28 if queries.is_cuda else 2**20) // len(candidates)))
    norms = candidates.square().sum(1)
    return torch.cat([torch.addmm(norms, block, candidates.T, alpha=-2).min(1).indices for block in blocks])


@cache
def _gpu_index(width: int) -> Any:
    if not peer("faiss").get_num_gpus():
        raise NotRun("this FAISS has no GPU indexes")
    resources = peer("faiss").StandardGpuResources()
    resources.setDefaultNullStreamAllDevices()  # the stream that torch uses here
    return peer("faiss").GpuIndexFlatL2(resources, width)


def faiss_search(queries: Tensor, candidates: Tensor) -> Tensor:
    faiss = peer("faiss")
    if not queries.is_cuda:
        return torch.from_numpy(faiss.knn(queries.numpy(), candidates.numpy(), 1)[1][:, 0])
    index, floats, ids = _gpu_index(queries.shape[1]), faiss.cast_integer_to_float_ptr, faiss.cast_integer_to_idx_t_ptr
    distances, nearest = queries.new_empty(len(queries)), queries.new_empty(len(queries), dtype=torch.int64)
    index.reset()
    index.add_c(len(candidates), floats(candidates.data_ptr()))
    index.search_c(len(queries), floats(queries.data_ptr()), 1, floats(distances.data_ptr()), ids(nearest.data_ptr()))
    return nearest


def same_table(features: Tensor, labels: Tensor, domains: Tensor, ours: Tensor, theirs: Tensor) -> None:
    """Equal, but for near ties that a float32 baseline settles wrongly: there our match must be the nearer."""
    assert ours.shape == theirs.shape and torch.equal(ours < 0, theirs < 0), "the tables differ in form"
    rows, columns = (ours != theirs).nonzero().T
    mine, other = ours[rows, columns], theirs[rows, columns]
    assert torch.equal(labels[mine], labels[other]) and torch.equal(domains[mine], domains[other]), "groups differ"
    k = ours.shape[1]
    base = (labels * k + domains).bincount(minlength=(int(labels.max()) + 1) * k).view(-1, k).argmax(1)
    queries = features[theirs[rows, base[labels[other]]]].double()
    near, far = (features[mine] - queries).norm(dim=1), (features[other] - queries).norm(dim=1)
    assert ((near <= far) & (far - near <= 1e-4 * queries.norm(dim=1))).all(), "the matches differ, beyond near ties"


def problem(title: str, features: Tensor, labels: Tensor, domains: Tensor) -> Problem:
    inputs = features, labels, domains
    (samples, width), searches = features.shape, Groups.of(labels, domains).segments.cpu()
    return Problem(
        shape=f"{title}{samples:,} x {width:,}, {len(labels.unique())} classes, {len(domains.unique())} domains",
        ours=partial(fastdg.match_nearest, *inputs),
        baselines={
            "loops": partial(by_group, broadcast_search, *inputs),
            "FAISS loop": partial(by_group, faiss_search, *inputs),
            "cdist loop": partial(by_group, cdist_search, *inputs),
            "addmm loop": partial(by_group, addmm_search, *inputs),
            OUR_TORCH: partial(fastdg.match_nearest, *inputs, backend="torch"),
        },
        verify=partial(same_table, *inputs),
        work=(features.nbytes, 2 * width * int(searches[:, 1] @ searches[:, 3])),
    )


def gaussian(samples: int, width: int, classes: int, k: int, device: str, tiny: bool) -> Problem:
    if tiny:
        samples, width, classes = 200, 16, min(classes, 20)
    labels, domains = (torch.randint(count, (samples,), device=device) for count in (classes, k))
    return problem("", torch.randn(samples, width, device=device), labels, domains)


def pacs(device: str, tiny: bool) -> Problem:
    if not (path := os.environ.get("FASTDG_PACS")):
        raise NotRun("FASTDG_PACS does not name the PACS features")
    with np.load(path) as file:
        x, y, domain = (file[key][:: 50 if tiny else 1] for key in ("x", "y", "domain"))
    labels, domains = (torch.tensor(np.unique(names, return_inverse=True)[1], device=device) for names in (y, domain))
    return problem("PACS features, ", torch.tensor(x, dtype=torch.float32, device=device), labels, domains)


def clustered(clusters: int, device: str, tiny: bool) -> Problem:
    """One class in two domains of 100,000 samples, drawn around centres that are twice as spread as a cluster."""
    if reason := _backends.why_not("faiss", torch.device(device)):
        raise NotRun(reason)
    count = 400 if tiny else 200_000
    centres, domains = 2 * torch.randn(clusters, 128, device=device), torch.arange(count, device=device) % 2
    features = centres[torch.randint(clusters, (count,), device=device)] + torch.randn(count, 128, device=device)
    exact = partial(fastdg.match_nearest, features, domains * 0, domains)

    def recalls(ours: Tensor, theirs: Tensor) -> None:
        assert (recall := float((ours == theirs)[:, 1].double().mean())) >= 0.95, f"the recall is {recall:.3f}"

    shape = f"approximate, recall at least 0.95: 2 domains x {count // 2:,} x 128, {clusters:,} clusters"
    return Problem(shape, partial(exact, approximate=True), {"our exact search": exact}, recalls)


def row(device: str, shape: tuple[int, int], classes: int, k: int, goals: dict[str, float | None]) -> Row:
    build, rounds = partial(gaussian, *shape, classes, k), 3 if device == "cuda" else 5
    return Row("match_nearest", device, "x".join(map(str, shape)), build, goals, min_rounds=rounds)


LOOPS = ("FAISS loop", "cdist loop", "addmm loop")

ROWS = [
    Row(
        "match_nearest",
        "cpu",
        "pacs",
        pacs,
        {"loops": 50, "FAISS loop": 1, "cdist loop": 1, "addmm loop": None, OUR_TORCH: None},
    ),
    row("cpu", (500_000, 256), 345, 5, {"FAISS loop": 3, "cdist loop": 3, "addmm loop": None}),
    row("cpu", (120_000, 128), 2, 3, {"FAISS loop": 2, "cdist loop": 2, "addmm loop": None}),
    Row("match_nearest", "cpu", "approximate", partial(clustered, 1000), {"our exact search": 10}),
    Row("match_nearest", "cpu", "approximate-broad", partial(clustered, 200), {"our exact search": None}),
    Row("match_nearest", "cuda", "approximate", partial(clustered, 1000), {"our exact search": None}),
    row("cuda", (600_000, 512), 345, 5, dict.fromkeys(LOOPS, 20)),
    row("cuda", (300_000, 1024), 2, 3, dict.fromkeys(LOOPS, 10)),
    row("cuda", (10_000_000, 128), 345, 5, {"addmm loop": None}),
]
