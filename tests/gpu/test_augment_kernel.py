"""What only a GPU can show of `Augment`: waits, bad indices, and whether its kernel stays within its tensors."""

import shutil
import subprocess
import sys

import pytest
import torch
from gpu import test_cuda_semantics as semantics
from gpu.test_mix_kernel import FINISHED, START, refusal, sanitized
from steps import recorded_waits

import fastdg
from fastdg._shared._cases import WIDTHS

ODD_SHAPES = """
for dtype in (torch.uint8, torch.float16, torch.bfloat16, torch.float32):
    for channels, height, width, size in ((1, 1, 1, 1), (3, 7, 5, 67), (3, 33, 101, 9)):
        source = torch.zeros(5, channels, height, width, dtype=torch.uint8, device="cuda")
        augment = fastdg.Augment(size, dtype=dtype, backend="native")
        assert not augment(source, ids(4, 0, 2), second=ids(0, 4, -1), lam=0.5).any()
"""


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("training", [True, False])
def test_the_module_never_waits_for_the_gpu(backend, training, device):
    source, index = torch.zeros(5, 3, 9, 9, dtype=torch.uint8, device=device), torch.arange(5, device=device)
    augment = fastdg.Augment(7, mean=(0.4, 0.5, 0.6), backend=backend).train(training)
    augment(source)  # A library may wait while it sets itself up.
    with recorded_waits() as waits:
        augment(source), augment(source, index, second=index - 1, lam=0.3)
    assert not waits()


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.not_repeated
def test_a_graph_replays_on_new_images_and_views(backend, device):
    semantics.test_graph_replays_on_new_inputs("augment", backend, WIDTHS[1], device)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.cannot_pretend("device-side assertions")
def test_a_stray_index_is_a_device_side_assertion(backend):
    call = f"fastdg.Augment(4, backend={backend!r})(torch.ones(3, 3, 5, 5).byte().cuda(), ids(3)).sum().item()"
    done = subprocess.run([sys.executable, "-c", START + call], capture_output=True, text=True)
    assert done.returncode and "device-side assert" in done.stderr


@pytest.mark.parametrize("backend", ["native"])
@pytest.mark.cannot_pretend("machine code")
def test_compute_sanitizer_finds_nothing(backend, monkeypatch):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("no compute-sanitizer")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # or an overrun would land in torch's own pool
    if reason := refusal(sanitizer):
        pytest.skip(reason)
    done = sanitized(sanitizer, START + ODD_SHAPES)
    assert done.returncode == 0 and FINISHED in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("backend", ["native"])
@pytest.mark.cannot_pretend("memory of its own")
def test_offsets_past_2_to_the_31(backend, device):
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free GPU memory")
    values = (torch.arange(2100, device=device) % 251).byte()
    source = values.view(-1, 1, 1, 1).repeat(1, 1, 1024, 1024)
    out = fastdg.Augment(1024, jitter=0, grey=0, std=1 / 255, dtype=torch.uint8, backend=backend)(source)
    assert torch.equal(out.amin((1, 2, 3)), values) and torch.equal(out.amax((1, 2, 3)), values)
