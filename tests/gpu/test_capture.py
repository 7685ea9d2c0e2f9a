"""Captured steps train as eager ones do, and a step that a replay would get wrong is not captured."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from standins import pretend_cuda
from steps import around_steps
from torch import nn
from toys import EVERY_METHOD

import fastdg
from fastdg.train import capture, graph
from fastdg.train.loop import Loop

pytestmark = pytest.mark.filterwarnings("error:steps are not captured")
REFUSED = {"iga": "same_chance", "mixstyle": "CPU generator"}
CALLS = [0]


@pytest.fixture(autouse=True)
def _quick(request, monkeypatch):
    monkeypatch.setattr(capture, "WARM_UP", 1)
    if "kernels" not in request.node.name:  # Triton's interpreter is slow.
        monkeypatch.setenv("FASTDG_BACKEND", "torch")


def train(method, captured=True, layer=nn.Identity, epochs=2, **options):
    """The weights and the losses, and what each stage says of its graphs. An epoch's last batch is smaller."""
    torch.manual_seed(0)
    index, stages = torch.arange(57), {}
    x = 2 * torch.eye(8)[index % 3] + torch.randn(len(index), 8)
    model = fastdg.Classifier(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), layer(), nn.Dropout(0.1)), nn.Linear(16, 3))
    options = {"batch_size": 4 if isinstance(method, fastdg.MatchDG) else 12, "val": 0, "keep": "last"} | options
    with pytest.MonkeyPatch.context() as patch:
        begin = Loop.begin
        patch.setattr(Loop, "begin", lambda loop: (stages.update({loop.stage.name: loop}), begin(loop)))
        if not captured:
            patch.setattr(capture, "why_not_captured", lambda method: "it is the baseline")
        history = fastdg.fit(model, fastdg.DomainDataset(x, index % 3, index // 19), method, epochs, **options)
    said = {name: loop.take_step.summary() for name, loop in stages.items() if loop.stage.epochs}
    return (model.state_dict(), [record["loss"] for record in history]), said


def assert_as_eager(method, **options):
    ours, said = train(method, **options)
    torch.testing.assert_close(ours, train(method, captured=False, **options)[0], rtol=1e-4, atol=1e-5)
    return said


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_a_whole_run_equals_its_eager_run(name):
    for said in assert_as_eager(EVERY_METHOD[name]).values():
        assert REFUSED[name] in said["why_not"] if name in REFUSED else said["captured"], said


@pytest.mark.parametrize("method", [fastdg.CORAL(), fastdg.MatchDG(matching="random")], ids=["coral", "matchdg"])
def test_the_kernels_are_replayed(method):
    assert assert_as_eager(method, epochs=1)["classifier"]["replays"]


def attention():
    return nn.Sequential(nn.Unflatten(1, (2, 8)), nn.TransformerEncoderLayer(8, 1, 8, batch_first=True), nn.Flatten())


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "cosine", "max_grad_norm": 0.1, "average_weights": True, "head_lr": 0.01},
        {"precision": "bfloat16"},
        {"average_weights": "swad", "val": 0.2, "keep": "best"},
        {"layer": attention},
        {"layer": lambda: nn.Sequential(nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 1, 1), nn.Flatten())},
        {"layer": lambda: nn.Sequential(nn.ReLU(), nn.BatchNorm1d(16))},
    ],
    ids=["schedule", "bfloat16", "swad", "transformer", "convolution", "batch norm"],
)
def test_other_options_and_layers_are_captured(options):
    assert assert_as_eager(fastdg.MatchDG(matching="random"), **options)["classifier"]["captured"]


def test_a_compiled_featurizer_is_captured(monkeypatch):
    calls = []
    if pretend_cuda.installed():  # It cannot run the compiler, so only the trainer's part is tried there.
        monkeypatch.setattr(torch, "compile", lambda function: calls.append(function) or function)
    assert assert_as_eager(fastdg.ERM(), compile=True)["classifier"]["captured"]
    assert calls or not pretend_cuda.installed()


def test_a_step_that_fills_the_gpu_is_not_captured(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: torch.cuda.mem_get_info(device)[1])
    assert "memory" in train(fastdg.ERM())[1]["classifier"]["why_not"]


def test_a_resumed_run_equals_the_eager_one(tmp_path):
    def stop(take_step, stage, step):
        if step == 7:
            raise KeyboardInterrupt
        take_step()

    method, options = fastdg.method("fishr"), {"epochs": 3, "schedule": "cosine"}
    with around_steps(stop), pytest.raises(KeyboardInterrupt):
        train(method, out=tmp_path, checkpoint_minutes=0, **options)
    resumed, _ = train(method, out=tmp_path, resume=True, checkpoint_minutes=0, **options)
    torch.testing.assert_close(resumed, train(method, captured=False, **options)[0], rtol=1e-4, atol=1e-5)
    assert '"captured": true' in (tmp_path / "results.json").read_text()


