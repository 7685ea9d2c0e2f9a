import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import HANG, child_environment
from ranks import cases, training
from steps import around_steps
from toys import toy

import fastdg

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
ENVIRONMENT = child_environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    ranks = [subprocess.Popen([sys.executable, cases.__file__, rank, folder], env=ENVIRONMENT) for rank in "01"]
    try:
        assert [rank.wait(HANG) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


@pytest.mark.parametrize("name", cases.CASES)
def test_each_of_two_ranks_gets_what_one_process_does(shared, name, tmp_path):
    alone = cases.CASES[name](None, tmp_path)
    for results in shared:
        torch.testing.assert_close(results[name], alone, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(shared[0][name], shared[1][name], rtol=1e-6, atol=0)
    assert name != "approximate" or all(alone)


@pytest.mark.parametrize("name", training.RESUMED)
def test_a_run_resumes_to_the_same_bits_on_both_ranks(shared, name):
    for results in shared:
        for run in results[name]:
            torch.testing.assert_close(run, shared[0][name][0], rtol=0, atol=0)


def test_ddp_searches_for_unused_parameters_only_if_the_model_has_one(shared):
    for results in shared:
        assert [name for name, searches in results["searches"].items() if any(searches)] == ["spare parameter"]
        assert results["searches"]["erm"] == [False]


def test_sigterm_stops_both_ranks_and_one_process_goes_on_from_the_start_of_that_epoch(shared):
    (first, folder), (second, _) = (results["terminated"] for results in shared)
    assert first == second == [0, 1, 2, 3, 4]
    steps, options = [], {"batch_size": 6, "val": 0, "schedule": "cosine", "device": "cpu"}
    with around_steps(lambda take_step, stage, step: steps.append(step) or take_step()):
        history = fastdg.fit(*toy(), fastdg.ERM(), 3, **options, out=folder, resume=True)
    assert steps == [*range(6, 18)] and [record["epoch"] for record in history] == [1, 2, 3]


def torchrun(folder, *flags):
    rng = np.random.default_rng(0)
    y = np.arange(101) % 2
    np.savez(folder / "d.npz", x=rng.normal(size=(101, 4)) + 4 * y[:, None], y=y, domain=np.arange(101) % 3)
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, "-m", "fastdg", "train"]
    command += ["--data", "d.npz", "--test-domains", "2", "--epochs", "2", "--contrastive-epochs", "1", *flags]
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=HANG)


def test_torchrun_writes_one_run_and_counts_each_sample_once(tmp_path):
    done = torchrun(tmp_path)
    assert done.returncode == 0, done.stderr
    (run,) = Path(tmp_path, "runs").iterdir()
    results = json.loads((run / "results.json").read_text())
    assert sum(score["samples"] for split in results["splits"].values() for score in split["domains"].values()) == 101
    assert results["config"]["ranks"] == 2 and done.stdout.count("wrote") == 1 and (run / "report.html").exists()


def test_a_failure_on_one_rank_ends_the_job_with_its_error(tmp_path):
    (tmp_path / "net.py").write_text("""
import os, torch
class Net(torch.nn.Linear):
    def forward(self, x):
        if self.training and os.environ["RANK"] == "1":
            raise RuntimeError("the second rank broke")
        return super().forward(x)
def build_feat_extract_net(dim_y, remove_last_layer):
    return Net(4, 4)
""")
    done = torchrun(tmp_path, "--backbone", "net.py")
    assert done.returncode != 0 and "the second rank broke" in done.stderr
