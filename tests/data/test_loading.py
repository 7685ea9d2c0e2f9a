import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import HANG

import fastdg
from fastdg import DomainDataset
from fastdg.data.loading import Loader, Pick


class ProcessIds:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index, os.getpid()])


def test_workers_last_from_pass_to_pass_and_end_with_the_loader():
    data, loader = DomainDataset(ProcessIds(), [0] * 8, [0] * 8), Loader(workers=2)
    first, second = (torch.cat(list(loader.in_order(data, 2))) for _ in range(2))
    workers = set(first[:, 1].tolist())
    assert len(workers - {os.getpid()}) == 2 and set(second[:, 1].tolist()) == workers
    loader.close()
    for worker in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)


class Readers:
    """Leaves a file named after each process that reads it."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 24

    def __getitem__(self, index):
        (self.folder / str(os.getpid())).touch()
        return torch.full((8,), float(index))


@pytest.mark.parametrize("method", [fastdg.ERM(), fastdg.MatchDG(contrastive_epochs=2)])
def test_one_set_of_workers_serves_every_epoch_of_a_run(method, make_model, tmp_path):
    data = DomainDataset(Readers(tmp_path), torch.arange(24) % 3, torch.arange(24) // 12)
    fastdg.fit(make_model(), data, method, 3, val=0.25, batch_size=4, workers=2)
    assert len({file.name for file in tmp_path.iterdir()} - {str(os.getpid())}) == 2


def test_a_job_with_a_few_of_the_machines_cores_starts_no_more_workers_than_those(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    assert Loader(torch.device("cuda")).workers == 2


def test_a_pass_inside_another_leaves_it_whole():
    data, loader = DomainDataset(ProcessIds(), [0] * 8, [0] * 8), Loader(workers=1)
    outer = []
    for batch in loader.in_order(data, 2):
        outer += batch[:, 0].tolist()
        assert torch.cat(list(loader.in_order(data, 4)))[:, 0].tolist() == list(range(8))
    assert outer == list(range(8))


MANY_STEPS = """
import multiprocessing, resource, torch
from torch.utils.data import TensorDataset
from fastdg import DomainDataset
from fastdg.data.loading import Loader, Pick
multiprocessing.set_start_method("forkserver")
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
data = DomainDataset(TensorDataset(torch.arange(400.0)[:, None]), [0] * 400, [0] * 400)
print(sum(int(x) for x in Loader(workers=1).load(data, [Pick(torch.tensor([i])) for i in range(400)])))
"""


@pytest.mark.not_repeated
def test_workers_that_are_not_forked_take_no_descriptor_for_each_step():
    result = subprocess.run([sys.executable, "-c", MANY_STEPS], capture_output=True, text=True, timeout=HANG)
    assert result.stdout.strip() == str(sum(range(400))), result.stderr


@pytest.mark.parametrize("store", [np.asarray, list])
def test_float64_is_cast_before_it_reaches_a_device(store):
    class Arrivals(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_meta:
                seen.add(result.dtype)
            return result

    seen, data = set(), DomainDataset(store(np.ones((4, 3))), [0] * 4, [0] * 4)
    with Arrivals():
        list(Loader(torch.device("meta")).load(data, [Pick(torch.arange(2))]))
    assert seen == {torch.float32}
