"""Clusters, sharded models, streams, and packages that are installed in unusual places."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from commands import refused

import fastdg
from fastdg.experiment.imported import of_imported

pytestmark = pytest.mark.usefixtures("sample_files")


def test_sbatchs_refusal_is_one_line(monkeypatch):
    pytest.importorskip("submitit")
    for name in ("sbatch", "srun"):
        Path(name).write_text("#!/bin/sh\necho 'sbatch: error: invalid partition specified: gpu' >&2\nexit 1\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    said = refused("search --data clock.npz --trials 1 --out out --slurm partition=gpu")
    assert "Slurm refused the job" in said and "invalid partition" in said


def test_a_sharded_model_is_refused():
    from torch.distributed.fsdp import fully_shard

    model = fastdg.Classifier(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    data = fastdg.DomainDataset(torch.randn(8, 2), [0, 1] * 4, [0] * 4 + [1] * 4)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(model.featurizer, mesh=dist.init_device_mesh("cpu", (1,)))
        with pytest.raises(ValueError, match="FSDP; pass it unwrapped"):
            fastdg.fit(model, data, fastdg.ERM())
    finally:
        dist.destroy_process_group()


def test_a_stream_is_refused_though_it_has_a_length():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.zeros(2, 3))

        def __len__(self):
            return 2

    for x in (Stream(), {"pixels": Stream()}):
        with pytest.raises(TypeError, match="drawn by position"):
            fastdg.DomainDataset(x, [0, 1], [0, 1])


def test_what_a_distribution_owns_is_not_the_users_code(monkeypatch):
    files = {
        "wheeled/__init__.py": "",
        "shared/theirs.py": "",
        "shared/mine.py": "",
        "wheeled-1.dist-info/RECORD": "wheeled/__init__.py,,\nshared/theirs.py,,\n",
        "packaged.py": "",
        "packaged-1.egg-info/top_level.txt": "packaged\n",
        "editable.py": "",
        "editable.egg-info/top_level.txt": "editable\n",
        "editable.egg-info/SOURCES.txt": "editable.py\n",
    }
    for name, text in files.items():
        Path("target", name).parent.mkdir(parents=True, exist_ok=True)
        Path("target", name).write_text(text)
    monkeypatch.syspath_prepend(Path("target").absolute())
    Path("net.py").write_text("import wheeled, packaged, editable\nfrom shared import theirs, mine\n")
    assert {key.split()[-1] for key in of_imported("net.py")} == {"editable", "shared.mine"}
