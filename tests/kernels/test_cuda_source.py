import re
import shutil
import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")


def kernels_without_spills(stem, count, arch, folder):
    """The PTX of each."""
    command = ["nvcc", "-std=c++17", "-O3", "-DNDEBUG", f"-arch=sm_{arch}", "-cubin", "-Xptxas=-v", "--keep"]
    done = subprocess.run([*command, f"-I{CSRC}", CSRC / f"cuda/{stem}.cu"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", done.stderr)
    assert usage == [("0", "0", "0")] * count
    kernels = (folder / f"{stem}.ptx").read_text().split(".entry")[1:]
    assert len(kernels) == count
    return kernels


@pytest.mark.parametrize("arch", [80, 90])
def test_augment_compiles_without_spills_and_with_both_barriers(arch, tmp_path):
    for kernel in kernels_without_spills("augment", 4, arch, tmp_path):
        assert kernel.count("bar.sync") == 2 and "__assertfail" in kernel


@pytest.mark.parametrize("arch", [80, 90])
def test_the_cuda_source_compiles_without_spills_and_with_wide_accesses(arch, tmp_path):
    for kernel in kernels_without_spills("mix", 16, arch, tmp_path):  # four types in, four out
        packs = re.findall(r"(ld\.global\.nc|st\.global\.wb)(\.v\d)?\.[bu]32", kernel)
        assert {kind for kind, _ in packs} == {"ld.global.nc", "st.global.wb"} and ".v4" in dict(packs).values()
        assert "__assertfail" in kernel


def test_the_extension_holds_the_kernel_and_imports_with_or_without_a_driver():
    extension = pytest.importorskip("fastdg._C")
    assert "built without CUDA" not in (extension.why_not_gpu(0) or "")
