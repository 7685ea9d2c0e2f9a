"""Work that must come out the same in one process and shared between two. As a program it is one of the two ranks."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import training
from torch import nn
from torch.distributed._functional_collectives import all_gather_tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import fastdg
from fastdg._shared import _backends
from fastdg._shared._ranks import SizedGroup

CPU = torch.device("cpu")
CASES = {}


def own(cut, group, *tensors):
    """The first rank has the rows before `cut`."""
    return [x if group is None else x.tensor_split([cut])[group.rank()] for x in tensors]


def loss_case(name, rows, width, cut, backend, group, folder, sized=False):
    torch.manual_seed(0)
    layer = nn.Linear(5, width)
    net = layer if group is None else DistributedDataParallel(layer)
    x, labels, domains, mask = (
        torch.randn(rows, 3, 5),
        torch.randint(3, (rows,)),
        torch.randint(3, (rows,)),
        torch.rand(rows, 3) > 0.2,
    )
    domains[-2:] = 7  # a domain that one rank lacks
    x, labels, domains, mask, past_cut = own(cut, group, x, labels, domains, mask, torch.arange(rows) >= cut)
    if sized and group is not None:
        group = SizedGroup(group, [cut, rows - cut])
    y, options = net(x), {"group": group} | ({"backend": backend} if backend else {})
    # Only the first rank has a mask, and what it hides is NaN.
    shown = mask | past_cut[:, None]
    views = y.masked_fill(~shown[..., None], torch.nan)
    view = {"mask": None if group is not None and group.rank() else shown[:, 0]} | options
    masked = view | {"mask": None if view["mask"] is None else shown}
    loss = {
        "match_infonce": lambda: fastdg.match_infonce(y, labels, mask=mask, **options),
        "infonce": lambda: fastdg.infonce(y[:, 0], labels, domains=domains, tau=0.01, reduction="sum", **options),
        "infonce, learnt tau": lambda: fastdg.infonce(y[:, 0], labels, tau=0.1 + layer.weight[0, 0].abs(), **options),
        "supcon": lambda: fastdg.supcon(y[:, 0], labels, tau=0.1 + layer.weight[0, 0].abs(), **options),
        "mmd": lambda: fastdg.mmd(y[:, 0], domains, **options),
        "mmd, every option": lambda: fastdg.mmd(
            y, domains, gammas=torch.tensor([0.5, 2.0]), relative=True, unbiased=True, mask=mask, **options
        ),
        "coral": lambda: fastdg.coral(y[:, 0], domains, convention="domainbed", **options),
        "match_distance": lambda: fastdg.match_distance(y, mask=mask, **options),
        "irm_penalty": lambda: fastdg.irm_penalty(y[:, 0], labels, domains, **options),
        "irm_penalty, halves": lambda: fastdg.irm_penalty(y[:, 0], labels, domains, unbiased=True, **options),
        "irm_penalty, pairs": lambda: fastdg.irm_penalty(y[:, 0], labels, domains, unbiased="pairs", **options),
        "infonce, masked views": lambda: fastdg.infonce(views, labels, domains=domains, **masked),
        "infonce, masked rows": lambda: fastdg.infonce(views[:, 0], labels, **view),
        "supcon, masked views": lambda: fastdg.supcon(views, labels, **masked),
        "coral, masked views": lambda: fastdg.coral(views, domains, convention="domainbed", **masked),
        "coral, masked rows": lambda: fastdg.coral(views[:, 0], domains, convention="domainbed", **view),
        "vrex_penalty": lambda: fastdg.vrex_penalty(y[:, 0, 0], domains, num_domains=8, **options),
    }[name]()
    loss.backward()
    return loss.detach(), layer.weight.grad / layer.weight.grad.norm(), layer.weight.grad.norm()


def wrapped_case(group, folder):
    """Features that are sharded over the ranks, and labels whose gathering may not have finished."""
    torch.manual_seed(0)
    whole, labels = torch.randn(12, 5, requires_grad=True), torch.randint(3, (12,))
    features = whole
    if group is not None:
        replicated = DTensor.from_local(whole, init_device_mesh("cpu", (2,)), [Replicate()])
        features = replicated.redistribute(placements=[Shard(0)])
        labels = all_gather_tensor(*own(6, group, labels), 0, group)
    loss = fastdg.infonce(features, labels)
    return loss.detach(), torch.autograd.grad(loss, whole)[0], fastdg.match_nearest(features, labels * 0, labels)


def table_case(match, cut, options, group, folder):
    torch.manual_seed(0)
    features, labels, domains = torch.randn(150, 6), torch.randint(5, (150,)), torch.randint(3, (150,))
    features[100:] = features[:50]  # ties, across the ranks
    domains[labels == 4] = 1
    return match(*own(cut, group, features, labels, domains), group=group, **(options if group else {}))


def problem():
    torch.manual_seed(0)
    objects = torch.arange(123) % 41
    x = 2 * torch.eye(8)[objects % 3] + torch.randn(41, 8)[objects] + 0.3 * torch.randn(123, 8)
    model = fastdg.Classifier(nn.Sequential(nn.Linear(8, 16), nn.Tanh()), nn.Linear(16, 3))
    return model, fastdg.DomainDataset(x, objects % 3, torch.arange(123) // 41, objects)


def evaluate_case(count, group, folder):
    model, data = problem()
    return fastdg.evaluate(model, data.subset(torch.arange(count)), measures=True, group=group)


def nan_case(group, folder):
    features, ids = torch.randn(9, 2).index_fill(0, torch.tensor([7]), torch.nan), torch.arange(9) % 2
    with pytest.raises(ValueError, match=r"starting with \[7\]"):
        fastdg.match_nearest(*own(4, group, features, ids, ids), group=group)
    return True


def approximate_case(group, folder):
    torch.manual_seed(0)
    points, recalls = torch.randn(600, 4), []
    features, domains = torch.cat([points, points + 1e-4]), torch.arange(1200) // 600
    with pytest.MonkeyPatch.context() as patch:
        for name in ("SMALLEST", "SMALLEST_BESIDE_TRITON"):
            patch.setattr(f"fastdg.matching._ivf.{name}", 100)
        table = fastdg.match_nearest(
            *own(500, group, features, domains * 0, domains), approximate=True, group=group, on_recall=recalls.append
        )
    return float((table[:, 1] - table[:, 0] == 600).float().mean()) > 0.99, recalls[0] > 0.99


def usable(op):
    return [b for b in _backends.SERVES.get(op, [None]) if b is None or not _backends.why_not(b, CPU)]


def one_kernel_failed_case(name, rows, width, group, folder):
    """A kernel's trial has failed on the second rank alone, which so takes PyTorch's path."""
    return loss_case(name, rows, width, 8, "torch" if group is None or group.rank() else "triton", group, folder)


if "triton" in usable("coral"):
    for op, shape in ("coral", (41, 4)), ("match_infonce", (21, 7)), ("infonce", (21, 7)):
        CASES[f"{op}-one kernel failed"] = partial(one_kernel_failed_case, op, *shape)
for backend in usable("mmd"):
    CASES[f"mmd, every option-{backend}"] = partial(loss_case, "mmd, every option", 21, 7, 8, backend)
CASES["mmd, every option-sized"] = partial(loss_case, "mmd, every option", 21, 7, 0, None, sized=True)
for backend in usable("infonce"):
    CASES[f"learnt tau-{backend}"] = partial(loss_case, "infonce, learnt tau", 21, 7, 8, backend)
for op in ("match_infonce", "infonce", "supcon", "mmd", "coral", "match_distance", "irm_penalty", "vrex_penalty"):
    # CORAL exchanges rows in the first shape and moments in the second.
    for shape in [(21, 40), (41, 4)] if op == "coral" else [(21, 7)]:
        for backend in usable(op):
            for cut in (0, 8):
                CASES[f"{op}-{shape}-{backend}-cut at {cut}"] = partial(loss_case, op, *shape, cut, backend)
        for cut in (0, 8):
            CASES[f"{op}-{shape}-sized-cut at {cut}"] = partial(loss_case, op, *shape, cut, None, sized=True)
for name, shape in {
    "infonce, masked views": (21, 7),
    "infonce, masked rows": (21, 7),
    "supcon, masked views": (21, 7),
    "coral, masked views": (41, 4),
    "coral, masked rows": (21, 40),
}.items():
    for backend in usable(name.split(",")[0]):
        CASES[f"{name}-{backend}"] = partial(loss_case, name, *shape, 8, backend, sized=backend != "torch")
for name in ("irm_penalty, halves", "irm_penalty, pairs"):
    CASES[name] = partial(loss_case, name, 21, 7, 8, None)
for cut in (0, 61):
    for backend in usable("match_nearest"):
        CASES[f"nearest-{backend}-cut at {cut}"] = partial(table_case, fastdg.match_nearest, cut, {"backend": backend})
    CASES[f"nearest in pieces-cut at {cut}"] = partial(table_case, fastdg.match_nearest, cut, {"memory_gib": 1e-6})
    CASES[f"balanced-cut at {cut}"] = partial(table_case, fastdg.match_balanced, cut, {})
CASES |= training.LIKE_ONE_PROCESS | {
    "evaluate": partial(evaluate_case, 123),
    "evaluate one": partial(evaluate_case, 1),
    "nan": nan_case,
    "wrapped": wrapped_case,
}
if not _backends.why_not("faiss", CPU):
    CASES["approximate"] = approximate_case

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", init_method=f"file://{folder / 'store'}", rank=rank, world_size=2)
    found = {name: case(dist.group.WORLD, folder / name) for name, case in (CASES | training.OTHERS).items()}
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()
