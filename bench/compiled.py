"""Record what the compiled kernels use, for docs/kernels.md: `python -m bench.compiled`. Needs nvcc, and no GPU."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import report, results
from bench.compile_for_gpu import ARCHITECTURES, describe
from fastdg.cli.check import versions


def main() -> None:
    found = {}
    for arch in ARCHITECTURES:
        command = [sys.executable, "-m", "bench.compile_for_gpu", str(arch)]
        found[f"sm_{arch}"] = own = json.loads(subprocess.check_output(command, cwd=results.ROOT))
        with tempfile.TemporaryDirectory() as folder:
            source = [f"-I{results.ROOT / 'csrc'}", str(results.ROOT / "csrc/cuda/mix.cu")]
            subprocess.check_call(
                ["nvcc", "-std=c++17", "-O3", f"-arch=sm_{arch}", "-cubin", "--keep", *source], cwd=folder
            )
            own["kernels"] += describe(
                "mix_kernel", Path(folder, "mix.cubin").read_bytes(), Path(folder, "mix.ptx").read_text()
            )
        own["launches"]["`mix_gather`, forward"] = ["mix_kernel"]
    if faults := [fault for build in found.values() for fault in build.pop("faults")]:
        sys.exit("\n".join(faults))
    results.save(results.FOLDER / "compiled.json", {"versions": versions(), "architectures": found})
    report.main()


if __name__ == "__main__":
    main()
