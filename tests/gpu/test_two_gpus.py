"""Every method, and every op that takes a group, on two ranks under NCCL."""

import json
import socket
import subprocess
import sys

import pytest
import torch
from gpu import two_ranks
from helpers import HANG, child_environment
from standins import pretend_cuda
from toys import EVERY_METHOD

from fastdg._shared._cases import CASES

pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    launcher = ["-m", "standins.pretend_cuda"] if pretend_cuda.installed() else []
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *launcher]
    environment = child_environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    subprocess.run([*command, two_ranks.__file__, folder], env=environment, check=True, timeout=HANG)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_the_ranks_of_a_method_agree(name, ranks):
    first, second = (rank["methods"][name] for rank in ranks)
    assert (first["device"], second["device"], ranks[0]["backend"]) == ("cuda:0", "cuda:1", "nccl")
    assert first["weights"] == second["weights"]


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_no_step_waits(name, ranks):
    first, second = (rank["methods"][name] for rank in ranks)
    assert first["waits"] and first["waits"] == second["waits"] == {stage: [[], []] for stage in first["waits"]}


@pytest.mark.parametrize("name", two_ranks.SHARED_OPS)
def test_an_op_is_right_and_a_loss_does_not_wait(name, ranks):
    for rank in ranks:
        status, detail = rank["ops"][name]["verdict"]
        assert status == "ok", detail
        if CASES[name].differentiable:
            assert rank["ops"][name]["waits"] == []
