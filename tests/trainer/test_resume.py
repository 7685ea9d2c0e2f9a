import errno
import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import child_environment
from steps import around_steps
from torch import nn

import fastdg
from fastdg import ERM, DomainDataset, MatchDG, fit
from fastdg.train import rundir


class Stop(Exception):
    pass


@pytest.fixture
def stop_after():
    """Make training stop once it has taken some more steps."""
    left = [-1]

    def counted(take_step, stage, step):
        if left[0] == 0:
            left[0] = -1
            raise Stop
        left[0] -= 1
        take_step()

    with around_steps(counted):
        yield lambda steps: left.__setitem__(0, steps)


def files(folder):
    return {name: (folder / name).read_bytes() for name in ("metrics.jsonl", "results.json")}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (MatchDG(contrastive_epochs=3), {}),
        (MatchDG(contrastive_epochs=0, matching="balanced"), {"checkpoint_minutes": 10}),
        (fastdg.DANN(alternate=True), {"average_weights": True}),
        (fastdg.LISAMethod(), {"precision": "float16"}),
    ],
)
@pytest.mark.not_repeated
def test_a_run_that_is_stopped_again_and_again_ends_bit_for_bit_the_same(
    data, make_model, tmp_path, stop_after, method, options
):
    options = {"epochs": 3, "batch_size": 24, "device": "cpu", "checkpoint_minutes": 0} | options
    history = fit(whole := make_model(), data, method, out=tmp_path / "whole", **options)
    for attempt in range(20):
        stop_after(4 + attempt % 2)
        model = make_model()
        if attempt:
            nn.init.normal_(model.head.weight)  # The initial weights, too, come from the checkpoint.
        try:
            resumed = fit(model, data, method, out=tmp_path / "cut", resume=True, **options)
            break
        except Stop:
            pass
    assert attempt >= 2 and resumed == history and files(tmp_path / "cut") == files(tmp_path / "whole")
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
    stop_after(0)
    assert fit(make_model(), data, method, out=tmp_path / "cut", resume=True, **options) == history


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.not_repeated
def test_a_run_that_is_killed_at_arbitrary_moments_ends_bit_for_bit_the_same(tmp_path):
    command = [sys.executable, Path(__file__).with_name("killer.py"), tmp_path]
    # A forked process cannot start CUDA, and an optimiser asks after it even on the CPU.
    environment = child_environment(CUDA_VISIBLE_DEVICES="")
    stages = json.loads(subprocess.check_output(command, env=environment, timeout=200))
    assert set(stages) == {0, 1} and files(tmp_path / "cut") == files(tmp_path / "whole")
    first, second = (torch.load(tmp_path / name / "checkpoint.pt", weights_only=True) for name in ("cut", "whole"))
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)


@pytest.fixture
def stopped(data, make_model, tmp_path, stop_after):
    """A run that stopped in its third epoch, and a function that resumes it."""

    def resume(**changes):
        arguments = {"model": make_model(), "data": data, "method": ERM(), "epochs": 4, "device": "cpu"}
        return fit(**arguments | changes, out=tmp_path, resume=True)

    stop_after(7)
    with pytest.raises(Stop):
        resume()
    return resume


def test_a_change_is_refused_by_name_and_costs_nothing(stopped, data, arrays, make_model, tmp_path):
    before = (tmp_path / "checkpoint.pt").read_bytes()
    arrays["x"] = arrays["x"].copy()
    arrays["x"][77, 3] += 1e-3
    other = make_model()
    other.featurizer.append(nn.Linear(32, 32))
    changes = {
        r"epochs \(4 there, 5 here\)": {"epochs": 5},
        "seed": {"seed": 1},
        "method": {"method": MatchDG()},
        "optimizer's lr": {"optimizer": lambda parameters: torch.optim.AdamW(parameters, lr=0.1)},
        "model's layers": {"model": other},
        "data's size": {"data": data.subset(torch.arange(170))},
        "data's inputs": {"data": DomainDataset(*arrays.values())},
        "data's labels": {"data": DomainDataset(data.x, data.labels, arrays["domain"], data.objects)},
    }
    for name, change in changes.items():
        with pytest.raises(ValueError, match=f"differs from the checkpoint in .*{name}"):
            stopped(**change)
    assert (tmp_path / "checkpoint.pt").read_bytes() == before and len(stopped()) == 4


@pytest.mark.parametrize("damage", ["cut short", "empty", "one bit"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(stopped, tmp_path, damage):
    path = tmp_path / "checkpoint.pt"
    whole = path.read_bytes()
    at = whole.index(torch.load(path, weights_only=True)["model"]["head.weight"].numpy().tobytes())
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    path.write_bytes({"cut short": whole[:-100], "empty": b"", "one bit": flipped}[damage])
    with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged.*checkpoint\.previous\.pt"):
        stopped()
    path.unlink()
    assert [record["epoch"] for record in stopped()] == [1, 2, 3, 4]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_a_pickle_is_never_executed(stopped, tmp_path, save):
    save({"format_version": 1, "model": Trap(str(tmp_path / "sprung"))}, tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match=r"pickled|damaged"):
        stopped()
    assert not (tmp_path / "sprung").exists()


def test_a_full_disk_is_named_and_costs_no_checkpoint(stopped, tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, contents):
            if self.tell() > 3000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(contents)

    before, real = {path.name: path.read_bytes() for path in tmp_path.glob("checkpoint*")}, Path.open
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"cannot write .*checkpoint\.pt: No space"):
        patch.setattr(
            Path, "open", lambda path, mode="r", **k: Full(path, mode) if mode == "wb" else real(path, mode, **k)
        )
        stopped()
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*checkpoint*")} == before
    assert len(stopped()) == 4


def test_a_folder_in_use_or_with_no_checkpoint_is_not_resumed(stopped, tmp_path, monkeypatch):
    monkeypatch.setattr(rundir, "LOCK_SECONDS", 0)
    other = rundir.RunDirectory(tmp_path, resume=True)
    for _ in range(2):
        with pytest.raises(FileExistsError, match="another process"):
            stopped()
    other.close()
    for path in tmp_path.glob("checkpoint*"):
        path.unlink()
    with pytest.raises(FileExistsError, match="no checkpoint"):
        stopped()
