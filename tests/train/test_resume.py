import errno
import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import HANG, child_environment
from steps import around_steps
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR

import fastdg
from fastdg import ERM, DomainDataset, MatchDG, fit, outputs
from fastdg.train.checkpoint import RunFolder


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


class Counting(torch.optim.Optimizer):
    """Counts its steps in its parameter groups, as Prodigy and the schedule-free optimisers do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] / group["count"] * parameter.grad


def files(folder):
    """All that a resumed run must repeat, which is everything but its timing."""
    return (folder / "metrics.jsonl").read_bytes(), json.loads((folder / "results.json").read_text()) | {"timing": None}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (MatchDG(contrastive_epochs=3), {}),
        (MatchDG(contrastive_epochs=2, match_every=1, candidates=4), {}),
        (MatchDG(contrastive_epochs=0, matching="balanced"), {"checkpoint_minutes": 10}),
        (fastdg.DANN(alternate=True), {"average_weights": True}),
        (fastdg.LISAMethod(), {"precision": "float16"}),
        (ERM(), {"schedule": "cosine", "average_weights": "swad", "lr": 0.3}),
        (ERM(), {"schedule": lambda optimizer, steps: OneCycleLR(optimizer, 0.1, steps)}),
        (MatchDG(contrastive_epochs=1), {"schedule": CosineAnnealingLR, "head_lr": 0.01}),
        (ERM(), {"schedule": lambda made, _: LambdaLR(made, lambda step: np.exp(-step / 9)), "optimizer": Counting}),
        (ERM(), {"patience": 2, "epochs": 9, "lr": 0.1}),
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
    stages = json.loads(subprocess.check_output(command, env=environment, timeout=HANG))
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
        r"epochs \(4 there, 3 here\)": {"epochs": 3},
        "schedule": {"schedule": "cosine"},
        "weight_decay": {"weight_decay": 0.5},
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


def test_a_setting_that_a_method_has_gained_is_compared_with_its_default(stopped):
    class Grown(ERM, flag="erm"):
        smoothing: float = fastdg.setting(0.0, "new since the checkpoint")

    with pytest.raises(ValueError, match=r"smoothing \(0.0 there, 0.1 here\)"):
        stopped(method=Grown(smoothing=0.1))
    assert len(stopped(method=Grown())) == 4


def test_more_epochs_go_on_at_a_constant_rate_as_if_asked_for_at_first(stopped, data, make_model, tmp_path, stop_after):
    assert len(stopped(epochs=5)) == 5 and (tmp_path / "results.json").exists()
    stop_after(1)
    with pytest.raises(Stop):
        stopped(epochs=7, schedule="constant")
    assert not (tmp_path / "results.json").exists()
    model, whole = make_model(), make_model()
    history = stopped(epochs=7, model=model)
    assert history == fit(whole, data, ERM(), 7, device="cpu", out=tmp_path / "whole")
    assert files(tmp_path) == files(tmp_path / "whole")
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("schedule", ["cosine", CosineAnnealingLR])
def test_more_epochs_are_refused_under_a_schedule(data, make_model, tmp_path, schedule):
    fit(make_model(), data, ERM(), 1, schedule=schedule, out=tmp_path)
    with pytest.raises(ValueError, match=r"epochs \(1 there, 2 here\).*constant rate"):
        fit(make_model(), data, ERM(), 2, schedule=schedule, out=tmp_path, resume=True)
    assert (tmp_path / "results.json").exists()


def test_another_function_for_the_schedule_is_refused(data, make_model, tmp_path, stop_after):
    stop_after(4)
    with pytest.raises(Stop):
        fit(make_model(), data, ERM(), 3, schedule=CosineAnnealingLR, out=tmp_path)
    with pytest.raises(ValueError, match="the schedule's rate"):
        fit(make_model(), data, ERM(), 3, schedule=lambda o, n: CosineAnnealingLR(o, 2 * n), out=tmp_path, resume=True)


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
            Path, "open", lambda path, mode="r", **k: Full(path, mode) if mode == "x+b" else real(path, mode, **k)
        )
        stopped()
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*checkpoint*")} == before
    assert len(stopped()) == 4


def test_a_folder_in_use_or_with_no_checkpoint_is_not_resumed(stopped, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "LOCK_SECONDS", 0)
    other = RunFolder(tmp_path, "fit", resume=True)
    for _ in range(2):
        with pytest.raises(FileExistsError, match="another process"):
            stopped()
    other.close()
    for path in tmp_path.glob("checkpoint*"):
        path.unlink()
    with pytest.raises(FileExistsError, match="no checkpoint"):
        stopped()
