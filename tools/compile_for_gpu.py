"""Compile the kernels for one GPU architecture, with no GPU: `python -m tools.compile_for_gpu 90` prints JSON.

The real launchers run on tensors that have no memory, and each launch is compiled in place of being run, so Triton
sees exactly the arguments that it would on that GPU. The calls are the `examples` of every module in kernels/.
"""

import argparse
import json
import os
import pkgutil
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from fastdg import kernels
from fastdg.kernels import _launch, probe
from tools import wgmma_hazards


class Architecture(NamedTuple):
    shared_kib: int  # The most that one program may have.
    tensor_cores: tuple[str, ...]  # The instructions that a product may use.


# On sm_100, Triton gives tiles that are too small for tcgen05 to the older instruction.
ARCHITECTURES = {
    80: Architecture(163, ("mma",)),
    86: Architecture(99, ("mma",)),
    89: Architecture(99, ("mma",)),
    90: Architecture(227, ("wgmma",)),
    100: Architecture(227, ("tcgen05", "mma")),
    120: Architecture(99, ("mma",)),
}
TENSOR_CORES = {"tcgen05": "tcgen05.mma", "wgmma": "wgmma.mma_async", "mma": "mma.sync"}
HARMLESS_SPILL = 96  # Bytes. The fastest tiles on an H100 spill up to this much, outside their long loops.
TENSOR_MEMORY_COLUMNS = 512  # On sm_100. Triton checks this limit, like that on shared memory, only when it launches.


def modules() -> list[ModuleType]:
    return [import_module(f"{kernels.__name__}.{module.name}") for module in pkgutil.iter_modules(kernels.__path__)]


def calls(hopper: bool) -> Iterator[tuple[str, Callable[[], object]]]:
    yield "The trial launch", partial(probe.launch_one, torch.device("meta"))
    examples = [example for module in modules() if hasattr(module, "examples") for example in module.examples(hopper)]
    yield from ((example.title, example.run) for example in examples)
    torch.set_float32_matmul_precision("high")
    yield from ((example.title.replace("float32", "TF32"), example.run) for example in examples if example.tf32)


def widest_load(ptx: str) -> int:
    """In bytes for a thread, from global memory, whether into registers or straight into shared memory."""
    direct = re.findall(r"ld\.global[.\w:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (0x\w+|\d+)", ptx)
    sizes = [int(count or 1) * int(bits) // 8 for count, bits in direct] + [int(size, 0) for size in copies]
    return max(sizes, default=0)


def dump(cubin: bytes, what: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tools = triton.knobs.nvidia
        environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}  # No toolkit is needed.
        return subprocess.check_output([tools.cuobjdump.path, what, file.name], env=environment, text=True)


def describe(name: str, cubin: bytes, ptx: str) -> list[dict[str, Any]]:
    usage = dump(cubin, "-res-usage")
    cores = next((name for name, instruction in TENSOR_CORES.items() if instruction in ptx), None)
    common = {"kernel": name, "load_bytes": widest_load(ptx), "tensor_cores": cores}
    found = re.findall(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage)
    return [common | dict(zip(("registers", "spilled", "shared"), map(int, row), strict=True)) for row in found]


def inspect_binary(binary: Any) -> dict[str, Any]:
    (figures,) = describe(binary.name, binary.asm["cubin"], binary.asm["ptx"])
    figures["shared"] = binary.metadata.shared
    figures["tensor_memory"] = getattr(binary.metadata, "tmem_size", None) or 0
    figures["multiplies"] = " tt.dot " in binary.asm["ttir"]
    if figures["tensor_cores"] == "wgmma":
        figures["hazards"] = wgmma_hazards.scan(dump(binary.asm["cubin"], "-sass"))
    return figures


def faults(kernel: dict[str, Any], arch: int) -> list[str]:
    """Why a compiled kernel would fail to launch, be slow or be wrong on that architecture."""
    limits, multiplies = ARCHITECTURES[arch], kernel["multiplies"]
    checks = {
        f"needs {kernel['shared']} bytes of shared memory": kernel["shared"] > limits.shared_kib * 1024,
        f"needs {kernel['tensor_memory']} columns of tensor memory": kernel["tensor_memory"] > TENSOR_MEMORY_COLUMNS,
        f"spills {kernel['spilled']} bytes": kernel["spilled"] > HARMLESS_SPILL,
        f"multiplies with {kernel['tensor_cores']}": multiplies and kernel["tensor_cores"] not in limits.tensor_cores,
        f"loads {kernel['load_bytes']} bytes at a time": multiplies and kernel["load_bytes"] < 16,
    }
    found = [fault for fault, failed in checks.items() if failed] + kernel.get("hazards", [])
    return [f"sm_{arch}: {kernel['kernel']} in {kernel['call']}: {fault}" for fault in found]


def pretend_gpu(arch: int) -> None:
    absent_gpu = mock.Mock(get_current_target=lambda: GPUTarget("cuda", arch, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(absent_gpu)


def compile_all(arch: int, once: bool) -> dict[str, Any]:
    compiled: dict[str, dict[str, Any]] = {}

    def compile_launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *args: Any, **options: Any) -> None:
        assert grid[0] < 2**31 and all(size <= 65535 for size in grid[1:])
        if once and any(figures["kernel"] == kernel.__name__ for figures in compiled.values()):
            return
        binary = kernel.warmup(first, *args, grid=grid, **options)
        if binary.hash not in compiled:
            compiled[binary.hash] = inspect_binary(binary) | {"call": title}

    pretend_gpu(arch)
    with mock.patch.multiple(_launch, launch=compile_launch, is_hopper=lambda device: arch == 90):
        for title, call in calls(arch == 90):  # noqa: B007
            call()
    found = [fault for figures in compiled.values() for fault in faults(figures, arch)]
    return {"kernels": list(compiled.values()), "faults": found}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", type=int, choices=ARCHITECTURES)
    parser.add_argument("--once", action="store_true", help="compile only the first variant of each kernel")
    print(json.dumps(compile_all(**vars(parser.parse_args()))))