def weighted(weight):
    """A user's method, whose penalty has the weight `weight(self, batch)`."""

    class Own(fastdg.Method):
        def setup(self):
            CALLS[0], self.count, self.level = 0, 0, 1.0
            self.state["mean"] = torch.ones((), device=self.context.runtime.device)
            self.generator = np.random.default_rng(0)

        def between_epochs(self, done):
            self.level = 1.0 + done
            return {}

        def losses(self, batch, outputs):
            return super().losses(batch, outputs) | {"own": weight(self, batch) * outputs.logits.square().mean()}

    return Own()


def counts(self, batch):
    self.count += 1
    return self.count > 6


def counts_globally(self, batch):
    CALLS[0] += 1
    return CALLS[0] > 6


def counts_on_the_context(self, batch):
    self.context.count = getattr(self.context, "count", 0) + 1
    return self.context.count > 6


def rebinds(self, batch):
    self.state["mean"] = 0.9 * self.state["mean"]
    return self.state["mean"]


def decays(self, batch):
    self.state["mean"] *= batch.progress
    return self.state["mean"]


def changes_once(self, batch):
    if batch.step == 4:
        self.count = 5
    return self.count


@pytest.mark.parametrize(
    ("weight", "graphs"),
    [
        (lambda self, batch: 3 * batch.progress, 1),
        (lambda self, batch: batch.random(1)[0], 1),
        (decays, 1),
        (lambda self, batch: 1 if batch.step < 6 else 3, 2),
        (lambda self, batch: min(1, batch.step / 5), 2),
        (changes_once, 2),
    ],
)
def test_a_users_method_is_captured_in_as_few_graphs_as_it_has_courses(weight, graphs):
    said = assert_as_eager(weighted(weight), epochs=1, batch_size=3)["classifier"]
    assert said["captured"] and said["graphs"] == graphs and said["replays"] > 9


def test_what_changes_between_epochs_is_captured_anew():
    assert assert_as_eager(weighted(lambda self, batch: self.level), epochs=3)["classifier"]["graphs"] >= 3


@pytest.mark.parametrize(
    ("weight", "why"),
    [
        (counts, "changes self.count"),
        (counts_globally, "CALLS[0]"),
        (counts_on_the_context, "self.context.count"),
        (rebinds, "changes self.state['mean']"),
        (lambda self, batch: random.random(), "Python's generator"),
        (lambda self, batch: np.random.rand(), "NumPy's generator"),
        (lambda self, batch: torch.rand(()), "CPU generator"),
        (lambda self, batch: self.generator.random(), "self.generator"),
        (lambda self, batch: torch.rand((), generator=batch.generator), "batch.generator"),
        (lambda self, batch: batch.labels.sum().item(), "waits for the GPU"),
        (lambda self, batch: int(batch.shares[0].samples[0]), "batch.shares"),
        (lambda self, batch: np.tanh(float(batch.progress)), "value of batch.progress"),
        (lambda self, batch: time.time() > 0, "comes from time"),
        (lambda self, batch, turns=itertools.count(): next(turns) > -1, "cannot be watched"),  # noqa: B008
    ],
)
def test_what_a_replay_would_miss_is_not_captured(weight, why):
    said = assert_as_eager(weighted(weight), epochs=1, batch_size=8)["classifier"]
    assert not said["captured"] and not said["replays"] and why in said["why_not"]


def test_a_layer_or_a_hook_with_state_is_not_captured():
    def hooked():
        layer, seen = nn.Identity(), []
        layer.register_forward_hook(lambda module, inputs, output: seen.append(0) or output * len(seen))
        return layer

    assert "seen" in assert_as_eager(fastdg.ERM(), layer=hooked, epochs=1)["classifier"]["why_not"]


def test_the_graphs_are_bounded(monkeypatch):
    monkeypatch.setattr(capture, "MOST_GRAPHS", 2)
    method = weighted(lambda self, batch: [1, 2, 3][batch.step % 3])
    assert assert_as_eager(method, epochs=1, batch_size=3)["classifier"]["graphs"] == 2


@pytest.mark.parametrize("good_replays", [0, 2])
def test_a_graph_that_replays_wrongly_is_dropped_aloud(good_replays, monkeypatch):
    replay, calls = graph.Graph.replay, itertools.count()

    def stale(self, batch, answers):
        return replay(self, batch, answers if next(calls) < good_replays else [])

    monkeypatch.setattr(graph.Graph, "replay", stale)
    with pytest.warns(RuntimeWarning, match="a replay differed from the eager step"):
        _, said = train(weighted(lambda self, batch: batch.progress), epochs=1, batch_size=3)
    assert not said["classifier"]["captured"] and (said["classifier"]["replays"] > 0) == (good_replays > 0)


def test_a_graph_repeats_the_hosts_values_and_runs_nothing_when_captured():
    total, number, recorded = torch.zeros(2, device="cuda"), torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(recorded):
        total += torch.ones_like(total) * number * torch.rand(()).add(1).floor()
    assert total.tolist() == [0, 0]
    number += 1
    recorded.replay()
    recorded.replay()
    assert total.tolist() == [4, 4]
