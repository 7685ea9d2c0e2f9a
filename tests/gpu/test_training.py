"""The trainer's paths that differ on a GPU."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from gpu.problems import problem, three_steps
from steps import around_steps, waits_by_step
from toys import EVERY_METHOD, figures

import fastdg
from fastdg.cli import main

every_method = pytest.mark.parametrize("method", EVERY_METHOD.values(), ids=list(EVERY_METHOD))


def trained(method, device, wrap=lambda x: x, **options):
    """The loss terms, and how far each weight moved. Under SGD a rounding error stays one; Adam would magnify it."""
    model, data = problem(wrap)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    options |= three_steps(method) | {"optimizer": partial(torch.optim.SGD, lr=0.05), "precision": "float32"}
    history = fastdg.fit(model, data, method, device=device, **options)
    assert model.head.weight.device.type == device
    moves = {name: weight.cpu() - before[name] for name, weight in model.state_dict().items()}
    assert moves["head.weight"].norm() > 0.01
    return [figures(record) for record in history], moves


@every_method
def test_a_method_trains_as_it_does_on_the_cpu(method):
    torch.testing.assert_close(trained(method, "cuda"), trained(method, "cpu"), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["matchdg", "lisa"])
@pytest.mark.parametrize(
    "wrap",
    [torch.Tensor.cuda, lambda x: {"x": x}, lambda x: {"x": x.cuda()}],
    ids=["on the GPU", "lazy", "lazy on the GPU"],
)
def test_where_the_inputs_are_changes_nothing(wrap, name, tmp_path):
    # The embeddings do not fit in so little memory, and go to a file.
    on_gpu = trained(EVERY_METHOD[name], "cuda", wrap, average_weights=True, memory_gib=1e-6, out=tmp_path)
    torch.testing.assert_close(on_gpu, trained(EVERY_METHOD[name], "cpu", average_weights=True), rtol=1e-3, atol=1e-5)


def assert_no_step_waits(method, wrap=lambda x: x, **options):
    options |= three_steps(method) | {"average_weights": True, "max_grad_norm": 1.0}
    waits = waits_by_step(lambda: fastdg.fit(*problem(wrap, dropout=0.1), method, **options))
    assert waits and waits == {stage: [[], []] for stage in waits}


@every_method
def test_no_step_waits_for_the_gpu(method, tmp_path):
    assert_no_step_waits(method, out=tmp_path)


@every_method
def test_no_step_waits_for_the_gradient_scaler(method, monkeypatch):
    monkeypatch.setenv("FASTDG_BACKEND", "torch")  # The test above has the kernels.
    assert_no_step_waits(method, precision="float16", schedule="cosine")


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_no_step_waits_in_another_precision_or_on_lazy_inputs(precision):
    assert_no_step_waits(fastdg.MixupMethod(), lambda x: {"x": x}, precision=precision, workers=0)


def test_a_wait_within_a_step_is_noticed():
    model, data = problem()
    model.head.register_forward_hook(lambda module, inputs, logits: logits * float(logits.detach().isfinite().all()))
    waits = waits_by_step(lambda: fastdg.fit(model, data, fastdg.ERM(), **three_steps(fastdg.ERM())))
    assert [len(found) for found in waits["classifier"]] == [1, 1]


def test_a_resumed_run_continues_the_gpus_random_state(tmp_path):
    def train(name):
        model, data = problem(dropout=0.5)
        options = {"out": tmp_path / name, "resume": True, "checkpoint_minutes": 0}
        fastdg.fit(model, data, fastdg.ERM(), **three_steps(fastdg.ERM()), **options)
        return model.state_dict()

    def stop_at_the_last(take_step, stage, step):
        if step == 2:
            raise KeyboardInterrupt
        take_step()

    with around_steps(stop_at_the_last), pytest.raises(KeyboardInterrupt):
        train("cut")
    torch.testing.assert_close(train("cut"), train("whole"))


def test_the_command_trains_matchdg_through_the_kernels(tmp_path):
    objects, rng = np.arange(120) % 30, np.random.default_rng(0)
    x = rng.normal(size=(30, 8))[objects] + 0.05 * rng.normal(size=(120, 8))
    np.savez(tmp_path / "d.npz", x=x.astype(np.float32), y=objects % 3, domain=np.arange(120) // 30, object=objects)
    flags = ["--test-domains", "3", "--device", "cuda", "--contrastive-epochs", "1", "--epochs", "1"]
    flags += ["--matching", "nearest"]
    assert main(["train", "--data", str(tmp_path / "d.npz"), "--out", str(tmp_path / "run"), *flags]) == 0
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["match_overlap"] > 0.7  # The random table that phase 1 starts from has about 0.1.
    assert results["backends"]["match_infonce"] == results["backends"]["match_nearest"] == "triton"
