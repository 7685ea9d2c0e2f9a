import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tools import compile_for_gpu, wgmma_hazards

ROOT = Path(__file__).parents[2]
# Each has a table of tiles to itself, and the least shared memory of the GPUs that take that table.
EVERY_VARIANT = (86, 90)


def without_interpreter(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return json.loads(subprocess.check_output([sys.executable, *arguments], env=environment, cwd=ROOT))


def build(arch):
    once = [] if arch in EVERY_VARIANT else ["--once"]
    return without_interpreter("-m", "tools.compile_for_gpu", str(arch), *once)


@pytest.fixture(scope="module")
def builds():
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        longest_first = sorted(compile_for_gpu.ARCHITECTURES, key=lambda arch: arch not in EVERY_VARIANT)
        yield {arch: pool.submit(build, arch) for arch in longest_first}
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("arch", compile_for_gpu.ARCHITECTURES)
def test_every_kernel_compiles_within_the_gpus_limits(builds, arch):
    found = builds[arch].result()
    defined = {name for module in compile_for_gpu.modules() for name in vars(module) if name.endswith("_kernel")}
    assert {kernel["kernel"] for kernel in found["kernels"]} == defined, "a launcher's `examples` must reach each"
    assert found["faults"] == []


def test_every_product_on_hopper_is_scanned_for_hazards(builds):
    products = [kernel for kernel in builds[90].result()["kernels"] if kernel["multiplies"]]
    assert products and all(kernel["hazards"] == [] for kernel in products)


def test_scan_catches_a_real_kernel_whose_waits_are_taken_out():
    sass = without_interpreter("-m", "tests.kernels.hopper_sass")
    assert wgmma_hazards.scan(sass) == []
    assert wgmma_hazards.scan(re.sub(r"WARPGROUP\.DEPBAR[^;]*", "NOP", sass))


@pytest.mark.parametrize(
    ("arch", "change", "message"),
    [
        (89, {"shared": 100 * 1024}, "shared memory"),
        (120, {"shared": 100 * 1024}, "shared memory"),
        (100, {"shared": 228 * 1024}, "shared memory"),
        (100, {"tensor_memory": 1024}, "tensor memory"),
        (80, {"spilled": 104}, "spills"),
        (90, {}, "multiplies with mma"),
        (86, {"load_bytes": 4}, "loads 4 bytes"),
        (90, {"tensor_cores": "wgmma", "hazards": ["a hazard"]}, "a hazard"),
    ],
)
def test_each_fault_is_reported(arch, change, message):
    sound = {"kernel": "k", "call": "c", "multiplies": True, "tensor_cores": "mma", "load_bytes": 16}
    (fault,) = compile_for_gpu.faults(sound | {"shared": 99 * 1024, "tensor_memory": 0, "spilled": 0} | change, arch)
    assert message in fault


def test_new_width_compiles_nothing():
    for op, (first, *later) in without_interpreter("-m", "tests.kernels.variants").items():
        assert first > 0 and not any(later), op
