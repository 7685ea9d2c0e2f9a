"""Prints the sm_90 machine code of one real kernel, as JSON. Needs no interpreter."""

import json
import sys

from fastdg.kernels import _launch, search
from tools.compile_for_gpu import dump, pretend_gpu


def print_sass(kernel, grid, *args, **options):
    if kernel is search.shortlist_kernel:
        print(json.dumps(dump(kernel.warmup(*args, grid=grid, **options).asm["cubin"], "-sass")))
        sys.exit()


pretend_gpu(90)
_launch.launch, _launch.is_hopper = print_sass, lambda device: True
next(search.examples(hopper=True)).run()
