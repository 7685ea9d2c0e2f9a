"""When the GPU test under compute-sanitizer skips and when it fails, with a script in the sanitizer's place."""

import os

import pytest
from gpu import test_mix_kernel

CLEAN = f"echo '{test_mix_kernel.FINISHED}'"


@pytest.fixture
def run_under(tmp_path, monkeypatch):
    def run(script):
        (tool := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        test_mix_kernel.test_compute_sanitizer_finds_nothing("native", monkeypatch)

    return run


def test_a_refused_device_skips_with_the_tools_own_words(run_under):
    with pytest.raises(pytest.skip.Exception, match="Error: Device not supported"):
        run_under("echo '========= Error: Device not supported.'; exit 1")


def test_a_fault_in_our_kernel_still_fails(run_under):
    with pytest.raises(AssertionError, match="Invalid __global__ read"):
        try:
            run_under(f"{CLEAN}; case \"$*\" in *mix_gather*) echo 'Invalid __global__ read'; exit 1;; esac")
        except pytest.skip.Exception:
            pytest.fail("it skipped")
