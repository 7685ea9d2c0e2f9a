"""Each op beside its dense formula, over a grid of N rows by D features. None may be slower anywhere."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

import fastdg
from bench.ops import coral, infonce, match_distance, match_infonce, match_nearest, mix_gather
from bench.timing.rows import Problem, Row

SIZES, WIDTHS, CHARTED_WIDTH = (32, 128, 512, 4096, 16384), (64, 512, 2048), 512


def _mixed(x: Tensor, first: Tensor, second: Tensor, lam: Tensor) -> Tensor:
    return x.index_select(0, second).lerp_(x.index_select(0, first), lam[:, None])


def _mixing(n: int, d: int, device: str, tiny: bool) -> Problem:
    n, d = (8, 8) if tiny else (n, d)
    inputs = torch.randn(n, d, device=device), *torch.randint(n, (2, n), device=device), torch.rand(n, device=device)
    forms = {"dense/eager": _mixed, "dense/compiled": torch.compile(_mixed, fullgraph=True, dynamic=False)}
    baselines = {name: partial(form, *inputs) for name, form in forms.items()}
    return Problem(f"{n:,} x {d:,}", partial(fastdg.mix_gather, *inputs), baselines, mix_gather.same_images)


# The baseline, and the problem of N x D: 4 domains and 7 classes, wherever the op has them.
OPS: dict[str, tuple[str, Callable[[int, int], Callable[[str, bool], Problem]]]] = {
    "match_infonce": ("dense", lambda n, d: partial(match_infonce.problem, n // 4, 4, d, 7, torch.float32)),
    "infonce": ("dense", lambda n, d: partial(infonce.problem, n, d, 7, torch.float32)),
    "coral": ("dense", lambda n, d: partial(coral.problem, 4, n // 4, d, torch.float32)),
    "match_distance": ("dense", lambda n, d: partial(match_distance.problem, n // 4, 4, d)),
    "match_nearest": ("cdist loop", lambda n, d: partial(match_nearest.gaussian, n, d, 7, 4)),
    "mix_gather": ("dense", lambda n, d: partial(_mixing, n, d)),
}


def row(device: str, op: str, n: int, d: int) -> Row:
    baseline, build = OPS[op]
    if op == "coral" and n <= d:  # The Gram matrix is then smaller than a covariance.
        baseline = "Gram form"
    memory = "charted" if (op, d) == ("match_infonce", CHARTED_WIDTH) else None
    return Row(op, device, f"sweep-{n}x{d}", build(n, d), {baseline: 1}, memory, (n, d))


ROWS = [row(*point) for point in product(("cpu", "cuda"), OPS, SIZES, WIDTHS)]
