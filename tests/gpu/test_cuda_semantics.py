"""What only a GPU can show, for every op in the table of `fastdg check`."""

import pytest
import torch
from gpu.problems import SEARCH_WAITS, quick_width
from standins import pretend_cuda
from steps import recorded_waits

from fastdg._shared import _backends
from fastdg._shared._cases import CASES, WIDTHS, backends_of, judge, with_dtype

# Back ends with no CUDA code for an op: a skip for these would be noise in the list of what was not run.
CPU_ONLY = {(name, "native") for name in CASES if name not in _backends.NATIVE_ON_CUDA}
ALL = [(name, backend) for name in CASES for backend in backends_of(name) if (name, backend) not in CPU_ONLY]

every_op = pytest.mark.parametrize(("name", "backend"), ALL)
every_loss = pytest.mark.parametrize(("name", "backend"), [pair for pair in ALL if CASES[pair[0]].differentiable])


@pytest.fixture(params=WIDTHS)
def width(request, name):
    """Triton's interpreter is slow, so on the pretend GPU only the test of waits takes both widths."""
    both = request.function is test_never_waits_for_the_gpu and name != "match_balanced"
    if pretend_cuda.installed() and not both and request.param != quick_width(name):
        pytest.skip("too slow in the interpreter")
    return request.param


def assert_right(case, arguments, answer, *limits):
    status, detail = judge(answer, case.expected(arguments), *limits)
    assert status == "ok", detail


def overwrite(arguments, fresh):
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            value.copy_(fresh[key])


@every_op
@pytest.mark.cannot_pretend("streams")
def test_side_stream(name, backend, width, device):
    """The inputs arrive late on a side stream, so a launch on any other stream reads the stale ones."""
    case = CASES[name]
    arguments, fresh = case.arguments(width, device), case.arguments(width, device, seed=1)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        case.answer(arguments, backend)  # compiling, or a first allocation, would outlast the delay
        torch.cuda._sleep(200_000_000)
        overwrite(arguments, fresh)
        answer = case.answer(arguments, backend)
    stream.synchronize()
    assert_right(case, fresh, answer)


@every_op
def test_a_device_that_is_not_the_current_one(name, backend, width):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case = CASES[name]
    arguments = case.arguments(width, "cuda:1")
    answer = case.answer(arguments, backend)
    assert answer[0].device == torch.device("cuda:1")
    assert_right(case, arguments, answer)


@every_op
def test_tf32(name, backend, width, device):
    """Allowing TF32 may cost a loss what a 10-bit mantissa explains. A search stays exact."""
    case = CASES[name]
    arguments = case.arguments(width, device)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        answer = case.answer(arguments, backend)
    finally:
        torch.set_float32_matmul_precision(before)
    assert_right(case, arguments, answer, 2e-3, 1e-2)
    assert_right(case, arguments, case.answer(arguments, backend))  # and forbidding it again takes effect


@every_loss
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(name, backend, width, dtype, autocast, device):
    case = CASES[name]
    arguments = with_dtype(case.arguments(width, device), dtype)
    with torch.autocast("cuda", dtype, enabled=autocast):
        answer = case.answer(arguments, backend)
    assert answer[1].dtype == dtype
    assert answer[0].ndim or answer[0].dtype == torch.float32
    eps = torch.finfo(dtype).eps
    assert_right(case, arguments, answer, eps, 4 * eps)


@every_loss
@pytest.mark.not_repeated
def test_graph_replays_on_new_inputs(name, backend, width, device):
    case = CASES[name]
    arguments = case.arguments(width, device)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            case.answer(arguments, backend)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        answer = case.answer(arguments, backend)
    for seed in (1, 2):
        overwrite(arguments, case.arguments(width, device, seed))
        graph.replay()
        assert_right(case, arguments, answer)


@every_op
def test_never_waits_for_the_gpu(name, backend, width, device):
    case = CASES[name]
    arguments = case.arguments(width, device)
    if not pretend_cuda.installed():
        case.answer(arguments, backend)  # A library may wait while it sets itself up.
    with recorded_waits() as waits:
        answer = case.answer(arguments, backend)
    assert_right(case, arguments, answer)
    if backend != "faiss":  # It is searched a group at a time.
        assert len(waits()) <= SEARCH_WAITS.get(name, 0), waits()


@every_op
@pytest.mark.cannot_pretend("races")
def test_repeats_bit_for_bit(name, backend, width, device):
    """Triton's interpreter runs one program at a time, so only here can a race show."""
    case = CASES[name]
    arguments = case.arguments(width, device)
    first = case.answer(arguments, backend)
    for _ in range(20):
        torch.testing.assert_close(case.answer(arguments, backend), first, rtol=0, atol=0)
