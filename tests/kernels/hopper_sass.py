"""Prints the sm_90 machine code of one real kernel, as JSON. Needs no interpreter."""

import json

from bench.compile_for_gpu import dump, pretend_gpu
from fastdg.kernels import _launch, nearest


def print_sass(kernel, grid, *args, **options):
    print(json.dumps(dump(kernel.warmup(*args, grid=grid, **options).asm["cubin"], "-sass")))


pretend_gpu(90)
_launch.launch, _launch.is_hopper = print_sass, lambda device: True
next(nearest.examples(hopper=True)).run()
