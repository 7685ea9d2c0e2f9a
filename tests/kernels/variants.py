"""Prints how many variants Triton would compile as each op meets one width after another. Needs no interpreter."""

import json
from functools import partial

import torch
import triton

from fastdg.kernels import _launch, contrast, coral, search
from tools.compile_for_gpu import pretend_gpu

keys = set()


def note_instead_of_compiling(*, key, fn, **_):
    keys.add((fn.name, str(key)))
    return True


def new_variants(call, widths):
    counts = []
    for width in widths:
        before = len(keys)
        call(width)
        counts.append(len(keys) - before)
    return counts


def run(example, rows, *options):
    return lambda width: example((*rows, width), torch.bfloat16, *options).run()


def measure(width):
    x, rows = torch.empty(256, width), torch.arange(256)
    search.squared_distances(x, None, rows, x, None, rows)


infonce = partial(contrast.example, "infonce")
pretend_gpu(86)
triton.knobs.runtime.jit_cache_hook = note_instead_of_compiling
_launch.launch = lambda kernel, grid, *args, **options: kernel.warmup(*args, grid=grid, **options)
counts = {
    "wide infonce": new_variants(run(infonce, (64, 5)), [512, 384, 768, 2048]),
    "unaligned infonce": new_variants(run(infonce, (100,)), [507, 301, 1001]),
    "narrow infonce": new_variants(run(infonce, (64, 5)), [128, 80, 96, 112]),
    "gram coral": new_variants(run(coral.example, (96,), "gram"), [512, 768, 1280, 2048]),
    "covariance coral": new_variants(run(coral.example, (65536,)), [512, 64, 256, 768]),
    "search": new_variants(measure, [512, 32, 96, 2048]),
}
print(json.dumps(counts))
