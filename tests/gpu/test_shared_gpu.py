"""More ranks than GPUs, as the README's command starts on a machine with one."""

import subprocess
import sys

import pytest
import torch
from commands import RELEASED, stored
from helpers import child_environment
from standins import pretend_cuda

ONE_GPU = """
import sys, torch
from fastdg.cli import main
torch.cuda.device_count = lambda: 1
status = main(sys.argv[1:])
print("backend:", torch.distributed.get_backend())
sys.exit(status)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_share_one_gpu_and_one_line_says_so(tmp_path):
    (script := tmp_path / "one_gpu.py").write_text(ONE_GPU)
    ranks = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    launcher = ["-m", "standins.pretend_cuda"] if pretend_cuda.installed() else []
    flags = "--ignore-columns cost --method matchdg --memory-gib 1 --epochs 1 --contrastive-epochs 1 --resume"
    train = ["train", "--data", RELEASED / "table.csv", *flags.split(), "--out", tmp_path / "run"]
    environment = child_environment(GLOO_SOCKET_IFNAME="lo", FASTDG_BACKEND="torch")
    done = subprocess.run(
        [sys.executable, *ranks, *launcher, script, *train], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("2 processes share 1 GPU") == 1 and done.stdout.count("gloo") == 2
    config = stored(tmp_path / "run/results.json")["config"]
    assert config["ranks"] == 2 and torch.device(config["device"]).type == "cuda"
