import copy
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from steps import around_steps
from torch import nn
from toys import FOR_VECTORS

import fastdg
from fastdg.cli import main


@pytest.mark.parametrize("mixed", [False, True])
def test_the_gradient_is_that_of_the_pieces_in_one_graph_with_dropout_and_batch_norm(mixed, make_model, device):
    ours = make_model().to(device)
    plain, x = copy.deepcopy(ours), torch.randn(50, 8, device=device, requires_grad=True)

    def results(model, forward):
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            outputs = forward()
            loss = outputs.float().logsumexp(0).square().sum() + model.head(x.repeat(1, 4)).float().mean()
        return loss, torch.autograd.grad(loss, [x, *model.parameters()]), list(model.buffers()), torch.rand(3)

    found = results(ours, lambda: fastdg.micro_batched(ours, x, size=16))
    expected = results(plain, lambda: torch.cat([plain(piece) for piece in x.tensor_split(4)]))
    torch.testing.assert_close(found, expected, **{"rtol": 0.03, "atol": 0.03} if mixed else {})


def test_dictionaries_go_in_and_out_and_what_cannot_be_cut_is_refused():
    class Both(nn.Linear):
        def forward(self, batch, power):
            return {"sum": super().forward(batch["a"] + batch["b"]), "mean": batch["a"].pow(power).mean()}

    module, batch = Both(2, 2), {"a": torch.randn(7, 2), "b": torch.randn(7, 2)}
    torch.testing.assert_close(fastdg.micro_batched(module, batch, 2, size=3), module(batch, 2))
    with pytest.raises(ValueError, match="dimension 0"):
        fastdg.micro_batched(module, batch | {"b": batch["b"][0]}, 2, size=3)


SETTINGS = [(name, {}) for name in FOR_VECTORS] + [("lisa", {"layer": "0"})]


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_every_method_trains_the_same_with_no_more_inputs_in_the_network(name, settings, data):
    settings = settings | ({"contrastive_epochs": 1} if name == "matchdg" else {})
    if name == "mixstyle":
        pytest.skip("it mixes the statistics of the samples that are in the network together")

    def trained(micro_batch):
        torch.manual_seed(0)
        model, sizes = fastdg.Classifier(nn.Sequential(nn.Linear(8, 6), nn.Tanh()), nn.Linear(6, 3)), []
        model.featurizer[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        sgd = lambda weights: torch.optim.SGD(weights, lr=0.05)  # noqa: E731
        fastdg.fit(model, data, fastdg.method(name, **settings), 1, optimizer=sgd, micro_batch=micro_batch)
        return model.state_dict(), max(sizes)

    (whole, many), (cut, few) = trained(None), trained(13)
    assert few <= 13 < many
    torch.testing.assert_close(cut, whole, rtol=1e-3, atol=1e-4)


@pytest.fixture
def command(arrays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", **arrays)
    return ["train", "--data", "d.npz", "--backbone", "mlp", "--method", "erm", "--epochs", "2", "--resume", "--out"]


def test_running_out_of_memory_names_the_flag_with_which_the_run_goes_on(command, capsys):
    def fail_in_the_second_epoch(take_step, stage, step):
        if step == 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        take_step()

    with around_steps(fail_in_the_second_epoch):
        assert main([*command, "run"]) == 1 and "--micro-batch" in capsys.readouterr().err
    assert main([*command, "run", "--micro-batch", "8"]) == 0 and "resuming" in capsys.readouterr().out


def test_sigterm_writes_a_checkpoint_at_the_next_step_and_the_run_ends_the_same(command):
    def signal_in_the_second_epoch(take_step, stage, step):
        take_step()
        if step == 3:
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
            os.kill(os.getpid(), signal.SIGTERM)

    with around_steps(signal_in_the_second_epoch), pytest.raises(SystemExit, match="143"):
        main([*command, "run"])
    saved = torch.load("run/checkpoint.pt")["loop"]
    assert (saved["epoch"], saved["step"]) == (1, 1) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert main([*command, "run"]) == main([*command, "whole"]) == 0
    assert Path("run/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()
    assert json.loads(Path("run/results.json").read_text())["best_epoch"]
